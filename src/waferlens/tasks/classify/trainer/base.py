"""The base class of the classifiers' training tasks: batch sampling, validation and calibration."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from waferlens.core.arrays import Array, Bools, Floats, Ints
from waferlens.inference.card import ClassThresholds, InputSize
from waferlens.inference.engine import Network
from waferlens.inference.frames import Frame
from waferlens.inference.model_directory import HELD_OUT_FILE
from waferlens.inference.verdict import Findings, Prediction
from waferlens.metrics.calibration import fit_head_weights
from waferlens.metrics.classification import count_required_samples
from waferlens.tasks.classify.dataset import MemberSplits, get_class_labels
from waferlens.tasks.classify.loss import compute_loss
from waferlens.tasks.classify.metrics import (
    ClassPredictions,
    compute_decision_metrics,
    compute_label_metrics,
    get_decision,
)
from waferlens.tasks.classify.networks import IS_MAP_BY_OUTPUT, ActivationMapClassifier, Classifier
from waferlens.tasks.classify.postprocess import (
    ClassifierOutputs,
    aggregate_member_outputs,
    compute_tile_windows,
    create_findings,
)
from waferlens.tasks.classify.postprocess.held_out import HeldOutPredictions
from waferlens.tasks.classify.postprocess.reject_option import (
    choose_thresholds,
    compute_calibrated_probabilities,
    predict_held_out,
)
from waferlens.tasks.classify.settings import BaseClassifierSettings
from waferlens.training.task import ExportSpec, ValidationResult
from waferlens.training.validation import ValidationView, calibrate_views, list_comparable_verdicts, list_view_groups

MAX_QUICK_VALIDATION_IMAGES = 400
CALIBRATION_TILE_COUNT = 48

_MIN_IMAGES_PER_EPOCH = 320
_MIN_RECOMMENDED_IMAGES_PER_CLASS = 15


class ClassifyTrainingTask(ABC):
    label_smoothing = 0.0

    def __init__(
        self, member_splits: MemberSplits, classes: list[str], clean_mask: Bools, settings: BaseClassifierSettings
    ) -> None:
        training_data = member_splits.training_data
        self._member_splits = member_splits
        self._classes = classes
        self._clean_mask = clean_mask
        self._settings = settings
        self._training_examples = training_data.training_examples
        self._validation_examples = training_data.validation_examples
        self._training_labels = get_class_labels(self._training_examples)
        self._validation_labels = get_class_labels(self._validation_examples)
        self._views = [
            ValidationView(example, example.frame, not clean_mask[label])
            for example, label in zip(self._validation_examples, self._validation_labels, strict=True)
        ]
        self._defect_groups = training_data.defect_groups
        self._input_size = InputSize.model_validate(training_data.preprocessing.fit)
        # Sampling each class in proportion to the square root of its size favors rare classes without overfitting them.
        self._cumulative_sampling_weights = np.cumsum(np.bincount(self._training_labels)[self._training_labels] ** -0.5)
        # Each exported graph runs on the first `_rerun_count` validation images; the others use `_cached_outputs`.
        self._rerun_count = len(self._validation_examples)
        self._cached_outputs: dict[int, ClassifierOutputs] = {}

        self.sampler_state: list[Any] = []
        images_per_epoch = max(len(self._training_examples), _MIN_IMAGES_PER_EPOCH)
        self.steps_per_epoch = math.ceil(images_per_epoch / settings.batch_size)
        self.score_noise = 0.3 / math.sqrt(min(len(self._validation_examples), MAX_QUICK_VALIDATION_IMAGES))

    def sample_batch(self, rng: np.random.Generator, progress: float) -> tuple[Array, ...]:
        cumulative_weights = self._cumulative_sampling_weights
        indices = np.searchsorted(cumulative_weights, rng.random(self._settings.batch_size) * cumulative_weights[-1])
        inputs = self._sample_inputs(indices, rng)
        return inputs, self._training_labels[indices], self._member_splits.training_mask[indices]

    def compute_loss(self, outputs: torch.Tensor, targets: list[torch.Tensor]) -> torch.Tensor:
        labels, member_mask = targets
        return compute_loss(outputs, labels, member_mask, self.label_smoothing)

    def compute_score(self, network: Network) -> tuple[float, dict[str, float]]:
        labels = self._validation_labels[:MAX_QUICK_VALIDATION_IMAGES]
        image_logits = []
        for index in range(len(labels)):
            member_logits = network(self._get_validation_input(index))[0]
            image_logits.append(member_logits[self._member_splits.validation_mask[index]].mean(axis=0))
        logits = np.stack(image_logits)
        probabilities = compute_calibrated_probabilities(logits, fit_head_weights(logits, labels))
        metrics = compute_label_metrics(ClassPredictions(labels, probabilities, np.empty(0)), self._classes)
        return _compute_mean_likelihood(probabilities, labels), {"accuracy": metrics["accuracy"], **metrics["macro"]}

    def create_export_spec(self, trained_network: nn.Module, rng: np.random.Generator) -> ExportSpec:
        classifier = self._assemble_classifier(trained_network)
        tiles = [example.frame.to_network_input() for example in self._training_examples[:CALIBRATION_TILE_COUNT]]
        wider_tile = None
        if not self._input_size.square:
            wider_tile = np.concatenate([tiles[0], tiles[0][..., : self._input_size.step]], axis=2)
        network = ActivationMapClassifier(classifier)
        return ExportSpec(network, IS_MAP_BY_OUTPUT, tiles, wider_tile, classifier.encoder.lowest_precision)

    def validate(self, network: Network, thresholds: ClassThresholds | None = None) -> ValidationResult:
        labels = self._validation_labels
        outputs = self._compute_validation_outputs(network)
        held_out = self._create_held_out_predictions(outputs)
        calibrated_thresholds = choose_thresholds(
            held_out,
            self._classes,
            self._clean_mask,
            self._settings.error_rate,
            self._settings.escape_rate,
            self._settings.unknown_rate,
        )

        probabilities, findings = self._create_findings(outputs, held_out, calibrated_thresholds)

        def compute_verdict_metrics(final_predictions: list[Prediction]) -> dict[str, Any]:
            decisions = [
                get_decision(prediction.verdict, prediction.reason.code if prediction.reason else None)
                for prediction in final_predictions
            ]
            predictions = ClassPredictions(labels, probabilities, np.array(decisions))
            return compute_decision_metrics(predictions, self._classes, self._clean_mask)

        metrics = compute_label_metrics(ClassPredictions(labels, probabilities, np.empty(0)), self._classes)
        pass_rule = None
        if self._clean_mask.any():
            pass_rule = calibrate_views(
                self._views, findings, [], self._defect_groups, calibrated_thresholds.escape_rate
            )

        # Precisions are compared under the same `thresholds`, on the images that the graph itself has run on.
        rerun = slice(self._rerun_count)
        compared_probabilities, compared_findings = probabilities, findings
        if thresholds:
            compared_probabilities, compared_findings = self._create_findings(outputs[rerun], held_out, thresholds)
        return ValidationResult(
            score=_compute_mean_likelihood(compared_probabilities[rerun], labels[rerun]),
            metrics=metrics,
            thresholds=calibrated_thresholds,
            views=self._views,
            findings=findings,
            pass_rule=pass_rule,
            comparable_verdicts=list_comparable_verdicts(compared_findings[rerun]),
            notes=self._list_notes(calibrated_thresholds, metrics),
            files={HELD_OUT_FILE: held_out.to_bytes()},
            compute_verdict_metrics=compute_verdict_metrics,
        )

    def compute_scene_features(self, network: Network, frame: Frame) -> Floats:
        windows = compute_tile_windows(frame, self._input_size)
        outputs = [
            aggregate_member_outputs(network(frame.extract_window(*window)), self._clean_mask) for window in windows
        ]
        return np.asarray(np.mean([output.embeddings[1] for output in outputs], axis=0))

    @abstractmethod
    def _sample_inputs(self, indices: Ints, rng: np.random.Generator) -> Array:
        """Return a batch of inputs to the trained network, for the training images at `indices`."""

    @abstractmethod
    def _get_validation_input(self, index: int) -> Array: ...

    @abstractmethod
    def _assemble_classifier(self, trained_network: nn.Module) -> Classifier: ...

    def _aggregate_outputs(self, outputs: list[Floats], index: int) -> ClassifierOutputs:
        """Average only the members that were not trained on the validation image at `index`."""
        return aggregate_member_outputs(outputs, self._clean_mask, self._member_splits.validation_mask[index])

    def _compute_validation_outputs(self, network: Network) -> list[ClassifierOutputs]:
        outputs = []
        for index, example in enumerate(self._validation_examples):
            if index < self._rerun_count:
                outputs.append(self._aggregate_outputs(network(example.frame.to_network_input()), index))
            else:
                outputs.append(self._cached_outputs[index])
        return outputs

    def _create_held_out_predictions(self, outputs: list[ClassifierOutputs]) -> HeldOutPredictions:
        return HeldOutPredictions(
            truth=self._validation_labels,
            logits=np.stack([output.logits for output in outputs]),
            embeddings=np.stack([output.embeddings for output in outputs]).astype(np.float16),
            groups=self._member_splits.validation_groups.astype(np.int64),
            digests=np.array([int(example.fingerprint.digest, 16) for example in self._validation_examples], np.uint64),
            defect_groups=np.array(
                [-1 if group is None else group for group in list_view_groups(self._views, self._defect_groups)],
                np.int64,
            ),
        )

    def _create_findings(
        self, outputs: list[ClassifierOutputs], held_out: HeldOutPredictions, thresholds: ClassThresholds
    ) -> tuple[Floats, list[Findings]]:
        """Return the probabilities and findings of the first `len(outputs)` validation images."""
        probabilities, decisions = predict_held_out(held_out, self._clean_mask, thresholds)
        findings = []
        for index, output in enumerate(outputs):
            frame = self._views[index].frame
            view_findings = create_findings(
                frame,
                probabilities[index],
                decisions[index],
                output.activation_maps,
                self._classes,
                self._clean_mask,
                self._input_size,
                (frame.width, frame.height),
            )
            findings.append(replace(view_findings, evidence=None, scene_features=output.embeddings[1]))
        return probabilities[: len(outputs)], findings

    def _list_notes(self, thresholds: ClassThresholds, metrics: dict[str, Any]) -> list[str]:
        # Under cross-validation, an example is in both lists.
        examples = list({*self._training_examples, *self._validation_examples})
        image_counts = np.bincount(get_class_labels(examples), minlength=len(self._classes))
        rare_classes = [
            f"{name} ({count})"
            for name, count in zip(self._classes, image_counts, strict=True)
            if count < _MIN_RECOMMENDED_IMAGES_PER_CLASS
        ]
        unvalidated_classes = [name for name, row in metrics["classes"].items() if not row["images"]]

        notes = []
        if rare_classes:
            notes.append(
                f"Classes with fewer than {_MIN_RECOMMENDED_IMAGES_PER_CLASS} images: {', '.join(rare_classes)}. "
                "More images of these would improve the model most."
            )
        if unvalidated_classes:
            notes.append(
                f"The accuracy is unknown for classes with no validation image: {', '.join(unvalidated_classes)}."
            )
        if not thresholds.clean:
            notes.append("No class is marked as clean, so no image can pass. Name any defect-free class with --clean.")
        if thresholds.error_rate_is_estimate:
            required_count = count_required_samples(thresholds.error_rate)
            notes.append(
                f"The error rate of {100 * thresholds.error_rate:g}% is an estimate: confirming it needs at least "
                f"{required_count} validation images that are classified without review and without an error."
            )
        return notes


def _compute_mean_likelihood(probabilities: Floats, labels: Ints) -> float:
    """Return the geometric mean of the labels' probabilities, which is exp(-cross-entropy)."""
    label_probabilities = probabilities[np.arange(len(labels)), labels]
    return float(np.exp(np.log(label_probabilities + 1e-9).mean()))
