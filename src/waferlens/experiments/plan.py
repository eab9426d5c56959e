"""Parse a study file: the base training settings, and the variants that change them."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

from waferlens.core.errors import UsageError
from waferlens.core.settings import Settings, to_list
from waferlens.formats.config import load_settings
from waferlens.tasks.registry import get_task_spec

BASE_VARIANT = "default"


class StudyPlan(Settings):
    task: str = "detect"
    data: str | None = None
    references: str | None = None
    seeds: list[int] = Field(default=[0, 1, 2], min_length=1)
    base: dict[str, Any] = Field(default={})
    vary: dict[str, Any] = Field(default={})
    variants: dict[str, dict[str, Any]] = Field(default={})

    @classmethod
    def from_file(cls, path: Path) -> StudyPlan:
        return cls.parse(load_settings(path, {}))

    def build_variant_settings(self) -> dict[str, dict[str, Any]]:
        """Return the settings of each variant. All are validated now, so that a typo cannot fail hours later."""
        overrides_by_variant: dict[str, dict[str, Any]] = {BASE_VARIANT: {}}
        for setting_name, values in flatten_settings(self.vary):
            for value in to_list(values):
                value_text = str(value).lower() if isinstance(value, bool) else str(value)
                overrides_by_variant[f"{setting_name} = {value_text}"] = {setting_name: value}
        for variant, overrides in self.variants.items():
            if variant in overrides_by_variant:
                raise UsageError(f"Two variants are named '{variant}'. Rename the one under [variants].")
            overrides_by_variant[variant] = dict(flatten_settings(overrides))
        settings_by_variant = {}
        for variant, overrides in overrides_by_variant.items():
            settings = merge_settings(self.base, overrides)
            if "seed" in settings:
                raise UsageError(f"In the variant '{variant}': seed cannot be set here. Use the list `seeds` instead.")
            try:
                get_task_spec(self.task).settings_type.parse(settings)
            except UsageError as error:
                raise UsageError(f"In the variant '{variant}': {error}") from None
            settings_by_variant[variant] = settings
        return settings_by_variant


def flatten_settings(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the values of nested tables with dotted names such as `augment.zoom`."""
    for name, value in table.items():
        if isinstance(value, Mapping):
            yield from flatten_settings(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def unflatten_settings(flat_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Convert dotted names such as `augment.zoom` to tables, one level deep."""
    settings: dict[str, Any] = {}
    for name, value in flat_settings.items():
        table_name, separator, key = name.partition(".")
        if not separator:
            settings[name] = value
            continue
        table = settings.get(table_name)
        settings[table_name] = {**table, key: value} if isinstance(table, dict) else {key: value}
    return settings


def merge_settings(settings: Mapping[str, Any], flat_overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the nested `settings` with `flat_overrides`, which has dotted names, applied."""
    return unflatten_settings({**dict(flatten_settings(settings)), **flat_overrides})
