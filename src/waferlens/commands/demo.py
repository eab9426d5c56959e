"""`demo`: simulates data, trains a detector, classifies a lot and writes a report, in one call."""

import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np

from waferlens.commands.evaluate import evaluate
from waferlens.commands.inspect import inspect
from waferlens.commands.train import train
from waferlens.core.arrays import Array
from waferlens.core.errors import UsageError, require_torch
from waferlens.evaluation.evaluator import Evaluation
from waferlens.formats.storage import create_output_directory
from waferlens.runs.directory import RUN_FILES
from waferlens.simulation.dataset import simulate
from waferlens.simulation.lines import CLASSES
from waferlens.simulation.lot import write_lot
from waferlens.simulation.scenes import generate_line_space_scene
from waferlens.training.settings import DEFAULT_MINUTES

_IMAGES_PER_MINUTE = 240
_MIN_IMAGES = 40
# The inspection and evaluation after training get this fraction of the time budget, plus a fixed time.
_RESERVED_TIME_FRACTION = 0.04
_RESERVED_SECONDS = 4
_CLEAN_CLASS = "pass"
_LOT_IMAGE_SIDE = 192


def demo(
    out: str | Path = "waferlens-demo",
    *,
    minutes: float = DEFAULT_MINUTES,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Evaluation:
    """Write `out/model` and `out/report.html`, and return the model's metrics on simulated test images."""
    start_time = time.monotonic()
    require_torch("The demo")
    if not minutes > 0:  # also rejects NaN
        raise UsageError(f"minutes must be greater than 0, not {minutes}.")
    output_directory = Path(out)
    lot_directory = output_directory / "lot"
    model_directory = output_directory / "model"
    create_output_directory(output_directory, ("simulated", "lot", "model", *RUN_FILES), overwrite)

    image_count = max(_MIN_IMAGES, round(_IMAGES_PER_MINUTE * minutes))
    data_path = simulate(
        output_directory / "simulated", images=image_count, seed=seed, overwrite=overwrite, progress=progress
    )
    lot_directory.mkdir(exist_ok=True)
    lot_classes = (*CLASSES, _CLEAN_CLASS)
    klarf_path = write_lot(lot_directory, image_count // 2, lot_classes, _render_defect, seed, False, progress)

    elapsed_seconds = time.monotonic() - start_time
    training_seconds = 60 * minutes * (1 - _RESERVED_TIME_FRACTION) - _RESERVED_SECONDS - elapsed_seconds
    try:
        model = train(
            "detect",
            data_path,
            model_directory,
            minutes=max(training_seconds, 1) / 60,
            seed=seed,
            overwrite=True,
            progress=progress,
            **settings,
        )
    except UsageError:
        if not overwrite:  # leftover files would make the corrected call fail
            shutil.rmtree(data_path)
            shutil.rmtree(klarf_path.parent)
            shutil.rmtree(model_directory, ignore_errors=True)
        raise
    inspect(model, klarf_path, output_directory, overwrite=True, progress=progress)
    return evaluate(model, data_path, progress=progress)


def _render_defect(class_name: str, rng: np.random.Generator) -> Array:
    defect_classes = [] if class_name == _CLEAN_CLASS else [class_name]
    return generate_line_space_scene(_LOT_IMAGE_SIDE, rng, defect_classes).pixels
