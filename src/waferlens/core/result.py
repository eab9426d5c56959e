"""The inspection result of one image: its verdict, defects, measurements and heat map."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, Self

import cv2
import numpy as np
from PIL.Image import Image as PillowImage

from waferlens.core.arrays import Array, Bools, Floats
from waferlens.core.errors import UsageError
from waferlens.core.image import Image
from waferlens.core.reasons import Reason, ReasonCode

RESULT_FORMAT_VERSION = 1

Verdict = Literal["defect", "review", "pass", "error"]
type Box = tuple[float, float, float, float]


@dataclass(frozen=True, slots=True)
class Site:
    """One defect of a KLARF file. Positions are relative to the wafer center, or None if the file omits them."""

    klarf: str
    lot: str
    wafer: str
    wafer_index: int  # 0-based; together with `row` it locates the defect in the file, whose ids may repeat
    row: int
    defect_id: int
    x_um: float | None
    y_um: float | None
    die_x: int | None
    die_y: int | None

    @property
    def key(self) -> tuple[str, int, int]:
        return self.klarf, self.wafer_index, self.row


@dataclass(frozen=True, slots=True, eq=False)
class Patch:
    """The boolean mask of one defect, cropped to its bounding box, whose top-left corner is at `x`, `y`."""

    x: int
    y: int
    pixels: Bools
    mask_value: int = 255  # the value of the defect's pixels in a mask image

    @property
    def box(self) -> tuple[int, int, int, int]:
        height, width = self.pixels.shape
        return self.x, self.y, self.x + width, self.y + height

    @property
    def slices(self) -> tuple[slice, slice]:
        x1, y1, x2, y2 = self.box
        return slice(y1, y2), slice(x1, x2)

    def crop_to_content(self) -> Patch:
        x, y, width, height = cv2.boundingRect(self.pixels.view(np.uint8))
        return Patch(self.x + x, self.y + y, self.pixels[y : y + height, x : x + width].copy(), self.mask_value)


@dataclass(frozen=True, slots=True)
class Measurements:
    """The geometry of a defect in pixels of the original file, and in nanometers if the pixel size is known."""

    centroid: tuple[float, float]
    area_px: int
    perimeter_px: float
    length_px: float
    width_px: float
    aspect_ratio: float
    orientation_deg: float  # of the major axis, counterclockwise from the horizontal, in [0, 180)
    contrast: float | None  # against the surrounding pixels, from -1 (black) to 1; None if there are none
    area_nm2: float | None
    perimeter_nm: float | None
    length_nm: float | None
    width_nm: float | None

    def to_dict(self) -> dict[str, Any]:
        return _convert_fields_to_dict(self) | {"centroid": list(self.centroid)}


@dataclass(frozen=True, slots=True, eq=False)
class Evidence:
    """A heat map that covers `Image.picture`. It is upsampled only on demand, so that results use little memory."""

    coarse_heat_map: Floats  # from 0 to 1
    picture_size: tuple[int, int]  # width and height of the image without its data bar
    reconstruction: Floats | None = None  # the output of an autoencoder, from 0 to 1

    def render_heat_map(self, height: int) -> Floats:
        """Upsample the heat map to `picture_size`, and pad it to `height` rows with zeros for the data bar."""
        heat_map = cv2.resize(self.coarse_heat_map, self.picture_size, interpolation=cv2.INTER_CUBIC).clip(0, 1)
        data_bar_height = height - len(heat_map)
        if data_bar_height:
            heat_map = np.pad(heat_map, ((0, data_bar_height), (0, 0)))
        return np.asarray(heat_map)


@dataclass(frozen=True, slots=True)
class Defect:
    """One detected defect. `box` is x1, y1, x2, y2 in pixels of the original file."""

    label: str
    score: float
    box: Box
    accepted: bool = True
    unsure: bool = False
    peak: tuple[float, float] | None = None  # x and y of the heat map's maximum within the defect
    measurements: Measurements | None = None
    patch: Patch | None = field(default=None, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        return {
            "label": self.label,
            "score": self.score,
            "box": list(self.box),
            "accepted": self.accepted,
            "unsure": self.unsure,
            "peak": self.peak and list(self.peak),
            "measurements": self.measurements and self.measurements.to_dict(),
        }


@dataclass(frozen=True, slots=True)
class Result:
    """The verdict for one image, with its defects in descending order of score."""

    image: str
    page: int
    verdict: Verdict
    reason: str | None = None
    label: str | None = None
    score: float | None = None
    width: int | None = None
    height: int | None = None
    pixel_size_nm: float | None = None
    inspected_box: Box | None = None
    mask: str | None = None
    defects: list[Defect] = field(default_factory=list)
    probabilities: dict[str, float] | None = None
    site: Site | None = None
    reference: tuple[str, int] | None = None  # file and page
    reason_code: ReasonCode | None = None
    appearance: str | None = field(default=None, repr=False)  # similar for defects that a classifier finds similar
    evidence: Evidence | None = field(default=None, repr=False, compare=False)
    # Reloads the image, so that a long run does not keep all pixels in memory.
    reopen: Callable[[], Image] | None = field(default=None, repr=False, compare=False)
    # Injected by the predictor, because `core` must not import `imaging`.
    renderer: Callable[[Result, Image], PillowImage] | None = field(default=None, repr=False, compare=False)

    @classmethod
    def from_error(cls, image: str, page: int, message: str, site: Site | None = None) -> Self:
        return cls(image, page, "error", message, site=site, reason_code=ReasonCode.INPUT_ERROR)

    def send_to_review(self, reason: Reason) -> Self:
        return replace(self, verdict="review", reason=str(reason), reason_code=reason.code)

    @property
    def accepted_defects(self) -> list[Defect]:
        return [defect for defect in self.defects if defect.accepted]

    @property
    def coverage(self) -> float | None:
        """The fraction of the inspected area that accepted defects cover. None for a detector."""
        if (self.evidence is None and self.mask is None) or self.inspected_box is None:
            return None
        x1, y1, x2, y2 = self.inspected_box
        inspected_area = max(1, (x2 - x1) * (y2 - y1))
        defect_area = sum(defect.measurements.area_px for defect in self.accepted_defects if defect.measurements)
        return float(f"{defect_area / inspected_area:.6g}")

    def to_dict(self) -> dict[str, Any]:
        """Return the record of this image in `results.jsonl`."""
        return {
            "image": self.image,
            "page": self.page,
            "width": self.width,
            "height": self.height,
            "pixel_size_nm": self.pixel_size_nm,
            "verdict": self.verdict,
            "reason": self.reason,
            "label": self.label,
            "score": self.score,
            "probabilities": self.probabilities,
            "inspected_box": self.inspected_box and list(self.inspected_box),
            "mask": self.mask,
            "coverage": self.coverage,
            "defects": [defect.to_dict() for defect in self.defects],
            "site": self.site and _convert_fields_to_dict(self.site),
            "reference": self.reference and {"image": self.reference[0], "page": self.reference[1]},
            "appearance": self.appearance,
            "format_version": RESULT_FORMAT_VERSION,
        }

    def heat_map(self) -> Floats | None:
        """Return each pixel's evidence for the defect class, from 0 to 1, at the image size. None for a detector."""
        return self.evidence.render_heat_map(self.height) if self.evidence and self.height else None

    def mask_pixels(self) -> Array | None:
        """Return the pixels of the mask file, at the image size: 0 outside the defects. None for a detector."""
        if not (self.evidence and self.height and self.width):
            return None
        return render_defect_mask(self.accepted_defects, (self.height, self.width))

    def plot(self, path: str | Path | None = None) -> PillowImage:
        """Draw the defects on the image, and save the drawing to `path` unless it is None."""
        if self.reopen is None or self.renderer is None:
            raise UsageError(f"{self.image} has no pixels to draw: {self.reason}")
        drawing = self.renderer(self, self.reopen())
        if path is not None:
            drawing.save(path)
        return drawing


def render_defect_mask(defects: list[Defect], shape: tuple[int, ...]) -> Array:
    """Return a mask that is 0 outside the outlines of the defects."""
    mask = np.zeros(shape, np.uint8)
    for defect in defects:
        patch = defect.patch
        if patch:
            np.copyto(mask[patch.slices], patch.mask_value, casting="unsafe", where=patch.pixels)
    return mask


def _convert_fields_to_dict(instance: Site | Measurements) -> dict[str, Any]:
    """A shallow `dataclasses.asdict`, which is faster."""
    return {member.name: getattr(instance, member.name) for member in fields(instance)}
