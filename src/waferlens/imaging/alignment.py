"""Alignment of a reference die to the inspected image, in geometry and in brightness."""

import math
from dataclasses import replace

import cv2
import numpy as np

from waferlens.core.arrays import Array, Floats
from waferlens.core.errors import InputError
from waferlens.core.image import Image, Reference, to_gray
from waferlens.core.reasons import Reason, ReasonCode
from waferlens.imaging.correlation import find_shift
from waferlens.imaging.registration import Registration, refine_registration

_MAX_WARP_SIDE = 32_000  # OpenCV cannot warp larger images
_MIN_OVERLAP_FRACTION = 0.8
_SEARCH_SIDE = 224
_MIN_SEARCH_SIDE = 16
_MIN_CORRELATION = 0.5
_CONFIDENT_CORRELATION = 0.9
_FULL_SIZE_TOLERANCE = 0.08  # pixels
_DOWNSAMPLED_TOLERANCE = 0.2  # pixels
_INTEGER_SHIFT_TOLERANCE = 0.03  # pixels; a shift this close to an integer needs no interpolation
_ROWS_PER_STRIP = 512


def align_reference(image: Image, reference: Image) -> Image:
    """Return `image` with the aligned `reference` attached."""
    picture = to_gray(image.picture)
    reference_picture = to_gray(reference.picture)
    longest_side = max(*picture.shape, *reference_picture.shape)
    if longest_side > _MAX_WARP_SIDE:
        raise InputError(
            f"an image and its reference may have at most {_MAX_WARP_SIDE:,} pixels per side, got {longest_side:,}"
        )

    registration = register_images(picture, reference_picture)
    failure = None
    if registration.correlation < _MIN_CORRELATION:
        registration = replace(registration, matrix=_create_centering_matrix(picture, reference_picture))
        failure = Reason(ReasonCode.ALIGNMENT_FAILED)
    overlap_box = _compute_overlap_box(registration.matrix, picture, reference_picture)
    x1, y1, x2, y2 = overlap_box
    overlap_fraction = (x2 - x1) * (y2 - y1) / picture.size
    if failure is None and overlap_fraction < _MIN_OVERLAP_FRACTION:
        failure = Reason(ReasonCode.OVERLAP_TOO_SMALL, share=overlap_fraction)
    aligned = _render_aligned_reference(picture, reference_picture, registration, overlap_box)
    return replace(image, reference=Reference(aligned, overlap_box, failure))


def register_images(picture: Array, reference: Array) -> Registration:
    """Register from coarse to fine.

    If the correlation is low, the search is repeated at full size in the image center, because downsampling can
    remove a fine pattern.
    """
    max_factor = min(*picture.shape, *reference.shape) // 32
    factor = max(1, min(round(math.sqrt(picture.size) / _SEARCH_SIDE), max_factor))
    registration = _register_from_factor(picture, reference, factor)
    if factor > 1 and registration.correlation < _CONFIDENT_CORRELATION:
        full_size_registration = _register_from_factor(picture, reference, 1)
        if full_size_registration.correlation > registration.correlation + 0.02:
            return full_size_registration
    return registration


def _register_from_factor(picture: Array, reference: Array, factor: int) -> Registration:
    """Search for the shift in images downsampled by `factor`, then refine it at each finer scale."""
    small_picture = _downsample_image(picture, factor)
    small_reference = _downsample_image(reference, factor)
    matrix = _create_centering_matrix(small_picture, small_reference)
    height = min(small_picture.shape[0], small_reference.shape[0], 2 * _SEARCH_SIDE)
    width = min(small_picture.shape[1], small_reference.shape[1], 2 * _SEARCH_SIDE)
    if min(width, height) < _MIN_SEARCH_SIDE:
        return replace(refine_registration(small_picture, small_reference, matrix, math.inf), correlation=0)

    x = (small_picture.shape[1] - width) // 2
    y = (small_picture.shape[0] - height) // 2
    picture_crop = small_picture[y : y + height, x : x + width]
    reference_crop = _warp_region(small_reference, matrix, x, y, width, height)
    matrix[:, 2] += find_shift(_normalize_range(picture_crop), _normalize_range(reference_crop))
    registration = refine_registration(small_picture, small_reference, matrix, _get_tolerance(factor))
    while factor > 1:
        next_factor = math.ceil(factor / 4)
        zoom = factor / next_factor
        matrix = registration.matrix.copy()
        # The origin is the center of the first pixel, which moves with the factor.
        matrix[:, 2] = matrix[:, 2] * zoom + (1 - matrix[:, :2].sum(axis=1)) * (zoom - 1) / 2
        factor = next_factor
        small_picture = _downsample_image(picture, factor)
        small_reference = _downsample_image(reference, factor)
        registration = refine_registration(small_picture, small_reference, matrix, _get_tolerance(factor))
    return registration


def _render_aligned_reference(
    picture: Array, reference: Array, registration: Registration, overlap_box: tuple[int, int, int, int]
) -> Array:
    """Warp `reference` onto a copy of `picture`, so that their difference is 0 outside `overlap_box`."""
    aligned = picture.copy()
    x1, y1, x2, y2 = overlap_box
    if x2 == x1:
        return aligned
    is_integer = aligned.dtype.kind in "iu"
    limits = np.iinfo(aligned.dtype) if is_integer else np.finfo(aligned.dtype)
    for top in range(y1, y2, _ROWS_PER_STRIP):
        row_count = min(_ROWS_PER_STRIP, y2 - top)
        strip = _warp_region(reference, registration.matrix, x1, top, x2 - x1, row_count).astype(np.float32)
        strip = strip * registration.gain + registration.offset
        if is_integer:
            strip = np.rint(strip)
        aligned[top : top + row_count, x1:x2] = strip.clip(limits.min, limits.max)
    return aligned


def _get_tolerance(factor: int) -> float:
    return _DOWNSAMPLED_TOLERANCE if factor > 1 else _FULL_SIZE_TOLERANCE


def _create_centering_matrix(picture: Array, reference: Array) -> Floats:
    """Return the integer translation that maps the center of `picture` to the center of `reference`."""
    translation = np.subtract(reference.shape, picture.shape)[::-1] // 2
    return np.column_stack([np.eye(2), translation])


def _normalize_range(pixels: Array) -> Floats:
    return np.asarray(cv2.normalize(pixels.astype(np.float32), np.empty(0), 0, 1, cv2.NORM_MINMAX))


def _downsample_image(pixels: Array, factor: int) -> Array:
    if factor == 1:
        return pixels
    height = pixels.shape[0] // factor
    width = pixels.shape[1] // factor
    return cv2.resize(pixels[: height * factor, : width * factor], (width, height), interpolation=cv2.INTER_AREA)


def _warp_region(reference: Array, matrix: Floats, x: int, y: int, width: int, height: int) -> Array:
    """Sample `reference` for a region that is specified in picture coordinates."""
    region_matrix = np.column_stack([matrix[:, :2], matrix @ (x, y, 1)])
    rounding_errors = np.abs(region_matrix - np.rint(region_matrix)) @ (width, height, 1)
    interpolation = cv2.INTER_NEAREST if rounding_errors.max() < _INTEGER_SHIFT_TOLERANCE else cv2.INTER_CUBIC
    flags = interpolation | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(reference, region_matrix, (width, height), None, flags, cv2.BORDER_REPLICATE)


def _compute_overlap_box(matrix: Floats, picture: Array, reference: Array) -> tuple[int, int, int, int]:
    """Return the largest box in `picture` that `reference` covers."""
    right = reference.shape[1] - 1
    bottom = reference.shape[0] - 1
    # Columns: top left, bottom left, top right, bottom right.
    corners = np.array([[0, 0, right, right], [0, bottom, 0, bottom], [1, 1, 1, 1]])
    xs, ys = cv2.invertAffineTransform(matrix) @ corners
    box = np.rint([xs[:2].max(), ys[::2].max(), xs[2:].min() + 1, ys[1::2].min() + 1])
    height, width = picture.shape
    x1, y1, x2, y2 = np.clip(box, 0, (width, height, width, height)).astype(int).tolist()
    return x1, y1, max(x1, x2), max(y1, y2)
