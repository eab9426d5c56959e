"""Coarse estimation of the translation between two images, by normalized cross-correlation."""

import cv2
import numpy as np

from waferlens.core.arrays import Array, Floats, Ints

_MAX_SHIFT_FRACTION = 0.3  # of each image side
_SHADING_KERNEL_SIZE = (31, 31)  # illumination varies on a larger scale, and does not shift with the pattern
_REPEAT_MARGIN = 0.3  # peaks within this margin of the highest may be repeats of a periodic pattern
_TIE_TOLERANCE = 0.003
_PENALTY_PER_PIXEL = 0.0002  # favors small shifts, because lines match at any shift along their direction

type _Ranges = tuple[Ints, Ints]  # start and stop along one axis, for each shift


def find_shift(picture: Array, reference: Array) -> Floats:
    """Return the x and y of the first pixel of `picture` in a `reference` of the same size.

    For a periodic pattern, the smallest matching shift is returned.
    """
    picture = _apply_band_pass(picture)
    reference = _apply_band_pass(reference)
    height, width = picture.shape
    max_shift = np.array([int(width * _MAX_SHIFT_FRACTION), int(height * _MAX_SHIFT_FRACTION)])
    correlation_map = _compute_correlation_map(picture, reference, np.zeros(2, int), max_shift)
    shifts, peak_values, _ = _find_peaks(correlation_map, max_shift)
    best_index = peak_values.argmax()
    best_shift: Floats = shifts[best_index]
    has_nearer_repeat = (peak_values[:best_index] > peak_values.max() - _REPEAT_MARGIN).any()
    if not has_nearer_repeat:
        return best_shift

    # A distant repeat may win only because it moves a defect out of the overlap, so rescore all shifts on its overlap.
    x1, y1 = np.maximum(0, -best_shift).astype(int)
    x2, y2 = np.add(np.minimum(0, -best_shift).astype(int), (width, height))
    correlation_map = _compute_correlation_map(picture[y1:y2, x1:x2], reference, np.array([x1, y1]), max_shift)
    shifts, peak_values, uncertainties = _find_peaks(correlation_map, max_shift)
    max_value = peak_values.max()
    is_tied = peak_values + uncertainties + _TIE_TOLERANCE + 0.02 * (1 - max_value) >= max_value
    return np.asarray(shifts[np.argmax(is_tied)])


def _apply_band_pass(pixels: Array) -> Array:
    """Remove shading and pixel noise."""
    return cv2.GaussianBlur(pixels - cv2.blur(pixels, _SHADING_KERNEL_SIZE), (0, 0), 1)


def _compute_correlation_map(template: Array, reference: Array, origin: Ints, max_shift: Ints) -> Floats:
    """Return the Pearson correlation over the overlap at each shift. At zero shift, `template` lies at `origin`."""
    x, y = origin
    max_dx, max_dy = max_shift
    height, width = template.shape
    padded = np.pad(reference, ((max_dy, max_dy), (max_dx, max_dx)))
    search_area = padded[y : y + height + 2 * max_dy, x : x + width + 2 * max_dx]
    products = cv2.matchTemplate(search_area, template, cv2.TM_CCORR)

    template_rows, reference_rows = _compute_overlap_ranges(y, max_dy, height, reference.shape[0])
    template_columns, reference_columns = _compute_overlap_ranges(x, max_dx, width, reference.shape[1])
    overlap_heights = template_rows[1] - template_rows[0]
    overlap_widths = template_columns[1] - template_columns[0]
    areas = np.maximum(np.outer(overlap_heights, overlap_widths), 1)

    template_sums, template_variation = _sum_overlaps(template, template_rows, template_columns, areas)
    reference_sums, reference_variation = _sum_overlaps(reference, reference_rows, reference_columns, areas)
    covariation = products - template_sums * reference_sums / areas
    return np.asarray(covariation / np.sqrt(template_variation * reference_variation), np.float32)


def _compute_overlap_ranges(
    origin: int, max_shift: int, template_length: int, reference_length: int
) -> tuple[_Ranges, _Ranges]:
    """Return the overlap along one axis, in template coordinates and in reference coordinates."""
    offsets = origin + np.arange(-max_shift, max_shift + 1)
    starts = np.clip(-offsets, 0, template_length)
    stops = np.clip(reference_length - offsets, 0, template_length)
    return (starts, stops), (starts + offsets, stops + offsets)


def _sum_overlaps(pixels: Floats, rows: _Ranges, columns: _Ranges, areas: Ints) -> tuple[Floats, Floats]:
    """Return the sum of `pixels`, and the sum of squared deviations from their mean, over each overlap."""
    top, bottom = rows
    left, right = columns

    def sum_rectangles(integral_image: Array) -> Floats:
        row_sums = integral_image[bottom] - integral_image[top]
        return np.asarray(row_sums[:, right] - row_sums[:, left])

    integral, squared_integral = cv2.integral2(pixels, sdepth=cv2.CV_64F)
    sums = sum_rectangles(integral)
    squared_sums = sum_rectangles(squared_integral)
    return sums, np.maximum(squared_sums - sums**2 / areas, 1e-4 * squared_sums.max() + 1e-12)


def _find_peaks(correlation_map: Floats, max_shift: Ints) -> tuple[Floats, Floats, Floats]:
    """Return the subpixel shift, the interpolated value and the value's uncertainty of each peak, nearest first."""
    max_dx, max_dy = max_shift
    distances = np.hypot(*np.ogrid[-max_dy : max_dy + 1, -max_dx : max_dx + 1]).astype(np.float32)
    penalized = correlation_map - _PENALTY_PER_PIXEL * distances
    rows, columns = np.nonzero(penalized >= cv2.dilate(penalized, np.ones((3, 3), np.uint8)))
    order = np.argsort(distances[rows, columns], kind="stable")
    rows = rows[order]
    columns = columns[order]

    # Fit a parabola through each peak and its two neighbors, along x and along y: (peaks, 2).
    padded = np.pad(correlation_map, 1, "reflect")
    before = np.stack([padded[rows + 1, columns], padded[rows, columns + 1]], axis=1)
    after = np.stack([padded[rows + 1, columns + 2], padded[rows + 2, columns + 1]], axis=1)
    values = correlation_map[rows, columns]
    curvatures = 2 * values[:, None] - before - after
    offsets = np.clip((after - before) / np.maximum(2 * curvatures, 1e-6), -0.5, 0.5)
    corrections = (offsets * (after - before) / 4).sum(axis=1)
    shifts = np.column_stack([columns, rows]) - max_shift + offsets
    return shifts, values + corrections, 0.4 * corrections
