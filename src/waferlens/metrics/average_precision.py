"""Average precision as COCO defines it, without its limit on boxes per image."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from waferlens.core.arrays import Bools, Floats
from waferlens.core.boxes import Boxes
from waferlens.metrics.matching import match_boxes

_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10).tolist()
RECALL_STEPS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class PrecisionCurves:
    """Interpolated precision of each class that has ground-truth boxes."""

    by_class: dict[int, Floats]  # class index -> (IoU thresholds, recall steps)

    def compute_ap50(self, class_index: int | None = None) -> float | None:
        return self._compute_mean_precision(class_index, slice(0, 1))

    def compute_ap50_95(self, class_index: int | None = None) -> float | None:
        return self._compute_mean_precision(class_index, slice(None))

    def _compute_mean_precision(self, class_index: int | None, iou_slice: slice) -> float | None:
        """Average over one class, or over all if `class_index` is None. Return None if there is no ground truth."""
        curves = [curve[iou_slice] for index, curve in self.by_class.items() if class_index in (None, index)]
        return float(np.mean(curves)) if curves else None


def compute_precision_curves(predictions: Sequence[Boxes], ground_truth: Sequence[Boxes]) -> PrecisionCurves:
    """`predictions` and `ground_truth` have one item per image."""
    if not ground_truth:
        return PrecisionCurves({})
    matches = [
        match_boxes(image_predictions, image_labels, _IOU_THRESHOLDS)
        for image_predictions, image_labels in zip(predictions, ground_truth, strict=True)
    ]
    all_predictions = Boxes.concatenate(list(predictions))
    order = np.argsort(-all_predictions.scores, kind="stable")
    is_true_positive = (np.concatenate(matches) >= 0)[order]  # (predictions, IoU thresholds)
    predicted_classes = all_predictions.classes[order]

    all_labels = Boxes.concatenate(list(ground_truth))
    class_indices, label_counts = np.unique(all_labels.classes, return_counts=True)
    by_class = {}
    for class_index, label_count in zip(class_indices, label_counts, strict=True):
        columns = is_true_positive[predicted_classes == class_index].T
        by_class[int(class_index)] = np.stack([_interpolate_precision(column, label_count) for column in columns])
    return PrecisionCurves(by_class)


def _interpolate_precision(is_true_positive: Bools, label_count: int) -> Floats:
    """Return the highest precision at or beyond each of `RECALL_STEPS`, or 0 where that recall is not reached."""
    true_positives = np.cumsum(is_true_positive)
    precision = true_positives / np.arange(1, len(is_true_positive) + 1)
    recall = true_positives / label_count
    precision_envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return np.append(precision_envelope, 0.0)[np.searchsorted(recall, RECALL_STEPS)]
