"""Randomly augmented crops and mosaics, with the transforms that map labels into them."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise, product

import cv2
import numpy as np

from waferlens.core.arrays import Array, Floats
from waferlens.core.boxes import get_box_sides
from waferlens.inference.frames import Frame
from waferlens.training.settings import Augmentation

_STRETCH_FRACTION = 1 / 3  # range of the aspect ratio change, as a fraction of the zoom range
_ZOOM_PROBABILITY = 0.5  # interpolation blurs, and inspection sees the pixels unblurred
_MOSAIC_3X3_PROBABILITY = 0.2
_ILLUMINATION_GRADIENT_PROBABILITY = 0.6
_ILLUMINATION_GAIN = 2.0  # multiplies the setting `brightness`
_BLACK_LEVEL = -1.3  # approximate value of black in a normalized frame


@dataclass(frozen=True)
class Crop:
    """Point `p` of the crop shows point `origin + axes @ p` of the frame."""

    pixels: Floats
    axes: Floats
    origin: Floats

    def transform_boxes(self, corners: Floats) -> Floats:
        """Map boxes from frame coordinates to crop coordinates, without clipping."""
        (a, b), (c, d) = self.axes.tolist()
        inverse_transpose = np.array([[d, -c], [-b, a]]) / (a * d - b * c)
        centers = ((corners[:, :2] + corners[:, 2:]) / 2 - self.origin) @ inverse_transpose
        half_sides = get_box_sides(corners) @ abs(inverse_transpose / 2)
        return np.concatenate([centers - half_sides, centers + half_sides], axis=1)


@dataclass(frozen=True)
class MosaicTile:
    box: tuple[int, int, int, int]  # in mosaic coordinates
    offset: tuple[int, int]  # from the coordinates of the tile's source crop to mosaic coordinates

    @property
    def short_side(self) -> int:
        x1, y1, x2, y2 = self.box
        return min(x2 - x1, y2 - y1)

    def copy_to_mosaic(self, source: Array, mosaic: Array) -> None:
        """Both arrays are channels x crop size x crop size."""
        x1, y1, x2, y2 = self.box
        dx, dy = self.offset
        mosaic[:, y1:y2, x1:x2] = source[:, y1 - dy : y2 - dy, x1 - dx : x2 - dx]


def sample_weighted_index(cumulative_weights: Floats, rng: np.random.Generator) -> int:
    return int(cumulative_weights.searchsorted(rng.random() * cumulative_weights[-1]))


def sample_augmented_crop(
    frame: Frame, center: Floats, crop_size: int, augmentation: Augmentation, rng: np.random.Generator
) -> Crop:
    """Sample a crop around `center`, shifted to lie inside `frame` as far as it fits."""
    # Python floats, because NumPy's overhead on two-element arrays exceeds OpenCV's time for all the pixels.
    draws = rng.random(10).tolist()
    probabilities = (_ZOOM_PROBABILITY, *augmentation.flip_probabilities, 0.5, 0.5)
    is_zoomed, flip_x, flip_y, is_transposed, has_noise = map(operator.lt, draws[:5], probabilities, strict=True)
    zoom, stretch, gain, offset, noise = (2 * draw - 1 for draw in draws[5:])

    # Frame pixels per crop pixel.
    zoom_range = augmentation.zoom if is_zoomed else 0.0
    step_x = math.exp(zoom_range * (zoom + _STRETCH_FRACTION * stretch))
    step_y = math.exp(zoom_range * (zoom - _STRETCH_FRACTION * stretch))
    x, y = center.tolist()
    x = _clamp_center(x, step_x * crop_size / 2, frame.width)
    y = _clamp_center(y, step_y * crop_size / 2, frame.height)
    if flip_x:
        step_x = -step_x
    if flip_y:
        step_y = -step_y
    if is_transposed and augmentation.transpose:
        axes = np.array([[0, step_x], [step_y, 0]])
    else:
        axes = np.array([[step_x, 0], [0, step_y]])
    if is_zoomed and (augmentation.rotation or augmentation.shear):
        axes = sample_rotation_and_shear(rng.uniform(-1, 1), augmentation, rng) @ axes
    (a, b), (c, d) = axes.tolist()
    origin = np.array([round(x - (a + b) * crop_size / 2), round(y - (c + d) * crop_size / 2)], float)

    pixels = frame.extract_affine_window(axes, origin, crop_size, crop_size)
    pixels = apply_color_jitter(pixels, (gain, offset, noise if has_noise else 0.0), augmentation, rng)
    return Crop(pixels, axes, origin)


def sample_rotation_and_shear(rotation_fraction: float, augmentation: Augmentation, rng: np.random.Generator) -> Floats:
    """Return a matrix that rotates by `rotation_fraction` (-1 to 1) of the maximum angle and shears randomly."""
    angle = np.radians(rotation_fraction * augmentation.rotation)
    shear_x, shear_y = np.radians(rng.uniform(-1, 1, 2) * augmentation.shear) if augmentation.shear else (0, 0)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    horizontal_shear = np.array([[1, np.tan(shear_x)], [0, 1]])
    vertical_shear = np.array([[1, 0], [np.tan(shear_y), 1]])
    return np.asarray(rotation @ horizontal_shear @ vertical_shear)


def apply_color_jitter(
    pixels: Floats, jitter_fractions: Iterable[float], augmentation: Augmentation, rng: np.random.Generator
) -> Floats:
    """Change hue, saturation, contrast, brightness and noise in place.

    `jitter_fractions` are the strengths of the last three, each from -1 to 1.
    """
    gain, offset, noise = jitter_fractions
    if len(pixels) >= 3 and (augmentation.hue or augmentation.saturation):
        hue_angle, saturation_change = rng.uniform(-1, 1, 2) * (np.pi * augmentation.hue, augmentation.saturation)
        rgb = pixels[:3]
        gray = rgb.mean(axis=0)
        orthogonal_chroma = (np.roll(rgb, 1, axis=0) - np.roll(rgb, -1, axis=0)) / 3**0.5  # hue rotated by 90 degrees
        chroma = (rgb - gray) * np.cos(hue_angle) + orthogonal_chroma * np.sin(hue_angle)
        pixels[:3] = gray + (1 + saturation_change) * chroma
    # The cube makes most gains small and a few large: a large defect changes the range that normalizes its image.
    pixels *= math.exp(5 * gain**3 * augmentation.brightness)
    pixels += offset * augmentation.brightness
    if noise and augmentation.noise:
        pixels += (rng.random(pixels.shape, np.float32) - 0.5) * np.float32(12**0.5 * abs(noise) * augmentation.noise)
    return pixels


def apply_illumination_gradient(pixels: Floats, augmentation: Augmentation, rng: np.random.Generator) -> None:
    """At random, multiply `pixels` in place by a gain that is random at each corner and interpolated in between."""
    if rng.random() >= _ILLUMINATION_GRADIENT_PROBABILITY:
        return
    corner_gains = np.exp(rng.normal(0, _ILLUMINATION_GAIN * augmentation.brightness, (2, 2))).astype(np.float32)
    _, height, width = pixels.shape
    pixels[:] = (pixels - _BLACK_LEVEL) * cv2.resize(corner_gains, (width, height)) + _BLACK_LEVEL


def sample_mosaic_tiles(probability: float, crop_size: int, rng: np.random.Generator) -> list[MosaicTile]:
    """With `probability`, return the tiles of a 2 x 2 or 3 x 3 mosaic; otherwise an empty list."""
    if not probability or rng.random() >= probability:
        return []
    grid_size = 3 if rng.random() < _MOSAIC_3X3_PROBABILITY else 2
    cuts = np.arange(1, grid_size) + rng.uniform(-0.3, 0.3, (2, grid_size - 1))
    x_cuts, y_cuts = (cuts * crop_size / grid_size).astype(int).tolist()
    return [
        MosaicTile(box=(x1, y1, x2, y2), offset=((x1 + x2 - crop_size) // 2, (y1 + y2 - crop_size) // 2))
        for (x1, x2), (y1, y2) in product(pairwise([0, *x_cuts, crop_size]), pairwise([0, *y_cuts, crop_size]))
    ]


def _clamp_center(center: float, half_length: float, frame_length: int) -> float:
    """Keep a crop inside the frame along one axis or, if the crop is longer, keep the frame inside the crop."""
    low = min(half_length, frame_length - half_length)
    high = max(half_length, frame_length - half_length)
    return min(max(center, low), high)
