"""The evaluation report: an HTML page with one section per model, and one PNG with the plots of all sections."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure, SubFigure

from waferlens.formats.storage import write_atomically
from waferlens.report.pages import encode_data_url, write_html_page
from waferlens.report.plots import format_plot_title, render_png

_PLOT_WIDTH_INCHES = 11


@dataclass(frozen=True)
class EvaluationSection:
    template: str | None  # `masks.html` is included in addition if `evaluation` has mask metrics
    evaluation: dict[str, Any]
    draw_plot: Callable[[SubFigure], None]
    plot_height: float  # in inches
    template_context: dict[str, Any] = field(default_factory=dict)


def write_evaluation_report(
    report_path: Path, plot_path: Path, sections: list[EvaluationSection], comparison_png: bytes | None
) -> None:
    heights = [section.plot_height for section in sections]
    figure = Figure(figsize=(_PLOT_WIDTH_INCHES, sum(heights)), layout="constrained")
    subfigures = figure.subfigures(len(sections), 1, squeeze=False, height_ratios=heights)[:, 0]
    for section, subfigure in zip(sections, subfigures, strict=True):
        section.draw_plot(subfigure)
    plot_png = render_png(figure, dpi=110)
    write_atomically(plot_path, plot_png)
    write_html_page(
        report_path,
        "evaluation.html",
        sections=sections,
        plot_url=encode_data_url(plot_png, "png"),
        comparison_url=encode_data_url(comparison_png, "png") if comparison_png else None,
    )


def set_model_title(figure: SubFigure, evaluation: dict[str, Any]) -> None:
    model_name = Path(evaluation["model"]).name
    figure.suptitle(format_plot_title(model_name, evaluation["simulated"]), parse_math=False)
