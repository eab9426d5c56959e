"""The evaluation report section of a classifier."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.ticker import PercentFormatter

from waferlens.core.result import Result
from waferlens.inference.card import ModelCard, ValidationRecord
from waferlens.report.evaluation import EvaluationSection, set_model_title
from waferlens.report.figures import ReportFigure, render_figures
from waferlens.report.plots import ACCENT_COLOR, LINE_COLOR

_GALLERY_KEYS = ("worst_mistakes", "likely_wrong_labels")
_IMAGE_SIDE = 320


def create_classifier_section(
    evaluation: dict[str, Any], card: ModelCard, inspect_image: Callable[[str, int], Result]
) -> EvaluationSection:
    page_keys = {(case["image"], case["page"]) for key in _GALLERY_KEYS for case in evaluation[key]}
    figures = {page_key: ReportFigure.from_result(inspect_image(*page_key), _IMAGE_SIDE) for page_key in page_keys}
    render_figures(list(figures.values()))
    draw_plot = partial(_draw_plot, evaluation, card.training.history)
    return EvaluationSection("classifier.html", evaluation, draw_plot, 4, {"figures": figures})


def _draw_plot(evaluation: dict[str, Any], history: list[ValidationRecord], figure: SubFigure) -> None:
    set_model_title(figure, evaluation)
    tradeoff_axes, loss_axes, metric_axes = figure.subplots(1, 3)
    _plot_error_tradeoff(tradeoff_axes, evaluation)
    _plot_losses(loss_axes, history)
    _plot_validation_metrics(metric_axes, history)
    for axes in (tradeoff_axes, loss_axes, metric_axes):
        axes.set_ylim(bottom=0)
        axes.legend(frameon=False)
        axes.grid(alpha=0.25)


def _plot_error_tradeoff(axes: Axes, evaluation: dict[str, Any]) -> None:
    axes.plot(*np.transpose(evaluation["error_by_share"]), color=LINE_COLOR, label="confidence threshold only")
    axes.axhline(evaluation["thresholds"]["error_rate"], color=ACCENT_COLOR, linestyle=":", label="error rate limit")
    errors = evaluation["errors"]
    if errors["of"]:
        error_rate = errors["rate"]
        _, upper_bound = errors["bounds"]
        error_bar = [[0], [upper_bound - error_rate]]
        automated_rate = evaluation["automated"]["rate"]
        axes.errorbar(automated_rate, error_rate, error_bar, fmt="o", color=ACCENT_COLOR, label="deployed thresholds")
    axes.set(title="Error rate versus automation", xlabel="Images automated", ylabel="Error rate", xlim=(0, 1.02))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _plot_losses(axes: Axes, history: list[ValidationRecord]) -> None:
    epochs = [record.epoch for record in history]
    training_losses = [record.loss for record in history]
    validation_losses = -np.log([max(record.score, 1e-4) for record in history])
    axes.plot(epochs, training_losses, marker=".", color=LINE_COLOR, label="training")
    axes.plot(epochs, validation_losses, marker=".", color=ACCENT_COLOR, label="validation")
    axes.set(title="Loss during training", xlabel="Epoch")


def _plot_validation_metrics(axes: Axes, history: list[ValidationRecord]) -> None:
    epochs = [record.epoch for record in history]
    for metric_name in history[0].figures:
        axes.plot(epochs, [record.figures[metric_name] for record in history], marker=".", label=metric_name)
    axes.set(title="Validation during training", xlabel="Epoch", ylim=(0, 1.02))
