"""The `TaskSpec` of the `segment` task."""

from waferlens.datasets.mask_layouts import read_mask_dataset
from waferlens.tasks.base import TaskSpec
from waferlens.tasks.segment.postprocess import SegmentPostprocessor
from waferlens.tasks.segment.settings import SegmentSettings

_OUTPUT_DESCRIPTION = (
    "For each 4 x 4 block: 16 defect logits, one per pixel in row-major order, then one logit per class."
)

SPEC = TaskSpec(
    name="segment",
    settings_type=SegmentSettings,
    label_format="masks",
    read_dataset=lambda data, with_test, *_: read_mask_dataset(data, with_test),
    inherited_settings=(
        "escape_rate",
        "capture_rate",
        "max_clean_review",
        "augment",
        "scale",
        "both_ways",
        "precision",
    ),
    create_postprocessor=SegmentPostprocessor,
    describe_outputs=lambda _: _OUTPUT_DESCRIPTION,
    recipe_steps=("screen", "measure"),
    gives_exact_extents=True,
    compute_metrics=None,
    get_headline_metrics=lambda metrics: {name: metrics[name]["per_image"] for name in ("Dice", "IoU")},
    report_section="masks",
    plot_file="curves.png",
)
