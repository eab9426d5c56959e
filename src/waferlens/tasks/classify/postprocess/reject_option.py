"""The reject option: thresholds that decide which predictions are automated and which go to review."""

import math
from typing import Final, Literal

import numpy as np

from waferlens.core.arrays import Array, Bools, Floats
from waferlens.datasets.samples import get_class_key
from waferlens.inference.card import ClassThresholds
from waferlens.metrics.calibration import (
    find_confidence_threshold,
    find_empirical_threshold,
    fit_head_weights,
    is_error_rate_bounded,
    softmax,
)
from waferlens.metrics.thresholds import compute_false_call_threshold, compute_pass_threshold
from waferlens.tasks.classify.postprocess.held_out import HeldOutPredictions

type Decision = Literal["defect", "pass", "unsure", "unknown"]

DEFECT: Final = "defect"  # a defect class, with enough confidence
PASS: Final = "pass"  # a clean class, with enough confidence
UNSURE: Final = "unsure"  # the confidence is below its threshold
UNKNOWN: Final = "unknown"  # the image is unlike the training images
DECISIONS: tuple[Decision, ...] = (DEFECT, PASS, UNSURE, UNKNOWN)

_MIN_DEFECT_THRESHOLD = 0.5
_MIN_PASS_THRESHOLD = 0.9
_UNKNOWN_RATE_FRACTIONS = (2 / 3, 1 / 3)  # for the defect distance and for the scene distance
_MIN_UNKNOWN_DISTANCE = 0.3  # nearly identical images give no estimate of the spread


def create_clean_mask(classes: list[str], clean_classes: list[str] | tuple[str, ...]) -> Bools:
    clean_keys = {get_class_key(name) for name in clean_classes}
    return np.array([get_class_key(name) in clean_keys for name in classes])


def compute_calibrated_probabilities(logits: Floats, head_weights: list[float]) -> Floats:
    """Convert logits of shape ... x heads x classes to probabilities of shape ... x classes."""
    return softmax(np.einsum("h,...hc->...c", head_weights, logits))


def apply_thresholds(probabilities: Floats, distances: Floats, clean_mask: Bools, thresholds: ClassThresholds) -> Array:
    """Return one `Decision` for each image. `distances` is images x (defect, scene)."""
    is_predicted_clean = clean_mask[probabilities.argmax(axis=1)]
    min_confidences = np.where(is_predicted_clean, thresholds.passing, thresholds.defect)
    is_confident = probabilities.max(axis=1) >= min_confidences
    is_unknown = (distances > thresholds.unknown).any(axis=1)
    decisions = np.where(is_predicted_clean, PASS, DEFECT)
    decisions = np.where(is_confident, decisions, UNSURE)
    return np.where(is_unknown, UNKNOWN, decisions)


def predict_held_out(
    held_out: HeldOutPredictions, clean_mask: Bools, thresholds: ClassThresholds
) -> tuple[Floats, Array]:
    """Return the probabilities and the decisions of the held-out images."""
    probabilities = compute_calibrated_probabilities(held_out.logits, thresholds.head_weights)
    distances = held_out.compute_leave_group_out_distances(probabilities.argmax(axis=1))
    return probabilities, apply_thresholds(probabilities, distances, clean_mask, thresholds)


def choose_thresholds(
    held_out: HeldOutPredictions,
    classes: list[str],
    clean_mask: Bools,
    error_rate: float,
    escape_rate: float,
    unknown_rate: float,
) -> ClassThresholds:
    """Calibrate defect calls and passes separately, so that the rates hold at any fraction of clean images."""
    escape_rate = min(escape_rate, error_rate)
    head_weights = fit_head_weights(held_out.logits, held_out.truth)
    probabilities = compute_calibrated_probabilities(held_out.logits, head_weights)
    predicted_classes = probabilities.argmax(axis=1)
    confidences = probabilities.max(axis=1)
    is_misclassified = predicted_classes != held_out.truth
    is_defective = ~clean_mask[held_out.truth]

    distances = held_out.compute_leave_group_out_distances(predicted_classes)
    max_defect_distance, max_scene_distance = (
        max(compute_false_call_threshold(column, fraction * unknown_rate), _MIN_UNKNOWN_DISTANCE)
        for column, fraction in zip(distances.T, _UNKNOWN_RATE_FRACTIONS, strict=True)
    )
    is_known = (distances <= (max_defect_distance, max_scene_distance)).all(axis=1)
    defect_mask = is_known & ~clean_mask[predicted_classes]
    pass_mask = is_known & clean_mask[predicted_classes]

    defect_threshold = find_confidence_threshold(confidences[defect_mask], is_misclassified[defect_mask], error_rate)
    defect_threshold = max(defect_threshold, _MIN_DEFECT_THRESHOLD)

    pass_threshold = _MIN_PASS_THRESHOLD
    is_calibrating = is_defective & (held_out.defect_groups >= 0)
    defect_groups = held_out.defect_groups[is_calibrating]
    if clean_mask.any() and is_calibrating.any():
        clean_probabilities = probabilities[is_calibrating][:, clean_mask].max(axis=1).clip(1e-12, 1 - 1e-12)
        defect_logits = np.log(1 / clean_probabilities - 1)
        max_logit = compute_pass_threshold(defect_logits, defect_groups, escape_rate)
        pass_threshold = max(1 / (1 + math.exp(max_logit)) + 1e-9, pass_threshold)
    for is_error, max_rate in ((is_misclassified, error_rate), (is_defective, escape_rate)):
        pass_threshold = find_empirical_threshold(confidences[pass_mask], is_error[pass_mask], max_rate, pass_threshold)

    is_automated = (defect_mask & (confidences >= defect_threshold)) | (pass_mask & (confidences >= pass_threshold))
    error_count = int(is_misclassified[is_automated].sum())
    escape_count = len(set(defect_groups[(pass_mask & is_automated)[is_calibrating]]))
    defect_count = len(set(defect_groups))
    return ClassThresholds(
        clean=[name for name, is_clean in zip(classes, clean_mask, strict=True) if is_clean],
        head_weights=head_weights,
        defect=defect_threshold,
        passing=pass_threshold,
        unknown=(max_defect_distance, max_scene_distance),
        error_rate=error_rate,
        escape_rate=escape_rate,
        error_rate_is_estimate=not is_error_rate_bounded(error_count, int(is_automated.sum()), error_rate),
        escape_rate_is_estimate=bool(
            clean_mask.any() and not is_error_rate_bounded(escape_count, defect_count, escape_rate)
        ),
    )
