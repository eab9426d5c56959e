"""Matching of predicted boxes to ground-truth boxes."""

from collections.abc import Sequence

import numpy as np

from waferlens.core.arrays import Floats, Ints
from waferlens.core.boxes import Boxes, compute_iou, find_overlapping_pairs


def compute_pair_ious(predictions: Boxes, ground_truth: Boxes) -> tuple[Ints, Ints, Floats]:
    """Return the index into `predictions`, the index into `ground_truth` and the IoU of each overlapping pair."""
    first, second = find_overlapping_pairs(np.concatenate([predictions.corners, ground_truth.corners]))
    is_prediction_and_label = (first < len(predictions)) & (second >= len(predictions))
    prediction_indices = first[is_prediction_and_label]
    label_indices = second[is_prediction_and_label] - len(predictions)
    ious = compute_iou(predictions.corners[prediction_indices], ground_truth.corners[label_indices])
    return prediction_indices, label_indices, ious


def match_boxes(predictions: Boxes, ground_truth: Boxes, min_ious: Sequence[float], same_class: bool = True) -> Ints:
    """Return the matched index into `ground_truth`, or -1, with shape (predictions, min_ious).

    Matching is greedy, as in COCO: in descending order of score, each prediction takes the unmatched ground-truth
    box with the highest IoU.
    """
    prediction_indices, label_indices, ious = compute_pair_ious(predictions, ground_truth)
    is_candidate = ious >= min(min_ious)
    if same_class:
        is_candidate &= predictions.classes[prediction_indices] == ground_truth.classes[label_indices]
    prediction_indices = prediction_indices[is_candidate]
    label_indices = label_indices[is_candidate]
    ious = ious[is_candidate]
    order = np.lexsort((-label_indices, -ious, prediction_indices, -predictions.scores[prediction_indices]))
    candidates = list(
        zip(prediction_indices[order].tolist(), label_indices[order].tolist(), ious[order].tolist(), strict=True)
    )

    matches = np.full((len(predictions), len(min_ious)), -1)
    for column, min_iou in enumerate(min_ious):
        label_by_prediction: dict[int, int] = {}
        matched_labels: set[int] = set()
        for prediction_index, label_index, iou in candidates:
            if iou >= min_iou and prediction_index not in label_by_prediction and label_index not in matched_labels:
                label_by_prediction[prediction_index] = label_index
                matched_labels.add(label_index)
        matches[list(label_by_prediction), column] = list(label_by_prediction.values())
    return matches
