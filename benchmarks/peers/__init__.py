"""The peers that run as scripts in a separate environment. Ultralytics is AGPL code, and is never a dependency."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

from benchmarks.context import Context
from benchmarks.measurement import run_command

_SCRIPT_DIRECTORY = Path(__file__).parent


@dataclass(frozen=True)
class PatchCoreResult:
    fitting_seconds: float
    images_per_second: float
    scores: dict[str, float]  # by image path


def find_interpreter(context: Context, package: str) -> Path | None:
    """Return the first `--peer-python` that has `package`."""
    probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({package!r}))"
    for interpreter in context.peer_interpreters:
        if subprocess.run([interpreter, "-c", probe]).returncode == 0:
            return interpreter
    return None


def measure_ultralytics(context: Context, images: Path, engine: str = "openvino") -> float | None:
    """Return the images per second of YOLO26n, or None if no interpreter has Ultralytics."""
    interpreter = find_interpreter(context, "ultralytics")
    if interpreter is None:
        return None
    export_directory = context.scratch_directory / "ultralytics"
    export_directory.mkdir(exist_ok=True)
    result = run_command(interpreter, _SCRIPT_DIRECTORY / "run_yolo.py", images, export_directory, engine)
    return float(result.output.split()[-1])


def measure_patchcore(context: Context, images: Path, good_images: Path | None = None) -> PatchCoreResult | None:
    """Return None if no interpreter has anomalib. Without `good_images`, only the speed is meaningful."""
    interpreter = find_interpreter(context, "anomalib")
    if interpreter is None:
        return None
    directories = [images, good_images] if good_images else [images]
    result = run_command(interpreter, _SCRIPT_DIRECTORY / "run_patchcore.py", *directories)
    return PatchCoreResult(**json.loads(result.output.splitlines()[-1]))
