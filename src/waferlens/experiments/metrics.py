"""The validation metrics by which studies and tuning compare models."""

from pathlib import Path

from waferlens.core.errors import UsageError
from waferlens.evaluation.evaluator import ModelContext
from waferlens.predictors.model import Model
from waferlens.tasks.base import HeadlineMetrics


def compute_validation_metrics(model: Model, data_path: Path) -> HeadlineMetrics:
    spec = model.spec
    if not (spec.learns_from_good_images and spec.compute_metrics):
        return spec.get_headline_metrics(model.card.metrics)
    # Training used only good images, so the model is evaluated on the defective images that training excluded.
    context = ModelContext(model, data_path, progress=False, with_test=False)
    metrics = spec.get_headline_metrics(spec.compute_metrics(context))
    if None in metrics.values():
        raise UsageError(
            f"Anomaly models are compared on defective images. Add some to the train or val split of {data_path}."
        )
    return metrics
