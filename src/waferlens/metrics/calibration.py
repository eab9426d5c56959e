"""Probability calibration of a classifier, and confidence thresholds that limit its error rate."""

import numpy as np

from waferlens.core.arrays import Bools, Floats, Ints
from waferlens.metrics.classification import compute_rate_upper_bound

_EQUAL_WEIGHT_PRIOR = 20  # strength in images: with few images, all heads get similar weights


def softmax(logits: Floats) -> Floats:
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True), dtype=np.float64)
    return np.asarray(exponentials / exponentials.sum(axis=-1, keepdims=True))


def fit_head_weights(logits: Floats, true_classes: Ints) -> list[float]:
    """Fit temperature scaling jointly for several heads. `logits` is (images, heads, classes)."""
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    image_count, head_count, class_count = logits.shape
    # Platt's soft targets: n images without an error support odds of at most n + 1 to 1.
    targets = np.full((image_count, class_count), 1 / (image_count + 2) / (class_count - 1))
    targets[np.arange(image_count), true_classes] = (image_count + 1) / (image_count + 2)

    def compute_loss_and_gradient(weights: Floats) -> tuple[float, Floats]:
        log_probabilities = log_softmax(weights @ logits, axis=1)
        deviations = weights - weights.mean()
        penalty = _EQUAL_WEIGHT_PRIOR * deviations @ deviations / 2
        loss = penalty - (targets * log_probabilities).sum()
        residuals = np.exp(log_probabilities) - targets
        gradient = np.einsum("nc,nhc->h", residuals, logits) + _EQUAL_WEIGHT_PRIOR * deviations
        return float(loss), gradient

    initial_weights = np.full(head_count, 1 / head_count)
    solution = minimize(compute_loss_and_gradient, initial_weights, jac=True, bounds=[(1e-3, 20)] * head_count)
    return [round(float(weight), 5) for weight in solution.x]


def compute_error_curve(confidences: Floats, is_error: Bools) -> tuple[Floats, Ints, Ints]:
    """Return the distinct thresholds in descending order, and the accepted count and error count at each."""
    order = np.argsort(-confidences, kind="stable")
    sorted_confidences = confidences[order]
    cumulative_errors = np.cumsum(is_error[order].astype(np.int64))
    last_tie_indices = np.flatnonzero(np.diff(sorted_confidences, append=-np.inf))
    return sorted_confidences[last_tie_indices], last_tie_indices + 1, cumulative_errors[last_tie_indices]


def find_confidence_threshold(confidences: Floats, is_error: Bools, max_error_rate: float) -> float:
    """Return the lowest threshold at which the accepted predictions have an error rate of at most `max_error_rate`.

    A threshold qualifies if the upper bound of its error rate is low enough, as in selection with guaranteed risk.
    With few images, none qualifies. The fallback is Chow's rule, a confidence of at least 1 - `max_error_rate`,
    raised until the observed error rate meets the limit.
    """
    thresholds, accepted_counts, error_counts = compute_error_curve(confidences, is_error)
    is_bounded = is_error_rate_bounded(error_counts, accepted_counts, max_error_rate)
    guaranteed_threshold = float(thresholds[is_bounded].min(initial=np.inf))
    empirical_threshold = find_empirical_threshold(confidences, is_error, max_error_rate, 1 - max_error_rate)
    return min(guaranteed_threshold, empirical_threshold)


def find_empirical_threshold(
    confidences: Floats, is_error: Bools, max_error_rate: float, min_threshold: float
) -> float:
    """Return the lowest threshold >= `min_threshold` whose observed error rate is at most `max_error_rate`."""
    is_candidate = confidences >= min_threshold
    thresholds, accepted_counts, error_counts = compute_error_curve(confidences[is_candidate], is_error[is_candidate])
    valid_indices = np.flatnonzero(error_counts <= max_error_rate * accepted_counts)
    first_rejected_index = valid_indices[-1] + 1 if len(valid_indices) else 0
    if first_rejected_index == len(thresholds):
        return min_threshold
    return float(np.nextafter(thresholds[first_rejected_index], np.inf))


def is_error_rate_bounded(error_count: Ints | int, accepted_count: Ints | int, max_error_rate: float) -> Bools:
    return compute_rate_upper_bound(error_count, accepted_count) <= max_error_rate
