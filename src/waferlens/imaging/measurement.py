"""Measurement of a defect's size, shape and contrast from its mask."""

import math

import cv2
import numpy as np

from waferlens.core.arrays import Array, Floats
from waferlens.core.image import Image
from waferlens.core.result import Measurements, Patch

_POLYGON_TOLERANCE = 0.95  # pixels; a stair-stepped outline this close to a straight line is measured as that line
_MIN_ANISOTROPY = 0.15  # below it, the second moments do not define a major axis
_SURROUND_WIDTH = 5  # pixels around the defect, against which its contrast is measured


def measure_defect(patch: Patch, image: Image) -> Measurements:
    mask = patch.pixels.view(np.uint8)
    moments = cv2.moments(mask, binaryImage=True)
    area = round(moments["m00"])
    centroid_x = patch.x + moments["m10"] / area + 0.5
    centroid_y = patch.y + moments["m01"] / area + 0.5
    contours, hierarchy = cv2.findContours(mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    perimeter = sum(
        _measure_contour_length(contour, is_hole=parent_index >= 0)
        for contour, parent_index in zip(contours, hierarchy[0, :, 3].tolist(), strict=True)
    )
    contour_points = np.concatenate(contours)[:, 0].astype(np.float32)
    length, width, angle = _measure_extents(contour_points, moments)
    pixel_size_nm = image.pixel_size_nm

    def convert_to_nm(value_px: float, power: int = 1) -> float | None:
        return float(f"{value_px * pixel_size_nm**power:.6g}") if pixel_size_nm else None

    return Measurements(
        centroid=(round(centroid_x, 2), round(centroid_y, 2)),
        area_px=area,
        perimeter_px=round(perimeter, 2),
        length_px=round(length, 2),
        width_px=round(width, 2),
        aspect_ratio=round(length / width, 3),
        orientation_deg=round(-math.degrees(angle), 1) % 180,
        contrast=_measure_contrast(patch, image.picture),
        area_nm2=convert_to_nm(area, power=2),
        perimeter_nm=convert_to_nm(perimeter),
        length_nm=convert_to_nm(length),
        width_nm=convert_to_nm(width),
    )


def _measure_contour_length(contour: Array, is_hole: bool) -> float:
    polygon = cv2.approxPolyDP(contour, _POLYGON_TOLERANCE, closed=True)
    length = cv2.arcLength(polygon, closed=True)
    # A contour runs through pixel centers. Moving it out by half a pixel adds pi, or subtracts pi for a hole.
    return length - math.pi if is_hole else length + math.pi


def _measure_extents(points: Floats, moments: dict[str, float]) -> tuple[float, float, float]:
    """Return the caliper diameters along and across the major axis, and its angle in radians with y pointing down."""
    stretch = moments["mu20"] - moments["mu02"]
    shear = 2 * moments["mu11"]
    if math.hypot(stretch, shear) > _MIN_ANISOTROPY * (moments["mu20"] + moments["mu02"]):
        angle = math.atan2(shear, stretch) / 2
    else:
        rectangle_angle = math.radians(cv2.minAreaRect(points)[2])
        angle = (rectangle_angle + math.pi / 4) % (math.pi / 2) - math.pi / 4
    cos = math.cos(angle)
    sin = math.sin(angle)
    xs, ys = points.T
    length = float(np.ptp(xs * cos + ys * sin)) + 1
    width = float(np.ptp(ys * cos - xs * sin)) + 1
    if length >= width:
        return length, width, angle
    return width, length, angle + math.pi / 2


def _measure_contrast(patch: Patch, picture: Array) -> float | None:
    """Return the Michelson contrast, which is independent of bit depth, or None if no pixel surrounds the defect."""
    x1, y1, x2, y2 = patch.box
    left_margin = min(x1, _SURROUND_WIDTH)
    top_margin = min(y1, _SURROUND_WIDTH)
    crop = picture[y1 - top_margin : y2 + _SURROUND_WIDTH, x1 - left_margin : x2 + _SURROUND_WIDTH]
    defect_mask = np.zeros(crop.shape[:2], np.uint8)
    defect_mask[top_margin : top_margin + y2 - y1, left_margin : left_margin + x2 - x1] = patch.pixels
    kernel_size = 2 * _SURROUND_WIDTH + 1
    surround_mask = cv2.dilate(defect_mask, np.ones((kernel_size, kernel_size), np.uint8)) - defect_mask
    if not surround_mask.any():
        return None
    defect_level = sum(cv2.mean(crop, defect_mask))
    surround_level = sum(cv2.mean(crop, surround_mask))
    if defect_level == surround_level:
        return 0.0
    return round((defect_level - surround_level) / (abs(defect_level) + abs(surround_level)), 4)
