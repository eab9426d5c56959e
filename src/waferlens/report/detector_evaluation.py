"""The evaluation report section of a detector."""

from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import SubFigure

from waferlens.imaging.drawing import get_class_color
from waferlens.inference.card import ModelCard
from waferlens.metrics.average_precision import RECALL_STEPS
from waferlens.report.evaluation import EvaluationSection
from waferlens.report.plots import LINE_COLOR, format_plot_title


def create_detector_section(evaluation: dict[str, Any], card: ModelCard, _inspect_image: object) -> EvaluationSection:
    return EvaluationSection("detector.html", evaluation, partial(_draw_plot, evaluation, card), 4.2)


def _draw_plot(evaluation: dict[str, Any], card: ModelCard, figure: SubFigure) -> None:
    curve_axes, history_axes = figure.subplots(1, 2, width_ratios=(3, 2))
    _plot_precision_recall(curve_axes, evaluation, card)
    _plot_validation_history(history_axes, card)
    history_axes.set_visible(bool(card.training.history))


def _plot_precision_recall(axes: Axes, evaluation: dict[str, Any], card: ModelCard) -> None:
    # The numbers refer to the HTML table, which also displays class names that no installed font covers.
    row_numbers = {class_name: number for number, class_name in enumerate(evaluation["classes"], 1)}
    lines = []
    labels = []
    for class_name, precisions in evaluation["precision_by_recall"].items():
        lines += axes.plot(RECALL_STEPS, precisions, color=get_class_color(class_name, card.classes))
        labels.append(f"{row_numbers[class_name]}  {class_name}  {evaluation['classes'][class_name]['AP50']:.3f}")
    if lines:
        legend = axes.legend(lines, labels, title="AP50", loc="lower left", frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
    title = f"{Path(evaluation['model']).name}: precision and recall at IoU 0.5"
    axes.set_title(format_plot_title(title, evaluation["simulated"]), parse_math=False)
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1.01), ylim=(0, 1.02))
    axes.grid(alpha=0.25)


def _plot_validation_history(axes: Axes, card: ModelCard) -> None:
    seconds = [record.seconds for record in card.training.history]
    scores = [record.score for record in card.training.history]
    axes.plot(seconds, scores, marker="o", color=LINE_COLOR)
    title = format_plot_title("Validation during training", card.trained_on.simulated)
    axes.set(title=title, xlabel="Seconds", ylabel="Mean of mAP50 and mAP50-95", ylim=(0, 1.02), xlim=(0, None))
    axes.grid(alpha=0.25)
