"""Escapes and review shares under the default verdict policy, for known, unseen and unfamiliar inputs."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np

import waferlens
from benchmarks.context import DEFAULT_MINUTES, Context
from benchmarks.datasets import get_tile_boxes, list_files, read_gray_image
from benchmarks.measurement import Table, format_count
from waferlens.core.arrays import Array
from waferlens.core.reasons import UNJUDGED_IMAGE_CODES
from waferlens.predictors.loading import load_model

_FAULT_IMAGE_COUNT = 100


def measure_verdicts(context: Context) -> Table:
    """Escapes, clean images that pass and the review share, on the test splits."""
    yield "Data", "Model", "Distinct held-out defects", "Escapes", "At most", "Clean images that pass", "To review"
    for data_name, task, data, _ in _list_cases(context):
        model = context.train_model(task, data)
        metrics = model.evaluate(data)
        pass_rule = model.load().card.pass_rule
        clean_counts = metrics["verdicts"]["clean"]
        yield (
            data_name,
            f"`{task}`",
            str(pass_rule.held_out_defects if pass_rule else 0),
            format_count(metrics["escapes"]),
            f"{metrics['escapes']['bounds'][1]:.1%}",
            f"{clean_counts['pass']} of {metrics['overkill']['of']}",
            f"{metrics['to_review']['rate']:.0%}",
        )


def measure_unseen_classes(context: Context) -> Table:
    """How much of a defect class passes if training never saw it."""
    yield "Model", "Class left out", "Images of it that pass", "Clean images that pass"
    tiles = context.get_data("magnetic_tile")
    test_directory = tiles / "images" / "test"
    for class_name in sorted({path.name for path in test_directory.iterdir()} - {"good"}):
        data = context.cache_dataset(f"tiles_without_{class_name}", partial(_link_without_class, tiles, class_name))
        for task, task_data in (("segment", data), ("classify", data / "images")):
            model = context.train_model(task, task_data).load()
            cells = []
            for directory_name in (class_name, "good"):
                verdicts = [result.verdict for result in model.inspect_many(test_directory / directory_name)]
                cells.append(f"{verdicts.count('pass')} of {len(verdicts)}")
            yield f"`{task}`", f"`{class_name}`", *cells


def measure_quality_gate(context: Context) -> Table:
    """The share of images with an acquisition fault that go to review, and of ordinary images that the gate rejects."""
    yield "Data", "Model", "Ordinary, rejected", "Another layer", *_FAULTS
    other_layer = [read_gray_image(file) for file in list_files(context.get_data("sem/particles"))]
    for data_name, task, model, test_directory in _iterate_gate_cases(context):
        files = list_files(test_directory)
        results = list(model.inspect_many(files))
        rejected_count = sum(result.reason_code in UNJUDGED_IMAGE_CODES for result in results)
        rng = np.random.default_rng(0)
        originals = [read_gray_image(files[index]) for index in rng.permutation(len(files))[:_FAULT_IMAGE_COUNT]]
        image_sets = [other_layer, *([apply(pixels, rng) for pixels in originals] for apply in _FAULTS.values())]
        cells = []
        for images in image_sets:
            review_count = sum(result.verdict == "review" for result in model.inspect_many(images))
            cells.append(f"{review_count / len(images):.0%}")
        yield data_name, f"`{task}`", f"{rejected_count} of {len(results)}", *cells


def _list_cases(context: Context) -> list[tuple[str, str, Path, Path]]:
    """Return the name, task, training data and directory of test images of each model."""
    tiles, miic = context.get_data("magnetic_tile"), context.get_data("miic")
    tile_images, miic_images = tiles / "images" / "test", miic / "images" / "test"
    return [
        ("Magnetic tile", "detect", get_tile_boxes(context), tile_images),
        ("Magnetic tile", "segment", tiles, tile_images),
        ("Magnetic tile", "classify", tiles / "images", tile_images),
        ("Magnetic tile", "anomaly", tiles, tile_images),
        ("MIIC", "segment", miic, miic_images),
        ("MIIC", "anomaly", miic, miic_images),
    ]


def _iterate_gate_cases(context: Context) -> Iterator[tuple[str, str, waferlens.Model, Path]]:
    demo = context.cache_dataset(
        "demo", partial(waferlens.demo, minutes=context.minutes or DEFAULT_MINUTES, progress=False)
    )
    yield "The demo, simulated", "detect", load_model(demo / "model"), demo / "simulated/images/test"
    yield "DeepPCB", "detect", context.train_default_detector().load(), context.get_data("deeppcb/images/test")
    for data_name, task, data, test_directory in _list_cases(context):
        yield data_name, task, context.train_model(task, data).load(), test_directory


def _link_without_class(dataset: Path, class_name: str, output_directory: Path) -> None:
    for file in dataset.glob("*/train/*/*"):
        if file.parent.name != class_name:
            link = output_directory / file.relative_to(dataset)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)


def _blank_half(pixels: Array, rng: np.random.Generator) -> Array:
    """Replace one of the four halves with a dark level and a detector's noise."""
    pixels = pixels.copy()
    half = np.rot90(pixels, rng.integers(4))
    half = half[: len(half) // 2]
    half[:] = rng.normal(20, rng.choice([0, 2]), half.shape).clip(0, 255)
    return pixels


_FAULTS: dict[str, Callable[[Array, np.random.Generator], Array]] = {
    "Noise": lambda pixels, rng: rng.integers(0, 256, pixels.shape, np.uint8),
    "Half blank": _blank_half,
    "Blurred": lambda pixels, rng: cv2.GaussianBlur(pixels, (0, 0), rng.uniform(4, 8)),
    "A quarter of the magnification": lambda pixels, _: cv2.resize(
        pixels, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA
    ),
}
