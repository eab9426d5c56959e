"""Verdict and label metrics, which apply to any model or recipe on any labelled dataset."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from waferlens.datasets.anomaly_layouts import read_mask_or_box_dataset
from waferlens.datasets.class_layouts import read_class_dataset
from waferlens.datasets.class_names import is_clean_name
from waferlens.datasets.samples import Dataset, get_class_key
from waferlens.evaluation.labelled_results import collect_labelled_results
from waferlens.metrics.verdicts import compute_bounded_rate, compute_verdict_metrics
from waferlens.predictors.model import Model
from waferlens.predictors.recipe import Recipe
from waferlens.tasks.base import create_no_samples_error


def evaluate_verdicts(
    predictor: Model | Recipe,
    data: Path,
    progress: bool,
    dataset: Dataset | None = None,
    clean_names: Iterable[str] | None = None,
) -> dict[str, Any]:
    dataset = (
        dataset
        or read_mask_or_box_dataset(data, with_test=True)
        or read_class_dataset(data, True, klarf_settings=predictor.settings)
    )
    models = list(predictor.steps.values()) if isinstance(predictor, Recipe) else [predictor]
    labelled_results = collect_labelled_results(
        [model.model_directory for model in models],
        predictor.create_pipeline({}),
        dataset,
        progress,
        check_classes=False,
    )
    if clean_names is None:
        clean_names = filter(is_clean_name, dataset.classes)
    clean_keys = set(map(get_class_key, clean_names))
    for model in models:
        clean_keys.update(map(get_class_key, model.card.clean_classes))
    class_keys = list(map(get_class_key, dataset.classes))
    # For each readable image: the keys of its labelled defect classes, and its result.
    cases = [
        ({class_keys[index] for index in sample.boxes.classes} - clean_keys, result)
        for sample, result in labelled_results.pairs
        if result.verdict != "error"
    ]
    if not cases:
        raise create_no_samples_error(data)
    predicts_classes = any(model.spec.names_defects or len(model.classes) > 1 for model in models)
    is_misclassified = [
        get_class_key(result.label or "") not in defect_keys
        for defect_keys, result in cases
        if predicts_classes and defect_keys and result.verdict == "defect"
    ]
    return {
        "simulated": dataset.simulated,
        "split": labelled_results.split,
        "images": len(cases),
        **compute_verdict_metrics((bool(defect_keys), result.verdict) for defect_keys, result in cases),
        "wrong_class": compute_bounded_rate(sum(is_misclassified), len(is_misclassified)),
        "failed_inputs": labelled_results.failed_inputs,
        "notes": labelled_results.notes,
    }
