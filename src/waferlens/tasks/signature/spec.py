"""The `TaskSpec` of the task `signature`."""

from dataclasses import replace

from waferlens.datasets.die_map_layouts import read_die_map_dataset
from waferlens.tasks.classify.metrics import compute_metrics
from waferlens.tasks.classify.spec import SPEC as CLASSIFY_SPEC
from waferlens.tasks.signature.settings import SignatureSettings

SPEC = replace(
    CLASSIFY_SPEC,
    name="signature",
    settings_type=SignatureSettings,
    read_dataset=lambda path, with_test, *_: read_die_map_dataset(path, with_test),
    recipe_steps=(),
    compute_metrics=lambda context: compute_metrics(context, read_die_map_dataset(context.data, context.with_test)),
)
