"""Decoded images with their metadata, and pixel format conversion."""

from dataclasses import dataclass

import cv2
import numpy as np

from waferlens.core.arrays import Array
from waferlens.core.errors import InputError
from waferlens.core.reasons import Reason

_MAX_PIXELS = 400_000_000
_MAX_SIDE = 1_000_000
_SUPPORTED_DTYPES = (np.uint8, np.uint16, np.int16, np.float32)


@dataclass(frozen=True, eq=False)
class Reference:
    """A grayscale image of a good die, aligned to `Image.picture` and matched to its brightness."""

    pixels: Array
    overlap_box: tuple[int, int, int, int]  # the region of the picture that the reference covers
    alignment_failure: Reason | None  # set if the reference is unusable for comparison
    origin: tuple[str, int] | None = None  # file and page


@dataclass(frozen=True, eq=False)
class Image:
    """Pixels at their original bit depth: (height, width) if grayscale, (height, width, 3) if RGB."""

    pixels: Array
    pixel_size_nm: float | None = None
    data_bar_height: int = 0
    reference: Reference | None = None

    @property
    def width(self) -> int:
        return int(self.pixels.shape[1])

    @property
    def height(self) -> int:
        return int(self.pixels.shape[0])

    @property
    def alignment_failure(self) -> Reason | None:
        """None also for an image without a reference."""
        return self.reference.alignment_failure if self.reference else None

    @property
    def picture(self) -> Array:
        """The pixels above the data bar."""
        return self.pixels[: self.height - self.data_bar_height]


def check_image_size(width: int, height: int) -> None:
    if width < 1 or height < 1:
        raise InputError(f"the image has no pixels: its size is {width} x {height}")
    if width * height > _MAX_PIXELS or max(width, height) > _MAX_SIDE:
        raise InputError(
            f"{width} x {height} pixels is over the size limit "
            f"({_MAX_PIXELS // 10**6} megapixels, {_MAX_SIDE:,} pixels per side)"
        )


def normalize_pixel_format(array: Array) -> Array:
    """Convert an image array to grayscale or RGB without alpha, in a dtype that OpenCV supports."""
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and 1 <= array.shape[2] <= 4)
    if array.dtype.kind not in "buif" or not has_image_shape:
        raise InputError(
            "expected a numeric array of height x width, or height x width x 1 to 4 channels; "
            f"got dtype {array.dtype} and shape {array.shape}"
        )
    check_image_size(array.shape[1], array.shape[0])
    if array.ndim == 3:
        array = array[..., 0] if array.shape[2] < 3 else array[..., :3]
    if array.dtype == np.bool_:
        array = array * np.uint8(255)
    elif array.dtype not in _SUPPORTED_DTYPES:
        array = array.astype(np.float32)
    if array.dtype == np.float32 and not (np.isfinite(array.min()) and np.isfinite(array.max())):
        raise InputError("the image contains pixel values that are not finite (NaN or infinity)")
    if array.ndim == 3 and array.dtype == np.int16:  # OpenCV's color conversion does not support int16
        return np.ascontiguousarray(array, np.float32)
    return np.ascontiguousarray(array)


def to_gray(pixels: Array) -> Array:
    return pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
