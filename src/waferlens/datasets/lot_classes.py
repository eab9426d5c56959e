"""Map the class numbers of a KLARF file to names, and decide which numbers mean unclassified."""

import re
from dataclasses import dataclass

import numpy as np

from waferlens.core.arrays import Bools, Floats
from waferlens.core.errors import InputError, format_unknown_name
from waferlens.core.settings import KlarfSettings
from waferlens.datasets.samples import get_class_key
from waferlens.formats.klarf.lot import Wafer
from waferlens.formats.klarf.writing import sanitize_class_name

REVIEW_CLASS_NAME = "review"
UNCLASSIFIED_NAME = "unclassified"

_DEFAULT_CLASS_COLUMN = "CLASSNUMBER"
_UNCLASSIFIED_PATTERN = re.compile(r"(un|not|non|no)(classified|class|defined|reviewed|assigned|binned)|review")


@dataclass(frozen=True)
class AssignedClasses:
    """The classes that a KLARF file already gives to the defects of one wafer."""

    numbers: Floats  # NaN for an empty cell
    is_classified: Bools  # False for an empty cell, and for a number that means unclassified
    names: dict[int, str]

    def get_name(self, number: float) -> str:
        if np.isnan(number):
            return UNCLASSIFIED_NAME
        if name := self.names.get(int(number)):
            return name
        return f"class {number:.0f}" if number else UNCLASSIFIED_NAME


def get_lookup_key(name: str) -> str:
    """Return a key under which a tool's class `Thin Film` equals the directory name `thin_film`."""
    return get_class_key(re.sub("[-_]", " ", sanitize_class_name(name)))


def is_unclassified_name(name: str) -> bool:
    return bool(_UNCLASSIFIED_PATTERN.fullmatch(get_lookup_key(name).replace(" ", "")))


def read_assigned_classes(wafer: Wafer, settings: KlarfSettings, require_column: bool = True) -> AssignedClasses:
    column = settings.class_column
    names = wafer.class_lookup.names
    is_column_required = require_column or column != _DEFAULT_CLASS_COLUMN
    if is_column_required and (wafer.get_token_indices(column) < 0).any():
        column_names = [name.lower() for name in wafer.columns]
        raise InputError(f"{wafer.tokens.path}: {format_unknown_name('class_column', column.lower(), column_names)}")
    numbers = wafer.parse_column(column, require_integers=True)
    is_classified = ~np.isnan(numbers) & ~np.isin(numbers, _list_unclassified_numbers(names, settings))
    return AssignedClasses(numbers, is_classified, names)


def _list_unclassified_numbers(names: dict[int, str], settings: KlarfSettings) -> list[int]:
    review_numbers = [number for number, name in names.items() if get_lookup_key(name) == REVIEW_CLASS_NAME]
    if settings.unclassified is not None:
        return settings.unclassified + review_numbers
    numbers = [number for number, name in names.items() if is_unclassified_name(name)]
    has_unclassified_entry = any(number not in review_numbers for number in numbers)
    # An unnamed 0 also means unclassified, unless the lookup has another number for that in this column.
    if not names.get(0) and not (has_unclassified_entry and settings.class_column == _DEFAULT_CLASS_COLUMN):
        numbers.append(0)
    return numbers
