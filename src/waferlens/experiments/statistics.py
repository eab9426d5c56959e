"""Test whether the differences between study variants exceed the variation between seeds."""

from typing import Any

import numpy as np

from waferlens.experiments.plan import BASE_VARIANT
from waferlens.tasks.base import HeadlineMetrics


def compare_variants(metrics_by_variant: dict[str, list[HeadlineMetrics]]) -> dict[str, dict[str, dict[str, Any]]]:
    """Return, by variant and metric: mean, standard deviation, difference from the base and its significance.

    The test is a two-sided t-test at 5%. A few seeds estimate one variant's variance poorly, so the variance is pooled
    over all variants.
    """
    from scipy.special import stdtrit

    table: dict[str, dict[str, dict[str, Any]]] = {variant: {} for variant in metrics_by_variant}
    metric_names = dict.fromkeys(name for runs in metrics_by_variant.values() for run in runs for name in run)
    for metric_name in metric_names:
        values_by_variant = {}
        for variant, runs in metrics_by_variant.items():
            values = np.array([run[metric_name] for run in runs if run.get(metric_name) is not None])
            if len(values):
                values_by_variant[variant] = values
        degrees_of_freedom = sum(len(values) - 1 for values in values_by_variant.values())
        sum_of_squares = sum(len(values) * values.var() for values in values_by_variant.values())
        pooled_variance = sum_of_squares / max(1, degrees_of_freedom)
        for variant, values in values_by_variant.items():
            base_values = values_by_variant.get(BASE_VARIANT, values)
            difference = float(values.mean() - base_values.mean())
            standard_error = np.sqrt(pooled_variance * (1 / len(values) + 1 / len(base_values)))
            critical_difference = stdtrit(degrees_of_freedom, 0.975) * standard_error if degrees_of_freedom else np.inf
            table[variant][metric_name] = {
                "mean": float(values.mean()),
                "spread": float(values.std(ddof=1)) if len(values) > 1 else None,
                "change": difference,
                "beyond_noise": bool(abs(difference) > critical_difference + 1e-9),
            }
    return table
