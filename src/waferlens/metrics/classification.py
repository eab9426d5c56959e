"""Classification metrics, and confidence bounds for a rate."""

import math
from typing import Any

import numpy as np

from waferlens.core.arrays import Array, Floats, Ints

_CONFIDENCE_LEVEL = 0.95
_METRIC_NAMES = ("precision", "recall", "F1")


def compute_confusion_matrix(true_classes: Ints, predicted_classes: Ints, class_count: int) -> Ints:
    """Return one row per true class and one column per predicted class."""
    counts = np.bincount(true_classes * class_count + predicted_classes, minlength=class_count**2)
    return counts.reshape(class_count, class_count)


def compute_class_metrics(confusion: Ints, class_names: list[str]) -> dict[str, Any]:
    """Averages include each class that is labelled or predicted, and count an undefined metric as 0."""
    correct_counts = np.diag(confusion)
    true_counts = confusion.sum(axis=1)
    predicted_counts = confusion.sum(axis=0)
    # (metrics, classes), in the order of _METRIC_NAMES
    numerators = np.stack([correct_counts, correct_counts, 2 * correct_counts])
    denominators = np.stack([predicted_counts, true_counts, predicted_counts + true_counts])
    metrics = numerators / np.maximum(denominators, 1)

    def average_metrics(weights: Array) -> dict[str, float | None]:
        if not weights.any():
            return dict.fromkeys(_METRIC_NAMES)
        means = metrics @ weights / weights.sum()
        return {name: float(mean) for name, mean in zip(_METRIC_NAMES, means, strict=True)}

    metrics_by_class = {}
    for column, class_name in enumerate(class_names):
        class_metrics: dict[str, float | None] = {"images": int(true_counts[column])}
        for row, metric_name in enumerate(_METRIC_NAMES):
            class_metrics[metric_name] = float(metrics[row, column]) if denominators[row, column] else None
        metrics_by_class[class_name] = class_metrics

    return {
        "accuracy": float(correct_counts.sum() / true_counts.sum()) if true_counts.any() else None,
        "macro": average_metrics((true_counts + predicted_counts > 0).astype(float)),
        "weighted": average_metrics(true_counts),
        "classes": metrics_by_class,
        "confusion": confusion.tolist(),
    }


def compute_rate_upper_bound(count: Array | int, total: Array | int) -> Floats:
    """Return the one-sided 95% Clopper-Pearson upper bound of a rate, from `count` events in `total` samples."""
    from scipy.special import betaincinv

    remainder = np.subtract(total, count)
    return np.where(remainder > 0, betaincinv(np.add(count, 1), np.maximum(remainder, 1), _CONFIDENCE_LEVEL), 1.0)


def count_required_samples(rate: float) -> int:
    """Return the fewest samples without an event whose upper bound is at most `rate`: 299 for 1%."""
    return math.ceil(math.log(1 - _CONFIDENCE_LEVEL) / math.log(1 - rate))
