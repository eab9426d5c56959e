"""Build the hyperparameter search space of `tune`."""

from collections.abc import Mapping
from typing import Any

from optuna import distributions

from waferlens.core.errors import UsageError
from waferlens.experiments.plan import flatten_settings, merge_settings
from waferlens.tasks.registry import get_task_spec

type SearchSpace = dict[str, distributions.BaseDistribution]
type _Range = list[Any] | tuple[float, float]  # a list of choices, or (low, high)

_DEFAULT_RANGES: dict[str, _Range] = {
    "augment.zoom": (0.0, 0.5),
    "augment.brightness": (0.0, 0.4),
    "augment.noise": (0.0, 0.3),
    "augment.rotation": [0, 10, 45],
    "augment.paste": (0.0, 1.0),
    "augment.mosaic": [0, 0.5],
    "loss": ["both", "dice"],
    "object_gain": (0.2, 2.0),
    "class_gain": (0.1, 1.0),
    "memory_size": (1024, 16_384),
    "latent_size": (16, 512),
}
_LEARNING_RATE_FACTOR = 3.0  # the default range is from rate / factor to rate * factor


def create_search_space(
    task: str, fixed_settings: Mapping[str, Any], requested_ranges: Mapping[str, Any] | None
) -> tuple[SearchSpace, dict[str, Any]]:
    """Return the search space, and the default values that are inside it.

    Without `requested_ranges`, the space has each default range that applies to `task` and is not in `fixed_settings`.
    """
    settings_type = get_task_spec(task).settings_type
    defaults = dict(flatten_settings(settings_type.parse(fixed_settings).model_dump()))

    def find_range_error(name: str, value_range: _Range) -> UsageError | None:
        try:
            for value in value_range:
                settings_type.parse(merge_settings(fixed_settings, {name: value}))
        except UsageError as error:
            return error
        return None

    if requested_ranges is None:
        learning_rate = defaults["learning_rate"]
        learning_rate_range = (learning_rate / _LEARNING_RATE_FACTOR, learning_rate * _LEARNING_RATE_FACTOR)
        candidate_ranges = _DEFAULT_RANGES | {"learning_rate": learning_rate_range}
        fixed_names = {name for name, _ in flatten_settings(fixed_settings)}
        ranges = {
            name: value_range
            for name, value_range in candidate_ranges.items()
            if name not in fixed_names and not find_range_error(name, value_range)
        }
    else:
        ranges = _parse_ranges(requested_ranges)
        for name, value_range in ranges.items():
            if error := find_range_error(name, value_range):
                raise UsageError(f"search.{name}: {error}")
    if not ranges:
        raise UsageError("No setting is left to search. Fix fewer settings, or list ranges in the table `search`.")
    space = {name: _create_distribution(value_range) for name, value_range in ranges.items()}
    defaults_in_space = {
        name: defaults[name] for name, value_range in ranges.items() if _contains_value(value_range, defaults.get(name))
    }
    return space, defaults_in_space


def _parse_ranges(table: Mapping[str, Any], prefix: str = "") -> dict[str, _Range]:
    ranges: dict[str, _Range] = {}
    for name, value in table.items():
        if isinstance(value, Mapping) and value.keys().isdisjoint({"low", "high"}):
            ranges |= _parse_ranges(value, f"{prefix}{name}.")
        elif isinstance(value, list) and value:
            ranges[prefix + name] = value
        elif isinstance(value, Mapping) and _is_valid_interval(value):
            ranges[prefix + name] = value["low"], value["high"]
        else:
            raise UsageError(
                f"search.{prefix}{name} is {value!r}, but must be a list of values "
                "or a range such as { low = 0, high = 1.0 }."
            )
    return ranges


def _is_valid_interval(bounds: Mapping[str, Any]) -> bool:
    return (
        bounds.keys() == {"low", "high"}
        and all(isinstance(bound, int | float) for bound in bounds.values())
        and bounds["low"] < bounds["high"]
    )


def _contains_value(value_range: _Range, value: Any) -> bool:
    if isinstance(value_range, list):
        return value in value_range
    low, high = value_range
    return value is not None and low <= value <= high


def _create_distribution(value_range: _Range) -> distributions.BaseDistribution:
    if isinstance(value_range, list):
        return distributions.CategoricalDistribution(value_range)
    low, high = value_range
    if isinstance(low, int) and isinstance(high, int):
        return distributions.IntDistribution(low, high, log=low > 0)
    return distributions.FloatDistribution(low, high, log=low > 0)
