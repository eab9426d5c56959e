"""Rendering of images with their defects, masks and heat maps."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache

import cv2
import numpy as np
from PIL import Image as Pillow
from PIL import ImageDraw, ImageFont

from waferlens.core.arrays import Array
from waferlens.core.image import Image
from waferlens.core.result import Box, Patch, Result
from waferlens.imaging.brightness import estimate_brightness_range

# Distinguishable on gray, and with the common types of color blindness.
_CLASS_COLORS = (
    "#e69f00",
    "#2f9fe0",
    "#00b386",
    "#e05aa8",
    "#d8c400",
    "#f0552b",
    "#8f7bff",
    "#00c2cf",
    "#a6761d",
    "#7fbf3f",
)
_MAX_PLOT_SIDE = 4096
_MAX_CONTOURS_PER_DEFECT = 12
_HEAT_COLOR = (255, 60, 0)
_HEAT_OPACITY = 0.45


def get_class_color(label: str, classes: Sequence[str] = ()) -> str:
    """Select the color by the index of `label` in `classes`, or by its hash if it is not listed."""
    index = classes.index(label) if label in classes else zlib.crc32(label.encode())
    return _CLASS_COLORS[index % len(_CLASS_COLORS)]


class ImageRenderer:
    """Renders 8-bit views of one image, all with the same contrast."""

    def __init__(self, image: Image) -> None:
        self._pixels = image.pixels
        start, span = estimate_brightness_range(image.picture)
        low = max(start - span / 2, float(image.picture.min()))
        high = min(start + 1.5 * span, float(image.picture.max()))
        if high <= low:  # a blank image is shown at its absolute brightness
            low = 0.0
            high = float(np.iinfo(image.pixels.dtype).max) if image.pixels.dtype.kind in "iu" else 1.0
        self._black_level = low
        self._span = high - low

    def render_region(self, region: Box, zoom: float) -> Array:
        x1, y1, x2, y2 = map(round, region)
        width = max(1, round((x2 - x1) * zoom))
        height = max(1, round((y2 - y1) * zoom))
        interpolation = cv2.INTER_AREA if zoom < 1 else cv2.INTER_LINEAR
        resized = cv2.resize(self._pixels[y1:y2, x1:x2], (width, height), interpolation=interpolation)
        return np.clip((resized.astype(np.float32) - self._black_level) * (255 / self._span), 0, 255).astype(np.uint8)


def encode_jpeg(view: Array, quality: int = 82) -> bytes:
    pixels = view if view.ndim == 2 else view[..., ::-1]  # OpenCV expects BGR
    _, buffer = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])
    return buffer.tobytes()


def overlay_heat_map(view: Array, result: Result) -> Array:
    """Tint `view`, an 8-bit rendering of the whole image, with the heat map of `result` if it has one."""
    if result.evidence is None or not result.height:
        return view
    view_height, view_width = view.shape[:2]
    picture_height = max(1, round(view_height * result.evidence.picture_size[1] / result.height))
    evidence = replace(result.evidence, picture_size=(view_width, picture_height))
    return apply_heat_tint(view, evidence.render_heat_map(view_height))


def apply_heat_tint(view: Array, strength: Array) -> Array:
    alpha = strength[..., None] * _HEAT_OPACITY
    return np.asarray(np.atleast_3d(view) * (1 - alpha) + np.array(_HEAT_COLOR, np.float32) * alpha, np.uint8)


def to_rgb(view: Array) -> Array:
    """Return a writable RGB copy."""
    return np.broadcast_to(np.atleast_3d(view), (*view.shape[:2], 3)).copy()


def draw_mask_outlines(view: Array, mask: Array, color: tuple[int, int, int]) -> Array:
    canvas = to_rgb(view)
    canvas[mask] = 0.75 * canvas[mask] + 0.25 * np.array(color)
    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.drawContours(canvas, contours, -1, color)


def find_patch_contours(patch: Patch) -> list[list[tuple[float, float]]]:
    """Return the outlines of a defect as polygons in image coordinates. Long outlines are simplified."""
    contours, _ = cv2.findContours(patch.pixels.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    polygons = []
    for contour in sorted(contours, key=len, reverse=True)[:_MAX_CONTOURS_PER_DEFECT]:
        tolerance = max(0.5, cv2.arcLength(contour, closed=True) / 1000)
        vertices = cv2.approxPolyDP(contour, tolerance, closed=True)[:, 0].tolist()
        polygons.append([(patch.x + x + 0.5, patch.y + y + 0.5) for x, y in vertices])
    return polygons


def render_result(result: Result, image: Image) -> Pillow.Image:
    zoom = min(1, _MAX_PLOT_SIDE / max(image.width, image.height))
    view = ImageRenderer(image).render_region((0, 0, image.width, image.height), zoom)
    canvas = Pillow.fromarray(overlay_heat_map(view, result)).convert("RGB")
    draw = ImageDraw.Draw(canvas)
    font_size = max(11, max(canvas.size) // 70)
    thin_line_width = max(1, font_size // 12)
    thick_line_width = max(1, font_size // 6)

    @cache
    def load_font(label: str) -> ImageFont.FreeTypeFont:
        return ImageFont.truetype(find_font_file(label), font_size)

    for defect in reversed(result.accepted_defects):  # the highest score is drawn last, on top
        x1, y1, x2, y2 = (coordinate * zoom for coordinate in defect.box)
        color = get_class_color(defect.label)
        if defect.patch:
            for polygon in find_patch_contours(defect.patch):
                draw.line([(x * zoom, y * zoom) for x, y in (*polygon, polygon[0])], color, thin_line_width)
        else:
            line_width = thin_line_width if defect.unsure else thick_line_width
            draw.rectangle((x1, y1, x2, y2), outline=color, width=line_width)

        name = f"{defect.label}?" if defect.unsure else defect.label
        caption = f"{name} {defect.score:.2f}"
        font = load_font(defect.label)
        caption_x = max(0, min(x1, canvas.width - draw.textlength(caption, font)))
        caption_y = y1 - font_size - 4 if y1 > font_size + 4 else y2 + 1
        draw.text((caption_x, caption_y), caption, color, font, stroke_width=2, stroke_fill="black")
    return canvas


@lru_cache(maxsize=1024)
def find_font_file(text: str) -> str:
    """Return DejaVu Sans, unless it lacks a character of `text` and another installed font has all of them."""
    from matplotlib import font_manager  # slow to import, and not needed for inspection

    default_file = font_manager.findfont("DejaVu Sans")
    code_points = {ord(character) for character in text if not character.isspace()}
    installed_fonts = sorted(
        font_manager.fontManager.ttflist, key=lambda font: (font.style != "normal", font.weight != 400, font.name)
    )
    fallback_files = [font.fname for font in installed_fonts if not font.name.startswith("Last Resort")]
    for font_file in (default_file, *fallback_files):
        if code_points <= font_manager.get_font(font_file).get_charmap().keys():
            return font_file
    return default_file
