"""The `TaskSpec` of the `detect` task."""

from collections.abc import Mapping
from typing import Any

from waferlens.datasets.box_layouts import read_box_dataset
from waferlens.inference.card import ModelCard
from waferlens.inference.network_configs import AnchorConfig
from waferlens.tasks.base import CLASS_METRIC_PREFIX, BoxEnsembling, HeadlineMetrics, TaskSpec
from waferlens.tasks.detect.metrics import calibrate_boxes, compute_background_score, compute_metrics
from waferlens.tasks.detect.postprocess import DetectPostprocessor, create_findings, find_boxes
from waferlens.tasks.detect.settings import DetectSettings

_HEATMAP_OUTPUT_DESCRIPTION = (
    "For each 8 x 8 cell and each of network.levels: one logit per class, then the distances from the cell center "
    "to the left, top, right and bottom edges of the box. Level n takes the image downscaled by a factor of 4 ** n."
)
_CONTEXT_OUTPUT_DESCRIPTION = (
    " The .context.onnx file takes the same image unpadded, resized to network.context.patch_size pixels for each of "
    "round(side / network.context.cell_size) cells. For each cell: one logit per class, then four values v, where "
    "exp(v) - 0.5 is the distance in cells to the left, top, right and bottom edges. For boxes that both networks "
    "find, the scores are averaged, with the class's entry of network.context.weights as the weight of this one."
)
_ANCHOR_ROW_ORDER = "One row per anchor, ordered by level (strides 8, 16, 32), row, column and network.shapes."
_ANCHOR_OUTPUT_DESCRIPTIONS = {
    "yolo": (
        f"{_ANCHOR_ROW_ORDER} With s = sigmoid(row): center = cell center + (2 * s[0:2] - 1) * stride; "
        "size = (2 * s[2:4]) ** 2 * anchor size; score = s[4] * s[5:], or s[4] if there is only one class."
    ),
    "retinanet": (
        f"{_ANCHOR_ROW_ORDER} center = cell center + row[0:2] * anchor size; "
        "size = exp(row[2:4]) * anchor size; score = sigmoid(row[4:])."
    ),
}


def _describe_outputs(card: ModelCard) -> str:
    if isinstance(card.network, AnchorConfig):
        return _ANCHOR_OUTPUT_DESCRIPTIONS[card.network.coding]
    return _HEATMAP_OUTPUT_DESCRIPTION + (_CONTEXT_OUTPUT_DESCRIPTION if card.context else "")


def _get_headline_metrics(metrics: Mapping[str, Any]) -> HeadlineMetrics:
    class_metrics = {CLASS_METRIC_PREFIX + name: row["AP50"] for name, row in metrics["classes"].items()}
    return class_metrics | {"mAP50": metrics["mAP50"], "mAP50-95": metrics["mAP50-95"]}


SPEC = TaskSpec(
    name="detect",
    settings_type=DetectSettings,
    label_format="boxes",
    read_dataset=lambda data, with_test, *_: read_box_dataset(data, with_test),
    inherited_settings=("escape_rate", "capture_rate", "max_clean_review", "augment", "scale", "precision"),
    create_postprocessor=DetectPostprocessor,
    describe_outputs=_describe_outputs,
    recipe_steps=("screen", "classify"),
    gives_masks=False,
    gives_exact_extents=True,
    names_defects=True,
    ensembling=BoxEnsembling(find_boxes, create_findings, calibrate_boxes, compute_background_score),
    compute_metrics=compute_metrics,
    get_headline_metrics=_get_headline_metrics,
    class_metric_name="AP50",
    report_section="boxes",
    plot_file="precision_recall.png",
)
