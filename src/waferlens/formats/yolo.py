"""Reading and writing YOLO label files, and reading their `data.yaml`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from waferlens.core.boxes import Boxes, get_box_sides
from waferlens.core.errors import InputError
from waferlens.core.result import Box
from waferlens.formats.files import read_text
from waferlens.formats.labels import Annotation, Label, Outline, parse_class_name, parse_number

# Exporters may put a polygon vertex slightly outside the image; pixel coordinates are far outside this range.
_MIN_COORDINATE = -0.1
_MAX_COORDINATE = 1.1


def read_yolo_labels(path: Path, class_names: Mapping[int, str] | None, problems: list[str]) -> Annotation:
    annotation = Annotation(str(path), is_normalized=True)
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        fields = _split_fields(line)
        if not fields:
            continue
        location = f"{path}:{line_number}"
        try:
            class_name = _parse_class_field(fields[0], class_names)
            coordinates = [parse_number(field) for field in fields[1:]]
            box = _parse_box(coordinates)
            outline = Outline([np.reshape(coordinates, (-1, 2))]) if len(coordinates) > 4 else None
            annotation.labels.append(Label(class_name, box, location, outline))
        except ValueError as error:
            problems.append(f"{location}: {error}")
    return annotation


def format_yolo_labels(boxes: Boxes, width: int, height: int) -> str:
    corners = boxes.scale_corners(1 / width, 1 / height).corners
    centers = (corners[:, :2] + corners[:, 2:]) / 2
    rows = zip(boxes.classes, centers, get_box_sides(corners), strict=True)
    return "".join(
        f"{class_index} {x:.6f} {y:.6f} {box_width:.6f} {box_height:.6f}\n"
        for class_index, (x, y), (box_width, box_height) in rows
    )


def read_data_yaml(path: Path) -> dict[str, Any]:
    try:
        # BaseLoader keeps all scalars as strings, so that `no`, `null` and `01` are valid class names.
        document = yaml.load(read_text(path), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not valid YAML: {error}") from None
    if not isinstance(document, dict):
        return {}
    return {str(key).lower(): value for key, value in document.items()}


def parse_yaml_class_names(names: Any, path: Path) -> dict[int, str]:
    try:
        indexed_names = enumerate(names) if isinstance(names, list) else names.items()
        return dict(sorted((int(index), parse_class_name(name.strip())) for index, name in indexed_names))
    except AttributeError, ValueError:
        raise InputError(f"{path}: `names` must be a list of class names, or class indices with a name each") from None


def read_lines(path: Path) -> list[str]:
    """Return the non-empty lines, stripped of whitespace."""
    stripped_lines = (line.strip() for line in read_text(path).splitlines())
    return [line for line in stripped_lines if line]


def _split_fields(line: str) -> list[str]:
    content = line.partition("#")[0]
    # A comma is a decimal separator if whitespace or semicolons already delimit enough fields.
    parts = [part.strip(",\"'") for part in re.split(r"[;\s]+", content)]
    fields = [part for part in parts if part]
    if len(fields) >= 5:
        return fields
    return [part for part in re.split(r"[,;\s\"']+", content) if part]


def _parse_class_field(field: str, class_names: Mapping[int, str] | None) -> str:
    number = parse_number(field)
    if number < 0 or not number.is_integer():
        raise ValueError(f"the class index '{field}' is not a non-negative integer")
    class_index = int(number)
    if class_names is None:
        return str(class_index)
    if class_index not in class_names:
        raise ValueError(f"the class index {field} is not among the {len(class_names)} named classes, which start at 0")
    return class_names[class_index]


def _parse_box(coordinates: list[float]) -> Box:
    """Convert a center and size, or the vertices of a polygon, to a bounding box."""
    is_box = len(coordinates) == 4
    is_polygon = len(coordinates) >= 6 and len(coordinates) % 2 == 0
    if not (is_box or is_polygon):
        raise ValueError(f"expected `class x y width height` or a polygon, but found {len(coordinates) + 1} values")
    for coordinate in coordinates:
        if not _MIN_COORDINATE <= coordinate <= _MAX_COORDINATE:
            raise ValueError(f"the coordinate {coordinate:g} must be a fraction of the image size, from 0 to 1")
    if is_box:
        x, y, width, height = coordinates
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
    x_values = coordinates[0::2]
    y_values = coordinates[1::2]
    return min(x_values), min(y_values), max(x_values), max(y_values)
