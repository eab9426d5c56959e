"""Die-to-reference comparison without a trained model, for `compare`."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from pydantic import Field

from waferlens.core.arrays import Array, Floats
from waferlens.core.concurrency import get_core_count, map_in_threads
from waferlens.core.image import Image, Reference, to_gray
from waferlens.core.reasons import Reason
from waferlens.core.result import Patch
from waferlens.formats.config import load_settings
from waferlens.imaging.brightness import estimate_brightness_range
from waferlens.imaging.difference import compute_significance
from waferlens.imaging.regions import Region
from waferlens.inference.frames import Frame
from waferlens.inference.heat_maps import find_heat_map_defects
from waferlens.inference.inputs import Input
from waferlens.inference.quality_gate import check_image_statistics, compute_image_statistics, compute_statistic_ranges
from waferlens.inference.settings import RunSettings
from waferlens.inference.tiling import TileSpan, iterate_tiles
from waferlens.inference.verdict import Findings
from waferlens.predictors.base import Predictor
from waferlens.predictors.description import PredictorDescription

DIFFERENCE_LABEL = "difference"

_FALSE_CALLS_PER_PAIR = 0.004  # expected for Gaussian noise; real noise has heavier tails
_CONFIDENT_THRESHOLD_RATIO = 1.25  # a defect below this multiple of the threshold is unsure
_TILE_SIDE = 768
_TILE_MARGIN = 16
_OUTLINE_FRACTION = 0.45  # an outline includes the pixels with at least this fraction of the defect's peak difference


class CompareSettings(RunSettings):
    threshold: float | None = Field(default=None, ge=2, le=100)


class Comparer(Predictor[CompareSettings]):
    """Has the interface of a model. `references` is a directory, or one file or array for all images."""

    color = False
    needs_references = True
    gives_masks = True
    identities = ("compare", "compare")

    def __init__(self, references: Input | None = None, config: str | Path | None = None, **settings: Any) -> None:
        super().__init__(CompareSettings.parse(load_settings(config, settings)), references)

    @property
    def description(self) -> PredictorDescription:
        threshold = f"{self.settings.threshold:g}" if self.settings.threshold else "about 6, by the image's size"
        details = {"Method": "Each die against its reference", "Threshold, in standard deviations": threshold}
        return PredictorDescription(
            "compare", [DIFFERENCE_LABEL], details, {"Escape rate": "unknown, because `compare` has no validation"}
        )

    def find_defects(self, image: Image, settings: CompareSettings, use_all_threads: bool) -> Findings:
        assert image.reference
        worker_count = (settings.threads or get_core_count()) if use_all_threads else 1
        return compare_with_reference(image, image.reference, settings.threshold, settings.min_score, worker_count)

    def _validate_settings(self, settings: CompareSettings) -> None:
        pass


def compute_default_threshold(pixel_count: int) -> float:
    """Return the threshold in standard deviations. It grows with `pixel_count`, as the maximum of the noise does."""
    return math.sqrt(2 * math.log(max(pixel_count, 10_000) / 4 / _FALSE_CALLS_PER_PAIR))


def compare_with_reference(
    image: Image, reference: Reference, threshold: float | None, min_score: float | None, worker_count: int
) -> Findings:
    if reference.alignment_failure:
        return Findings(None, None, [])
    picture = to_gray(image.picture)
    x1, y1, x2, y2 = reference.overlap_box
    overlap = np.s_[y1:y2, x1:x2]
    black_level, intensity_range = estimate_brightness_range(reference.pixels)
    image_frame = Frame(picture[overlap], x2 - x1, y2 - y1, black_level, intensity_range)
    reference_frame = replace(image_frame, pixels=reference.pixels[overlap])
    threshold = threshold or compute_default_threshold(image_frame.width * image_frame.height)
    heat_map = np.zeros(picture.shape, np.float32)
    difference_map = np.zeros(picture.shape, np.uint8)

    def compare_tile(tile: tuple[TileSpan, TileSpan]) -> None:
        columns, rows = tile
        significance, difference = compute_significance(
            _extract_tile(image_frame, columns, rows), _extract_tile(reference_frame, columns, rows)
        )
        core_in_frame = (rows.get_core_in_frame(), columns.get_core_in_frame())
        core_in_tile = (rows.get_core_in_tile(), columns.get_core_in_tile())
        heat_map[overlap][core_in_frame] = significance[core_in_tile] / threshold
        difference_map[overlap][core_in_frame] = cv2.convertScaleAbs(difference[core_in_tile], alpha=64)

    def check_focus() -> Reason | None:
        """Check sharpness separately: a loss of focus is smooth, so the comparison treats it as a lighting change."""
        ranges = compute_statistic_ranges([reference_frame])
        focus_ranges = {name: bounds for name, bounds in ranges.items() if name == "coarse_sharpness"}
        return check_image_statistics(image_frame, compute_image_statistics(image_frame), focus_ranges, "the reference")

    tiles = list(iterate_tiles(image_frame.width, image_frame.height, _TILE_MARGIN, 1, _TILE_SIDE))
    list(map_in_threads(compare_tile, tiles, worker_count if len(tiles) > 1 else 1))
    findings = find_heat_map_defects(
        heat_map,
        (image.width, len(image.picture)),
        DIFFERENCE_LABEL,
        lambda region, _: _outline_region(region, difference_map),
        min_score,
        _CONFIDENT_THRESHOLD_RATIO,
    )
    return replace(findings, quality_checks=(check_focus,))


def _extract_tile(frame: Frame, columns: TileSpan, rows: TileSpan) -> Floats:
    """Return the tile of a single-channel frame as [height, width]."""
    tile: Floats = frame.extract_window(columns.start, rows.start, columns.length, rows.length)[0]
    return tile


def _outline_region(region: Region, difference_map: Array) -> Patch:
    cells = region.cells
    differences = difference_map[cells.slices] * cells.pixels
    mask = cells.pixels & (differences >= _OUTLINE_FRACTION * differences.max())
    return replace(cells, pixels=mask).crop_to_content()
