"""Connected regions of a thresholded heat map, and resampling of heat maps and regions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from waferlens.core.arrays import Array, Floats
from waferlens.core.result import Patch

_MAX_BLOCK_SIDE = 16_384  # OpenCV warps at most 32,767 pixels per side
_MAX_HEAT_MAP_SIDE = 2048


@dataclass(frozen=True, slots=True, eq=False)
class Region:
    """A connected component of a heat map. Coordinates and `area` are in cells of that map."""

    cells: Patch
    area: int
    peak: tuple[float, float]
    peak_value: float


def find_regions(heat_map: Array, threshold: float) -> Iterator[Region]:
    """Yield the 8-connected components of `heat_map >= threshold`."""
    mask = (heat_map >= threshold).view(np.uint8)
    crop_x, crop_y, crop_width, crop_height = cv2.boundingRect(mask)
    if not crop_width:
        return
    crop = mask[crop_y : crop_y + crop_height, crop_x : crop_x + crop_width]
    _, component_map, stats, _ = cv2.connectedComponentsWithStats(crop)
    for component_id, (left, top, width, height, area) in enumerate(stats[1:].tolist(), start=1):
        component_mask = component_map[top : top + height, left : left + width] == component_id
        cells = Patch(crop_x + left, crop_y + top, component_mask)
        _, peak_value, _, (peak_x, peak_y) = cv2.minMaxLoc(heat_map[cells.slices], component_mask.view(np.uint8))
        yield Region(cells, area, (cells.x + peak_x + 0.5, cells.y + peak_y + 0.5), peak_value)


def recenter_heat_map(heat_map: Floats, offset: float) -> Floats:
    """Correct a map whose receptive fields are centered `offset` cells above and left of the cell centers.

    The resolution is doubled, because a subpixel shift on the same grid would blur the map.
    """
    if not offset:
        return heat_map
    matrix = np.array([[0.5, 0, offset - 0.25], [0, 0.5, offset - 0.25]])
    size = (2 * heat_map.shape[1], 2 * heat_map.shape[0])
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    return np.asarray(cv2.warpAffine(heat_map, matrix, size, None, flags, cv2.BORDER_REPLICATE))


def downsample_by_max_pooling(heat_map: Array) -> Array:
    """Limit the size of a heat map to save memory. Max pooling preserves small defects."""
    factor = math.ceil(max(heat_map.shape) / _MAX_HEAT_MAP_SIDE)
    if factor == 1:
        return heat_map
    pooled_rows = [heat_map[top : top + factor].max(axis=0) for top in range(0, len(heat_map), factor)]
    return np.maximum.reduceat(np.stack(pooled_rows), np.arange(0, heat_map.shape[1], factor), axis=1)


def upsample_region(
    region: Region, heat_map: Array, threshold: float, picture_size: tuple[int, int], mask_value: int = 255
) -> Patch:
    """Convert `region` to a patch in a picture of `picture_size` (width, height).

    `heat_map` is interpolated before thresholding, so that the outline has the resolution of the picture.
    """
    cells = region.cells
    map_height, map_width = heat_map.shape
    if (map_width, map_height) == picture_size:
        return Patch(cells.x, cells.y, cells.pixels, mask_value)
    padded_box = np.add(cells.box, (-1, -1, 1, 1))
    x1, y1, x2, y2 = np.clip(padded_box, 0, (map_width, map_height, map_width, map_height)).tolist()
    values = heat_map[y1:y2, x1:x2].astype(np.float32)
    is_other_region = values >= threshold
    is_other_region[Patch(cells.x - x1, cells.y - y1, cells.pixels).slices] &= ~cells.pixels
    values[is_other_region] = 0

    picture_width, picture_height = picture_size
    zoom_x = picture_width / map_width
    zoom_y = picture_height / map_height
    left = math.floor(x1 * zoom_x)
    top = math.floor(y1 * zoom_y)
    right = min(picture_width, math.ceil(x2 * zoom_x))
    bottom = min(picture_height, math.ceil(y2 * zoom_y))
    pixels = np.empty((bottom - top, right - left), bool)
    for y in range(top, bottom, _MAX_BLOCK_SIDE):
        for x in range(left, right, _MAX_BLOCK_SIDE):
            block = pixels[y - top :, x - left :][:_MAX_BLOCK_SIDE, :_MAX_BLOCK_SIDE]
            origin_x = (x + 0.5) / zoom_x - 0.5 - x1
            origin_y = (y + 0.5) / zoom_y - 0.5 - y1
            np.greater_equal(
                _interpolate_block(values, origin_x, origin_y, zoom_x, zoom_y, block.shape), threshold, out=block
            )
    if not pixels.any():  # the region is smaller than one pixel of the picture
        peak_x, peak_y = region.peak
        return Patch(int(peak_x * zoom_x), int(peak_y * zoom_y), np.ones((1, 1), bool), mask_value)
    return Patch(left, top, pixels, mask_value).crop_to_content()


def _interpolate_block(
    values: Array, origin_x: float, origin_y: float, zoom_x: float, zoom_y: float, shape: tuple[int, ...]
) -> Array:
    """Upsample `values` bilinearly to a block of `shape`, whose first pixel lies at the origin in `values`."""
    height, width = shape
    x = max(0, math.floor(origin_x))
    y = max(0, math.floor(origin_y))
    crop = values[y : y + math.ceil(height / zoom_y) + 2, x : x + math.ceil(width / zoom_x) + 2]
    matrix = np.array([[1 / zoom_x, 0, origin_x - x], [0, 1 / zoom_y, origin_y - y]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(crop, matrix, (width, height), None, flags, cv2.BORDER_REPLICATE)
