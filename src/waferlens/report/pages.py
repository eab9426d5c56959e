"""Rendering of self-contained HTML pages from Jinja templates, with user text escaped."""

import base64
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from waferlens.formats.storage import write_atomically
from waferlens.imaging.drawing import find_patch_contours


def write_html_page(path: Path, template_name: str, **context: Any) -> None:
    environment = Environment(loader=PackageLoader("waferlens.report"), autoescape=True, undefined=StrictUndefined)
    environment.filters["format_integer"] = "{:,}".format
    environment.filters["format_quantity"] = _format_quantity
    environment.filters["format_metric"] = _format_metric
    environment.filters["find_contours"] = find_patch_contours
    timestamp = datetime.now().strftime("%Y-%m-%d %H:%M")
    html = environment.get_template(template_name).render(timestamp=timestamp, **context)
    write_atomically(path, html.encode(errors="backslashreplace"))


def encode_data_url(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def _format_quantity(value: float) -> str:
    return format(value, ",.0f" if value >= 100 else ".3g")


def _format_metric(value: float | None, format_spec: str = ".3f") -> str:
    return "undefined" if value is None else format(value, format_spec)
