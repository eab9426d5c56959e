"""Reasons for a verdict. Code branches on the `ReasonCode`; the sentence is only for display."""

import re
from enum import StrEnum, auto
from functools import cache
from string import Formatter


class ReasonCode(StrEnum):
    UNSURE = auto()
    POSSIBLE_DEFECT = auto()
    TOO_FEW_DEFECTS = auto()
    UNKNOWN = auto()
    UNKNOWN_DEFECT = auto()
    BLANK_IMAGE = auto()
    IMAGE_TOO_SMALL = auto()
    UNFAMILIAR_IMAGE = auto()
    PIXEL_SIZE_OUT_OF_RANGE = auto()
    ALIGNMENT_FAILED = auto()
    OVERLAP_TOO_SMALL = auto()
    KILLER_CLASS = auto()
    COUNT_OVER_LIMIT = auto()
    SIZE_OVER_LIMIT = auto()
    COVERAGE_OVER_LIMIT = auto()
    UNSURE_OVER_LIMIT = auto()
    NOT_MEASURED = auto()
    PIXEL_SIZE_MISSING = auto()
    WITHIN_LIMITS = auto()
    IMAGES_DISAGREE = auto()
    INPUT_ERROR = auto()


# The reasons of the quality gate for an image that differs from the training images as a whole.
UNFAMILIAR_IMAGE_CODES = frozenset({ReasonCode.UNFAMILIAR_IMAGE, ReasonCode.PIXEL_SIZE_OUT_OF_RANGE})
# The reasons of an image for which the absence of a call means nothing.
UNJUDGED_IMAGE_CODES = UNFAMILIAR_IMAGE_CODES | {
    ReasonCode.BLANK_IMAGE,
    ReasonCode.IMAGE_TOO_SMALL,
    ReasonCode.ALIGNMENT_FAILED,
    ReasonCode.OVERLAP_TOO_SMALL,
    ReasonCode.INPUT_ERROR,
}

_TEMPLATES = {
    ReasonCode.UNSURE: "unsure",
    ReasonCode.POSSIBLE_DEFECT: "possible defect: the image is most unusual near x = {x:.0f}, y = {y:.0f}",
    ReasonCode.TOO_FEW_DEFECTS: "no defect found, but the model needs more labelled defects to pass images: {count}",
    ReasonCode.UNKNOWN: "unknown",
    ReasonCode.UNKNOWN_DEFECT: "unknown: the screening model found a defect of no known class",
    ReasonCode.BLANK_IMAGE: "the image is blank",
    ReasonCode.IMAGE_TOO_SMALL: "the image is too small to judge",
    ReasonCode.UNFAMILIAR_IMAGE: "unlike {baseline}: {differences}",
    ReasonCode.PIXEL_SIZE_OUT_OF_RANGE: (
        "pixel size {pixel_size:.4g} nm is far from the {trained_range} nm of the training images"
    ),
    ReasonCode.ALIGNMENT_FAILED: "the reference could not be aligned",
    ReasonCode.OVERLAP_TOO_SMALL: "the reference overlaps too little: {share:.0%} of the image",
    ReasonCode.KILLER_CLASS: "{label} is a killer class",
    ReasonCode.COUNT_OVER_LIMIT: "{count} defects exceed max_count = {limit}",
    ReasonCode.SIZE_OVER_LIMIT: "a length of {length:.4g} {unit} exceeds max_size = {limit}",
    ReasonCode.COVERAGE_OVER_LIMIT: "a coverage of {coverage:.3g} exceeds max_coverage = {limit:g}",
    ReasonCode.UNSURE_OVER_LIMIT: "the unsure defects would exceed a limit",
    ReasonCode.NOT_MEASURED: "the defect could not be measured",
    ReasonCode.PIXEL_SIZE_MISSING: "max_size cannot be checked without a pixel size",
    ReasonCode.WITHIN_LIMITS: "within the limits",
    ReasonCode.IMAGES_DISAGREE: "its images disagree: {labels}",
    ReasonCode.INPUT_ERROR: "{message}",  # must be last, because it matches any sentence
}


class Reason:
    """A `ReasonCode` and the parameters of its sentence template. `str(reason)` formats the sentence."""

    __slots__ = ("code", "parameters")

    def __init__(self, code: ReasonCode, **parameters: object) -> None:
        self.code = code
        self.parameters = parameters

    def __str__(self) -> str:
        return _TEMPLATES[self.code].format(**self.parameters)


def parse_reason_code(sentence: str) -> ReasonCode:
    """Invert `str(reason)` for a stored result, whose format contains the sentence but not the code."""
    return next(code for code in _TEMPLATES if _compile_template(code).fullmatch(sentence))


@cache
def _compile_template(code: ReasonCode) -> re.Pattern[str]:
    pattern = ""
    for literal_text, field_name, _, _ in Formatter().parse(_TEMPLATES[code]):
        pattern += re.escape(literal_text)
        if field_name:
            pattern += ".+"
    return re.compile(pattern, re.DOTALL)
