"""Reader for LabelMe annotation files."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from waferlens.core.arrays import Floats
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

_CIRCLE_VERTEX_COUNT = 96
_UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(_CIRCLE_VERTEX_COUNT) / _CIRCLE_VERTEX_COUNT).view(float).reshape(-1, 2)


def read_labelme(path: Path, problems: list[str]) -> Annotation | None:
    """Return None if the JSON file is not in LabelMe format."""
    text = read_text(path)
    if '"shapes"' not in text:
        return None
    try:
        document = json.loads(text)
        image_size = parse_image_size(document.get("imageWidth"), document.get("imageHeight"))
        shapes = list(document["shapes"])
    except (*PARSE_ERRORS, RecursionError) as error:
        raise InputError(f"{path}: not a valid LabelMe file: {format_parse_error(error)}") from None
    image_path = document.get("imagePath")
    annotation = Annotation(str(path), image_name=str(image_path) if image_path else None, image_size=image_size)
    for shape_number, shape in enumerate(shapes, 1):
        location = f"{path}: shape {shape_number}"
        try:
            outline = Outline([_convert_shape_to_polygon(shape)])
            annotation.labels.append(Label(parse_class_name(shape["label"]), outline.box, location, outline))
        except PARSE_ERRORS as error:
            problems.append(f"{location}: {format_parse_error(error)}")
    return annotation


def _convert_shape_to_polygon(shape: Any) -> Floats:
    shape_type = (shape.get("shape_type") or "polygon").strip().lower()
    points = np.array([(parse_number(x), parse_number(y)) for x, y in shape["points"]])
    if shape_type == "rectangle" and len(points) == 2:
        (x1, y1), (x2, y2) = points
        return np.array([(x1, y1), (x2, y1), (x2, y2), (x1, y2)])
    if shape_type == "circle" and len(points) == 2:
        center, perimeter_point = points
        radius = np.linalg.norm(perimeter_point - center)
        return np.asarray(center + _UNIT_CIRCLE * radius)
    if shape_type in ("polygon", "rectangle") and len(points) >= 3:
        return points
    raise ValueError(f"a {shape_type} with {len(points)} points is not supported; draw a polygon, rectangle or circle")
