import numpy as np
import pytest
from ensemble_boxes import nms, weighted_boxes_fusion
from hypothesis import given
from hypothesis import strategies as st

from waferlens.core.boxes import Boxes
from waferlens.imaging.fusion import BOX_COMBINERS, combine_with_nms, fuse_boxes


def create_predictions(seed, model_count=3):
    """Each model detects most of the same defects, with noise. No two defects of one class coincide."""
    rng = np.random.default_rng(seed)
    centers = (np.indices((5, 5)).reshape(2, -1).T + 1.5) / 8 + rng.normal(0, 0.004, (25, 2))
    corners = np.hstack([centers - 0.08, centers + 0.08])
    classes = rng.integers(3, size=25)
    boxes_by_model = []
    for _ in range(model_count):
        boxes = Boxes(corners + rng.normal(0, 0.01, (25, 4)), classes, rng.random(25))
        boxes_by_model.append(boxes[rng.random(25) < 0.8])
    return boxes_by_model


def to_oracle_arguments(boxes_by_model):
    return [[getattr(boxes, name).tolist() for boxes in boxes_by_model] for name in ("corners", "scores", "classes")]


def to_sorted_rows(boxes):
    return np.column_stack([boxes.scores, boxes.classes, boxes.corners])[np.argsort(boxes.scores)]


def assert_boxes_close(actual, expected, atol=0):
    np.testing.assert_allclose(to_sorted_rows(actual), to_sorted_rows(expected), atol=atol)


@given(st.integers(0, 10**6), st.sampled_from([[1, 1, 1], [2, 1, 0.5]]), st.sampled_from([0.55, 0.7]))
def test_fusion_matches_ensemble_boxes(seed, weights, threshold):
    predictions = create_predictions(seed)
    corners, scores, classes = weighted_boxes_fusion(*to_oracle_arguments(predictions), weights, iou_thr=threshold)
    assert_boxes_close(fuse_boxes(predictions, weights, threshold), Boxes(corners, classes, scores), atol=1e-5)


@given(st.integers(0, 10**6), st.sampled_from([0.1, 0.5, 0.7]))
def test_nms_matches_ensemble_boxes(seed, threshold):
    predictions = create_predictions(seed)
    corners, scores, classes = nms(*to_oracle_arguments(predictions), iou_thr=threshold)
    assert_boxes_close(combine_with_nms(predictions, [1, 1, 1], threshold), Boxes(corners, classes, scores), atol=1e-5)


@pytest.mark.parametrize("combine_boxes", BOX_COMBINERS.values())
def test_weights_are_relative_and_zero_weight_excludes_model(combine_boxes):
    first, second = create_predictions(0, model_count=2)
    combined = combine_boxes([first, second], [2, 1], 0.5)
    assert_boxes_close(combined, combine_boxes([first, second], [200, 100], 0.5))
    assert_boxes_close(combine_boxes([first, second], [1, 0], 0.5), combine_boxes([first], [1], 0.5))
    assert combined.scores.max() <= 1
    assert len(combine_boxes([first[:0], second[:0]], [1, 1], 0.5)) == 0


def test_fusion_counts_each_model_once_per_cluster():
    duplicates = Boxes(np.array([[0, 0, 10, 10], [0, 0, 10, 12.0]]), np.zeros(2, int), np.array([0.9, 0.9]))
    fused = fuse_boxes([duplicates, duplicates[:0]], [1, 1], 0.5)
    assert fused.scores.tolist() == [0.45]
    assert fused.corners.tolist() == [[0, 0, 10, 11]]
