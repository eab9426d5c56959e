"""Threshold calibration, call metrics and the heatmap loss."""

import numpy as np
import pytest
import torch

from waferlens.core.boxes import Boxes
from waferlens.tasks.detect.loss.heatmap import compute_loss
from waferlens.tasks.detect.metrics import choose_thresholds, compute_call_metrics

BOX = [0.0, 0, 10, 10]
DISJOINT_BOX = [50.0, 50, 60, 60]
NO_BOXES = Boxes.from_labels([], [])


def create_prediction(score, class_index=0, box=BOX):
    return Boxes(np.array([box]), np.array([class_index]), np.array([score]))


def calibrate_thresholds(capture_rate=0.98, max_clean_review=1.0):
    """Use 99 common defects (4 with low scores), 3 rare ones, and 100 clean images with scores up to 0.5."""
    common_scores = [*np.linspace(0.15, 0.3, 4), *np.linspace(0.7, 0.9, 95)]
    predictions = [create_prediction(score) for score in common_scores]
    predictions += [create_prediction(0.95, class_index=1)] * 3
    predictions += [create_prediction(score) for score in np.linspace(0.104, 0.5, 100)]
    ground_truth = [Boxes.from_labels(BOX, [0])] * 99 + [Boxes.from_labels(BOX, [1])] * 3 + [NO_BOXES] * 100
    return choose_thresholds(predictions, ground_truth, ["common", "rare"], capture_rate, max_clean_review)


def test_defect_threshold_maximizes_f1_and_is_pooled_for_rare_classes():
    assert calibrate_thresholds().defect == {"common": 0.6, "rare": 0.6}


@pytest.mark.parametrize(("capture_rate", "expected_threshold"), [(0.98, 0.2), (0.96, 0.3), (0.5, 0.6)])
def test_review_threshold_meets_capture_rate(capture_rate, expected_threshold):
    assert calibrate_thresholds(capture_rate).review == expected_threshold


def test_review_threshold_respects_max_clean_review():
    assert calibrate_thresholds(max_clean_review=0.1).review == pytest.approx(0.464, abs=0.001)


def test_call_metrics_count_misses_false_calls_and_misclassifications():
    calls = [
        create_prediction(0.9, class_index=1),
        create_prediction(0.9, box=DISJOINT_BOX),
        create_prediction(0.9, box=[5.0, 0, 15, 10]),
        create_prediction(0.9),
    ]
    metrics = compute_call_metrics(calls, [Boxes.from_labels(BOX, [0])] * 3 + [NO_BOXES])
    assert (metrics["missed"], metrics["false_calls"], metrics["misclassified"]) == (2, 3, 1)
    assert (metrics["missed_per_image"], metrics["capture_rate"]) == (0.5, 2 / 3)


def test_loss_on_clean_crops_is_finite_and_penalizes_false_positives():
    zeros = torch.zeros(2, 4, 4)
    targets = [torch.zeros(2, dtype=torch.long), zeros, zeros.long(), torch.ones(2, 4, 4, 4), torch.ones(2, 4, 4)]
    low_score_loss, _ = compute_loss(torch.full((2, 6, 4, 4), -6.0), targets, 1, 32)
    high_score_loss, _ = compute_loss(torch.full((2, 6, 4, 4), 3.0), targets, 1, 32)
    assert 0 <= low_score_loss < 0.01 < high_score_loss < float("inf")
