"""Paste labelled defects onto other backgrounds, unchanged or distorted into new defects."""

import math

import cv2
import numpy as np

from waferlens.core.arrays import Floats

FULL_COVERAGE = 255

_LOG_ZOOM_RANGE = 0.9
_LOG_STRETCH_RANGE = 0.3
_WARP_GRID_SIZE = 7
_WARP_SIGMA = 3.0  # in pixels
_LOG_CONTRAST_RANGE = (-1.0, 0.35)
_INVERSION_PROBABILITY = 0.3


def paste_distorted_defects(
    pixels: Floats,
    mask_planes: Floats,
    source_pixels: Floats,
    source_mask_planes: Floats,
    rotate: bool,
    rng: np.random.Generator,
) -> None:
    """Paste the defects with another size, direction, shape and contrast, since a few labels show few of those.

    The result has no class, because any of these changes may turn one class into another.
    """
    coordinates = _sample_distortion(pixels.shape[1], rotate, rng)
    distorted_pixels = np.stack(
        [cv2.remap(channel, *coordinates, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT) for channel in source_pixels]
    ).astype(np.float32)
    coverage = cv2.remap(source_mask_planes[0], *coordinates, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
    contrast = math.exp(rng.uniform(*_LOG_CONTRAST_RANGE)) * (-1 if rng.random() < _INVERSION_PROBABILITY else 1)
    paste_defects(pixels, mask_planes, distorted_pixels, np.stack([coverage, np.zeros_like(coverage)]), contrast)


def paste_defects(
    pixels: Floats, mask_planes: Floats, source_pixels: Floats, source_mask_planes: Floats, contrast: float = 1
) -> None:
    """Blend the source's defects into `pixels` and `mask_planes` in place, matching local brightness and contrast.

    `contrast` multiplies the change of the pixels.
    """
    defect_mask = (source_mask_planes[0] > FULL_COVERAGE / 4).view(np.uint8)
    dilated_mask = cv2.dilate(defect_mask, np.ones((7, 7), np.uint8))
    alpha = cv2.GaussianBlur(dilated_mask.astype(np.float32), (0, 0), 1.5)
    surround_mask = (cv2.dilate(defect_mask, np.ones((13, 13), np.uint8)) > 0) & (alpha < 0.5)
    if not surround_mask.any():
        return
    background = pixels[:, surround_mask]
    source_background = source_pixels[:, surround_mask]
    gain = np.clip(background.std() / (source_background.std() + 1e-3), 0.6, 1.5)
    centered_source = source_pixels - source_background.mean(axis=1)[:, None, None]
    matched_source = centered_source * gain + background.mean(axis=1)[:, None, None]
    pixels += contrast * alpha * (matched_source - pixels)
    mask_planes += alpha * (source_mask_planes - mask_planes)


def _sample_distortion(side: int, rotate: bool, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Return the x and y in the source of each pixel: a rotation and zoom about the center, plus a smooth warp."""
    angle = rng.uniform(-math.pi, math.pi) if rotate else 0
    steps = np.exp(_LOG_ZOOM_RANGE * rng.uniform(-1, 1) + _LOG_STRETCH_RANGE * rng.uniform(-1, 1) * np.array([1, -1]))
    axes = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]) * steps
    offsets = np.arange(side) - side / 2
    warps = rng.normal(0, _WARP_SIGMA * steps.mean(), (2, _WARP_GRID_SIZE, _WARP_GRID_SIZE))
    x, y = (
        (
            side / 2
            + x_step * offsets
            + y_step * offsets[:, None]
            + cv2.resize(warp, (side, side), interpolation=cv2.INTER_CUBIC)
        )
        for (x_step, y_step), warp in zip(axes, warps, strict=True)
    )
    return x.astype(np.float32), y.astype(np.float32)
