"""`train signature`: trains a classifier of die maps and saves the model."""

import cv2
import numpy as np
import torch

from waferlens.core.arrays import Array, Bools, Ints
from waferlens.core.errors import UsageError
from waferlens.datasets.die_map_layouts import read_die_map_dataset
from waferlens.imaging.die_maps import DIE_FAIL, DIE_PASS, decode_die_states, resize_die_map
from waferlens.inference.card import InputSize, Preprocessing
from waferlens.inference.network_configs import ClassifierConfig
from waferlens.tasks.classify.dataset import (
    MemberSplits,
    resolve_clean_mask,
    select_classes_and_samples,
    split_by_member,
)
from waferlens.tasks.classify.networks import Classifier, DenseHead, load_parent_weights
from waferlens.tasks.classify.trainer.finetune import FineTuneTrainingTask
from waferlens.tasks.signature.dataset import limit_validation_split
from waferlens.tasks.signature.networks import DieMapEncoder
from waferlens.tasks.signature.settings import SignatureSettings
from waferlens.training.data import read_training_data
from waferlens.training.job import TrainingJob
from waferlens.training.model_writer import save_trained_model, train_and_export
from waferlens.training.optimizer import OptimizerConfig, TrainingStage

_DEFAULT_SIDE_LENGTH = 64
_MAX_EPOCHS = 100
_DENOISING_PROBABILITY = 0.15


class SignatureTrainingTask(FineTuneTrainingTask):
    label_smoothing = 0.05

    def __init__(
        self,
        network: Classifier,
        member_splits: MemberSplits,
        classes: list[str],
        clean_mask: Bools,
        settings: SignatureSettings,
    ) -> None:
        super().__init__(network, member_splits, classes, clean_mask, settings)
        self.optimizer_config = OptimizerConfig(
            [TrainingStage(settings.patience)], use_muon=True, max_steps=_MAX_EPOCHS * self.steps_per_epoch
        )

    def _sample_inputs(self, indices: Ints, rng: np.random.Generator) -> Array:
        views = np.stack([self._sample_view(index, rng) for index in indices])[:, None]
        return np.asarray(views * np.float32(2 / DIE_FAIL) - 1)

    def _sample_view(self, index: int, rng: np.random.Generator) -> Array:
        """Randomly denoise, rotate and flip a die map. None of these changes the class of its pattern."""
        example = self._training_examples[index]
        side_length = self._input_size.side
        denoise_draw, flip_draw, rotate_draw, quarter_turn_draw, angle_draw = rng.random(5)
        view = example.frame.pixels
        die_states = example.task_data
        if denoise_draw < _DENOISING_PROBABILITY and die_states is not None:
            is_noise = die_states == DIE_FAIL
            if not self._clean_mask[self._training_labels[index]]:  # only isolated failures, so the pattern remains
                failure_counts = cv2.boxFilter(is_noise.view(np.uint8), -1, (3, 3), normalize=False)
                is_noise &= failure_counts <= 2
            removal_probability = 1.5 * denoise_draw / _DENOISING_PROBABILITY
            is_removed = is_noise & (rng.random(die_states.shape) < removal_probability)
            view = resize_die_map(np.where(is_removed, np.uint8(DIE_PASS), die_states), side_length)
        if rotate_draw < 0.5:
            center = (side_length - 1) / 2
            rotation_matrix = cv2.getRotationMatrix2D((center, center), 90 * angle_draw, 1)
            view = cv2.warpAffine(view, rotation_matrix, (side_length, side_length))
        if flip_draw < 0.5:
            view = view[::-1]
        return np.rot90(view, int(4 * quarter_turn_draw))


def train_model(job: TrainingJob[SignatureSettings]) -> None:
    if job.references:
        raise UsageError("Die maps do not use reference images; leave out --references.")
    dataset = read_die_map_dataset(job.data_path, with_test=False, deadline=job.get_deadline(0.8))
    classes, samples = select_classes_and_samples(dataset, job)
    clean_mask = resolve_clean_mask(classes, job)
    samples, notes = limit_validation_split(samples, job.settings.seed)

    torch.manual_seed(job.settings.seed)
    encoder = DieMapEncoder()
    head = DenseHead(encoder.feature_count, clean_mask.tolist(), [(128, 0.1)], use_batch_norm=True)
    classifier = Classifier(encoder, head)
    default_side_length = _DEFAULT_SIDE_LENGTH
    if job.parent_model:
        load_parent_weights(classifier, classes, job.parent_model)
        default_side_length = InputSize.model_validate(job.parent_model.card.preprocessing.fit).side

    side_length = round((job.settings.size or default_side_length) / encoder.stride) * encoder.stride
    input_size = InputSize(
        side=side_length, step=encoder.stride, square=True, least_scale=1, offset=encoder.cell_offset
    )
    preprocessing = Preprocessing(channels=1, scale=1, fit=input_size, die_map=True)
    training_data = read_training_data(
        samples, preprocessing, job, create_task_data=lambda _sample, image, _frame: decode_die_states(image.pixels)
    )
    member_splits = split_by_member(training_data, clean_mask, job, member_count=1, group_duplicates=False)
    task = SignatureTrainingTask(classifier, member_splits, classes, clean_mask, job.settings)
    network_config = ClassifierConfig(backbone=None, members=1)
    trained_model = train_and_export(task, member_splits.training_data, job, network_config, notes)
    save_trained_model(trained_model, dataset, job, classes)
