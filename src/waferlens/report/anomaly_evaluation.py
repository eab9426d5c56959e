"""The evaluation report section of an anomaly model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure

from waferlens.core.arrays import Array
from waferlens.core.result import Result
from waferlens.imaging.drawing import ImageRenderer
from waferlens.inference.card import ModelCard
from waferlens.inference.network_configs import AutoencoderConfig
from waferlens.metrics.ranking import count_by_score
from waferlens.report.evaluation import EvaluationSection, set_model_title
from waferlens.report.plots import LINE_COLOR, VERDICT_COLORS
from waferlens.report.sampling import sample_evenly

_GROUP_NAMES = {False: "good", True: "defective"}  # keyed by the `defective` field of a case
_MAX_EXAMPLES_PER_GROUP = 4
_IMAGE_SIDE = 256
_ROW_HEIGHT_INCHES = 1.5


def create_anomaly_section(
    evaluation: dict[str, Any], card: ModelCard, inspect_image: Callable[[str, int], Result]
) -> EvaluationSection:
    row_names = ["image", "difference"]
    if isinstance(card.network, AutoencoderConfig):
        row_names.insert(1, "reconstruction")
    draw_plot = partial(_draw_plot, evaluation, row_names, inspect_image)
    return EvaluationSection("anomaly.html", evaluation, draw_plot, 3.6 + _ROW_HEIGHT_INCHES * len(row_names))


def _draw_plot(
    evaluation: dict[str, Any], row_names: list[str], inspect_image: Callable[[str, int], Result], figure: SubFigure
) -> None:
    set_model_title(figure, evaluation)
    height_ratios = (3.2, _ROW_HEIGHT_INCHES * len(row_names))
    curves_figure, examples_figure = figure.subfigures(2, 1, squeeze=False, height_ratios=height_ratios)[:, 0]

    cases = sorted(evaluation["scores"], key=lambda case: case["score"])
    scores = np.array([case["score"] for case in cases])
    defective_mask = np.array([case["defective"] for case in cases])
    histogram_axes, roc_axes = curves_figure.subplots(1, 2)
    _plot_score_histogram(histogram_axes, scores, defective_mask)
    _plot_roc_curve(roc_axes, scores, defective_mask)

    examples = []
    for is_defective in _GROUP_NAMES:
        group_cases = [case for case in cases if case["defective"] == is_defective]
        examples += sample_evenly(group_cases, _MAX_EXAMPLES_PER_GROUP)
    grid = examples_figure.subplots(
        len(row_names), len(examples), squeeze=False, subplot_kw={"xticks": [], "yticks": []}
    )
    for column, case in zip(grid.T, examples, strict=True):
        column[0].set_title(f"{_GROUP_NAMES[case['defective']]}, {case['score']:.2f}", fontsize=9)
        _draw_example(list(column), inspect_image(case["image"], case["page"]))
    for axes, row_name in zip(grid[:, 0], row_names, strict=True):
        axes.set_ylabel(row_name)


def _plot_score_histogram(axes: Axes, scores: Array, defective_mask: Array) -> None:
    bin_edges = np.linspace(0, 1, 51).tolist()
    for is_defective, group_name in _GROUP_NAMES.items():
        color = VERDICT_COLORS["defect" if is_defective else "pass"]
        axes.hist(scores[defective_mask == is_defective], bin_edges, color=color, alpha=0.6, label=group_name)
    axes.axvline(0.5, color="#1c2733", linestyle="--", linewidth=1, label="threshold")
    axes.set(title="Images by score", xlabel="Score", ylabel="Images", xlim=(0, 1))
    axes.legend()
    axes.grid(alpha=0.25)


def _plot_roc_curve(axes: Axes, scores: Array, defective_mask: Array) -> None:
    if 0 < defective_mask.sum() < len(defective_mask):
        counts = count_by_score(scores, defective_mask)[:, ::-1]  # (good or defective, descending score)
        flagged_counts = np.cumsum(np.pad(counts, ((0, 0), (1, 0))), axis=1)
        false_positive_rates, true_positive_rates = flagged_counts / flagged_counts[:, -1:]
        axes.plot(false_positive_rates, true_positive_rates, color=LINE_COLOR)
    axes.set(title="ROC curve", xlabel="Fraction of good images flagged", ylabel="Fraction of defective images flagged")
    axes.set(xlim=(-0.01, 1), ylim=(0, 1.02))
    axes.grid(alpha=0.25)


def _draw_example(column: list[Axes], result: Result) -> None:
    evidence = result.evidence
    if not (result.reopen and evidence):
        return
    width, height = evidence.picture_size
    extent = (0, width, height, 0)
    pixels = ImageRenderer(result.reopen()).render_region((0, 0, width, height), _IMAGE_SIDE / max(width, height))
    column[0].imshow(pixels, cmap="gray", vmin=0, vmax=255, extent=extent)
    if evidence.reconstruction is not None:
        reconstruction = evidence.reconstruction.transpose(1, 2, 0).squeeze()
        column[1].imshow(reconstruction, cmap="gray", vmin=0, vmax=1, extent=extent)
    # The fourth root compensates for the steep score curve of the heat map, so that small differences are visible.
    heat_map = evidence.coarse_heat_map**0.25
    column[-1].imshow(heat_map, cmap="inferno", vmin=0, vmax=1, interpolation="bilinear", extent=extent)
