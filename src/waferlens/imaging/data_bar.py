"""Detection of the data bar of an SEM image whose metadata does not specify it.

Cropping real image content would hide defects, so a flat band is not sufficient: the band must contain a line of
text and little else, and have a straight upper edge.
"""

import cv2
import numpy as np

from waferlens.core.arrays import Array, Bools, Floats
from waferlens.core.image import to_gray

_MIN_GLYPHS = 5
_MIN_GLYPH_HEIGHT = 5
_MAX_FRAME_THICKNESS = 4


def find_data_bar(pixels: Array) -> int:
    """Return the number of rows at the bottom that belong to a data bar, or 0."""
    height, width = pixels.shape[:2]
    if min(height, width) < 64:
        return 0
    strip = to_gray(pixels[-min(height // 3, 1024) :])
    sample = strip[:, :: max(1, width // 96)].astype(np.float32)
    tolerance = 0.04 * float(sample.max() - sample.min())
    for background in _find_background_values(sample[-len(sample) // 3 :], tolerance):
        top = _find_bar_top(strip, sample, background, tolerance, max_rows_below=height // 40)
        if top is not None:
            return len(strip) - top
    return 0


def _find_background_values(sample: Floats, tolerance: float) -> list[float]:
    """Return up to two gray values that fill large areas of `sample` without any noise."""
    flat_pixels = sample[1:][sample[1:] == sample[:-1]]
    backgrounds: list[float] = []
    while tolerance > 0 and len(backgrounds) < 2 and len(flat_pixels) > 0.12 * sample.size:
        values, counts = np.unique(flat_pixels[:: 1 + len(flat_pixels) // 512], return_counts=True)
        estimated_area = counts.max() / counts.sum() * len(flat_pixels)
        if estimated_area < 0.1 * sample.size:
            break
        background = float(values[counts.argmax()])
        backgrounds.append(background)
        flat_pixels = flat_pixels[np.abs(flat_pixels - background) > tolerance]
    return backgrounds


def _find_bar_top(strip: Array, sample: Floats, background: float, tolerance: float, max_rows_below: int) -> int | None:
    """Return the first row of a data bar with this `background` in `strip`, or None."""
    # Per row: 1 if all pixels equal the background, 0 if none is within the tolerance.
    flatness = 1 - np.minimum(np.abs(sample - background), tolerance).mean(axis=1) / tolerance
    # Rows of text are mostly background. Those of a thin frame line are not, so a closing bridges them.
    kernel = np.ones((_MAX_FRAME_THICKNESS + 1, 1), np.uint8)
    in_band = cv2.morphologyEx((flatness > 0.2).astype(np.uint8)[:, None], cv2.MORPH_CLOSE, kernel)[:, 0]
    band_rows = np.flatnonzero(in_band)
    if len(band_rows) == 0 or band_rows[-1] < len(strip) - 1 - max_rows_below:
        return None
    bottom = int(band_rows[-1]) + 1
    gap_rows = np.flatnonzero(in_band[:bottom] == 0)
    start = int(gap_rows[-1]) + 1 if len(gap_rows) else 0
    edge_rows = _find_edge_rows(flatness, start, bottom)
    if not edge_rows:
        return None

    band_top = edge_rows[0]
    band = strip[band_top:bottom]
    min_contrast = 0.45 * max(float(band.max()) - background, background - float(band.min()))
    foreground = cv2.inRange(band, background - min_contrast, background + min_contrast) == 0
    text_line = _find_first_text_line(foreground)
    if text_line is None:
        return None
    text_offset, text_height = text_line
    text_top = band_top + text_offset
    candidate_rows = [row for row in edge_rows if text_top - 3 * text_height <= row <= text_top]
    if not candidate_rows:
        return None
    top = max(candidate_rows, key=lambda row: flatness[row] - np.median(flatness[max(0, row - 10) : row]))
    if _has_solid_shapes(foreground[top - band_top :], text_height):
        return None
    return top - _measure_frame_thickness(sample[:top], tolerance)


def _find_edge_rows(flatness: Floats, start: int, bottom: int) -> list[int]:
    """Return the rows that are flat across the image, directly below a row that is not."""
    rows = np.arange(max(start, 1), bottom - _MIN_GLYPH_HEIGHT)
    is_flat = np.maximum(flatness[rows], flatness[rows + 1]) > 0.75
    is_step = flatness[rows] - flatness[rows - 1] > 0.15
    return [int(row) for row in rows[is_flat & is_step]]


def _find_first_text_line(foreground: Bools) -> tuple[int, int] | None:
    """Return the top row and the height of the topmost line of text, or None.

    A line of text is a set of varied, stroke-like components that lie close together on one baseline.
    """
    _, component_map, stats, _ = cv2.connectedComponentsWithStats(foreground.view(np.uint8))
    left, top, width, height, area = stats.T
    right = left + width
    baseline = top + height
    is_glyph = (height >= _MIN_GLYPH_HEIGHT) & (width <= 4 * height) & (area < 0.8 * width * height)
    # Shapes that the edges of the band truncate also share a baseline, but are not text.
    is_glyph &= (top > 0) & (baseline < len(foreground)) & (height < foreground.shape[1] / 10)
    is_glyph[0] = False  # the background
    for row in sorted(set(baseline[is_glyph].tolist())):
        glyph_ids = np.flatnonzero(is_glyph & (np.abs(baseline - row) <= 1))
        if len(glyph_ids) < _MIN_GLYPHS:
            continue
        text_height = int(np.percentile(height[glyph_ids], 75))
        glyph_ids = glyph_ids[(height[glyph_ids] > 0.55 * text_height) & (height[glyph_ids] < 1.5 * text_height)]
        glyph_ids = glyph_ids[np.argsort(left[glyph_ids])][:200]
        gaps = left[glyph_ids][1:] - right[glyph_ids][:-1]
        if np.count_nonzero(gaps < 0.6 * text_height) < _MIN_GLYPHS - 2:
            continue
        glyphs = [component_map[top[i] : baseline[i], left[i] : right[i]] == i for i in glyph_ids]
        if _count_distinct_glyphs(glyphs) >= _MIN_GLYPHS - 1:
            return int(top[glyph_ids].min()), text_height
    return None


def _count_distinct_glyphs(glyphs: list[Bools]) -> int:
    """Count the distinct non-convex shapes. Letters are varied and hollow or open, unlike a row of contacts or pads."""
    distinct_thumbnails: list[Array] = []
    for glyph in glyphs:
        hull_area = cv2.contourArea(cv2.convexHull(np.argwhere(glyph).astype(np.int32)))
        if glyph.sum() >= 0.95 * hull_area:
            continue
        thumbnail = cv2.resize(glyph.astype(np.float32), (5, 7), interpolation=cv2.INTER_AREA)
        if all(np.abs(thumbnail - other).mean() > 0.17 for other in distinct_thumbnails):
            distinct_thumbnails.append(thumbnail)
    return len(distinct_thumbnails)


def _has_solid_shapes(foreground: Bools, text_height: int) -> bool:
    """Return whether thick shapes cover more of the band than a logo or a scale bar would."""
    kernel_size = max(3, text_height // 2)
    solid = cv2.morphologyEx(foreground.view(np.uint8), cv2.MORPH_OPEN, np.ones((kernel_size, kernel_size), np.uint8))
    return bool(np.count_nonzero(solid) > 0.08 * foreground.size)


def _measure_frame_thickness(rows_above_bar: Floats, tolerance: float) -> int:
    """Return the number of rows of a thin frame line directly above the bar."""
    rows = rows_above_bar[: -_MAX_FRAME_THICKNESS - 2 : -1]  # from the bar upwards
    deviations = np.abs(rows - np.median(rows, axis=1, keepdims=True))
    is_flat = (deviations <= tolerance / 4).mean(axis=1) > 0.9
    return int(np.argmin(is_flat)) if len(is_flat) else 0
