"""The `TaskSpec` of the task `classify`."""

from collections.abc import Mapping
from typing import Any

from waferlens.datasets.class_layouts import read_class_dataset
from waferlens.tasks.base import CLASS_METRIC_PREFIX, HeadlineMetrics, TaskSpec
from waferlens.tasks.classify.metrics import compute_metrics
from waferlens.tasks.classify.postprocess import ClassifyPostprocessor
from waferlens.tasks.classify.settings import ClassifySettings

_OUTPUT_DESCRIPTION = (
    "logits: members x heads x classes. To get probabilities, average over the members, sum over the heads weighted "
    "by thresholds.head_weights, and apply softmax. maps: each member's activation map for each class."
)


def _get_headline_metrics(metrics: Mapping[str, Any]) -> HeadlineMetrics:
    f1_by_class = {CLASS_METRIC_PREFIX + name: row["F1"] for name, row in metrics["classes"].items()}
    return f1_by_class | {"accuracy": metrics["accuracy"], "macro-F1": metrics["macro"]["F1"]}


SPEC = TaskSpec(
    name="classify",
    settings_type=ClassifySettings,
    label_format="classes",
    read_dataset=lambda path, with_test, _, settings: read_class_dataset(path, with_test, klarf_settings=settings),
    inherited_settings=("error_rate", "escape_rate", "unknown_rate", "augment", "precision"),
    create_postprocessor=ClassifyPostprocessor,
    describe_outputs=lambda _: _OUTPUT_DESCRIPTION,
    recipe_steps=("screen", "classify"),
    classifies_images=True,
    names_defects=True,
    compute_metrics=lambda context: compute_metrics(
        context, read_class_dataset(context.data, context.with_test, klarf_settings=context.settings)
    ),
    get_headline_metrics=_get_headline_metrics,
    class_metric_name="F1",
    report_section="classes",
    plot_file="curves.png",
)
