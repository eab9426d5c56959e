"""The evaluation report section of a recipe."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import SubFigure

from waferlens.report.evaluation import EvaluationSection, set_model_title
from waferlens.report.plots import VERDICT_COLORS


def create_recipe_section(evaluation: dict[str, Any]) -> EvaluationSection:
    return EvaluationSection("recipe.html", evaluation, partial(_draw_plot, evaluation), 2)


def _draw_plot(evaluation: dict[str, Any], figure: SubFigure) -> None:
    """Draw stacked bars of the verdict counts, one for the clean images and one for the defective images."""
    set_model_title(figure, evaluation)
    axes = figure.subplots()
    counts_by_group = evaluation["verdicts"]
    bar_labels = [f"{group_name.capitalize()} images" for group_name in counts_by_group]
    bar_offsets = np.zeros(len(bar_labels))
    for verdict, color in VERDICT_COLORS.items():
        counts = [verdict_counts[verdict] for verdict_counts in counts_by_group.values()]
        axes.barh(bar_labels, counts, left=bar_offsets, color=color, label=verdict)
        bar_offsets = bar_offsets + counts
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
