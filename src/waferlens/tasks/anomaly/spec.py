"""The `TaskSpec` of the anomaly task."""

from typing import Any

from waferlens.datasets.anomaly_layouts import read_anomaly_dataset
from waferlens.inference.card import ModelCard
from waferlens.inference.network_configs import AutoencoderConfig, MemoryBankConfig
from waferlens.tasks.anomaly.metrics import compute_metrics
from waferlens.tasks.anomaly.postprocess import AnomalyPostprocessor
from waferlens.tasks.anomaly.settings import AnomalySettings
from waferlens.tasks.base import TaskSpec

_OUTPUT_DESCRIPTIONS = {
    "memory": "Each cell's distance from the good images. The mean of the four largest is compared to the threshold.",
    "autoencoder": "Each 4 x 4 block's squared error, whose mean is compared to the threshold; the reconstruction.",
}


def _get_warm_start_settings(card: ModelCard) -> dict[str, Any]:
    return card.network.model_dump() if isinstance(card.network, AutoencoderConfig) else {}


SPEC = TaskSpec(
    name="anomaly",
    settings_type=AnomalySettings,
    label_format="classes",
    read_dataset=lambda data, with_test, card, _: read_anomaly_dataset(
        data, with_test, extra_clean_names=card.clean_classes if card else ()
    ),
    inherited_settings=("false_call_rate", "escape_rate", "precision"),
    learns_from_good_images=True,
    get_warm_start_settings=_get_warm_start_settings,
    retains_learned_images=lambda card: isinstance(card.network, MemoryBankConfig),
    create_postprocessor=AnomalyPostprocessor,
    describe_outputs=lambda card: _OUTPUT_DESCRIPTIONS[card.arch],
    recipe_steps=("screen",),
    compute_metrics=compute_metrics,
    get_headline_metrics=lambda metrics: {name: metrics["by_image"][name] for name in ("AP", "AUROC")},
    report_section="scores",
    plot_file="scores.png",
)
