"""Throughput of each model through each interface, on small and large inputs."""

from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cv2
import numpy as np
import tifffile
import tomli_w

import waferlens
from benchmarks.context import Context
from benchmarks.datasets import link_repeatedly, list_files, read_gray_image
from benchmarks.measurement import NOT_RUN, Table, format_rate, run_waferlens, time_call
from benchmarks.peers import measure_patchcore, measure_ultralytics
from benchmarks.station import Server, start_server, upload_files
from waferlens.core.arrays import Array
from waferlens.core.concurrency import map_in_threads
from waferlens.formats.images import list_pages

_SECONDS_PER_CELL = 2.5
_MAX_SECONDS_PER_IMAGE = 30  # an input whose estimate exceeds this is skipped
_RATE_COLUMNS = ("inspect_many", "inspect", "CLI", "HTTP", "evaluate", "decode", "network", "peer")

type Predictor = waferlens.Model | waferlens.Recipe | waferlens.Comparer


@dataclass(frozen=True)
class _Inputs:
    side: int
    is_scan: bool  # one large TIFF file, as opposed to many PNG files
    images: Path
    references: Path

    @property
    def description(self) -> str:
        return f"{self.side:,} px {'16-bit LZW' if self.is_scan else 'PNG'}"


def measure_interfaces(context: Context) -> Table:
    """Each model through each interface, against its decoding and network limits and its peer."""
    yield "Model", "Input", *_RATE_COLUMNS, "MB"
    optical = context.get_data("wafer_optical")
    detector = context.train_default_detector()
    fast = context.train_model("classify", optical, arch="fast")
    patches = context.train_model("classify", optical, arch="patches")
    light = context.train_model("segment", context.get_data("magnetic_tile"))
    memory = context.train_model("anomaly", context.get_data("transistor"))
    recipe_path = context.create_scratch_directory() / "recipe.toml"
    steps = {"screen": memory, "classify": fast, "measure": light}
    recipe_path.write_text(tomli_w.dumps({step: str(model.path) for step, model in steps.items()}))
    model_paths = {
        "detect, `heatmap`": detector.path,
        "classify, `fast`": fast.path,
        "classify, `patches`": patches.path,
        "segment, `light`": light.path,
        "anomaly, `memory`": memory.path,
        "a recipe": recipe_path,
    }
    all_inputs = [_write_inputs(context, side, is_scan=False) for side in (128, 640)]
    all_inputs += [_write_inputs(context, context.scale_side(side), is_scan=True) for side in (4000, 16_000)]
    for name, path in model_paths.items():
        with start_server(context.create_scratch_directory(), "--model", path, "--upload-mb", 999) as server:
            yield from _measure_predictor(context, name, waferlens.load(path), server, all_inputs)
    yield from _measure_predictor(context, "`compare`", None, None, all_inputs)


def _measure_predictor(
    context: Context,
    name: str,
    model: waferlens.Model | waferlens.Recipe | None,
    server: Server | None,
    all_inputs: list[_Inputs],
) -> Table:
    """Yield a row for each input. Without a `model`, the predictor is `compare`."""
    seconds_per_pixel = 0.0
    for inputs in all_inputs:
        if seconds_per_pixel * inputs.side**2 > _MAX_SECONDS_PER_IMAGE:
            break
        seconds_per_image = _estimate_seconds_per_image(model or waferlens.Comparer(inputs.references), inputs)
        seconds_per_pixel = seconds_per_image / inputs.side**2
        image_count = context.scale_count(round(_SECONDS_PER_CELL / seconds_per_image))
        images = link_repeatedly(list_files(inputs.images), image_count, context.create_scratch_directory())
        files = list_files(images)

        predictor: Predictor
        if model:
            predictor, command = model, ("inspect", model.path, images)
        else:
            references = link_repeatedly(list_files(inputs.references), image_count, context.create_scratch_directory())
            predictor, command = waferlens.Comparer(references), ("compare", images, references)
        command_result = run_waferlens(*command, "--out", context.create_scratch_directory())
        durations = _time_interfaces(context, predictor, server, files, inputs) | {"CLI": command_result.seconds}
        cells = {column: format_rate(image_count / seconds) for column, seconds in durations.items()}
        # Peers resize every image to one size, which is not an inspection of a scan.
        if isinstance(model, waferlens.Model) and not inputs.is_scan:
            peer_rate = _measure_peer(context, model, list_files(inputs.images))
            cells["peer"] = NOT_RUN if peer_rate is None else format_rate(peer_rate)
        rate_cells = [cells.get(column, "") for column in _RATE_COLUMNS]
        yield name, inputs.description, *rate_cells, f"{command_result.peak_megabytes:.0f}"


def _estimate_seconds_per_image(predictor: Predictor, inputs: _Inputs) -> float:
    files = list_files(inputs.images)[:8]
    round_count = 1 if inputs.is_scan else 2
    return min(time_call(_consume_items, predictor.inspect_many(files)) for _ in range(round_count)) / len(files)


def _time_interfaces(
    context: Context, predictor: Predictor, server: Server | None, files: list[Path], inputs: _Inputs
) -> dict[str, float]:
    """Return the seconds that each applicable interface takes for all `files`."""
    durations = {"inspect_many": time_call(lambda: _consume_items(predictor.inspect_many(files)))}
    if not inputs.is_scan:
        predictor.inspect(files[0])  # compiles the engine for single images
        durations["inspect"] = time_call(_consume_items, map(predictor.inspect, files))
    if server:
        if not inputs.is_scan:
            upload_files(server, files[:8])  # compiles the engine
        durations["HTTP"] = time_call(upload_files, server, files)
    if not isinstance(predictor, waferlens.Comparer):
        pipeline = predictor.create_pipeline({}).with_callbacks(lambda *_: None, print)
        pages = (page for file in files for page in list_pages(str(file)))
        durations["decode"] = time_call(lambda: _consume_items(pipeline.stream(pages)))
    if isinstance(predictor, waferlens.Model):
        durations["network"] = _time_network(predictor, files[0], len(files))
        if not inputs.is_scan:
            data = _write_dataset(predictor, files, inputs.side, context.create_scratch_directory())
            durations["evaluate"] = time_call(lambda: waferlens.evaluate(predictor, data, progress=False))
    return durations


def _time_network(model: waferlens.Model, file: Path, repeat_count: int) -> float:
    """Record the tiles that the inspection of `file` passes to the engine, and time only the engine on them."""
    engine = model.get_engine(model.settings, use_all_threads=False)
    tiles = []

    def record_tile(tile: Array) -> Any:
        tiles.append(tile)
        return engine(tile)

    with patch.object(model, "get_engine", return_value=record_tile):
        model.inspect(file)
    assert tiles, "Model.inspect did not call Model.get_engine"
    return time_call(lambda: _consume_items(map_in_threads(engine, tiles * repeat_count)))


def _measure_peer(context: Context, model: waferlens.Model, files: list[Path]) -> float | None:
    from benchmarks.peers.networks import ResNetClassifier, UNetSegmenter

    task = model.card.task
    if task == "detect":
        return measure_ultralytics(context, link_repeatedly(files, 100, context.create_scratch_directory()))
    if task == "anomaly":
        result = measure_patchcore(context, link_repeatedly(files, 8, context.create_scratch_directory()))
        return result.images_per_second if result else None
    if task == "segment" and not find_spec("segmentation_models_pytorch"):
        return None
    # The weights do not affect the speed.
    peer = UNetSegmenter(pretrained=False) if task == "segment" else ResNetClassifier(model.classes, pretrained=False)
    peer.predict(files[:2])
    return len(files[:32]) / time_call(peer.predict, files[:32])


def _write_inputs(context: Context, side: int, is_scan: bool) -> _Inputs:
    """Crop or tile the SEM images to `side` pixels. Each reference is its image, shifted by 3 rows."""
    inputs = _Inputs(side, is_scan, context.create_scratch_directory(), context.create_scratch_directory())
    files = list_files(context.get_data("sem/particles"))
    for index, file in enumerate(files[:1] if is_scan else files):
        padded_image = np.pad(read_gray_image(file), ((0, side + 3), (0, side)), "symmetric")
        for directory, shift in ((inputs.images, 0), (inputs.references, 3)):
            pixels = padded_image[shift : side + shift, :side]
            if is_scan:
                tifffile.imwrite(directory / f"{index}.tif", pixels * np.uint16(257), compression="lzw")
            else:
                cv2.imwrite(str(directory / f"{index}.png"), pixels)
    return inputs


def _write_dataset(model: waferlens.Model, files: list[Path], side: int, directory: Path) -> Path:
    """Label all `files` as clean, or as the first class of a classifier."""
    class_name = model.classes[0] if model.card.task == "classify" else "good"
    for subdirectory in ("images", "labels", "masks"):
        (directory / subdirectory / class_name).mkdir(parents=True)
    for file in files:
        (directory / "images" / class_name / file.name).symlink_to(file.resolve())
        (directory / "labels" / class_name / f"{file.stem}.txt").touch()
        if model.card.task == "segment":
            cv2.imwrite(str(directory / "masks" / class_name / file.name), np.zeros((side, side), np.uint8))
    return directory


def _consume_items(items: Iterable[object]) -> None:
    for _ in items:
        pass
