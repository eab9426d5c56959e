"""Trains a classifier on pixels: from random weights, or by two-stage transfer learning."""

import math

import numpy as np
from torch import nn

from waferlens.core.arrays import Array, Bools, Ints
from waferlens.nn.encoders import Encoder
from waferlens.tasks.classify.dataset import MemberSplits, sample_augmented_view
from waferlens.tasks.classify.networks import Classifier
from waferlens.tasks.classify.settings import BaseClassifierSettings
from waferlens.tasks.classify.trainer.base import (
    CALIBRATION_TILE_COUNT,
    MAX_QUICK_VALIDATION_IMAGES,
    ClassifyTrainingTask,
)
from waferlens.training.optimizer import OptimizerConfig, TrainingStage
from waferlens.training.task import estimate_export_seconds

_HEAD_STAGE_BUDGET_FRACTION = 0.4
_FROZEN_LAYER_FRACTION = 100 / 175  # the encoder's early layers, which stay frozen in the second stage


class FineTuneTrainingTask(ClassifyTrainingTask):
    def __init__(
        self,
        network: Classifier,
        member_splits: MemberSplits,
        classes: list[str],
        clean_mask: Bools,
        settings: BaseClassifierSettings,
    ) -> None:
        super().__init__(member_splits, classes, clean_mask, settings)
        self.network: nn.Module = network
        self.export_seconds = estimate_export_seconds(network) + 0.5
        validation_image_count = len(self._validation_examples)
        quick_image_count = min(validation_image_count, MAX_QUICK_VALIDATION_IMAGES)
        self.validation_cost_ratio = (validation_image_count + CALIBRATION_TILE_COUNT) / quick_image_count
        stages = _create_training_stages(network.encoder, settings.patience)
        self.optimizer_config = OptimizerConfig(stages, validation_count=None)

    def _sample_inputs(self, indices: Ints, rng: np.random.Generator) -> Array:
        frames = [self._training_examples[index].frame for index in indices]
        views = [sample_augmented_view(frame, self._input_size, self._settings.augment, rng) for frame in frames]
        return np.stack(views)

    def _get_validation_input(self, index: int) -> Array:
        return self._validation_examples[index].frame.to_network_input()

    def _assemble_classifier(self, trained_network: nn.Module) -> Classifier:
        assert isinstance(trained_network, Classifier)
        return trained_network


def _create_training_stages(encoder: Encoder, patience: int) -> list[TrainingStage]:
    """`patience` is the setting for early stopping."""
    if not encoder.is_pretrained:
        return [TrainingStage(patience, plateau_patience=5)]
    leaf_modules = [module for module in encoder.modules() if not list(module.children())]
    layers = [module for module in leaf_modules if list(module.parameters())]
    early_layers = layers[: round(_FROZEN_LAYER_FRACTION * len(layers))]
    head_stage = TrainingStage(
        math.ceil(patience * 5 / 7),
        plateau_patience=3,
        end_progress=_HEAD_STAGE_BUDGET_FRACTION,
        frozen_modules=[encoder],
    )
    fine_tuning_stage = TrainingStage(
        patience, plateau_patience=3, learning_rate_factor=0.1, frozen_modules=early_layers
    )
    return [head_stage, fine_tuning_stage]
