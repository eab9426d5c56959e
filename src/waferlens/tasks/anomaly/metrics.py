"""Image-level and pixel-level metrics of an anomaly model on labelled images."""

import threading
from collections import Counter
from typing import Any

import numpy as np

from waferlens.core.arrays import Ints
from waferlens.core.result import Result
from waferlens.datasets.anomaly_layouts import UNLABELLED_LAYOUT, read_anomaly_dataset
from waferlens.datasets.samples import Sample
from waferlens.metrics.ranking import compute_ranking_metrics, count_by_score
from waferlens.metrics.verdicts import compute_bounded_rate, compute_verdict_metrics
from waferlens.tasks.base import EvaluationContext, create_no_samples_error

_BIN_COUNT = 4096
_ROWS_PER_CHUNK = 512


def compute_metrics(context: EvaluationContext) -> dict[str, Any]:
    clean_classes = context.model_directory.card.clean_classes
    dataset = read_anomaly_dataset(context.data, context.with_test, extra_clean_names=clean_classes)
    has_masks = any(sample.load_mask for sample in dataset.samples)
    pixel_histogram = np.zeros((2, _BIN_COUNT), np.int64)
    histogram_lock = threading.Lock()

    def update_histogram(sample: Sample, result: Result) -> None:
        image_histogram = _compute_pixel_histogram(sample, result)
        with histogram_lock:
            np.add(pixel_histogram, image_histogram, out=pixel_histogram)

    labelled_results = context.predict_dataset(
        dataset, check_classes=False, on_result=update_histogram if has_masks else None
    )
    scored_pairs = [(sample, result) for sample, result in labelled_results.pairs if result.score is not None]
    if not scored_pairs:
        raise create_no_samples_error(context.data)
    scores = np.array([result.score for _, result in scored_pairs])
    is_defective = np.array([len(sample.boxes) > 0 for sample, _ in scored_pairs])
    notes = list(labelled_results.notes)
    if dataset.layout == UNLABELLED_LAYOUT:
        notes.append("The dataset has no defect labels, so all images count as good.")
    return {
        "simulated": dataset.simulated,
        "split": labelled_results.split,
        "images": len(labelled_results.pairs),
        "by_image": compute_ranking_metrics(count_by_score(scores, is_defective)),
        "by_pixel": compute_ranking_metrics(pixel_histogram),
        **compute_verdict_metrics((len(sample.boxes) > 0, result.verdict) for sample, result in labelled_results.pairs),
        "escapes_by_class": _compute_escapes_by_class(scored_pairs, dataset.classes),
        "scores": [
            {"image": result.image, "page": result.page, "defective": len(sample.boxes) > 0, "score": result.score}
            for sample, result in scored_pairs
        ],
        "failed_inputs": labelled_results.failed_inputs,
        "notes": notes,
    }


def _compute_escapes_by_class(pairs: list[tuple[Sample, Result]], classes: list[str]) -> dict[str, Any]:
    image_counts: Counter[int] = Counter()
    escape_counts: Counter[int] = Counter()
    for sample, result in pairs:
        class_indices = set(sample.boxes.classes.tolist())
        image_counts.update(class_indices)
        if result.verdict == "pass":
            escape_counts.update(class_indices)
    return {
        name: compute_bounded_rate(escape_counts[index], image_counts[index])
        for index, name in enumerate(classes)
        if image_counts[index]
    }


def _compute_pixel_histogram(sample: Sample, result: Result) -> Ints:
    """Return a 2 x bins histogram of heat map values: good pixels in row 0, defective pixels in row 1."""
    heat_map = result.heat_map()
    assert heat_map is not None
    mask = sample.load_mask() if sample.load_mask else None
    histogram = np.zeros(2 * _BIN_COUNT, np.int64)
    for top in range(0, len(heat_map), _ROWS_PER_CHUNK):
        rows = slice(top, top + _ROWS_PER_CHUNK)
        # The fourth root gives finer bins to low values, where most pixels lie.
        bins = (np.sqrt(np.sqrt(heat_map[rows])) * (_BIN_COUNT - 1)).astype(np.int32)
        if mask is not None:
            bins += (mask[rows] > 0) * np.int32(_BIN_COUNT)
        histogram += np.bincount(bins.ravel(), minlength=2 * _BIN_COUNT)
    return histogram.reshape(2, _BIN_COUNT)
