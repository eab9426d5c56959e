"""Reader for label masks: converts a mask image to levels, where 0 is background and other values identify classes."""

import cv2
import numpy as np
from PIL import Image as Pillow
from PIL import PngImagePlugin

from waferlens.core.arrays import Array
from waferlens.core.errors import InputError
from waferlens.core.image import normalize_pixel_format
from waferlens.formats.images import list_pages, open_page

MAX_MASK_LEVELS = 32
WHITE_LEVEL = 255  # the level of all white and near-white pixels
COLOR_LEVEL_OFFSET = 1 << 24  # added to a packed RGB color to give its level

_MIN_NEAR_WHITE_LEVEL = 200
_SOFT_EDGE_FRACTION_THRESHOLD = 0.9
_MIN_NOISE_LEVEL_COUNT = 4


def read_mask_levels(path: str) -> Array:
    """A mask with soft edges or compression noise is binarized: its brighter half becomes `WHITE_LEVEL`."""
    pixels = _read_mask_pixels(path)
    if pixels.ndim == 2:
        return _convert_gray_to_levels(pixels)
    colors = pixels.reshape(-1, 3)
    if _has_color(colors):
        return _convert_color_to_levels(pixels)
    return _convert_gray_to_levels(pixels[..., 0])


def _read_mask_pixels(path: str) -> Array:
    page, *extra_pages = list_pages(path)
    if extra_pages:
        raise InputError(f"a mask must have one page, but the file has {len(extra_pages) + 1}")
    with open_page(page) as opened_page, open(path, "rb") as file:
        try:
            is_png = file.read(2) == b"\x89P"
            if not is_png:
                return normalize_pixel_format(opened_page.decode(True))
            if opened_page.bit_depth > 8:
                return opened_page.decode(True)
            file.seek(0)
            return _decode_png_mask(PngImagePlugin.PngImageFile(file))
        except (OSError, ValueError, SyntaxError, RuntimeError) as error:
            raise InputError(f"the file is corrupt ({error})") from None


def _decode_png_mask(png: Pillow.Image) -> Array:
    """Return the indices of a color palette, or the alpha channel if only some pixels are transparent."""
    if png.mode == "P":
        palette = np.array(png.getpalette() or [0, 0, 0], np.uint8).reshape(-1, 3)
        starts_with_black = (palette[0] == 0).all()
        if starts_with_black and _has_color(palette):
            return np.asarray(png)
        png = png.convert("RGBA")  # a PNG optimizer writes its palette in arbitrary order
    pixels = np.asarray(png)
    if png.mode in ("LA", "RGBA"):
        alpha = pixels[..., -1]
        if alpha.min() == 0 and alpha.max() > 0:
            return alpha
    return normalize_pixel_format(pixels)


def _has_color(colors: Array) -> bool:
    """Return whether any row of `colors` (N x 3) is not gray."""
    return bool((colors != colors[:, :1]).any())


def _convert_color_to_levels(pixels: Array) -> Array:
    colors = (pixels >> 8 if pixels.dtype == np.uint16 else pixels).astype(np.int32)
    packed_colors = colors[..., 0] << 16 | colors[..., 1] << 8 | colors[..., 2]
    is_foreground = packed_colors > 0
    if len(np.unique(packed_colors[is_foreground])) <= MAX_MASK_LEVELS:
        return np.where(is_foreground, packed_colors + COLOR_LEVEL_OFFSET, 0)
    return _convert_binary_to_levels(pixels.max(axis=2) > pixels.max() / 2)


def _convert_gray_to_levels(pixels: Array) -> Array:
    if pixels.min() < 0:
        raise InputError(f"the mask has negative values (minimum {pixels.min():g})")
    max_value = pixels.max()
    has_fractional_values = pixels.dtype.kind == "f" and (pixels % 1).any()
    if has_fractional_values:
        return _convert_binary_to_levels(pixels > max(1, max_value) / 2)
    if max_value <= WHITE_LEVEL:
        levels = pixels.astype(np.uint8)
    else:
        levels = np.rint(pixels * (WHITE_LEVEL / max_value)).astype(np.uint8)
    if _has_soft_edges_or_noise(levels):
        return _convert_binary_to_levels(levels > WHITE_LEVEL // 2)
    return np.where(levels >= _MIN_NEAR_WHITE_LEVEL, np.uint8(WHITE_LEVEL), levels)


def _convert_binary_to_levels(is_foreground: Array) -> Array:
    return is_foreground * np.uint8(WHITE_LEVEL)


def _has_soft_edges_or_noise(levels: Array) -> bool:
    """Class levels form uniform regions. Soft-edge pixels have a brighter neighbor, and noise forms no region."""
    foreground_levels = np.flatnonzero(np.bincount(levels.ravel())[1:]) + 1
    level_count = len(foreground_levels)
    if level_count < 2 or foreground_levels[-1] <= MAX_MASK_LEVELS:
        return False
    if level_count > MAX_MASK_LEVELS:
        return True
    is_intermediate = (levels > 0) & (levels < foreground_levels[-1])
    kernel = np.ones((3, 3), np.uint8)
    local_maxima = cv2.dilate(levels, kernel)[is_intermediate]
    local_minima = cv2.erode(levels, kernel)[is_intermediate]
    is_noise = level_count >= _MIN_NOISE_LEVEL_COUNT and (local_maxima > local_minima).all()
    soft_edge_fraction = (local_maxima > levels[is_intermediate]).mean()
    return bool(is_noise or soft_edge_fraction > _SOFT_EDGE_FRACTION_THRESHOLD)
