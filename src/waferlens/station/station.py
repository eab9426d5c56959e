"""`Station`, which connects the components of a workspace and runs its polling loop."""

import getpass
import os
import secrets
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from waferlens.core.errors import UsageError, require_torch
from waferlens.core.progress import print_note
from waferlens.datasets.class_names import DEFAULT_CLEAN_NAME, is_clean_name
from waferlens.formats.config import load_settings
from waferlens.formats.results import RESULTS_FILE, read_results
from waferlens.lots.klarf_classes import PASS_CLASS
from waferlens.predictors.model import Model
from waferlens.predictors.recipe import Recipe
from waferlens.runs.record import RunRecord
from waferlens.station.database import DATABASE_FILE, Database
from waferlens.station.decisions import DecisionStore
from waferlens.station.drift import DriftMonitor
from waferlens.station.file_watcher import FileWatcher
from waferlens.station.gallery import Gallery
from waferlens.station.hot_folder import HotFolder
from waferlens.station.ingest import RunIngester, find_run_directories
from waferlens.station.items import ItemStore
from waferlens.station.model_registry import ModelRegistry
from waferlens.station.training_jobs import RetrainingJobs
from waferlens.station.training_set import LabelledImage, collect_labelled_images

type OptionalPath = str | Path | None

_MIN_POLL_INTERVAL_SECONDS = 1
# The interval grows by this multiple of the scan's duration, which limits the load on a slow network share.
_BACKOFF_FACTOR = 4
_MAX_BACKOFF_SECONDS = 10


class Station:
    def __init__(
        self,
        workspace: str | Path,
        *,
        model: OptionalPath = None,
        runs: Iterable[str | Path] | None = None,
        watch: OptionalPath = None,
        only_klarf: bool = False,
        data: OptionalPath = None,
        training: OptionalPath = None,
        **load_options: Any,
    ) -> None:
        """The parameters are the options of `waferlens serve`. `load_options` are passed to `waferlens.load`."""
        self.workspace = Path(workspace).resolve()
        self._extra_run_directories = [Path(run).resolve() for run in runs or ()]
        results_paths = [directory / RESULTS_FILE for directory in self._extra_run_directories]
        for path in (watch, data, *results_paths):
            if path and not os.path.exists(path):
                raise UsageError(f"{path} does not exist.")
        if only_klarf and not watch:
            raise UsageError("--only-klarf requires --watch.")
        if watch and Path(watch).resolve() == self.workspace:
            raise UsageError(f"--watch {watch} is the workspace itself. Choose a different directory.")

        self.workspace.mkdir(parents=True, exist_ok=True)
        self._data_path = Path(data) if data else None
        self._training_settings = load_settings(training, {})
        self._load_options = load_options
        self.database = Database(self.workspace / DATABASE_FILE)
        self.gallery = Gallery(self.database)
        self.decisions = DecisionStore(self.database)
        self.drift_monitor = DriftMonitor(self.database)
        self.items = ItemStore(self.workspace, self.database)
        self._ingester = RunIngester(self.workspace, self.database)
        self.model_registry = ModelRegistry(self.workspace, self.database, load_options)
        self.retraining_jobs = RetrainingJobs(self.workspace)
        # Part of every image URL, so that a browser never shows cached images of another workspace.
        self.instance_id = secrets.token_hex(4)
        self.user = getpass.getuser()
        self.problems: dict[str, str] = {}  # error messages, by polling step or run directory

        if model:
            self.model_registry.promote_if_new(model, self.user)
        elif not self.model:
            self._promote_model_from_runs()

        self.hot_folder: HotFolder | None = None
        if watch:
            if not self.model:
                raise UsageError("--watch requires a model, and the workspace has none. Specify one with --model.")
            file_watcher = FileWatcher(Path(watch).resolve(), self.workspace, only_klarf)
            self.hot_folder = HotFolder(file_watcher, self.workspace, self.database, self._ingest_hot_folder_run)

    @property
    def model(self) -> Model | Recipe | None:
        return self.model_registry.current_model

    @property
    def primary_model(self) -> Model | None:
        return self.model.primary_model if self.model else None

    @property
    def clean_classes(self) -> list[str]:
        """The classes that mean no defect. The first one is the label of a reviewer's "No defect" decision."""
        model_clean_classes = self.primary_model.card.clean_classes if self.primary_model else []
        reviewed_clean_classes = filter(self._is_clean_class, self.decisions.list_labels())
        return list(dict.fromkeys([*model_clean_classes, PASS_CLASS, DEFAULT_CLEAN_NAME, *reviewed_clean_classes]))

    def list_classes(self, reviewed_labels: Iterable[str]) -> list[str]:
        """List the model's classes first, so that their keyboard shortcuts do not change when a label is added."""
        model_classes = self.model.classes if self.model else ()
        return list(dict.fromkeys([*model_classes, *reviewed_labels]))

    def get_drift_status(self) -> dict[str, Any]:
        return self.drift_monitor.get_status(self.model.identity if self.model else "")

    def ingest_runs(self) -> None:
        run_directories = [*find_run_directories(self.workspace), *self._extra_run_directories]
        directories_by_key = {str(directory): directory for directory in run_directories}
        for key in list(self.problems):
            if os.path.isabs(key) and key not in directories_by_key:  # the failing run has been deleted
                del self.problems[key]
        for key, directory in directories_by_key.items():
            with self._record_problem(key):
                self._ingester.ingest_run(directory)

    def run_polling_loop(self, stop_event: threading.Event) -> None:
        """Ingest new runs and poll the hot folder until `stop_event` is set."""
        while True:
            start_time = time.monotonic()
            with self._record_problem("workspace"):
                self.ingest_runs()
            scan_seconds = time.monotonic() - start_time
            backoff_seconds = min(_BACKOFF_FACTOR * scan_seconds, _MAX_BACKOFF_SECONDS)
            if self.hot_folder and self.model:
                with self._record_problem("hot folder"):
                    self.hot_folder.poll(self.model)
            if stop_event.wait(_MIN_POLL_INTERVAL_SECONDS + backoff_seconds):
                return

    def start_retraining(self, author: str, minutes: float) -> int:
        """Start a retraining job and return its id. `minutes` is ignored if the training settings have `epochs`."""
        require_torch("Retraining")
        if self.primary_model and self.primary_model.reads_die_maps:
            raise UsageError("A signature model cannot be retrained here. Use `waferlens train signature`.")
        time_budget = {} if "epochs" in self._training_settings else {"minutes": minutes}
        return self.retraining_jobs.start_job(
            author,
            model_path=self.model.path if self.model else None,
            load_options=self._load_options,
            data_path=self._data_path,
            images=self.list_reviewed_images(),
            clean_classes=self.clean_classes,
            settings=self._training_settings | time_budget,
        )

    def list_reviewed_images(self) -> list[LabelledImage]:
        reviewed_items = self.items.list_reviewed_items()
        clean_classes = self.clean_classes
        images = collect_labelled_images(reviewed_items, clean_classes, self.database)
        if not images:
            raise UsageError("No images have been reviewed yet. Confirm or label some images first.")
        # Clean labels that the model does not have are merged into one class, with a name that `train` treats as clean.
        model_clean_classes = clean_classes[: clean_classes.index(PASS_CLASS)]
        merged_label = model_clean_classes[0] if model_clean_classes else DEFAULT_CLEAN_NAME
        return [
            replace(image, label=merged_label) if image.is_clean and image.label not in model_clean_classes else image
            for image in images
        ]

    def _is_clean_class(self, name: str) -> bool:
        """Whether `name` is a conventional name for clean images, and not a class of the model."""
        return is_clean_name(name) and not (self.model and name in self.model.classes)

    def _promote_model_from_runs(self) -> None:
        """Promote the model of the first run whose model can be loaded."""
        for run_directory in (*self._extra_run_directories, *find_run_directories(self.workspace)):
            with suppress(UsageError):
                record = RunRecord.read(run_directory)
                if record and record.model:
                    self.model_registry.promote_if_new(record.model, self.user)
                    return

    def _ingest_hot_folder_run(self, run_directory: Path, model_identity: str, checksums: dict[str, int]) -> None:
        self._ingester.ingest_run(run_directory)
        self._ingester.store_checksums(run_directory, checksums)
        results = (result for result, _ in read_results(run_directory / RESULTS_FILE))
        self.drift_monitor.record_results(model_identity, results)

    @contextmanager
    def _record_problem(self, key: str) -> Iterator[None]:
        """Catch an exception into `problems[key]`, which the review page shows until a later poll succeeds."""
        try:
            yield
        except Exception as error:  # no failure of one step may stop the other steps
            if self.problems.get(key) != str(error):
                print_note(f"{key}: {error}")
            self.problems[key] = str(error)
        else:
            self.problems.pop(key, None)
