"""Reader for Pascal VOC annotation files."""

from pathlib import Path
from xml.etree import ElementTree

from waferlens.core.errors import InputError
from waferlens.formats.labels import Annotation, Label, parse_number

_BOX_TAGS = ("bndbox/xmin", "bndbox/ymin", "bndbox/xmax", "bndbox/ymax")


def read_voc(path: Path, problems: list[str]) -> Annotation | None:
    """Return None if the XML file is not in VOC format. Coordinates are zero-based, as labelling tools write them."""
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, OSError, ValueError, LookupError) as error:
        raise InputError(f"{path}: not valid XML: {error}") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()  # removes the XML namespace
    if root.tag != "annotation":
        return None
    annotation = Annotation(str(path), image_name=root.findtext("filename"), image_size=_read_image_size(root))
    for object_number, element in enumerate(root.iter("object"), 1):
        location = f"{path}: object {object_number}"
        try:
            x1, y1, x2, y2 = (parse_number(_get_required_text(element, tag)) for tag in _BOX_TAGS)
            annotation.labels.append(Label(_get_required_text(element, "name"), (x1, y1, x2, y2), location))
        except ValueError as error:
            problems.append(f"{location}: {error}")
    return annotation


def _get_required_text(element: ElementTree.Element, tag: str) -> str:
    text = element.findtext(tag, "").strip()
    if not text:
        raise ValueError(f"<{tag}> is missing")
    return text


def _read_image_size(root: ElementTree.Element) -> tuple[float, float] | None:
    try:
        width = parse_number(_get_required_text(root, "size/width"))
        height = parse_number(_get_required_text(root, "size/height"))
    except ValueError:
        return None
    return (width, height) if width and height else None
