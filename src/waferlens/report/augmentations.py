"""The `preview` image: a grid of augmented training crops with their boxes."""

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from waferlens.core.arrays import Floats, Ints
from waferlens.imaging.drawing import get_class_color
from waferlens.report.plots import render_png

_TITLE_WIDTH_INCHES = 1.3
_CELL_SIDE_INCHES = 1.25


def render_augmentation_grid(crops_by_title: dict[str, list[tuple[Floats, Floats, Ints]]], classes: list[str]) -> bytes:
    """Return a PNG with one row per title. A crop is (normalized CHW pixels, boxes, class indices)."""
    row_count = len(crops_by_title)
    column_count = max(map(len, crops_by_title.values()))
    width_inches = _TITLE_WIDTH_INCHES + _CELL_SIDE_INCHES * column_count
    figure = Figure(figsize=(width_inches, _CELL_SIDE_INCHES * row_count))
    margins = {"left": _TITLE_WIDTH_INCHES / width_inches, "right": 0.995, "top": 0.997, "bottom": 0.003}
    grid = figure.subplots(row_count, column_count, gridspec_kw=margins | {"wspace": 0.04, "hspace": 0.04})
    for row, (title, crops) in zip(grid, crops_by_title.items(), strict=True):
        row[0].set_ylabel(title, rotation=0, ha="right", va="center", fontsize=9)
        for axes, (pixels, boxes, class_indices) in zip(row, crops, strict=True):
            side = pixels.shape[1]
            display_pixels = (pixels.transpose(1, 2, 0) / 3 + 0.5).clip(0, 1)
            axes.imshow(display_pixels, extent=(0, side, side, 0))
            for (x1, y1, x2, y2), class_index in zip(boxes, class_indices, strict=True):
                color = get_class_color(classes[class_index], classes)
                axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color=color))
            axes.set(xticks=[], yticks=[], xlim=(0, side), ylim=(side, 0))
    return render_png(figure, dpi=110)
