"""Merge the results of each KLARF defect, and write its class number into a copy of the KLARF file."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np

from waferlens.core.errors import UsageError, format_unknown_name
from waferlens.core.reasons import Reason, ReasonCode
from waferlens.core.result import Result, Site
from waferlens.core.settings import LotSettings
from waferlens.datasets.class_names import CLEAN_NAMES, normalize_name
from waferlens.datasets.lot_classes import REVIEW_CLASS_NAME, get_lookup_key, read_assigned_classes
from waferlens.formats.defect_table import ClassAssignment
from waferlens.formats.klarf.lot import Lot
from waferlens.formats.klarf.writing import replace_class_numbers

PASS_CLASS = "pass"  # the class of a clean image, for models without a clean class

# In a ClassLookup, `None` usually means that the defect is not classified yet.
_PASS_CLASS_ALIASES = [normalize_name(name) for name in CLEAN_NAMES if name != "none"]
# The class name that training gives to a number without a ClassLookup entry.
_NUMBERED_CLASS_PATTERN = re.compile(r"class (-?\d{1,9})")


def group_by_defect(results: Iterable[Result]) -> Iterator[list[Result]]:
    """Yield the consecutive results of each KLARF defect as one list, and each other result as a list of one."""
    for site, site_results in groupby(results, lambda result: result.site):
        if site:
            yield list(site_results)
        else:
            yield from ([result] for result in site_results)


def merge_defect_results(results: list[Result]) -> Result:
    """Return one result for the images of a defect: the least confident one if all agree, and otherwise a review."""
    valid_results = [result for result in results if result.verdict != "error"]
    least_confident = min(
        valid_results, key=lambda result: (result.verdict == "pass", result.score or 0), default=results[0]
    )
    failure = next((result for result in results if result.verdict == "error"), None)
    if failure:
        reason = Reason(ReasonCode.INPUT_ERROR, message=f"{failure.image}: {failure.reason}")
        return least_confident.send_to_review(reason)
    decisions = {(result.verdict == "pass", result.label) for result in valid_results if result.verdict != "review"}
    if len(decisions) > 1:
        labels = ", ".join(dict.fromkeys(result.label or result.verdict for result in valid_results))
        return least_confident.send_to_review(Reason(ReasonCode.IMAGES_DISAGREE, labels=labels))
    return next((result for result in valid_results if result.verdict == "review"), least_confident)


def get_class_name(result: Result) -> str:
    if result.verdict == "review":
        return REVIEW_CLASS_NAME
    return result.label or PASS_CLASS


def check_class_numbers(settings: LotSettings, classes: list[str]) -> None:
    """Raise if `settings.class_numbers` names an unknown class, or gives review the number of another class."""
    names_by_key = {get_lookup_key(name): name for name in (*classes, PASS_CLASS, REVIEW_CLASS_NAME)}
    for name in settings.class_numbers:
        if get_lookup_key(name) not in names_by_key:
            raise UsageError(f"class_numbers: {format_unknown_name('class', name, names_by_key.values())}")
    numbers_by_key = {get_lookup_key(name): number for name, number in settings.class_numbers.items()}
    review_number = numbers_by_key.pop(REVIEW_CLASS_NAME, None)
    if review_number in numbers_by_key.values():
        raise UsageError(
            f"class_numbers: review shares the number {review_number} with another class. Give it a separate number."
        )


class KlarfClassWriter:
    """Assigns class numbers to the defects of one lot, and serializes the lot with them."""

    def __init__(self, lot: Lot, settings: LotSettings, classes: Iterable[str]) -> None:
        self._lot = lot
        self._settings = settings
        self._input_classes = [read_assigned_classes(wafer, settings, require_column=False) for wafer in lot.wafers]
        configured_numbers = {get_lookup_key(name): number for name, number in settings.class_numbers.items()}
        self._numbers_by_lookup = {
            lookup: _map_keys_to_numbers(lookup.names, configured_numbers)
            for lookup in {wafer.class_lookup for wafer in lot.wafers}
        }
        used_numbers = [0, *configured_numbers.values()]
        for wafer_classes in self._input_classes:
            used_numbers.extend(wafer_classes.names)
            used_numbers.append(int(np.nanmax(wafer_classes.numbers, initial=0)))
        self._max_number = max(used_numbers)
        self._allocated_numbers: dict[str, int] = {}
        self._names_by_number: dict[int, str] = {}
        self._numbers_by_defect: dict[tuple[int, int], int] = {}  # by (wafer index, row)
        # Allocate every number now, so that it does not depend on which classes occur in this lot.
        for name in (*classes, REVIEW_CLASS_NAME, PASS_CLASS):
            for wafer_index in range(len(lot.wafers)):
                self._get_or_allocate_number(name, wafer_index)

    def assign_class(self, site: Site, class_name: str) -> ClassAssignment:
        """Assign `class_name` to a defect. A class from the input file is kept unless `reclassify` is set."""
        wafer_classes = self._input_classes[site.wafer_index]
        number = self._get_or_allocate_number(class_name, site.wafer_index)
        input_name = None
        disagrees = False
        if wafer_classes.is_classified[site.row]:
            input_number = int(wafer_classes.numbers[site.row])
            input_name = wafer_classes.get_name(wafer_classes.numbers[site.row])
            is_review = class_name == REVIEW_CLASS_NAME
            is_same_class = number == input_number or get_lookup_key(class_name) == get_lookup_key(input_name)
            disagrees = not is_review and not is_same_class
            should_replace = self._settings.reclassify and (disagrees or is_review)
            if not should_replace:
                return ClassAssignment(input_number, input_name, disagrees)
        self._numbers_by_defect[site.wafer_index, site.row] = number
        return ClassAssignment(number, input_name, disagrees)

    def to_klarf_bytes(self) -> bytes:
        return replace_class_numbers(
            self._lot, self._settings.class_column, self._numbers_by_defect, self._names_by_number
        )

    def _get_or_allocate_number(self, name: str, wafer_index: int) -> int:
        lookup_numbers = self._numbers_by_lookup[self._lot.wafers[wafer_index].class_lookup]
        key = get_lookup_key(name)
        if key in lookup_numbers:
            number = lookup_numbers[key]
        elif key in self._allocated_numbers:
            number = self._allocated_numbers[key]
        else:
            match = _NUMBERED_CLASS_PATTERN.fullmatch(name)
            number = int(match[1]) if match else self._max_number + 1
            self._allocated_numbers[key] = number
            self._max_number = max(self._max_number, number)
        self._names_by_number.setdefault(number, name)
        return number


def _map_keys_to_numbers(lookup_names: dict[int, str], configured_numbers: dict[str, int]) -> dict[str, int]:
    """Return the class number for each lookup key, from a ClassLookup and the setting `class_numbers`."""
    # A configured number is no longer available to the class that the file names with it.
    numbers = {
        get_lookup_key(name): number
        for number, name in reversed(lookup_names.items())  # reversed, so that the first of equal names wins
        if number not in configured_numbers.values()
    }
    numbers |= configured_numbers
    numbers_by_alias = {normalize_name(key): number for key, number in numbers.items()}
    pass_alias = next((alias for alias in _PASS_CLASS_ALIASES if alias in numbers_by_alias), None)
    if pass_alias:
        numbers.setdefault(PASS_CLASS, numbers_by_alias[pass_alias])
    return numbers
