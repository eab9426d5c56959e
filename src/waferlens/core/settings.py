"""Base classes and validators for settings, and the settings that several packages share."""

import math
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from waferlens.core.errors import UsageError, format_unknown_name

Precision = Literal["int8", "bf16", "f32"]
Device = Literal["auto", "cpu", "cuda"]

# In a settings file, these paths are relative to the directory of that file.
PATH_SETTINGS = ("images", "previous", "signature", "leads")

_NM_PER_UNIT = {"pm": 1e-3, "nm": 1.0, "um": 1e3, "μm": 1e3, "micron": 1e3, "microns": 1e3, "mm": 1e6, "m": 1e9}
_LENGTH_PATTERN = re.compile(r"\s*(?P<number>\d*\.?\d+(?:e[-+]?\d+)?)\s*(?P<unit>\S+)\s*")
_DECIMAL_COMMA_PATTERN = re.compile(r"(?<=^0),|,(?!\d{3}\D)")  # excludes "1,000", which could mean 1 or 1000


def parse_length_nm(length: str) -> float:
    """Convert text such as `12nm` or `0.5 µm` to nanometers."""
    text = unicodedata.normalize("NFKC", length).lower()
    text = _DECIMAL_COMMA_PATTERN.sub(".", text)
    match = _LENGTH_PATTERN.fullmatch(text)
    if not match or match["unit"] not in _NM_PER_UNIT or not 0 < float(match["number"]) < math.inf:
        raise ValueError(f"'{length}' is not a positive length with a unit, such as 12nm or 0.5um")
    return float(match["number"]) * _NM_PER_UNIT[match["unit"]]


def to_list(value: Any) -> list[Any]:
    """Convert an iterable to a list. A scalar, a string or a mapping becomes a list of one item."""
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        return list(value)
    return [value]


def format_validation_error(error: ValidationError) -> str:
    """Return one `setting: message` line for each invalid value."""
    lines = []
    for details in error.errors():
        location = ".".join(map(str, details["loc"]))
        message = details["msg"].removeprefix("Value error, ")
        lines.append(f"{location}: {message}" if location else message)
    return "\n".join(lines)


def _validate_length(value: object) -> str:
    parse_length_nm(str(value))
    return str(value)


def _validate_existing_path(path: object) -> str:
    if not isinstance(path, str | os.PathLike) or not os.path.exists(path):
        raise ValueError(f"{path} does not exist")
    return os.path.abspath(path)


LengthString = Annotated[str, BeforeValidator(_validate_length)]
ExistingPath = Annotated[str, BeforeValidator(_validate_existing_path)]


class Record(BaseModel):
    """Base class of stored and configured values. It is frozen and typed, and rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Settings(Record):
    """Base class of values that the user sets. The error for an unknown key suggests the closest valid key."""

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        unknown_keys = [str(key) for key in values if key not in cls.model_fields]
        if unknown_keys:
            raise ValueError(" ".join(format_unknown_name("setting", key, cls.model_fields) for key in unknown_keys))
        return values

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, and raise a `UsageError` that lists the invalid ones."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise UsageError(format_validation_error(error)) from None


class ReadSettings(Settings):
    """Overrides for the values that are read from image files."""

    pixel_size: LengthString | None = None
    data_bar_height: int | None = Field(default=None, ge=0)


class KlarfSettings(Settings):
    """Settings for reading a KLARF file."""

    class_column: Annotated[str, AfterValidator(str.upper)] = "CLASSNUMBER"
    unclassified: Annotated[list[int], BeforeValidator(to_list)] | None = None
    images: ExistingPath | None = None
    reference_types: Annotated[list[str | int], BeforeValidator(to_list)] = [31]


class AnalysisSettings(KlarfSettings):
    """Adds the settings of the lot report."""

    previous: Annotated[list[ExistingPath], BeforeValidator(to_list)] = []
    signature: ExistingPath | None = None
    leads: ExistingPath | None = None
    cluster_distance: LengthString | None = None
    cluster_defects: int = Field(default=5, ge=2)
    repeater_distance: LengthString | None = None
    repeater_dies: int = Field(default=3, ge=2)
    adder_distance: LengthString | None = None


class LotSettings(AnalysisSettings):
    """Adds the settings for writing classes back to a KLARF file."""

    class_numbers: dict[str, Annotated[int, Field(gt=-(2**31), lt=2**31)]] = {}
    reclassify: bool = False
