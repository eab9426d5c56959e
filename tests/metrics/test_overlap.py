import numpy as np
import pytest
from sklearn.metrics import f1_score, jaccard_score

from waferlens.metrics.overlap import MaskOverlap, compute_overlap_metrics


def test_overlap_metrics_match_scikit_learn():
    predictions, labels = np.random.default_rng(0).random((2, 5, 20, 20)) < 0.3
    labels[0] = False
    metrics = compute_overlap_metrics(list(map(MaskOverlap.from_masks, predictions, labels, strict=True)))
    for name, compute_score in (("IoU", jaccard_score), ("Dice", f1_score)):
        image_scores = [compute_score(labels[index].ravel(), predictions[index].ravel()) for index in range(1, 5)]
        expected = {"pooled": compute_score(labels.ravel(), predictions.ravel()), "per_image": np.mean(image_scores)}
        assert metrics[name] == pytest.approx(expected)


def test_defect_is_detected_from_tenth_of_its_pixels():
    label_mask, predicted_mask = np.zeros((2, 5, 20), np.uint8)
    label_mask[[0, 2, 4]] = 1
    predicted_mask[0, :2] = 7
    predicted_mask[2, :1] = 7
    overlap = MaskOverlap.from_masks(predicted_mask, label_mask)
    assert overlap.defect_count == 3
    assert overlap.detected_count == 1


def test_iou_is_undefined_with_only_clean_images():
    overlap = MaskOverlap.from_masks(np.zeros((4, 4)), np.zeros((4, 4)))
    assert compute_overlap_metrics([overlap])["IoU"] == {"pooled": None, "per_image": None}
