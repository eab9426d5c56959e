"""A recipe's limits, which decide whether an image with defects passes."""

from dataclasses import replace
from typing import Annotated

from pydantic import BeforeValidator, Field, field_validator

from waferlens.core.image import Image
from waferlens.core.reasons import Reason, ReasonCode
from waferlens.core.result import Defect
from waferlens.core.settings import Settings, parse_length_nm, to_list
from waferlens.datasets.samples import get_class_key
from waferlens.imaging.measurement import measure_defect
from waferlens.inference.verdict import Prediction


class Limits(Settings):
    killer_classes: Annotated[list[str], BeforeValidator(to_list)] = []
    max_size: Annotated[str, BeforeValidator(str)] | None = None
    max_count: int | None = Field(default=None, ge=0)
    max_coverage: float | None = Field(default=None, ge=0, le=1)

    @property
    def requires_outlines(self) -> bool:
        return (self.max_size, self.max_count, self.max_coverage) != (None, None, None)

    @field_validator("max_size")
    @classmethod
    def _validate_max_size(cls, max_size: str | None) -> str | None:
        if max_size is not None:
            _parse_size_limit(max_size)
        return max_size


def apply_limits(prediction: Prediction, image: Image, limits: Limits) -> Prediction:
    """Decide the verdict of an image with confident defects.

    Only measured defects can pass a limit on size, count or coverage.
    """
    if not (limits.killer_classes or limits.requires_outlines):
        return prediction
    findings = prediction.findings
    accepted = findings.accepted_defects
    confident = [defect for defect in accepted if not defect.unsure]
    if killer := _find_killer_defect(confident, limits):
        findings = replace(findings, label=killer.label, score=killer.score)
        return Prediction(findings, "defect", Reason(ReasonCode.KILLER_CLASS, label=killer.label))
    if limits.requires_outlines and not findings.has_exact_extents:
        return prediction.override("review", Reason(ReasonCode.NOT_MEASURED))
    if violation := _find_violation(confident, image, limits):
        return prediction.override("defect", violation)
    if limits.max_size:
        _, is_in_pixels = _parse_size_limit(limits.max_size)
        if not is_in_pixels and not image.pixel_size_nm:
            return prediction.override("review", Reason(ReasonCode.PIXEL_SIZE_MISSING))
    if _find_killer_defect(accepted, limits) or _find_violation(accepted, image, limits):
        return prediction.override("review", Reason(ReasonCode.UNSURE_OVER_LIMIT))
    return prediction.override("pass", Reason(ReasonCode.WITHIN_LIMITS))


def _find_killer_defect(defects: list[Defect], limits: Limits) -> Defect | None:
    killer_keys = set(map(get_class_key, limits.killer_classes))
    return next((defect for defect in defects if get_class_key(defect.label) in killer_keys), None)


def _find_violation(defects: list[Defect], image: Image, limits: Limits) -> Reason | None:
    if limits.max_count is not None and len(defects) > limits.max_count:
        return Reason(ReasonCode.COUNT_OVER_LIMIT, count=len(defects), limit=limits.max_count)
    extents = [_measure_extent(defect, image) for defect in defects]
    if limits.max_size:
        size_limit, is_in_pixels = _parse_size_limit(limits.max_size)
        max_length = max((length for length, _ in extents), default=0)
        if not is_in_pixels:
            max_length *= image.pixel_size_nm or 0  # `apply_limits` reports a missing pixel size
        if max_length > size_limit:
            unit = "px" if is_in_pixels else "nm"
            return Reason(ReasonCode.SIZE_OVER_LIMIT, length=max_length, unit=unit, limit=limits.max_size)
    coverage = sum(area for _, area in extents) / (image.width * len(image.picture))
    if limits.max_coverage is not None and coverage > limits.max_coverage:
        return Reason(ReasonCode.COVERAGE_OVER_LIMIT, coverage=coverage, limit=limits.max_coverage)
    return None


def _measure_extent(defect: Defect, image: Image) -> tuple[float, float]:
    """Return the length and area in pixels of the defect's outline, or of its box if it has no outline."""
    if defect.patch:
        measurements = measure_defect(defect.patch, image)
        return measurements.length_px, measurements.area_px
    x1, y1, x2, y2 = defect.box
    return max(x2 - x1, y2 - y1), (x2 - x1) * (y2 - y1)


def _parse_size_limit(text: str) -> tuple[float, bool]:
    """Return the length, and whether its unit is pixels rather than nanometers."""
    is_in_pixels = text.strip().lower().endswith("px")
    # With "nm" in place of "px", the parser validates the number and returns it unscaled.
    length_text = f"{text.strip()[:-2]}nm" if is_in_pixels else text
    try:
        return parse_length_nm(length_text), is_in_pixels
    except ValueError:
        raise ValueError(f"'{text}' is not a positive length with a unit, such as 200nm or 30px") from None
