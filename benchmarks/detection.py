"""Accuracy, speed and memory of the default detector."""

import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import tifffile

import waferlens
from benchmarks.context import DEFAULT_MINUTES, Context, TrainedModel
from benchmarks.datasets import get_tile_boxes, link_repeatedly, list_files, read_gray_image
from benchmarks.measurement import (
    NOT_RUN,
    CommandResult,
    Table,
    format_median,
    format_rate,
    format_score,
    run_waferlens,
    time_call,
)
from benchmarks.peers import measure_ultralytics


def measure_accuracy(context: Context) -> Table:
    """Detector accuracy and speed on wafers, circuit boards and magnetic tiles."""
    yield (
        "Data",
        "mAP50",
        "mAP50-95",
        "Missed per image",
        "False calls per image",
        "Captured",
        "Steps",
        "Images per second",
    )
    boards = context.get_data("deeppcb")
    yield "DeepPCB", *_evaluate_detector(context, context.train_default_detector(), boards)
    with _run_busy_process():
        busy_model = context.train_model("detect", boards, seed=0)  # the setting gives it its own cache entry
    yield "DeepPCB, trained beside a busy process", *_evaluate_detector(context, busy_model, boards)
    for name, data in (
        ("Wafer lines", context.get_data("wafer_lines")),
        ("Magnetic tile", get_tile_boxes(context)),
    ):
        yield name, *_evaluate_detector(context, context.train_model("detect", data), data)


def measure_speed(context: Context) -> Table:
    """Detector throughput against Ultralytics YOLO26n."""
    yield "Interface", "Images per second, median", "Range"
    images = context.get_data("deeppcb/images/test")
    files = list_files(images)
    long_run_count = context.scale_count(3000)
    long_run_images = link_repeatedly(files, long_run_count, context.create_scratch_directory())
    output_directory = context.create_scratch_directory()
    model = context.train_default_detector().load()
    # Compile the engines for single images and for batches before timing.
    model.inspect(files[0])
    list(model.inspect_many(files[:4]))

    def measure_call(function: Callable[[], object]) -> float:
        return len(files) / time_call(function)

    def measure_command(directory: Path, *options: str) -> float:
        result = run_waferlens("inspect", model.path, directory, "--out", output_directory, "--overwrite", *options)
        return len(list_files(directory)) / result.seconds

    inspect_directory = partial(
        waferlens.inspect, model, images, output_directory, report=False, overwrite=True, progress=False
    )
    measurements: dict[str, Callable[[], float | None]] = {
        "`waferlens.inspect`, loaded model": partial(measure_call, inspect_directory),
        "`model.inspect`, one call per image": partial(measure_call, lambda: [model.inspect(file) for file in files]),
        "The command with start-up, no report": partial(measure_command, images, "--no-report"),
        "The command with start-up and report": partial(measure_command, images),
        f"The same on {long_run_count:,} images": partial(measure_command, long_run_images),
        "Ultralytics YOLO26n, OpenVINO int8, loaded model": partial(measure_ultralytics, context, images),
    }
    rounds = [{name: measure() for name, measure in measurements.items()} for _ in range(3)]
    for name in measurements:
        rates = [rate for rates_by_name in rounds if (rate := rates_by_name[name]) is not None]
        if rates:
            yield name, format_median(rates), f"{format_rate(min(rates))} to {format_rate(max(rates))}"
        else:
            yield name, NOT_RUN
    torch_rate = measure_ultralytics(context, images, "torch")
    yield "Ultralytics YOLO26n, PyTorch, loaded model", NOT_RUN if torch_rate is None else format_rate(torch_rate)


def measure_footprint(context: Context) -> Table:
    """Start-up time, and memory against the number and size of images."""
    yield "Command", "Time", "Peak memory of the largest process"
    model = context.train_default_detector()
    files = list_files(context.get_data("deeppcb/images/test"))
    output_directory = context.create_scratch_directory()

    def run_inspect(inputs: Path) -> CommandResult:
        return run_waferlens("inspect", model.path, inputs, "--out", output_directory, "--overwrite")

    def format_cost(result: CommandResult) -> tuple[str, str]:
        return f"{result.seconds:.1f} s", f"{result.peak_megabytes:,.0f} MB"

    repeats = range(context.scale_count(9))
    yield "`--help`", f"{statistics.median(run_waferlens('--help').seconds for _ in repeats):.2f} s"
    yield "`inspect`, one image", f"{statistics.median(run_inspect(files[0]).seconds for _ in repeats):.1f} s"

    patch_directory = context.create_scratch_directory()
    for index, file in enumerate(files):
        cv2.imwrite(str(patch_directory / f"{index}.png"), read_gray_image(file)[:128, :128])
    for description, source_files, counts in (
        ("images", files, (1000, 10_000)),
        ("patches of 128 pixels", list_files(patch_directory), (10_000, 100_000)),
    ):
        for count in map(context.scale_count, counts):
            inputs = link_repeatedly(source_files, count, context.create_scratch_directory())
            yield f"`inspect`, {count:,} {description}", *format_cost(run_inspect(inputs))

    side = context.scale_side(16_000)
    for description, path in _write_mosaics(files, side, context.create_scratch_directory()).items():
        yield f"`inspect`, {side:,} × {side:,}, {description}", *format_cost(run_inspect(path))

    image_count = context.scale_count(100_000, minimum=20)
    data = context.cache_dataset("repeated_deeppcb", partial(_repeat_dataset, context.get_data("deeppcb"), image_count))
    large_model = context.train_model("detect", data)
    yield (
        f"`train detect`, {image_count:,} images",
        f"{large_model.seconds:.0f} s",
        f"{large_model.peak_megabytes / 1000:.1f} GB",
    )


def measure_demo(context: Context) -> Table:
    """The demo's duration and accuracy, and its model's calls in a real SEM image."""
    yield "Measure", "Figure"
    real_image = context.get_data("sem/lines.tif")
    output_directory = context.create_scratch_directory()
    start_demo = partial(waferlens.demo, output_directory, minutes=context.minutes or DEFAULT_MINUTES, progress=False)
    evaluations = []
    seconds = time_call(lambda: evaluations.append(start_demo()))
    yield "Duration", f"{seconds:.0f} s"
    yield "mAP50 on its simulated test images", format_score(evaluations[0]["mAP50"])
    defects = waferlens.load(output_directory / "model").inspect(real_image).defects
    scores = ", ".join(f"{defect.score:.2f}" for defect in defects)
    yield "Calls in the real image", f"{len(defects)}, with scores {scores}" if defects else "0"


def _evaluate_detector(context: Context, model: TrainedModel, data: Path) -> list[str]:
    metrics = model.evaluate(data)
    calls = metrics["with_review"]
    return [
        format_score(metrics["mAP50"]),
        format_score(metrics["mAP50-95"]),
        f"{calls['missed_per_image']:.2f}",
        f"{calls['false_calls_per_image']:.2f}",
        f"{calls['capture_rate']:.1%}",
        f"{model.load().card.training.steps:,}",
        format_median(model.measure_rates(list_files(data / "images" / "test"), context.create_scratch_directory())),
    ]


@contextmanager
def _run_busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def _write_mosaics(files: list[Path], side: int, directory: Path) -> dict[str, Path]:
    tiles = [read_gray_image(file) for file in files]
    tiles_per_side = -(-side // min(tiles[0].shape))
    rows = [
        [tiles[(row * tiles_per_side + column) % len(tiles)] for column in range(tiles_per_side)]
        for row in range(tiles_per_side)
    ]
    mosaic = np.block(rows)[:side, :side]
    png_path, lzw_path, rgb_path = directory / "gray.png", directory / "lzw.tif", directory / "rgb.tif"
    cv2.imwrite(str(png_path), mosaic)
    tifffile.imwrite(lzw_path, mosaic * np.uint16(257), compression="lzw")
    tifffile.imwrite(rgb_path, np.dstack([mosaic] * 3))
    return {"8-bit PNG": png_path, "16-bit LZW TIFF": lzw_path, "RGB TIFF": rgb_path}


def _repeat_dataset(dataset: Path, image_count: int, output_directory: Path) -> None:
    for subdirectory in ("images", "labels"):
        training_files = list_files(dataset / subdirectory / "train")
        link_repeatedly(training_files, image_count, output_directory / subdirectory / "train")
        shutil.copytree(dataset / subdirectory / "val", output_directory / subdirectory / "val")
