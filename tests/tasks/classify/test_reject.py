"""Calibration and the thresholds of the reject option."""

import numpy as np
import pytest

from waferlens.datasets.class_names import CLEAN_NAMES
from waferlens.metrics.calibration import find_confidence_threshold, fit_head_weights, softmax
from waferlens.tasks.classify.postprocess.held_out import HeldOutPredictions
from waferlens.tasks.classify.postprocess.reject_option import choose_thresholds, create_clean_mask, predict_held_out

CLASSES = ["good", "a", "b"]
CLEAN_MASK = np.array([True, False, False])
OVERCONFIDENCE_FACTOR = 3.0


def simulate_predictions(seed, image_count, separation=2.5):
    """Simulate a classifier whose logits are `OVERCONFIDENCE_FACTOR` times the calibrated ones."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=image_count)
    features = separation * np.eye(3)[labels] + rng.normal(size=(image_count, 3))
    return HeldOutPredictions(
        truth=labels,
        logits=(OVERCONFIDENCE_FACTOR * separation * features)[:, None].astype(np.float32),
        embeddings=np.stack([features, features], 1),
        groups=np.arange(image_count),
        digests=np.arange(image_count, dtype=np.uint64),
        defect_groups=np.arange(image_count),
    )


def test_calibration_recovers_the_temperature_and_ignores_a_noise_head():
    held_out = simulate_predictions(0, 4000)
    noise = np.random.default_rng(1).normal(size=held_out.logits.shape)
    head_weights = fit_head_weights(np.hstack([held_out.logits, noise]), held_out.truth)
    assert head_weights == pytest.approx([1 / 3, 0], abs=0.06)


def test_calibration_limits_confidence_for_few_error_free_images():
    held_out = simulate_predictions(0, 18, separation=20)
    head_weights = fit_head_weights(held_out.logits, held_out.truth)
    assert softmax(head_weights[0] * held_out.logits[:, 0]).max() < 0.97


@pytest.mark.parametrize("error_rate", [0.02, 0.05, 0.15])
@pytest.mark.parametrize("image_count", [45, 400])
def test_configured_rates_hold_on_new_images(error_rate, image_count):
    test_set = simulate_predictions(99, 1500, separation=2)
    error_rates = []
    escape_rates = []
    automation_rates = []
    for seed in range(8):
        held_out = simulate_predictions(seed, image_count, separation=2)
        thresholds = choose_thresholds(held_out, CLASSES, CLEAN_MASK, error_rate, 0.01, 0.03)
        thresholds = thresholds.model_copy(update={"unknown": (99, 99)})  # turns novelty detection off
        probabilities, decisions = predict_held_out(test_set, CLEAN_MASK, thresholds)
        is_automated = decisions != "unsure"
        is_misclassified = probabilities.argmax(axis=1) != test_set.truth
        error_rates.append((is_misclassified & is_automated).sum() / max(1, is_automated.sum()))
        escape_rates.append((decisions[test_set.truth > 0] == "pass").mean())
        automation_rates.append(is_automated.mean())
    assert sorted(error_rates)[-2] <= error_rate
    assert np.mean(escape_rates) <= 0.01
    assert np.mean(automation_rates) > 0.15


def test_confidence_threshold_exceeds_confident_errors():
    confidences = np.array([0.999, 0.99, 0.98, 0.97])
    is_error = np.array([False, True, True, False])
    assert 0.99 < find_confidence_threshold(confidences, is_error, 0.05) <= 0.999
    assert find_confidence_threshold(confidences, np.ones(4, bool), 0.05) > 0.999


def test_clean_names_match_in_any_case():
    clean_mask = create_clean_mask(["OK", "Good ", "NORMAL", "okayish", "not good"], CLEAN_NAMES)
    assert clean_mask.tolist() == [True, True, True, False, False]


def test_predictions_survive_serialization_and_an_image_is_not_its_own_neighbor():
    original = simulate_predictions(0, 3)
    restored = HeldOutPredictions.from_bytes(original.to_bytes())
    assert restored.truth.tolist() == original.truth.tolist()
    assert (restored.compute_leave_group_out_distances(restored.truth) > 0.01).all()
