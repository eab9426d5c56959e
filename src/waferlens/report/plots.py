"""Colors, titles and PNG rendering for Matplotlib plots."""

import io
import warnings

from matplotlib.figure import Figure
from matplotlib.text import Text

from waferlens.imaging.drawing import find_font_file

LINE_COLOR = "#35506b"
ACCENT_COLOR = "#c8372d"
VERDICT_COLORS = {"defect": "#c8372d", "review": "#c98200", "pass": "#23845a"}  # the same as in page.html


def render_png(figure: Figure, dpi: int) -> bytes:
    """Render `figure`, selecting for each non-ASCII text a font that has its glyphs."""
    for text in figure.findobj(Text):
        if not text.get_text().isascii():
            text.get_fontproperties().set_file(find_font_file(text.get_text()))
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # Matplotlib warns about glyphs that no installed font has
        figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def format_plot_title(title: str, is_simulated: bool) -> str:
    return f"{title} (simulated)" if is_simulated else title
