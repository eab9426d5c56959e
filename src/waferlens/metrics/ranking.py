"""AUROC and average precision, computed from score histograms."""

import numpy as np

from waferlens.core.arrays import Bools, Floats, Ints


def count_by_score(scores: Floats, is_defective: Bools) -> Ints:
    """Return the counts of clean (row 0) and defective (row 1) samples for each distinct score, in ascending order."""
    distinct_scores, score_indices = np.unique(scores, return_inverse=True)
    clean_counts = np.bincount(score_indices[~is_defective], minlength=len(distinct_scores))
    defective_counts = np.bincount(score_indices[is_defective], minlength=len(distinct_scores))
    return np.stack([clean_counts, defective_counts])


def compute_ranking_metrics(counts: Ints) -> dict[str, float | None]:
    """`counts` is as from `count_by_score`. Both metrics are None unless there are clean and defective samples."""
    clean_counts, defective_counts = counts[:, ::-1].astype(float)
    clean_total = clean_counts.sum()
    defective_total = defective_counts.sum()
    if not clean_total or not defective_total:
        return {"AUROC": None, "AP": None}
    true_positives = np.cumsum(defective_counts)
    false_positives = np.cumsum(clean_counts)
    ordered_pair_count = (clean_counts * (true_positives - defective_counts / 2)).sum()  # a tie counts as half
    precision_sum = (defective_counts * true_positives / np.maximum(true_positives + false_positives, 1)).sum()
    return {
        "AUROC": float(ordered_pair_count / (clean_total * defective_total)),
        "AP": float(precision_sum / defective_total),
    }
