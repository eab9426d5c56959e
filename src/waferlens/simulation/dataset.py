"""`simulate`: writes a labelled dataset of simulated images and their masks."""

from pathlib import Path

import cv2
import numpy as np
from pydantic import Field

from waferlens.core.arrays import Array
from waferlens.core.concurrency import map_in_threads
from waferlens.core.errors import UsageError, format_unknown_name
from waferlens.core.progress import show_progress
from waferlens.core.settings import Settings
from waferlens.formats.files import SIMULATED_PREFIX
from waferlens.formats.storage import create_output_directory
from waferlens.formats.yolo import format_yolo_labels
from waferlens.simulation import lines, pairs, wafer_defects
from waferlens.simulation.lot import GROUND_TRUTH_FILE, LOT_FILE, write_lot
from waferlens.simulation.scenes import Scene, generate_line_space_scene

_DESCRIPTION_FILE = "data.yaml"
_SUBDIRECTORIES = ("images", "labels", "masks", "references")
_SPLIT_CYCLE = ("train", "val", "test", *["train"] * 7)
_DEFAULT_SIZES = {"lines": 384, "classes": 128, "pairs": 384, "lot": 128}
_BOX_CLASSES = {"lines": lines.CLASSES, "pairs": pairs.CLASSES}


class _SimulationSettings(Settings):
    images: int = Field(gt=0, le=1_000_000)
    size: int = Field(ge=96, le=4096)
    seed: int = Field(ge=0)


def simulate(
    out: str | Path,
    *,
    kind: str = "lines",
    images: int = 300,
    size: int | None = None,
    seed: int = 0,
    classified: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> Path:
    """Write line/space images (`lines`), six classes of die (`classes`), dies with references (`pairs`) or a `lot`.

    The images are split into 80% training, 10% validation and 10% test. The defects of a lot are unclassified
    unless `classified` is set.
    """
    if kind not in _DEFAULT_SIZES:
        raise UsageError(format_unknown_name("kind of simulation", kind, _DEFAULT_SIZES))
    if size is None:
        size = _DEFAULT_SIZES[kind]
    settings = _SimulationSettings.parse({"images": images, "size": size, "seed": seed})
    output_directory = Path(out)
    if kind == "lot":
        _simulate_lot(output_directory, settings, classified, overwrite, progress)
    elif classified:
        raise UsageError(f"--classified applies only to the kind 'lot'. Omit it: '{kind}' always writes labels.")
    else:
        _simulate_dataset(output_directory, kind, settings, overwrite, progress)
    return output_directory


def _simulate_lot(
    output_directory: Path, settings: _SimulationSettings, classified: bool, overwrite: bool, progress: bool
) -> None:
    def render_defect(class_name: str, rng: np.random.Generator) -> Array:
        pixels, _ = wafer_defects.generate_wafer_defect_image(class_name, settings.size, rng)
        return pixels

    create_output_directory(output_directory, (LOT_FILE, GROUND_TRUTH_FILE), overwrite)
    write_lot(
        output_directory, settings.images, wafer_defects.CLASSES, render_defect, settings.seed, classified, progress
    )


def _simulate_dataset(
    output_directory: Path, kind: str, settings: _SimulationSettings, overwrite: bool, progress: bool
) -> None:
    create_output_directory(output_directory, (_DESCRIPTION_FILE, *_SUBDIRECTORIES), overwrite)
    for subdirectory in _SUBDIRECTORIES:
        for stale_path in list((output_directory / subdirectory).rglob(f"{SIMULATED_PREFIX}*")):
            stale_path.unlink()
    writers = {"lines": _write_line_space_sample, "classes": _write_class_sample, "pairs": _write_pair_sample}

    def write_sample(index: int) -> None:
        writers[kind](output_directory, index, settings.size, np.random.default_rng([settings.seed, index]))

    with show_progress("Simulating", settings.images, progress) as update_progress:
        for completed_count, _ in enumerate(map_in_threads(write_sample, range(settings.images)), start=1):
            update_progress(completed_count)
    if kind in _BOX_CLASSES:
        split_lines = [f"{split}: images/{split}" for split in dict.fromkeys(_SPLIT_CYCLE[: settings.images])]
        description_lines = ["simulated: true", *split_lines, f"names: [{', '.join(_BOX_CLASSES[kind])}]"]
        (output_directory / _DESCRIPTION_FILE).write_text("\n".join(description_lines) + "\n")


def _write_line_space_sample(output_directory: Path, index: int, size: int, rng: np.random.Generator) -> None:
    _write_scene(output_directory, index, generate_line_space_scene(size, rng))


def _write_pair_sample(output_directory: Path, index: int, size: int, rng: np.random.Generator) -> None:
    pair = pairs.generate_die_pair(size, rng)
    relative_path = _write_scene(output_directory, index, pair.scene)
    _write_png(output_directory / "references" / relative_path, pair.reference)


def _write_class_sample(output_directory: Path, index: int, size: int, rng: np.random.Generator) -> None:
    index_in_class, class_index = divmod(index, len(wafer_defects.CLASSES))
    class_name = wafer_defects.CLASSES[class_index]
    relative_path = Path(_get_split(index_in_class), class_name, _format_file_name(index))
    pixels, mask = wafer_defects.generate_wafer_defect_image(class_name, size, rng)
    _write_png(output_directory / "images" / relative_path, pixels)
    _write_png(output_directory / "masks" / relative_path, mask)


def _write_scene(output_directory: Path, index: int, scene: Scene) -> Path:
    """Write the image, mask and labels of `scene`, and return the image path relative to `images/`."""
    relative_path = Path(_get_split(index), _format_file_name(index))
    _write_png(output_directory / "images" / relative_path, scene.pixels)
    _write_png(output_directory / "masks" / relative_path, scene.mask)
    height, width = scene.pixels.shape
    labels = format_yolo_labels(scene.boxes, width, height)
    _write_file(output_directory / "labels" / relative_path.with_suffix(".txt"), labels.encode())
    return relative_path


def _get_split(index: int) -> str:
    return _SPLIT_CYCLE[index % len(_SPLIT_CYCLE)]


def _format_file_name(index: int) -> str:
    return f"{SIMULATED_PREFIX}{index:05}.png"


def _write_png(path: Path, pixels: Array) -> None:
    _, buffer = cv2.imencode(".png", pixels)
    _write_file(path, buffer.tobytes())


def _write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
