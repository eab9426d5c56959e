"""Report figures: image regions with the defects and the heat map to overlay on them."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import PurePath
from typing import Self

from waferlens.core.concurrency import map_in_threads
from waferlens.core.errors import InputError
from waferlens.core.result import Box, Defect, Result
from waferlens.core.text import format_page_name
from waferlens.imaging.drawing import ImageRenderer, encode_jpeg, overlay_heat_map
from waferlens.inference.pipeline import MAX_SHARED_PIXELS
from waferlens.report.pages import encode_data_url

_CROP_TO_DEFECT_RATIO = 2.2
_MAX_ZOOM = 4


@dataclass
class ReportFigure:
    result: Result
    defects: list[Defect]
    region: Box
    display_side: int
    shows_heat_map: bool = False
    image_url: str | None = None  # set by `render_figures`, unless the image file is missing or has changed

    @classmethod
    def from_result(cls, result: Result, display_side: int) -> Self:
        """Create a figure of the whole image."""
        region = (0, 0, result.width or 1, result.height or 1)
        return cls(result, result.accepted_defects, region, display_side, shows_heat_map=True)

    @classmethod
    def from_defect(cls, result: Result, defect: Defect, display_side: int, min_side: int = 48) -> Self:
        """Create a figure of a square crop around `defect`, shifted and clipped to lie inside the image."""
        x1, y1, x2, y2 = defect.box
        side = max(min_side, round(_CROP_TO_DEFECT_RATIO * max(x2 - x1, y2 - y1)))
        image_width = result.width or side
        image_height = result.height or side
        width = min(side, image_width)
        height = min(side, image_height)
        left = round(min(max((x1 + x2 - width) / 2, 0), image_width - width))
        top = round(min(max((y1 + y2 - height) / 2, 0), image_height - height))
        return cls(result, [defect], (left, top, left + width, top + height), display_side)

    @property
    def image_name(self) -> str:
        return format_page_name(PurePath(self.result.image).name, self.result.page)


def render_figures(figures: list[ReportFigure]) -> None:
    """Set the `image_url` of `figures`. Each image is decoded once; large images are decoded sequentially."""
    figures_by_page = defaultdict(list)
    for figure in figures:
        figures_by_page[figure.result.image, figure.result.page].append(figure)
    pixel_counts = [(figure.result.width or 1) * (figure.result.height or 1) for figure in figures]
    thread_count = 1 if max(pixel_counts, default=1) > MAX_SHARED_PIXELS // 8 else None
    list(map_in_threads(_render_page_figures, figures_by_page.values(), thread_count))


def _render_page_figures(figures: list[ReportFigure]) -> None:
    """Render figures of the same image page. Skip them if the file was moved or replaced after the inspection."""
    result = figures[0].result
    if not result.reopen:
        return
    try:
        image = result.reopen()
    except InputError:
        return
    if (image.width, image.height) != (result.width, result.height):
        return
    renderer = ImageRenderer(image)
    for figure in figures:
        x1, y1, x2, y2 = figure.region
        zoom = min(_MAX_ZOOM, figure.display_side / max(x2 - x1, y2 - y1))
        pixels = renderer.render_region(figure.region, zoom)
        if figure.shows_heat_map:
            pixels = overlay_heat_map(pixels, figure.result)
        figure.image_url = encode_data_url(encode_jpeg(pixels), "jpeg")
