"""The options of a benchmark run, and the cache of trained models."""

import hashlib
import json
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tomli_w

import waferlens
from benchmarks.measurement import measure_rates, run_waferlens

DEFAULT_MINUTES = 5

_MAX_TIMED_IMAGES = 100


@dataclass(frozen=True)
class TrainedModel:
    path: Path
    seconds: float  # of the whole `train` command
    peak_megabytes: float

    def load(self, **settings: Any) -> waferlens.Model:
        model = waferlens.load(self.path, **settings)
        assert isinstance(model, waferlens.Model)
        return model

    def evaluate(self, data: Path, **settings: Any) -> dict[str, Any]:
        return dict(waferlens.evaluate(self.path, data, progress=False, **settings))

    def measure_rates(self, files: list[Path], output_directory: Path) -> list[float]:
        """Return the images per second of `waferlens.inspect` in each round, with a loaded model and no report."""
        files = files[:: 1 + len(files) // _MAX_TIMED_IMAGES]
        model = self.load()
        list(model.inspect_many(files[:4]))  # compiles the engine
        workload = partial(
            waferlens.inspect, model, files, output_directory, report=False, overwrite=True, progress=False
        )
        return measure_rates({"model": workload}, len(files))["model"]


@dataclass(frozen=True)
class Context:
    data_directory: Path
    work_directory: Path
    scratch_directory: Path
    minutes: float | None = None
    size_factor: float = 1
    peer_interpreters: tuple[Path, ...] = ()

    def get_data(self, relative_path: str) -> Path:
        path = self.data_directory / relative_path
        if not path.exists():
            raise SystemExit(f"{path} does not exist. docs/benchmarks.md describes the layout of DATA_DIRECTORY.")
        return path

    def scale_count(self, count: int, minimum: int = 1) -> int:
        return max(minimum, round(count * self.size_factor))

    def scale_side(self, side: int) -> int:
        return max(128, round(side * math.sqrt(self.size_factor)))

    def create_scratch_directory(self) -> Path:
        """Return a new, empty directory, which is deleted at the end of the run."""
        return Path(tempfile.mkdtemp(dir=self.scratch_directory))

    def cache_dataset(self, name: str, write_dataset: Callable[[Path], object]) -> Path:
        """Return a generated dataset in the work directory. Its stable path lets `train_model` reuse models."""
        directory = self.work_directory / "data" / _compute_digest(self.data_directory, self.size_factor) / name
        if not directory.exists():
            directory.parent.mkdir(parents=True, exist_ok=True)
            # Renamed when complete, so that an interrupted run leaves no partial dataset.
            partial_directory = Path(tempfile.mkdtemp(dir=directory.parent))
            write_dataset(partial_directory)
            partial_directory.rename(directory)
        return directory

    def train_model(self, task: str, data: Path, references: Path | None = None, **settings: Any) -> TrainedModel:
        """Run `waferlens train`, unless the work directory holds a model that was trained with these arguments."""
        if self.minutes is not None:
            settings.pop("epochs", None)
            settings["minutes"] = self.minutes
        name = f"{task}-{data.name}-{_compute_digest(data, references, settings)}"
        model_path = self.work_directory / "models" / name
        cost_path = model_path.with_name(f"{name}.json")
        if not cost_path.exists():
            config_path = self.create_scratch_directory() / "settings.toml"
            config_path.write_text(tomli_w.dumps(settings))
            options = ["--references", references] if references else []
            result = run_waferlens(
                "train", task, data, "--out", model_path, "--config", config_path, "--overwrite", *options
            )
            cost_path.write_text(json.dumps({"seconds": result.seconds, "peak_megabytes": result.peak_megabytes}))
        return TrainedModel(model_path, **json.loads(cost_path.read_text()))

    def train_default_detector(self) -> TrainedModel:
        return self.train_model("detect", self.get_data("deeppcb"))


def _compute_digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:8]
