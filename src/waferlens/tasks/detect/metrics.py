"""Detection metrics, and the calibration of score thresholds on validation images."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from waferlens.core.arrays import Bools, Floats
from waferlens.core.boxes import Boxes
from waferlens.core.result import Defect
from waferlens.datasets.box_layouts import read_box_dataset
from waferlens.imaging.nms import compute_class_agnostic_keep_mask
from waferlens.inference.card import BoxThresholds
from waferlens.metrics.average_precision import PrecisionCurves, compute_precision_curves
from waferlens.metrics.matching import compute_pair_ious, match_boxes
from waferlens.metrics.thresholds import compute_capture_threshold, compute_false_call_threshold, find_best_f1_threshold
from waferlens.metrics.verdicts import compute_verdict_metrics
from waferlens.tasks.base import EvaluationContext, create_no_samples_error
from waferlens.tasks.detect.postprocess import MIN_SCORE_THRESHOLD, apply_thresholds

_DEFAULT_THRESHOLD = 0.5
_MIN_DEFECTS_FOR_CLASS_THRESHOLD = 20  # a class with fewer validation defects uses the pooled threshold
_MIN_CLEAN_IMAGES = 20
_MIN_MATCH_IOU = 0.5
_MIN_CAPTURE_IOU = 0.1  # an imprecise box still leads a reviewer to the defect
_CAPTURE_RATE_TOLERANCE = 0.05
_MIN_EVALUATION_SCORE = 0.02  # lower-scoring candidates cost time and do not raise average precision


def compute_metrics(context: EvaluationContext) -> dict[str, Any]:
    dataset = read_box_dataset(context.data, context.with_test)
    labelled_results = context.predict_dataset(dataset, min_score=_MIN_EVALUATION_SCORE)
    pairs = labelled_results.pairs
    if not pairs:
        raise create_no_samples_error(context.data)
    class_indices = {name: dataset.get_or_add_class(name) for name in context.model_directory.card.classes}
    ground_truth = [sample.boxes for sample, _ in pairs]
    candidates, calls, confident_calls = [], [], []
    for _, result in pairs:
        confident_defects = [defect for defect in result.accepted_defects if not defect.unsure]
        candidates.append(_convert_defects_to_boxes(result.defects, class_indices))
        calls.append(_convert_defects_to_boxes(result.accepted_defects, class_indices))
        confident_calls.append(_convert_defects_to_boxes(confident_defects, class_indices))
    curves = compute_precision_curves(candidates, ground_truth)
    return {
        "simulated": dataset.simulated,
        "split": labelled_results.split,
        **_compute_average_precision_metrics(curves, ground_truth, dataset.classes),
        "with_review": compute_call_metrics(calls, ground_truth),
        "sure_only": compute_call_metrics(confident_calls, ground_truth),
        **compute_verdict_metrics((len(sample.boxes) > 0, result.verdict) for sample, result in pairs),
        "precision_by_recall": {
            dataset.classes[class_index]: curve[0].round(4).tolist() for class_index, curve in curves.by_class.items()
        },
        "failed_inputs": labelled_results.failed_inputs,
        "notes": labelled_results.notes,
    }


def calibrate_boxes(
    predictions: Sequence[Boxes],
    ground_truth: Sequence[Boxes],
    classes: list[str],
    capture_rate: float,
    max_clean_review: float,
) -> tuple[BoxThresholds, dict[str, Any], list[str]]:
    """Return the thresholds for these validation images, the metrics under them, and notes for the user."""
    thresholds = choose_thresholds(predictions, ground_truth, classes, capture_rate, max_clean_review)
    calls = []
    for boxes in predictions:
        is_call, _ = apply_thresholds(boxes, classes, thresholds)
        calls.append(boxes[is_call])
    curves = compute_precision_curves(predictions, ground_truth)
    metrics = _compute_average_precision_metrics(curves, ground_truth, classes)
    metrics |= compute_call_metrics(calls, ground_truth)

    notes = []
    measured_rate = metrics["capture_rate"]
    if measured_rate is not None and measured_rate < capture_rate - _CAPTURE_RATE_TOLERANCE:
        notes.append(
            f"Only {measured_rate:.0%} of the validation defects are captured. Label more images to find the others."
        )
    return thresholds, metrics, notes


def choose_thresholds(
    predictions: Sequence[Boxes],
    ground_truth: Sequence[Boxes],
    classes: list[str],
    capture_rate: float,
    max_clean_review: float,
) -> BoxThresholds:
    """Choose the defect thresholds by F1, and the review threshold by `capture_rate` and `max_clean_review`."""
    pairs = [
        (boxes[compute_class_agnostic_keep_mask(boxes)], labels)
        for boxes, labels in zip(predictions, ground_truth, strict=True)
    ]
    defect_thresholds = _choose_defect_thresholds(pairs, classes)

    clean_pairs = [(boxes, labels) for boxes, labels in pairs if len(labels) == 0]
    if len(clean_pairs) < _MIN_CLEAN_IMAGES:
        clean_pairs = pairs  # the defect-free areas of all images substitute for clean images
    class_thresholds = np.array(list(defect_thresholds.values()))
    clean_scores = np.array(
        [_compute_false_review_score(boxes, labels, class_thresholds) for boxes, labels in clean_pairs]
    )
    capture_scores = np.concatenate([_compute_capture_scores(boxes, labels) for boxes, labels in pairs])
    review_threshold = max(
        compute_capture_threshold(capture_scores, capture_rate),
        compute_false_call_threshold(clean_scores, max_clean_review),
        MIN_SCORE_THRESHOLD,
    )
    review_threshold = min(review_threshold, max(defect_thresholds.values()))
    return BoxThresholds(
        defect={name: round(threshold, 5) for name, threshold in defect_thresholds.items()},
        review=round(review_threshold, 5),
    )


def compute_call_metrics(calls: Sequence[Boxes], ground_truth: Sequence[Boxes]) -> dict[str, Any]:
    """Count missed defects and false calls. A call matches a defect from an IoU of 0.5, regardless of its class."""
    defect_count = missed_count = false_call_count = misclassified_count = captured_count = 0
    for boxes, labels in zip(calls, ground_truth, strict=True):
        label_indices = match_boxes(boxes, labels, [_MIN_MATCH_IOU], same_class=False)[:, 0]
        is_matched: Bools = label_indices >= 0
        defect_count += len(labels)
        missed_count += len(labels) - int(is_matched.sum())
        false_call_count += int((~is_matched).sum())
        misclassified_count += int((boxes.classes[is_matched] != labels.classes[label_indices[is_matched]]).sum())
        captured_count += int((_compute_capture_scores(boxes, labels) > 0).sum())
    image_count = max(1, len(ground_truth))
    return {
        "missed": missed_count,
        "false_calls": false_call_count,
        "misclassified": misclassified_count,
        "missed_per_image": missed_count / image_count,
        "false_calls_per_image": false_call_count / image_count,
        "capture_rate": captured_count / defect_count if defect_count else None,
    }


def compute_background_score(boxes: Boxes, labels: Boxes) -> float:
    """Return the highest score among the boxes that overlap no label."""
    return float(_select_false_positives(boxes, labels).scores.max(initial=0))


def _select_false_positives(boxes: Boxes, labels: Boxes) -> Boxes:
    overlapping_indices, _, _ = compute_pair_ious(boxes, labels)
    return boxes[np.setdiff1d(np.arange(len(boxes)), overlapping_indices)]


def _choose_defect_thresholds(pairs: list[tuple[Boxes, Boxes]], classes: list[str]) -> dict[str, float]:
    """Return the threshold with the best F1 for each class. `pairs` has each image's predictions and labels."""
    candidates = Boxes.concatenate([boxes for boxes, _ in pairs])
    label_classes = Boxes.concatenate([labels for _, labels in pairs]).classes
    is_matched = np.concatenate([match_boxes(boxes, labels, [_MIN_MATCH_IOU])[:, 0] >= 0 for boxes, labels in pairs])
    best_threshold = find_best_f1_threshold(candidates.scores, is_matched, len(label_classes), MIN_SCORE_THRESHOLD)
    pooled_threshold = best_threshold or _DEFAULT_THRESHOLD
    thresholds = dict.fromkeys(classes, pooled_threshold)
    for class_index, name in enumerate(classes):
        defect_count = int(np.count_nonzero(label_classes == class_index))
        if defect_count >= _MIN_DEFECTS_FOR_CLASS_THRESHOLD:
            class_mask = candidates.classes == class_index
            class_threshold = find_best_f1_threshold(
                candidates.scores[class_mask], is_matched[class_mask], defect_count, MIN_SCORE_THRESHOLD
            )
            thresholds[name] = class_threshold or pooled_threshold
    return thresholds


def _compute_average_precision_metrics(
    curves: PrecisionCurves, ground_truth: Sequence[Boxes], classes: list[str]
) -> dict[str, Any]:
    defect_counts = np.bincount(Boxes.concatenate(list(ground_truth)).classes, minlength=len(classes))
    return {
        "images": len(ground_truth),
        "defects": int(defect_counts.sum()),
        "mAP50": curves.compute_ap50(),
        "mAP50-95": curves.compute_ap50_95(),
        "classes": {
            name: {
                "defects": int(defect_counts[class_index]),
                "AP50": curves.compute_ap50(class_index),
                "AP50-95": curves.compute_ap50_95(class_index),
            }
            for class_index, name in enumerate(classes)
        },
    }


def _compute_capture_scores(boxes: Boxes, labels: Boxes) -> Floats:
    """Return, for each label, the highest score among the boxes that overlap it, or 0."""
    box_indices, label_indices, ious = compute_pair_ious(boxes, labels)
    is_capture = ious >= _MIN_CAPTURE_IOU
    capture_scores = np.zeros(len(labels))
    np.maximum.at(capture_scores, label_indices[is_capture], boxes.scores[box_indices[is_capture]])
    return capture_scores


def _compute_false_review_score(boxes: Boxes, labels: Boxes, class_thresholds: Floats) -> float:
    """Return the highest score among the boxes that overlap no label.

    The result is 0 if one of them reaches its class threshold: that is a confident call, which causes no review.
    """
    false_positives = _select_false_positives(boxes, labels)
    if (false_positives.scores >= class_thresholds[false_positives.classes]).any():
        return 0.0
    return float(false_positives.scores.max(initial=0))


def _convert_defects_to_boxes(defects: list[Defect], class_indices: dict[str, int]) -> Boxes:
    boxes = Boxes.from_labels([defect.box for defect in defects], [class_indices[defect.label] for defect in defects])
    return replace(boxes, scores=np.array([defect.score for defect in defects]))
