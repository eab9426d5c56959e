"""Mask overlap metrics for any model that outputs masks."""

from typing import Any, NamedTuple

import numpy as np

from waferlens.core.concurrency import map_in_threads
from waferlens.core.result import Result
from waferlens.datasets.samples import Dataset, Sample, get_class_key
from waferlens.metrics.overlap import MaskOverlap, compute_overlap_metrics
from waferlens.metrics.verdicts import compute_verdict_metrics
from waferlens.tasks.base import EvaluationContext


class _ImageOverlaps(NamedTuple):
    any_class: MaskOverlap  # of all defect pixels, regardless of class
    by_class: dict[str, MaskOverlap]  # for each class that is labelled in the image


def evaluate_masks(context: EvaluationContext, dataset: Dataset) -> dict[str, Any]:
    """Return the mask metrics, or an empty dictionary if the model was trained on every image of `dataset`."""
    labelled_results = context.predict_dataset(dataset, check_classes=False)
    pairs = labelled_results.pairs
    if not pairs:
        return {}
    image_overlaps = list(map_in_threads(lambda pair: _compute_overlaps(*pair, dataset.classes), pairs))
    overlaps = [image.any_class for image in image_overlaps]
    results = [result for _, result in pairs]
    verdict_metrics = compute_verdict_metrics(
        (overlap.labelled_pixels > 0, result.verdict) for overlap, result in zip(overlaps, results, strict=True)
    )
    return {
        "simulated": dataset.simulated,
        "split": labelled_results.split,
        "images": len(overlaps),
        **compute_overlap_metrics(overlaps),
        "clean_flagged": verdict_metrics["overkill"],
        **verdict_metrics,
        "masks_by_class": _compute_class_metrics(image_overlaps, dataset.classes, context.model_directory.card.classes),
        "IoU_by_image": [
            {"image": result.image, "IoU": round(overlap.iou, 4)}
            for overlap, result in zip(overlaps, results, strict=True)
            if overlap.labelled_pixels
        ],
        "failed_inputs": labelled_results.failed_inputs,
        "notes": labelled_results.notes,
    }


def _compute_class_metrics(
    image_overlaps: list[_ImageOverlaps], dataset_classes: list[str], model_classes: list[str]
) -> dict[str, dict[str, Any]]:
    """Return the mean IoU over the images of each labelled class. `IoU` is None for a class that the model lacks."""
    model_keys = set(map(get_class_key, model_classes))
    metrics = {}
    for name in dataset_classes:
        images = [image for image in image_overlaps if name in image.by_class]
        if not images:
            continue
        class_overlaps = [image.by_class[name] for image in images] if get_class_key(name) in model_keys else []
        metrics[name] = {
            "images": len(images),
            "IoU_any_class": compute_overlap_metrics([image.any_class for image in images])["IoU"]["per_image"],
            "IoU": compute_overlap_metrics(class_overlaps)["IoU"]["per_image"],
        }
    return metrics


def _compute_overlaps(sample: Sample, result: Result, classes: list[str]) -> _ImageOverlaps:
    # In both masks, 0 is the background and n is `classes[n - 1]`.
    labelled = sample.load_mask() if sample.load_mask else np.zeros((sample.height, sample.width), np.uint8)
    class_numbers = {get_class_key(name): number for number, name in enumerate(classes, 1)}
    unknown_class_number = len(classes) + 1
    predicted = np.zeros(labelled.shape, np.uint16)
    for defect in result.accepted_defects:
        if defect.patch:
            class_number = class_numbers.get(get_class_key(defect.label), unknown_class_number)
            predicted[defect.patch.slices][defect.patch.pixels] = class_number
    by_class = {
        classes[number - 1]: MaskOverlap.from_masks(predicted == number, labelled == number)
        for number in np.unique(labelled[labelled > 0]).tolist()
    }
    return _ImageOverlaps(MaskOverlap.from_masks(predicted, labelled), by_class)
