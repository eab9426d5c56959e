"""The reduced YOLOv7 study, ensembles and box fusion."""

import statistics
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import waferlens
from benchmarks.context import Context
from benchmarks.measurement import Table, format_score, measure_rates
from waferlens.core.boxes import Boxes
from waferlens.imaging.fusion import fuse_boxes
from waferlens.tasks.base import CLASS_METRIC_PREFIX

_STUDY_FILE = Path(__file__).parent.parent / "examples" / "yolov7_reduced.toml"
_STUDY_CLASSES = ("line_collapse", "gap", "probable_gap", "bridge", "microbridge")


def measure_study(context: Context) -> Table:
    """The reduced YOLOv7 augmentation study on simulated images."""
    yield "Variant", *(f"`{name}`" for name in _STUDY_CLASSES), "mAP50"
    _, _, summary = _run_study(context)
    for variant, metrics in summary["tables"]["test"].items():
        class_cells = [_format_statistic(metrics.get(CLASS_METRIC_PREFIX + name), 2) for name in _STUDY_CLASSES]
        yield f"`{variant}`", *class_cells, _format_statistic(metrics["mAP50"], 3)


def measure_ensembles(context: Context) -> Table:
    """Ensembles against their members, and box fusion against ensemble-boxes."""
    yield "Data", "Model", "mAP50", "mAP50-95", "Time"

    def evaluate_model(model_path: Path, data: Path, references: Path | None = None) -> list[str]:
        metrics = waferlens.evaluate(model_path, data, references=references, progress=False)
        return [format_score(metrics["mAP50"]), format_score(metrics["mAP50-95"])]

    data, references = context.get_data("deeppcb"), context.get_data("deeppcb/references")
    yolo = context.train_model("detect", data, arch="yolov7-tiny", minutes=20)
    yield "DeepPCB", "`yolov7-tiny`, 20 minutes, without references", *evaluate_model(yolo.path, data)
    detector = context.train_model("detect", data, references, slim=False)
    ensemble = waferlens.ensemble(
        [detector.path, yolo.path],
        data,
        context.create_scratch_directory(),
        references=references,
        weights=[3, 1],
        flips=["both"],
    )
    yield "DeepPCB", "That fused with the detector with references", *evaluate_model(ensemble.path, data, references)

    data, study_directory, summary = _run_study(context)
    best_run = max(summary["runs"], key=lambda run: run["validation"]["mAP50"])
    best_model_path = study_directory / best_run["model"]
    yield "Simulated", "The study's best model on validation", *evaluate_model(best_model_path, data)
    for method in ("nms", "fusion"):
        ensemble = waferlens.ensemble(study_directory, data, context.create_scratch_directory(), method=method)
        yield "Simulated", f"Its best model for each class, by `{method}`", *evaluate_model(ensemble.path, data)

    for name, rates in _measure_fusion_rates().items():
        yield "Random boxes", f"Fusion by {name}", "", "", f"{1000 / statistics.median(rates):.1f} ms"


def _run_study(context: Context) -> tuple[Path, Path, dict[str, Any]]:
    """Return the dataset, the study directory and the summary. Finished runs are reused."""
    image_count = context.scale_count(800, minimum=30)
    data = context.cache_dataset(
        "simulated_lines", partial(waferlens.simulate, images=image_count, size=160, progress=False)
    )
    study_directory = context.work_directory / "study"
    return data, study_directory, waferlens.study(_STUDY_FILE, study_directory, data=data, resume=True, progress=False)


def _format_statistic(statistic: dict[str, Any] | None, decimals: int) -> str:
    if statistic is None:
        return ""
    marker = r" \*" if statistic["beyond_noise"] else ""
    return f"{statistic['mean']:.{decimals}f} ± {statistic['spread'] or 0:.{decimals}f}{marker}"


def _measure_fusion_rates() -> dict[str, list[float]]:
    """Fuse the predictions of three models, each of 300 boxes in five classes."""
    from ensemble_boxes import weighted_boxes_fusion

    rng = np.random.default_rng(0)
    centres, half_sizes = rng.uniform(0.1, 0.9, (300, 2)), rng.uniform(0.01, 0.05, (300, 2))
    classes = rng.integers(5, size=300)
    corners = np.hstack([centres - half_sizes, centres + half_sizes])
    predictions = [Boxes(corners + rng.normal(0, 0.002, (300, 4)), classes, rng.random(300)) for _ in range(3)]
    peer_arguments = (
        [boxes.corners.tolist() for boxes in predictions],
        [boxes.scores.tolist() for boxes in predictions],
        [boxes.classes.tolist() for boxes in predictions],
    )
    workloads = {
        "WaferLens": partial(fuse_boxes, predictions, [1, 1, 1], 0.55),
        "ensemble-boxes": partial(weighted_boxes_fusion, *peer_arguments, iou_thr=0.55),
    }
    return measure_rates(workloads, 1, round_count=30)
