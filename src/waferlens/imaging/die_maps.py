"""Die maps: images with one pixel per die, whose state is off-wafer, pass or fail."""

import cv2
import numpy as np

from waferlens.core.arrays import Array
from waferlens.core.errors import InputError
from waferlens.core.image import to_gray

DIE_OFF_WAFER = 0
DIE_PASS = 128
DIE_FAIL = 255

_MIN_FILL_FRACTION = 0.6  # of the wafer's bounding box; a round wafer fills 0.79


def decode_die_states(pixels: Array) -> Array:
    """Convert a map of 0, 1 and 2, or of black, gray and white, to the `DIE_*` values, cropped to the wafer."""
    pixels = to_gray(pixels)
    max_value = float(pixels.max())
    if max_value <= 2:
        full_scale = 2
    elif max_value <= 255:
        full_scale = 255
    else:
        full_scale = 65535
    levels = pixels * np.float32(2 / full_scale)
    states = np.rint(levels).clip(0, 2).astype(np.uint8)
    x, y, width, height = cv2.boundingRect(states)
    # Sparse white pixels on black, without any passing die, are a different type of image.
    is_sparse_binary = 1 not in states and np.count_nonzero(states) <= _MIN_FILL_FRACTION * width * height
    if is_sparse_binary or np.abs(levels - states).max() > 0.1:
        raise InputError(
            "the image is not a die map: expected black outside the wafer, mid-grey for a passing die "
            "and white for a failing die"
        )
    return np.array([DIE_OFF_WAFER, DIE_PASS, DIE_FAIL], np.uint8)[states[y : y + height, x : x + width]]


def resize_die_map(states: Array, side: int) -> Array:
    """Resize to a square, because the wafer is round even if its dies are not square."""
    return cv2.resize(states, (side, side), interpolation=cv2.INTER_AREA)
