"""Annotation types and value parsers shared by the readers of all label formats."""

import math
import re
from dataclasses import dataclass, field

import numpy as np

from waferlens.core.arrays import Floats, Ints
from waferlens.core.result import Box

PARSE_ERRORS = (KeyError, TypeError, ValueError, AttributeError, OverflowError)

_INVISIBLE_CHARACTER_PATTERN = re.compile("[\x00-\x1f\x7f\u200b\ufeff]")


@dataclass(frozen=True, slots=True, eq=False)
class Outline:
    polygons: list[Floats]  # each is vertices x 2 (x, y)
    run_lengths: Ints | None = None  # if set, the mask: alternating background and defect runs, in column-major order

    @property
    def box(self) -> Box:
        vertices = np.concatenate(self.polygons)
        x1, y1 = vertices.min(axis=0).tolist()
        x2, y2 = vertices.max(axis=0).tolist()
        return x1, y1, x2, y2


@dataclass(frozen=True, slots=True)
class Label:
    name: str
    box: Box
    location: str  # file and line or entry number, for messages
    outline: Outline | None = None


@dataclass
class Annotation:
    """The labels of one image."""

    source: str
    labels: list[Label] = field(default_factory=list)
    image_name: str | None = None
    image_size: tuple[float, float] | None = None  # width and height of the labelled image, if the file states them
    is_normalized: bool = False  # coordinates are fractions of the image width and height


def format_parse_error(error: Exception) -> str:
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)


def strip_invisible_characters(name: str) -> str:
    """Remove the control characters, zero-width characters and padding of spreadsheets and fixed-width exports."""
    return " ".join(_INVISIBLE_CHARACTER_PATTERN.sub(" ", name).split())


def parse_class_name(value: object) -> str:
    name = "" if value is None else strip_invisible_characters(str(value))
    if not name:
        raise ValueError("a class has an empty name")
    return name


def parse_number(value: object) -> float:
    """Parse a finite number with a decimal point or a decimal comma."""
    try:
        number = float(str(value).replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"'{value}' is not a number")
    return number


def parse_image_size(width: object, height: object) -> tuple[float, float] | None:
    """Return None if the JSON value `width` or `height` is null, empty or 0."""
    if not width or not height:
        return None
    return parse_number(width), parse_number(height)
