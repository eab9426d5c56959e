"""Converts a class activation map to a heat map, and the heat map to defects with masks and boxes."""

from dataclasses import replace

import cv2
import numpy as np

from waferlens.core.arrays import Floats
from waferlens.core.result import Defect
from waferlens.imaging.regions import find_regions, recenter_heat_map, upsample_region

_REGION_THRESHOLD = 0.5  # as a fraction of the peak
_MIN_PEAK_LOGIT = 1e-3
_MAX_REGIONS = 100
_UPSAMPLED_SIDE_LENGTH = 48  # in cells; upsampling a coarser map to this size gives smooth outlines


def normalize_activation_map(activation_map: Floats, cell_offset: float = 0) -> Floats:
    """Scale the map to [0, 1]. The median is subtracted, since image-wide activation does not localize a defect."""
    activation_map = recenter_heat_map(activation_map, cell_offset)
    background = max(float(np.median(activation_map)), 0)
    heat_map: Floats = np.maximum(activation_map - background, 0).astype(np.float32)
    peak_value = heat_map.max()
    return heat_map / peak_value if peak_value > _MIN_PEAK_LOGIT else np.zeros_like(heat_map)


def localize_defect(heat_map: Floats, image_size: tuple[int, int], image_defect: Defect) -> list[Defect]:
    """Narrow `image_defect`, which covers the whole image, to each region of `heat_map`.

    If there is no region, `image_defect` is returned unchanged.
    """
    image_width, image_height = image_size
    upsampling_factor = max(2, round(_UPSAMPLED_SIDE_LENGTH / max(heat_map.shape)))
    grid_width = min(image_width, upsampling_factor * heat_map.shape[1])
    grid_height = min(image_height, upsampling_factor * heat_map.shape[0])
    upsampled_map = cv2.resize(heat_map, (grid_width, grid_height), interpolation=cv2.INTER_CUBIC)
    regions = sorted(find_regions(upsampled_map, _REGION_THRESHOLD), key=lambda region: -region.peak_value)
    defects = []
    for region in regions[:_MAX_REGIONS]:
        patch = upsample_region(region, upsampled_map, _REGION_THRESHOLD, image_size)
        score = round(image_defect.score * region.peak_value / regions[0].peak_value, 5)
        peak_x = round(region.peak[0] * image_width / grid_width, 2)
        peak_y = round(region.peak[1] * image_height / grid_height, 2)
        defects.append(replace(image_defect, score=score, box=patch.box, peak=(peak_x, peak_y), patch=patch))
    return defects or [image_defect]
