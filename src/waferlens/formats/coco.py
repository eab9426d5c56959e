"""Reader for COCO annotation files."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from waferlens.core.errors import InputError
from waferlens.formats.files import read_text
from waferlens.formats.labels import (
    PARSE_ERRORS,
    Annotation,
    Label,
    Outline,
    format_parse_error,
    parse_class_name,
    parse_image_size,
    parse_number,
)

# Compressed run-length encoding (RLE) stores one 6-bit code per character.
_RLE_CHARACTER_OFFSET = 48
_RLE_VALUE_MASK = 0b011111
_RLE_SIGN_BIT = 0b010000
_RLE_CONTINUATION_BIT = 0b100000
_MAX_RLE_VALUE_BITS = 60


def read_coco(path: Path, problems: list[str], with_outlines: bool) -> tuple[list[str], list[Annotation]] | None:
    """Return the class names and one annotation per image, or None if the JSON file is not in COCO format."""
    text = read_text(path)
    if '"images"' not in text and '"annotations"' not in text:
        return None
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(document, dict):
        return None
    if not isinstance(document.get("images"), list) or not isinstance(document.get("annotations"), list):
        return None
    try:
        class_names = {str(category["id"]): parse_class_name(category["name"]) for category in document["categories"]}
        annotations = {str(image["id"]): _parse_image_entry(image, path) for image in document["images"]}
    except PARSE_ERRORS as error:
        raise InputError(f"{path}: malformed `images` or `categories`: {format_parse_error(error)}") from None
    if len(annotations) < len(document["images"]):
        problems.append(f"{path}: several images have the same `id`")
    for entry_number, entry in enumerate(document["annotations"], 1):
        location = f"{path}: annotation {entry_number}"
        try:
            image_id = str(entry["image_id"])
            category_id = str(entry["category_id"])
            if image_id not in annotations or category_id not in class_names:
                raise ValueError(f"image {image_id} or category {category_id} is not declared")
            annotation = annotations[image_id]
            if with_outlines and entry.get("segmentation"):
                outline = _parse_segmentation(entry["segmentation"], annotation)
                box = outline.box
            else:
                outline = None
                x, y, width, height = map(parse_number, entry["bbox"])
                box = (x, y, x + width, y + height)
            annotation.labels.append(Label(class_names[category_id], box, location, outline))
        except PARSE_ERRORS as error:
            problems.append(f"{location}: {format_parse_error(error)}")
    return list(class_names.values()), list(annotations.values())


def _parse_image_entry(entry: Any, path: Path) -> Annotation:
    image_size = parse_image_size(entry.get("width"), entry.get("height"))
    return Annotation(str(path), image_name=str(entry["file_name"]), image_size=image_size)


def _parse_segmentation(segmentation: Any, annotation: Annotation) -> Outline:
    if not isinstance(segmentation, list):
        return _parse_rle_mask(segmentation, annotation)
    polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
    if any(len(polygon) < 6 or len(polygon) % 2 for polygon in polygons):
        raise ValueError("a polygon needs an x and a y coordinate for each of at least three corners")
    return Outline([np.reshape([parse_number(value) for value in polygon], (-1, 2)) for polygon in polygons])


def _parse_rle_mask(segmentation: Any, annotation: Annotation) -> Outline:
    """Also sets `annotation.image_size` if it is None."""
    counts = segmentation["counts"]
    height, width = map(int, segmentation["size"])
    if isinstance(counts, str):
        counts = _decompress_run_lengths(counts)
    run_lengths = np.array(counts, np.int64).ravel()
    if annotation.image_size is None:
        annotation.image_size = (width, height)
    if annotation.image_size != (width, height) or run_lengths.sum() != width * height or (run_lengths < 0).any():
        image_width, image_height = annotation.image_size
        raise ValueError(f"the run lengths do not add up to the image size, {image_width:g} x {image_height:g} pixels")
    defect_run_lengths = run_lengths[1::2]
    defect_run_ends = np.cumsum(run_lengths)[1::2]
    nonempty_indices = np.flatnonzero(defect_run_lengths)
    if not len(nonempty_indices):
        raise ValueError("the mask is empty")
    first_index, last_index = nonempty_indices[[0, -1]]
    first_column = (defect_run_ends[first_index] - defect_run_lengths[first_index]) // height
    last_column = (defect_run_ends[last_index] - 1) // height
    # The box is approximated by the full height of the columns that the mask spans.
    box_corners = np.array([(first_column, 0), (last_column + 1, height)], float)
    return Outline([box_corners], run_lengths)


def _decompress_run_lengths(text: str) -> list[int]:
    """Each character has five value bits, least significant first. From index 3 on, value i is a delta to run i - 2."""
    run_lengths: list[int] = []
    value = 0
    bit_count = 0
    for byte in text.encode():
        code = byte - _RLE_CHARACTER_OFFSET
        value |= (code & _RLE_VALUE_MASK) << bit_count
        bit_count += 5
        if bit_count > _MAX_RLE_VALUE_BITS:
            raise ValueError("the compressed run lengths in `counts` are corrupt")
        if code & _RLE_CONTINUATION_BIT:
            continue
        if code & _RLE_SIGN_BIT:
            value -= 1 << bit_count
        if len(run_lengths) > 2:
            value += run_lengths[-2]
        run_lengths.append(value)
        value = 0
        bit_count = 0
    return run_lengths
