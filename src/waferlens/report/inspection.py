"""The HTML report of an inspection run."""

from itertools import chain
from pathlib import Path

from waferlens.imaging.drawing import get_class_color
from waferlens.lots.wafer_summary import LotSummary
from waferlens.predictors.description import PredictorDescription
from waferlens.report.figures import ReportFigure, render_figures
from waferlens.report.lot_report import create_lot_section
from waferlens.report.pages import write_html_page
from waferlens.report.summary import RunSummary

_CROP_SIDE = 160
_OVERLAY_SIDE = 640
_MAX_GALLERY_CLASSES = 20


def write_inspection_report(
    path: Path, summary: RunSummary, description: PredictorDescription, lot_summary: LotSummary | None = None
) -> None:
    class_counts = (summary.confident_counts + summary.unsure_counts).most_common()
    labels = [label for label, _ in class_counts]
    crops = {}
    for label in labels[:_MAX_GALLERY_CLASSES]:
        for is_unsure in (False, True):
            top_defects = summary.crops[label, is_unsure].get_sorted_items()
            crops[label, is_unsure] = [
                ReportFigure.from_defect(result, defect, _CROP_SIDE) for result, defect in top_defects
            ]
    overlays = {
        verdict: [ReportFigure.from_result(result, _OVERLAY_SIDE) for result in top_results.get_sorted_items()]
        for verdict, top_results in summary.overlays.items()
    }
    render_figures(list(chain(*crops.values(), *overlays.values())))
    write_html_page(
        path,
        "inspection.html",
        summary=summary,
        class_counts=class_counts,
        crops=crops,
        overlays=overlays,
        description=description,
        lot_section=create_lot_section(lot_summary, description.classes) if lot_summary else None,
        class_colors={name: get_class_color(name, description.classes) for name in (*description.classes, *labels)},
    )
