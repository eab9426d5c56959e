"""Rendering the thumbnails and image layers of the review page."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import lru_cache
from typing import Literal

import cv2
import numpy as np

from waferlens.core.arrays import Array
from waferlens.core.errors import InputError
from waferlens.core.image import Image
from waferlens.core.result import Box, Result
from waferlens.core.settings import ReadSettings
from waferlens.formats.files import get_file_stamp
from waferlens.formats.images import read_image
from waferlens.formats.masks import HEAT_MAPS_DIRECTORY, MASKS_DIRECTORY, read_map_file
from waferlens.formats.pages import Page
from waferlens.imaging.alignment import align_reference
from waferlens.imaging.drawing import ImageRenderer, apply_heat_tint, draw_mask_outlines, encode_jpeg, to_rgb
from waferlens.inference.settings import InspectSettings
from waferlens.predictors.base import Predictor
from waferlens.report.figures import ReportFigure
from waferlens.station.items import ReviewItem

ImageLayer = Literal["image", "outline", "heat", "reference"]

_THUMBNAIL_SIDE = 224
# Larger images are decoded one at a time, and the last one is cached for zooming.
_LARGE_IMAGE_PIXELS = 4_000_000
_OUTLINE_COLOR = (255, 196, 0)

_large_image_lock = threading.Lock()


def get_thumbnail_region(result: Result) -> Box:
    """Return the whole of a small or classified image, otherwise the area around the highest-scoring defect."""
    inspected_box = result.inspected_box or (0, 0, 1, 1)
    is_small = max(inspected_box[2:]) <= 1.2 * _THUMBNAIL_SIDE
    if is_small or result.probabilities or not result.accepted_defects:
        return inspected_box
    top_defect = result.accepted_defects[0]
    return ReportFigure.from_defect(result, top_defect, _THUMBNAIL_SIDE, min_side=_THUMBNAIL_SIDE // 2).region


def render_item_thumbnail(item: ReviewItem) -> bytes:
    result = item.merged_result
    region = get_thumbnail_region(result)
    x1, y1, x2, y2 = region
    zoom = _THUMBNAIL_SIDE / max(x2 - x1, y2 - y1)
    pixels = to_rgb(read_item_region(item, result, region, zoom))
    if not result.probabilities:  # a classifier's thumbnail shows no boxes
        for box in item.boxes:
            offsets = np.array(box["box"]) - (x1, y1, x1, y1)
            corners = np.rint(offsets * zoom).astype(int).tolist()
            cv2.rectangle(pixels, corners[:2], corners[2:], _OUTLINE_COLOR)
    return encode_jpeg(pixels)


def read_item_region(item: ReviewItem, result: Result, region: Box, zoom: float) -> Array:
    with _open_image(item, result) as image:
        return ImageRenderer(image).render_region(region, zoom)


def render_item_image(
    item: ReviewItem,
    result: Result,
    layer: ImageLayer,
    region: Box | None,
    max_side: int,
    model: Predictor[InspectSettings] | None,
) -> bytes:
    """Render `region` (None for the whole image) as a JPEG whose longer side is at most `max_side` pixels."""
    with _open_image(item, result) as image:
        x1, y1, x2, y2 = _clip_region(region, image) if region else (0, 0, image.width, image.height)
        zoom = min(1, max_side / max(x2 - x1, y2 - y1))
        source = _read_aligned_reference(item, result, image) if layer == "reference" else image
        pixels = ImageRenderer(source).render_region((x1, y1, x2, y2), zoom)
        output_size = (pixels.shape[1], pixels.shape[0])
        if layer == "outline":
            mask = _read_stored_map(item, result, MASKS_DIRECTORY)
            mask = cv2.resize(mask[y1:y2, x1:x2], output_size, interpolation=cv2.INTER_AREA)
            pixels = draw_mask_outlines(pixels, mask > 0, _OUTLINE_COLOR)
        elif layer == "heat":
            heat_map = _get_heat_map(item, result, model)
            heat_map = cv2.resize(heat_map[y1:y2, x1:x2], output_size, interpolation=cv2.INTER_AREA)
            pixels = apply_heat_tint(pixels, heat_map / np.float32(255))
    return encode_jpeg(pixels, 95)


def list_available_layers(
    item: ReviewItem, result: Result, model: Predictor[InspectSettings] | None
) -> list[ImageLayer]:
    layers: list[ImageLayer] = ["image"]
    if item.find_map_file(MASKS_DIRECTORY, result):
        layers.append("outline")
    can_compute_heat_map = model and model.gives_masks and not model.reads_die_maps
    if can_compute_heat_map or item.find_map_file(HEAT_MAPS_DIRECTORY, result):
        layers.append("heat")
    if result.reference:
        layers.append("reference")
    return layers


@contextmanager
def _open_image(item: ReviewItem, result: Result) -> Iterator[Image]:
    page = item.get_page(result.image, result.page)
    is_large = (result.width or 0) * (result.height or 0) > _LARGE_IMAGE_PIXELS
    with _large_image_lock if is_large else nullcontext():
        if is_large:
            image = _read_image_cached(page, get_file_stamp(page.path), item.read_settings)
        else:
            image = read_image(page, item.read_settings)
        if (image.width, image.height) != (result.width, result.height):
            raise InputError("the file has changed since it was inspected")
        yield image


@lru_cache(1)
def _read_image_cached(page: Page, _stamp: str | None, settings: ReadSettings) -> Image:
    """`_stamp` is part of the cache key, so a modified file is read again."""
    return read_image(page, settings)


def _clip_region(region: Box, image: Image) -> tuple[int, int, int, int]:
    limits = (image.width, image.height, image.width, image.height)
    x1, y1, x2, y2 = (round(min(max(value, 0), limit)) for value, limit in zip(region, limits, strict=True))
    if x2 <= x1 or y2 <= y1:
        raise InputError(f"the region {region} is empty or lies outside the {image.width} × {image.height} image")
    return x1, y1, x2, y2


def _read_aligned_reference(item: ReviewItem, result: Result, image: Image) -> Image:
    """Align the reference with `image`, so that only the defect changes when the reviewer toggles between them."""
    if not result.reference:
        raise InputError("the image was inspected without a reference image")
    reference = read_image(item.get_page(*result.reference), item.read_settings)
    aligned_reference = align_reference(image, reference).reference
    assert aligned_reference
    data_bar_padding = ((0, image.data_bar_height), (0, 0))
    return replace(image, pixels=np.pad(aligned_reference.pixels, data_bar_padding, "edge"))


def _read_stored_map(item: ReviewItem, result: Result, map_directory: str) -> Array:
    path = item.find_map_file(map_directory, result)
    if path is None:
        raise InputError(f"the run's {map_directory} directory has no file for this image")
    return read_map_file(path)


def _get_heat_map(item: ReviewItem, result: Result, model: Predictor[InspectSettings] | None) -> Array:
    """Read the heat map that the run stored, or compute one with `model` if there is none."""
    if model is None or item.find_map_file(HEAT_MAPS_DIRECTORY, result):
        return _read_stored_map(item, result, HEAT_MAPS_DIRECTORY)
    pipeline = model.create_pipeline(item.read_settings.model_dump(), use_all_threads=True, use_klarf_references=True)
    new_result = pipeline.run(item.get_page_with_reference(result))
    heat_map = new_result.heat_map()
    if heat_map is None:
        raise InputError(new_result.reason or "the current model does not produce heat maps")
    return np.asarray(np.rint(heat_map * 255), np.uint8)
