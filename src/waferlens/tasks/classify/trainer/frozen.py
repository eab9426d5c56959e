"""Trains a classifier's heads on the cached features of a frozen encoder."""

import time
from contextlib import closing

import numpy as np
import torch
from torch import nn

from waferlens.core.arrays import Array, Bools, Ints
from waferlens.core.concurrency import map_in_threads
from waferlens.core.progress import show_progress
from waferlens.tasks.classify.dataset import MemberSplits, sample_augmented_view
from waferlens.tasks.classify.networks import Classifier, ClassifierHead
from waferlens.tasks.classify.settings import ClassifySettings
from waferlens.tasks.classify.trainer.base import ClassifyTrainingTask
from waferlens.training.data import Example
from waferlens.training.feature_extraction import FeatureExtractor
from waferlens.training.job import TrainingJob
from waferlens.training.optimizer import OptimizerConfig, TrainingStage

ENCODING_TIME_FRACTION = 0.6  # of the time budget

_MIN_AUGMENTED_VIEWS_PER_IMAGE = 7  # in the largest class
_MAX_AUGMENTED_VIEWS_PER_IMAGE = 24  # in a very small class
_MAX_AUGMENTED_VIEW_BYTES = 2 * 2**30
_MAX_EPOCHS = 30
_MIN_STEP_LIMIT = 800
_WEIGHT_DECAY = 1.5
# int8 changes the outputs enough to need its own calibration, whereas bf16 is only spot-checked.
_MAX_RERUN_IMAGES_BY_PRECISION = {"int8": 1000, "bf16": 32}
_MIN_RERUN_IMAGES = 4
_RERUN_TIME_FRACTION = 0.06  # of the time budget
_RERUN_COST_RATIO = 4.0  # the time to run one image, unbatched, at all precisions, relative to extracting its features


class FrozenEncoderTrainingTask(ClassifyTrainingTask):
    label_smoothing = 0.1
    validation_cost_ratio = 0.6

    def __init__(
        self,
        classifier: Classifier,
        extractor: FeatureExtractor,
        member_splits: MemberSplits,
        classes: list[str],
        clean_mask: Bools,
        job: TrainingJob[ClassifySettings],
    ) -> None:
        super().__init__(member_splits, classes, clean_mask, job.settings)
        self._classifier = classifier
        self.network: nn.Module = classifier.head
        self.optimizer_config = OptimizerConfig(
            [TrainingStage(job.settings.patience)],
            weight_decay=_WEIGHT_DECAY,
            validation_count=8,
            max_steps=max(_MIN_STEP_LIMIT, _MAX_EPOCHS * self.steps_per_epoch),
        )
        seconds_per_image = _RERUN_COST_RATIO * extractor.estimate_seconds(self._input_size.side)
        rerun_seconds = job.get_deadline(_RERUN_TIME_FRACTION) - job.start_time
        time_limited_count = max(_MIN_RERUN_IMAGES, rerun_seconds / seconds_per_image)
        precision_limited_count = _MAX_RERUN_IMAGES_BY_PRECISION[classifier.encoder.lowest_precision]
        self._rerun_count = int(min(self._rerun_count, precision_limited_count, time_limited_count))
        self.export_seconds = 2 + 2 * extractor.setup_seconds + self._rerun_count * seconds_per_image

        # For each training image, the features (rows x columns x features) of its views. The first is not augmented.
        self._view_features = [[_get_features(example)] for example in self._training_examples]
        self._add_augmented_views(extractor, job)
        if job.parent_model is None:  # otherwise the heads need the parent's statistics
            self._fit_feature_statistics()
        self._standardize_features()

    def _schedule_augmented_views(self) -> Ints:
        """Return the training image index of each view to encode, in order. Rare classes get the most views."""
        class_sizes = np.bincount(self._training_labels)
        min_interval = _MIN_AUGMENTED_VIEWS_PER_IMAGE / _MAX_AUGMENTED_VIEWS_PER_IMAGE
        intervals = np.maximum(np.sqrt(class_sizes / class_sizes.max()), min_interval)[self._training_labels]
        # An image's k-th view has the sort key k * interval, so that any prefix of the schedule is balanced.
        sort_keys = intervals[:, None] * np.arange(1, _MAX_AUGMENTED_VIEWS_PER_IMAGE + 1)  # images x views
        view_count = np.count_nonzero(sort_keys <= _MIN_AUGMENTED_VIEWS_PER_IMAGE)
        order = np.argsort(sort_keys, axis=None, kind="stable")[:view_count]
        image_indices = order // _MAX_AUGMENTED_VIEWS_PER_IMAGE
        cumulative_bytes = np.cumsum([self._view_features[index][0].nbytes for index in image_indices])
        return np.asarray(image_indices[cumulative_bytes <= _MAX_AUGMENTED_VIEW_BYTES])

    def _add_augmented_views(self, extractor: FeatureExtractor, job: TrainingJob[ClassifySettings]) -> None:
        """Encode as many augmented views as the time and memory budgets allow."""
        image_indices = self._schedule_augmented_views()

        def encode_view(view_index: int) -> Array:
            rng = np.random.default_rng([self._settings.seed, view_index, 1])
            frame = self._training_examples[image_indices[view_index]].frame
            return extractor(sample_augmented_view(frame, self._input_size, self._settings.augment, rng))

        with (
            show_progress("Encoding", len(image_indices), job.show_progress) as update_progress,
            closing(map_in_threads(encode_view, range(len(image_indices)))) as encoded_views,
        ):
            for encoded_count, image_index in enumerate(image_indices, 1):
                if time.monotonic() > job.get_deadline(ENCODING_TIME_FRACTION) - self.export_seconds / 2:
                    break
                self._view_features[image_index].append(next(encoded_views))
                update_progress(encoded_count)

    def _fit_feature_statistics(self) -> None:
        """Set the classifier's feature mean and gain from a subsample of the training cells."""
        mean = self._classifier.feature_mean.view(-1)
        gain = self._classifier.feature_gain.view(-1)
        cells = np.concatenate([views[0].reshape(-1, len(mean))[::7] for views in self._view_features[:512]])
        cell_std, cell_mean = torch.std_mean(torch.from_numpy(cells).float(), dim=0, correction=0)
        mean.copy_(cell_mean)
        gain.copy_(1 / cell_std.clamp(min=0.1 * float(cell_std.mean()) + 1e-6))

    def _standardize_features(self) -> None:
        """Standardize all cached features in place."""
        mean = self._classifier.feature_mean.view(-1)
        gain = self._classifier.feature_gain.view(-1)
        arrays = [features for views in self._view_features for features in views]
        arrays += [_get_features(example) for example in self._validation_examples]
        # Under cross-validation, training and validation share arrays, which must be standardized only once.
        unique_arrays = {id(array): array for array in arrays}
        for array in unique_arrays.values():
            tensor = torch.from_numpy(array)
            tensor.copy_((tensor - mean) * gain)

    def _sample_inputs(self, indices: Ints, rng: np.random.Generator) -> Array:
        """Return a batch x features x cells x 1 array with one random view of each image.

        A smaller image is padded by repeating its cells, which changes neither max pooling nor attention pooling.
        """
        image_cells = []
        for index in indices:
            views = self._view_features[index]
            features = views[rng.integers(len(views))]
            image_cells.append(features.reshape(-1, features.shape[2]))
        max_cell_count = max(map(len, image_cells))
        batch = np.empty((len(image_cells), max_cell_count, 1, image_cells[0].shape[1]), np.float16)
        for row, cells in zip(batch, image_cells, strict=True):
            cell_indices = np.arange(max_cell_count) * len(cells) // max_cell_count
            cells.take(cell_indices, axis=0, out=row[:, 0], mode="clip")
        return batch.transpose(0, 3, 1, 2)

    def _get_validation_input(self, index: int) -> Array:
        return _get_features(self._validation_examples[index]).transpose(2, 0, 1)

    def _assemble_classifier(self, trained_network: nn.Module) -> Classifier:
        """Attach the trained head, and cache its outputs for the images that the exported graphs do not run on."""
        assert isinstance(trained_network, ClassifierHead)
        self._classifier.head = trained_network
        with torch.inference_mode():
            for index in range(self._rerun_count, len(self._validation_examples)):
                features = torch.from_numpy(self._get_validation_input(index)[None]).float()
                logits, maps = trained_network.compute_logits_and_maps(features)
                outputs = [tensor[0].numpy() for tensor in (logits, maps, features)]
                self._cached_outputs[index] = self._aggregate_outputs(outputs, index)
        return self._classifier


def _get_features(example: Example) -> Array:
    assert example.task_data is not None
    return example.task_data
