"""Copies of a training frame with the acquisition faults that the quality gate's probes detect."""

from dataclasses import replace

import cv2
import numpy as np

from waferlens.core.arrays import Array, Floats
from waferlens.imaging.brightness import estimate_brightness_range
from waferlens.inference.card import Preprocessing
from waferlens.inference.frames import Frame, compute_working_size

_BLUR_SIGMA_RANGE = (2.5, 4.0)  # in working pixels
_MAGNIFICATION_FACTOR = 4
_CROP_COUNT = 2
_MAX_PATCH_SIDE = 200
_HARMLESS_ZOOM = 1.05
_HARMLESS_NOISE = 0.015  # relative to the intensity range


def simulate_faults(frame: Frame, rng: np.random.Generator) -> list[Frame]:
    """Return a frame of the same size for each probe of `FeatureGate`, in their order."""
    pixels = frame.pixels.astype(np.float32)
    height, width = pixels.shape[:2]
    blurred = cv2.GaussianBlur(pixels, (0, 0), rng.uniform(*_BLUR_SIGMA_RANGE) * width / frame.width)
    noise_level = float(np.median(np.abs(pixels - cv2.blur(pixels, (3, 3))))) * 1.5  # a robust standard deviation
    noise = noise_level * rng.standard_normal(pixels.shape, np.float32)

    small_size = (max(1, width // _MAGNIFICATION_FACTOR), max(1, height // _MAGNIFICATION_FACTOR))
    small = cv2.resize(pixels, small_size, interpolation=cv2.INTER_AREA)
    padding = (0, height - small_size[1], 0, width - small_size[0])
    wide_field = cv2.copyMakeBorder(small, *padding, cv2.BORDER_REFLECT)

    def blank_half(level: float) -> Floats:
        copy = pixels.copy()
        halves = (np.s_[height // 2 :], np.s_[: height // 2], np.s_[:, width // 2 :], np.s_[:, : width // 2])
        half = halves[rng.integers(len(halves))]
        copy[half] = level + rng.random() * noise[half]
        return copy

    return [
        _replace_pixels(frame, blurred),
        _replace_pixels(frame, blurred + noise),
        _replace_pixels(frame, wide_field),
        _replace_pixels(frame, _zoom_in(pixels, _MAGNIFICATION_FACTOR) + noise / 2),
        _replace_pixels(frame, blank_half(frame.black_level + rng.random() * frame.intensity_range)),
        _replace_pixels(frame, blank_half(frame.black_level * rng.random())),
    ]


def simulate_small_images(
    frame: Frame, preprocessing: Preprocessing, rng: np.random.Generator
) -> tuple[Frame, list[Frame]]:
    """Return the whole frame at a lower magnification, and crops of that size at the original magnification."""
    # The image is smaller in its file, and `create_frame` then brings it to the working size.
    file_size = np.array([frame.width, frame.height]) / (_MAGNIFICATION_FACTOR * preprocessing.scale)
    width, height = compute_working_size(file_size[0], file_size[1], preprocessing)
    stored_size = np.minimum((width, height), file_size).clip(min=1).astype(int).tolist()

    def create_small_frame(pixels: Array) -> Frame:
        resized = cv2.resize(pixels, stored_size, interpolation=cv2.INTER_AREA)
        return replace(_replace_pixels(frame, resized), width=width, height=height)

    source_shape = np.array(frame.pixels.shape[:2])
    row_count, column_count = (source_shape // _MAGNIFICATION_FACTOR).clip(min=1)
    origins = rng.integers(source_shape - (row_count, column_count) + 1, size=(_CROP_COUNT, 2))
    crops = [create_small_frame(frame.pixels[y : y + row_count, x : x + column_count]) for y, x in origins]
    return create_small_frame(frame.pixels), crops


def simulate_harmless_changes(frame: Frame, preprocessing: Preprocessing, rng: np.random.Generator) -> list[Frame]:
    """Return copies that the gate must accept, even if the training images barely vary."""
    pixels = _zoom_in(frame.pixels.astype(np.float32), _HARMLESS_ZOOM)
    noise = _HARMLESS_NOISE * frame.intensity_range * rng.standard_normal(pixels.shape, np.float32)
    frames = [_replace_pixels(frame, pixels + noise)]
    if preprocessing.fit is None and max(frame.width, frame.height) <= _MAX_PATCH_SIDE:
        # A larger field of the same surface has far fewer cells at its border.
        height, width = frame.pixels.shape[:2]
        large_field = cv2.copyMakeBorder(frame.pixels, height, height, width, width, cv2.BORDER_REFLECT)
        frames.append(replace(frame, pixels=large_field, width=3 * frame.width, height=3 * frame.height))
    return frames


def _zoom_in(pixels: Floats, factor: float) -> Floats:
    height, width = pixels.shape[:2]
    x = int(width * (1 - 1 / factor) / 2)
    y = int(height * (1 - 1 / factor) / 2)
    return np.asarray(cv2.resize(pixels[y : height - y, x : width - x], (width, height)))


def _replace_pixels(frame: Frame, pixels: Array) -> Frame:
    dtype = frame.pixels.dtype
    if dtype.kind == "u":  # the rounding is the only noise in a blurred file, so a copy needs it too
        pixels = np.rint(pixels).clip(0, np.iinfo(dtype).max).astype(dtype)
    frame = replace(frame, pixels=pixels)
    black_level, intensity_range = estimate_brightness_range(np.ascontiguousarray(frame.pixels_without_reference))
    return replace(frame, black_level=black_level, intensity_range=intensity_range)
