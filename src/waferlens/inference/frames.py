"""Preprocessing of an image into network input. Training and inspection share it through `Frame`."""

import math
from dataclasses import dataclass, replace

import cv2
import numpy as np

from waferlens.core.arrays import Array, Floats
from waferlens.core.image import Image, to_gray
from waferlens.core.reasons import Reason, ReasonCode
from waferlens.imaging.brightness import estimate_brightness_range
from waferlens.imaging.die_maps import DIE_FAIL, DIE_OFF_WAFER, decode_die_states, resize_die_map
from waferlens.inference.card import Preprocessing

INPUT_SIDE_RATIO_RANGE = (0.5, 1.5)  # relative to the typical working side

_MAX_ZOOM = 2.0  # resampling compensates for a pixel size that differs from training by up to this factor
_MAX_SQUARE_OVERSIZE = 1.25  # an image up to this factor larger than a square input is still resized to one tile


@dataclass(frozen=True, eq=False)
class Frame:
    """An image of `width` x `height` working pixels. Upscaling is deferred until a window is extracted."""

    pixels: Array
    width: int
    height: int
    black_level: float  # the stored value that is normalized to -1
    intensity_range: float  # the difference from `black_level` to the value normalized to +1; 0 for a blank picture

    @property
    def pixels_without_reference(self) -> Array:
        """The pixels without the reference, which is the last of two or four channels."""
        channel_count = self.pixels.shape[2] if self.pixels.ndim == 3 else 1
        if channel_count == 2:
            return self.pixels[..., 0]
        if channel_count == 4:
            return self.pixels[..., :3]
        return self.pixels

    def to_network_input(self) -> Floats:
        return self.extract_window(0, 0, self.width, self.height)

    def extract_window(self, x: int, y: int, width: int, height: int) -> Floats:
        """Return the network input for a rectangle. Outside the picture, edge pixels are replicated."""
        if self.pixels.shape[:2] != (self.height, self.width):
            return self.extract_affine_window(np.eye(2), np.array([x, y], float), width, height)
        window = self.pixels[y : y + height, x : x + width]
        if window.shape[:2] != (height, width):
            bottom_padding = height - window.shape[0]
            right_padding = width - window.shape[1]
            window = cv2.copyMakeBorder(window, 0, bottom_padding, 0, right_padding, cv2.BORDER_REPLICATE)
        return self._normalize_window(window)

    def extract_affine_window(
        self, axes: Floats, origin: Floats, width: int, height: int, reflect_border: bool = False
    ) -> Floats:
        """Return the network input whose point p samples the frame at `origin + axes @ p`.

        Outside the picture, edge pixels are replicated, or the picture is reflected if `reflect_border` is set.
        """
        matrix = []
        slices = []
        stored_size = self.pixels.shape[1::-1]  # width, height
        for (x_step, y_step), start, ratio, extent in zip(
            axes.tolist(), origin.tolist(), self._stored_per_working_pixel, stored_size, strict=True
        ):
            x_step *= ratio
            y_step *= ratio
            start = start * ratio + (x_step + y_step) / 2 - 0.5  # OpenCV's coordinates refer to pixel centers
            # Crop to the sampled range first: OpenCV's warp is limited to 32,767 pixels per side.
            center = start + (x_step * width + y_step * height) / 2
            radius = (abs(x_step) * width + abs(y_step) * height) / 2 + 3
            crop_start = int(min(max(center - radius, 0), extent - 1))
            crop_stop = max(int(center + radius), crop_start + 1)
            matrix.append((x_step, y_step, start - crop_start))
            slices.append(slice(crop_start, crop_stop))
        columns, rows = slices
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        border_mode = cv2.BORDER_REFLECT if reflect_border else cv2.BORDER_REPLICATE
        window = cv2.warpAffine(self.pixels[rows, columns], np.array(matrix), (width, height), None, flags, border_mode)
        return self._normalize_window(window)

    def downscale(self, factor: int) -> Frame:
        if factor == 1:
            return self
        width = max(1, round(self.width / factor))
        height = max(1, round(self.height / factor))
        return replace(self, pixels=_downscale_pixels(self.pixels, width, height), width=width, height=height)

    def crop(self, x: int, y: int, width: int, height: int) -> Frame:
        stored_box = np.tile(self._stored_per_working_pixel, 2) * (x, y, x + width, y + height)
        x1, y1, x2, y2 = np.rint(stored_box).astype(int)
        return replace(self, pixels=self.pixels[y1:y2, x1:x2], width=width, height=height)

    @property
    def _stored_per_working_pixel(self) -> tuple[float, float]:
        return self.pixels.shape[1] / self.width, self.pixels.shape[0] / self.height

    def _normalize_window(self, window: Array) -> Floats:
        channels_first = window[None] if window.ndim == 2 else window.transpose(2, 0, 1)
        normalized = channels_first.astype(np.float32, order="C")
        normalized -= self.black_level + self.intensity_range / 2
        normalized *= 2 / self.intensity_range if self.intensity_range else 0
        return normalized


def create_frame(image: Image, preprocessing: Preprocessing) -> Frame:
    if preprocessing.die_map and preprocessing.fit:
        side = preprocessing.fit.side
        die_states = resize_die_map(decode_die_states(image.pixels), side)
        return Frame(die_states, side, side, DIE_OFF_WAFER, DIE_FAIL)
    zoom = min(_compute_zoom(image.pixel_size_nm, preprocessing), _MAX_ZOOM)
    picture = to_gray(image.picture) if preprocessing.channels == 1 else image.picture
    width, height = compute_working_size(picture.shape[1] * zoom, picture.shape[0] * zoom, preprocessing)
    pixels = _downscale_pixels(picture, width, height)
    if preprocessing.channels == 3 and pixels.ndim == 2:
        pixels = np.repeat(pixels[..., None], 3, axis=2)
    black_level, intensity_range = estimate_brightness_range(pixels)
    if preprocessing.references and image.reference:
        pixels = np.dstack([pixels, _downscale_pixels(image.reference.pixels, width, height)])
    return Frame(pixels, width, height, black_level, intensity_range)


def compute_working_size(width: float, height: float, preprocessing: Preprocessing) -> tuple[int, int]:
    scale = preprocessing.scale
    input_size = preprocessing.fit
    if input_size is None:
        return max(1, round(width * scale)), max(1, round(height * scale))
    if input_size.square:
        min_sides = (width * input_size.least_scale, height * input_size.least_scale)
        sides = [input_size.side if side <= _MAX_SQUARE_OVERSIZE * input_size.side else side for side in min_sides]
    else:
        # A common scale for all images keeps defect size informative; it is clamped only for unusual image sizes.
        min_scale, max_scale = (ratio * input_size.side / math.sqrt(width * height) for ratio in INPUT_SIDE_RATIO_RANGE)
        scale = min(max(scale, min_scale), max_scale)
        scale = max(scale, input_size.least_scale)
        sides = [width * scale, height * scale]
    working_width, working_height = (max(1, round(side / input_size.step)) * input_size.step for side in sides)
    return working_width, working_height


def check_pixel_size(pixel_size_nm: float | None, preprocessing: Preprocessing) -> Reason | None:
    """Return a review reason if `pixel_size_nm` is too far from the training range for resampling to be reliable."""
    zoom = _compute_zoom(pixel_size_nm, preprocessing)
    if preprocessing.pixel_size_nm is None or 1 / _MAX_ZOOM <= round(zoom, 3) <= _MAX_ZOOM:
        return None
    finest, coarsest = preprocessing.pixel_size_nm
    trained_range = f"{finest:.4g}" if finest == coarsest else f"{finest:.4g} to {coarsest:.4g}"
    return Reason(ReasonCode.PIXEL_SIZE_OUT_OF_RANGE, pixel_size=pixel_size_nm, trained_range=trained_range)


def _compute_zoom(pixel_size_nm: float | None, preprocessing: Preprocessing) -> float:
    """Return the scale factor that brings `pixel_size_nm` into the training range, or 1 if either is unknown."""
    if pixel_size_nm is None or preprocessing.pixel_size_nm is None:
        return 1.0
    finest, coarsest = preprocessing.pixel_size_nm
    return pixel_size_nm / min(max(pixel_size_nm, finest), coarsest)


def _downscale_pixels(pixels: Array, width: int, height: int) -> Array:
    if width >= pixels.shape[1] and height >= pixels.shape[0]:
        return pixels
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
