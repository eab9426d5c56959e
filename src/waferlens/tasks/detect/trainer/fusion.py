"""Choose on the validation images how much the context branch counts for each class."""

import time
from dataclasses import replace

import numpy as np

from waferlens.core.arrays import Floats, Ints
from waferlens.core.boxes import Boxes
from waferlens.core.concurrency import map_in_threads
from waferlens.inference.network_configs import AnchorConfig, HeatmapConfig
from waferlens.metrics.average_precision import compute_precision_curves
from waferlens.tasks.detect.dataset import BoxView, find_large_classes, omit_context_boxes
from waferlens.tasks.detect.postprocess.context import find_context_boxes, fuse_branches
from waferlens.tasks.detect.trainer.context import TrainedContext
from waferlens.training.data import Example, TrainingData
from waferlens.training.job import AnyTrainingJob
from waferlens.training.validation import list_view_groups

_TIME_FRACTION = 0.06  # of the time budget
_CANDIDATE_WEIGHTS = (0.0, 0.25, 0.5, 0.75)  # never 1, which would ignore what only the fine branch finds
_DEFAULT_WEIGHT = 0.5
_MIN_AP_GAIN = 0.02
_MIN_DELEGATION_AP = 0.35
_MIN_DEFECTS = 20


class ValidationFusion:
    """Holds the context branch's boxes for `views`: the first `min_view_count`, and as many more as time allows."""

    def __init__(
        self,
        context: TrainedContext,
        training_data: TrainingData,
        views: list[BoxView],
        min_view_count: int,
        job: AnyTrainingJob,
    ) -> None:
        deadline = job.get_phase_deadline(_TIME_FRACTION)
        frames = (
            view.frame for index, view in enumerate(views) if index < min_view_count or time.monotonic() < deadline
        )
        self._context = context
        self._is_delegated = np.zeros(len(context.config.weights), bool)
        self._context_boxes = list(
            map_in_threads(lambda frame: find_context_boxes(frame, context.engine, context.config), frames)
        )
        self._weights: list[float] | None = None
        self.views = views[: len(self._context_boxes)]
        class_count = len(context.config.weights)
        self._is_large = find_large_classes(training_data.training_examples, context.config.cell_size, class_count)
        groups = list_view_groups(self.views, training_data.defect_groups)
        pairs = [
            (view.boxes.classes, group) for view, group in zip(self.views, groups, strict=True) if group is not None
        ]
        self._distinct_counts = np.array(
            [len({group for classes, group in pairs if index in classes}) for index in range(class_count)]
        )

    def delegate_large_boxes(
        self, examples: list[Example], network_config: HeatmapConfig | AnchorConfig
    ) -> list[Example]:
        """Return the examples of the fine branch, without the large boxes that the context branch finds well."""
        ground_truth = [view.boxes for view in self.views]
        curves = compute_precision_curves(self._context_boxes, ground_truth)
        class_count = len(self._is_delegated)
        precisions = np.array([curves.compute_ap50(class_index) or 0 for class_index in range(class_count)])
        defect_counts = np.bincount(Boxes.concatenate(ground_truth).classes, minlength=class_count)
        is_learned = (precisions >= _MIN_DELEGATION_AP) & (defect_counts >= _MIN_DEFECTS)
        fine_examples, self._is_delegated = omit_context_boxes(examples, network_config, is_learned)
        return fine_examples

    def fuse_predictions(self, fine_boxes: list[Boxes]) -> tuple[list[Boxes], TrainedContext | None]:
        """Return the boxes, and the branch unless no class gains from it. The first call chooses the weights."""
        config = self._context.config
        if self._weights is None:
            ground_truth = [view.boxes for view in self.views]
            weights = choose_context_weights(fine_boxes, self._context_boxes, ground_truth, self._distinct_counts)
            # The fine branch has not learned the large defects of a delegated class.
            self._weights = np.maximum(weights * self._is_large, _DEFAULT_WEIGHT * self._is_delegated).tolist()
        if not any(self._weights):
            return fine_boxes, None
        pairs = zip(fine_boxes, self._context_boxes, strict=True)
        fused_boxes = [fuse_branches(fine, context, self._weights) for fine, context in pairs]
        return fused_boxes, replace(self._context, config=config.model_copy(update={"weights": self._weights}))


def choose_context_weights(
    fine_boxes: list[Boxes], context_boxes: list[Boxes], ground_truth: list[Boxes], distinct_counts: Ints
) -> Floats:
    """Return the weight of the context branch for each class: 0 unless it raises the class's average precision.

    A class with too few distinct defects to tell gets the default weight.
    """
    class_count = len(distinct_counts)
    precisions = np.zeros((len(_CANDIDATE_WEIGHTS), class_count))
    for index, weight in enumerate(_CANDIDATE_WEIGHTS):
        pairs = zip(fine_boxes, context_boxes, strict=True)
        fused_boxes = [fuse_branches(fine, context, [weight] * class_count) for fine, context in pairs]
        curves = compute_precision_curves(fused_boxes, ground_truth)
        precisions[index] = [curves.compute_ap50(class_index) or 0 for class_index in range(class_count)]
    # A few dozen defects rank the weights by chance, so another weight has to be clearly better than the default.
    biased_precisions = precisions - _MIN_AP_GAIN * (np.array(_CANDIDATE_WEIGHTS) != _DEFAULT_WEIGHT)[:, None]
    best_indices = biased_precisions.argmax(axis=0)
    has_gain = precisions[best_indices, np.arange(class_count)] > precisions[0] + _MIN_AP_GAIN
    weights = np.take(_CANDIDATE_WEIGHTS, best_indices) * has_gain
    return np.where(distinct_counts >= _MIN_DEFECTS, weights, _DEFAULT_WEIGHT)
