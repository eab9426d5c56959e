"""The evaluation report section of a segmenter."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import SubFigure

from waferlens.inference.card import ModelCard
from waferlens.report.evaluation import EvaluationSection, set_model_title
from waferlens.report.plots import LINE_COLOR


def create_segmenter_section(evaluation: dict[str, Any], card: ModelCard, _inspect_image: object) -> EvaluationSection:
    return EvaluationSection(None, evaluation, partial(_draw_plot, evaluation, card), 3.6)


def _draw_plot(evaluation: dict[str, Any], card: ModelCard, figure: SubFigure) -> None:
    set_model_title(figure, evaluation)
    histogram_axes, loss_axes, score_axes = figure.subplots(1, 3)

    ious = [case["IoU"] for case in evaluation["IoU_by_image"]]
    histogram_axes.hist(ious, np.linspace(0, 1, 21), color=LINE_COLOR)
    histogram_axes.set(title="Defective images by IoU", xlabel="IoU", ylabel="Images", xlim=(0, 1))

    history = card.training.history
    seconds = [record.seconds for record in history]
    loss_axes.plot(seconds, [record.loss for record in history], marker=".", color=LINE_COLOR)
    loss_axes.set(title="Loss during training", xlabel="Seconds", ylim=(0, None))

    score_name = "IoU" if "IoU" in card.metrics else "score"
    score_axes.plot(seconds, [record.score for record in history], marker=".", color=LINE_COLOR)
    score_axes.set(title=f"Validation {score_name}", xlabel="Seconds", ylim=(0, 1.02))

    for axes in (histogram_axes, loss_axes, score_axes):
        axes.grid(alpha=0.25)
