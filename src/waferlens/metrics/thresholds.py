"""Selection of score thresholds on validation data. Thresholds are inclusive: score >= threshold is a defect."""

import math

import numpy as np

from waferlens.core.arrays import Bools, Floats, Ints


def find_best_f1_threshold(scores: Floats, is_true_positive: Bools, label_count: int, min_score: float) -> float | None:
    """Return the midpoint of the score gap that maximizes F1, or None if no threshold from `min_score` is usable.

    A threshold is usable if at least half of the candidates above it are true positives. For a weak model, F1 alone
    peaks where most of the confident calls are false.
    """
    candidate_count = np.count_nonzero(scores >= min_score)
    order = np.argsort(-scores, kind="stable")[:candidate_count]
    scores = scores[order]
    is_true_positive = is_true_positive[order]
    next_scores = np.append(scores[1:], min_score)
    true_counts = np.cumsum(is_true_positive)
    call_counts = np.arange(1, len(scores) + 1)
    f1 = np.where(2 * true_counts >= call_counts, 2 * true_counts / (call_counts + label_count), 0)
    f1[:-1][scores[:-1] == scores[1:]] = 0  # no threshold separates equal scores
    if not f1.any():
        return None
    best_index = len(f1) - 1 - int(np.argmax(f1[::-1]))  # ties go to the lower threshold, which misses fewer defects
    return float(scores[best_index] + next_scores[best_index]) / 2


def compute_capture_threshold(defect_scores: Floats, capture_rate: float) -> float:
    """Return the score that a new defect reaches with probability `capture_rate`.

    This is the conformal quantile: a new score falls below the k-th lowest of n with probability k / (n + 1).
    If there are too few scores for that quantile, the estimate is half of the lowest score.
    """
    if not len(defect_scores):
        return 0.0
    sorted_scores = np.sort(defect_scores)
    rank = math.floor((len(sorted_scores) + 1) * (1 - capture_rate) + 1e-9)
    if rank == 0:
        return float(sorted_scores[0] / 2)
    return float(sorted_scores[min(rank, len(sorted_scores)) - 1])


def compute_false_call_rank(clean_count: int, false_call_rate: float) -> int:
    """Return the largest k with k / (`clean_count` + 1) <= `false_call_rate`, but at least 1.

    That ratio is the probability that a new clean image scores above the k-th highest of `clean_count` scores.
    """
    return max(1, math.floor((clean_count + 1) * false_call_rate + 1e-9))


def compute_false_call_threshold(clean_scores: Floats, false_call_rate: float) -> float:
    """Return the lowest threshold that a new clean image reaches with a probability of at most `false_call_rate`.

    If there are too few scores for that rate, the threshold is just above the highest score.
    """
    rank = compute_false_call_rank(len(clean_scores), false_call_rate)
    if rank > len(clean_scores):
        return 0.0
    return float(np.sort(clean_scores)[-rank]) + 1e-4


def count_conformal_samples(error_rate: float) -> int:
    """Return the fewest independent held-out samples that give a conformal bound of `error_rate`."""
    return math.ceil(1 / error_rate - 1 - 1e-9)


def compute_pass_threshold(scores: Floats, groups: Ints, escape_rate: float) -> float:
    """Return the score below which an image of a new defect falls with a probability of at most `escape_rate`.

    `scores` are those of held-out defective images, and images of one defect share a value in `groups`. This is
    hierarchical conformal prediction: each defect has a total weight of 1, and so has the new one.
    """
    _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(group_sizes) < count_conformal_samples(escape_rate):
        lowest_scores = np.full(len(group_sizes), np.inf)
        np.minimum.at(lowest_scores, group_indices, scores)
        return _extrapolate_lower_tail(np.sort(lowest_scores), escape_rate)
    order = np.argsort(scores, kind="stable")
    cumulative_weights = np.cumsum(1 / group_sizes[group_indices[order]])
    allowed_weight = escape_rate * (len(group_sizes) + 1) - 1
    return float(scores[order[np.searchsorted(cumulative_weights, allowed_weight + 1e-9)]])


def _extrapolate_lower_tail(sorted_scores: Floats, rate: float) -> float:
    """Return a threshold below the lowest score, which alone would bound the rate at 1 / (count + 1).

    The result is exact if the lower half of the distribution is exponential, and conservative for a lighter tail.
    """
    from scipy.optimize import brentq

    ranks = np.arange(1, len(sorted_scores) // 2 + 1)
    if not len(ranks):
        return float(sorted_scores[0])
    # Under an exponential tail, these are independent exponential variables. A margin of `factor` times their sum
    # divides the rate of the lowest score by the product of 1 + factor * rank / (rank + 1).
    scaled_spacings = np.diff(sorted_scores[: len(ranks) + 1]) * ranks
    divisor = 1 / (len(sorted_scores) + 1) / rate
    factor = brentq(lambda value: np.log1p(value * ranks / (ranks + 1)).sum() - math.log(divisor), 0, 2 * divisor)
    return float(sorted_scores[0] - factor * scaled_spacings.sum())
