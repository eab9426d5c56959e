"""A side-by-side comparison of predicted and labelled masks."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from matplotlib.figure import Figure

from waferlens.core.arrays import Array
from waferlens.core.result import Result
from waferlens.datasets.samples import Sample
from waferlens.imaging.drawing import ImageRenderer, draw_mask_outlines
from waferlens.report.plots import render_png
from waferlens.report.sampling import sample_evenly

type ComparedModel = tuple[dict[str, Any], Callable[[str], Result]]  # (evaluation, function that inspects a path)

_MAX_EXAMPLES = 8
_IMAGE_SIDE = 320
_LABEL_ROW_INDEX = 1
_LABEL_COLOR = (0, 230, 120)
_PREDICTION_COLOR = (255, 70, 0)


def render_mask_comparison(compared_models: Sequence[ComparedModel], samples: list[Sample]) -> bytes | None:
    """Return a PNG with rows for the image, the label and each model, and columns in order of descending IoU.

    Return None if no sample has an IoU for every model.
    """
    evaluations = [evaluation for evaluation, _ in compared_models]
    iou_tables = [{case["image"]: case["IoU"] for case in evaluation["IoU_by_image"]} for evaluation in evaluations]
    common_samples = [sample for sample in samples if all(sample.page.path in table for table in iou_tables)]
    if not common_samples:
        return None
    common_samples.sort(key=lambda sample: -sum(table[sample.page.path] for table in iou_tables))
    examples = sample_evenly(common_samples, _MAX_EXAMPLES)

    row_names = ["image", "label", *(Path(evaluation["model"]).name for evaluation in evaluations)]
    figure = Figure(figsize=(0.5 + 1.7 * len(examples), 1.9 * len(row_names)), layout="constrained")
    grid = figure.subplots(len(row_names), len(examples), squeeze=False)
    for column, sample in zip(grid.T, examples, strict=True):
        image_path = sample.page.path
        results = [inspect_image(image_path) for _, inspect_image in compared_models]
        reopen_image = results[0].reopen
        if results[0].verdict == "error" or not (reopen_image and sample.load_mask):
            continue
        zoom = _IMAGE_SIDE / max(sample.width, sample.height)
        pixels = np.asarray(ImageRenderer(reopen_image()).render_region((0, 0, sample.width, sample.height), zoom))
        masks = [None, sample.load_mask(), *(result.mask_pixels() for result in results)]
        titles = [Path(image_path).name[-22:], "", *(f"IoU {table[image_path]:.2f}" for table in iou_tables)]
        for row_index, (axes, mask, title) in enumerate(zip(column, masks, titles, strict=True)):
            color = _LABEL_COLOR if row_index == _LABEL_ROW_INDEX else _PREDICTION_COLOR
            axes.imshow(draw_mask_outlines(pixels, _resize_mask(mask, pixels), color))
            axes.set_title(title, fontsize=8, parse_math=False)
            axes.set(xticks=[], yticks=[])
    for axes, row_name in zip(grid[:, 0], row_names, strict=True):
        axes.set_ylabel(row_name, parse_math=False)
    return render_png(figure, dpi=120)


def _resize_mask(mask: Array | None, pixels: Array) -> Array:
    """Return a boolean mask of the same size as `pixels`, empty if `mask` is None."""
    height, width = pixels.shape[:2]
    if mask is None:
        return np.zeros((height, width), bool)
    binary_mask = (mask > 0) * np.uint8(255)
    return cv2.resize(binary_mask, (width, height), interpolation=cv2.INTER_AREA) > 60
