import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score

from waferlens.metrics.ranking import compute_ranking_metrics, count_by_score


@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), min_size=1, max_size=40))
def test_ranking_metrics_match_scikit_learn_with_ties(cases):
    scores, is_defective = (np.array(column) for column in zip(*cases, strict=True))
    metrics = compute_ranking_metrics(count_by_score(scores / 10, is_defective))
    if is_defective.all() or not is_defective.any():
        assert metrics == {"AUROC": None, "AP": None}
    else:
        expected = {"AUROC": roc_auc_score(is_defective, scores), "AP": average_precision_score(is_defective, scores)}
        assert metrics == pytest.approx(expected)
