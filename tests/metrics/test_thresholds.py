import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from waferlens.metrics.thresholds import (
    compute_capture_threshold,
    compute_false_call_threshold,
    compute_pass_threshold,
    find_best_f1_threshold,
)


@given(st.integers(0, 10**6))
def test_best_f1_threshold_maximizes_f1(seed):
    rng = np.random.default_rng(seed)
    scores = rng.uniform(0.2, 1, 30).round(1)
    is_true_positive = rng.random(30) < scores

    def compute_f1(threshold):
        return 2 * is_true_positive[scores >= threshold].sum() / ((scores >= threshold).sum() + 35)

    best_threshold = find_best_f1_threshold(scores, is_true_positive, 35, 0.1)
    usable_thresholds = [score for score in scores if is_true_positive[scores >= score].mean() >= 0.5]
    assert compute_f1(best_threshold) == pytest.approx(max(map(compute_f1, usable_thresholds)))


def test_best_f1_threshold_makes_at_least_half_of_the_calls_right():
    scores = np.linspace(0.9, 0.2, 20)
    is_true_positive = np.isin(np.arange(20), [0, 9, 14, 17, 18, 19])
    assert find_best_f1_threshold(scores, is_true_positive, 6, 0.1) > scores[1]
    assert find_best_f1_threshold(scores[1:], is_true_positive[1:], 6, 0.1) is None


def test_best_f1_threshold_is_midpoint_of_score_gap():
    assert find_best_f1_threshold(np.array([0.9, 0.8, 0.2]), np.array([True, True, False]), 2, 0.1) == 0.5
    assert find_best_f1_threshold(np.array([0.9]), np.array([False]), 2, 0.1) is None


def test_capture_threshold_achieves_capture_rate():
    rng = np.random.default_rng(0)
    capture_rates = [1 - compute_capture_threshold(rng.random(149), 0.98) for _ in range(2000)]
    assert np.mean(capture_rates) == pytest.approx(0.98, abs=0.002)
    assert compute_capture_threshold(np.array([0.9, 0.6, 0.7]), 0.98) == 0.3


@pytest.mark.parametrize("expected_rate", [0.1, 0.5, 1])
def test_false_call_threshold_achieves_false_call_rate(expected_rate):
    rng = np.random.default_rng(0)
    false_call_rates = [1 - compute_false_call_threshold(rng.random(29), expected_rate) for _ in range(2000)]
    assert np.mean(false_call_rates) == pytest.approx(expected_rate, abs=0.006)


def measure_escape_rate(sample_scores, defect_count, shot_count, escape_rate):
    """Return the mean share of new images below the threshold. `sample_scores(rng, count)` draws one per defect."""
    rng = np.random.default_rng(0)
    new_scores = np.sort(sample_scores(rng, 100_000))
    groups = np.repeat(np.arange(defect_count), shot_count)
    thresholds = [
        compute_pass_threshold(sample_scores(rng, defect_count)[groups], groups, escape_rate) for _ in range(1500)
    ]
    return np.searchsorted(new_scores, thresholds).mean() / len(new_scores)


@pytest.mark.parametrize(("defect_count", "expected"), [(19, 1 / 20), (30, 1 / 31), (39, 2 / 40), (99, 5 / 100)])
@pytest.mark.parametrize("shot_count", [1, 6])
def test_pass_threshold_is_conformal_in_distinct_defects(defect_count, shot_count, expected):
    rate = measure_escape_rate(lambda rng, count: rng.standard_cauchy(count), defect_count, shot_count, 0.05)
    assert rate == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("defect_count", [4, 9, 15])
def test_extrapolated_pass_threshold_is_exact_for_an_exponential_tail_and_safe_for_a_normal_one(defect_count):
    exponential_rate = measure_escape_rate(lambda rng, count: -rng.exponential(size=count), defect_count, 2, 0.05)
    assert exponential_rate == pytest.approx(0.05, rel=0.15)
    assert measure_escape_rate(lambda rng, count: rng.normal(size=count), defect_count, 2, 0.05) < 0.05
