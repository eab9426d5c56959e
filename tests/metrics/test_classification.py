import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import accuracy_score, confusion_matrix, precision_recall_fscore_support

from waferlens.metrics.classification import compute_class_metrics, compute_confusion_matrix, count_required_samples
from waferlens.metrics.verdicts import compute_bounded_rate, compute_defect_escapes, format_rate


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=40))
def test_class_metrics_match_scikit_learn(pairs):
    labels, predictions = np.array(pairs).T
    metrics = compute_class_metrics(compute_confusion_matrix(labels, predictions, 5), list("abcde"))
    assert metrics["accuracy"] == pytest.approx(accuracy_score(labels, predictions))
    assert metrics["confusion"] == confusion_matrix(labels, predictions, labels=range(5)).tolist()
    for average in ("macro", "weighted"):
        expected = precision_recall_fscore_support(labels, predictions, average=average, zero_division=0)[:3]
        assert list(metrics[average].values()) == pytest.approx(expected)
    expected_by_class = precision_recall_fscore_support(
        labels, predictions, labels=range(5), average=None, zero_division=np.nan
    )[:3]
    actual_by_class = [[row[name] for row in metrics["classes"].values()] for name in ("precision", "recall", "F1")]
    np.testing.assert_allclose(np.array(actual_by_class, float), expected_by_class)


@pytest.mark.parametrize(("count", "total"), [(0, 1), (0, 59), (3, 40), (17, 17), (250, 10_000)])
def test_rate_bounds_are_one_sided_clopper_pearson_bounds(count, total):
    lower_bound = binomtest(count, total, alternative="greater").proportion_ci().low
    upper_bound = binomtest(count, total, alternative="less").proportion_ci().high
    assert compute_bounded_rate(count, total)["bounds"] == pytest.approx([lower_bound, upper_bound])


def test_one_percent_needs_299_samples():
    assert format_rate(compute_bounded_rate(0, 99)) == "0 of 99, 0.0% (at most 3.0% with 95% confidence)"
    assert count_required_samples(0.01) == 299
    assert compute_bounded_rate(0, 299)["bounds"][1] <= 0.01 < compute_bounded_rate(0, 298)["bounds"][1]


def test_escapes_count_each_defect_once():
    escapes = compute_defect_escapes([0, 0, 0, 1, None], ["pass", "pass", "defect", "review", "pass"])
    assert (escapes["count"], escapes["of"]) == (1, 2)


def test_rate_is_undefined_without_samples():
    assert compute_bounded_rate(0, 0) == {"count": 0, "of": 0, "rate": None, "bounds": [0, 1]}
