"""The predictor for a single trained model."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from waferlens.core.concurrency import get_core_count
from waferlens.core.errors import UsageError, require_torch
from waferlens.core.image import Image
from waferlens.core.settings import Precision, Record
from waferlens.inference.card import ModelCard
from waferlens.inference.engine import BranchedNetwork, CpuEngine, Network, choose_fastest_precision
from waferlens.inference.frames import create_frame
from waferlens.inference.inputs import Input
from waferlens.inference.model_directory import CONTEXT_GRAPH_FILE, GRAPH_FILES, ModelDirectory
from waferlens.inference.pipeline import References
from waferlens.inference.quality_gate import QualityGate
from waferlens.inference.settings import InspectSettings
from waferlens.inference.verdict import Findings
from waferlens.predictors.base import Predictor
from waferlens.predictors.description import PredictorDescription, describe_model
from waferlens.tasks.registry import get_task_spec


class Model(Predictor[InspectSettings]):
    path: Path

    def __init__(
        self, model_directory: ModelDirectory, settings: InspectSettings, references: Input | References | None = None
    ) -> None:
        card = model_directory.card
        self.model_directory = model_directory
        self.path = model_directory.path
        self.identities = model_directory.identities
        self.spec = get_task_spec(card.task)
        self.gives_masks = self.spec.gives_masks
        self.quality_gate = QualityGate.from_model(model_directory)
        self.color = card.preprocessing.channels == 3
        self.needs_references = card.preprocessing.references
        self.reads_die_maps = card.preprocessing.die_map
        self.stored_data_bar_height = card.data_bar_height
        self._prepare_inference()
        super().__init__(settings, references)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model_directory, self.settings, self.references)

    @property
    def primary_model(self) -> Model:
        """The model that classifies the defects, as in `Recipe.primary_model`."""
        return self

    @property
    def card(self) -> ModelCard:
        """The contents of `model.json`."""
        return self.model_directory.card

    @property
    def classes(self) -> list[str]:
        return self.card.classes

    @property
    def thresholds(self) -> Record:
        """The thresholds of the card, unless a setting overrides them."""
        return self._postprocessor.get_thresholds(self.settings)

    @property
    def description(self) -> PredictorDescription:
        return describe_model(self.model_directory.path.resolve().name, self.card, self.thresholds)

    def find_defects(self, image: Image, settings: InspectSettings, use_all_threads: bool) -> Findings:
        frame = create_frame(image, self.card.preprocessing)
        engine = self.get_engine(settings, use_all_threads)
        findings = self._postprocessor.find_defects(frame, engine, (image.width, len(image.picture)), settings)
        quality_check = self.quality_gate.create_check(frame, image.pixel_size_nm, findings)
        return replace(findings, pass_rule=self.card.pass_rule, quality_checks=(quality_check,))

    def get_engine(self, settings: InspectSettings, use_all_threads: bool) -> Network:
        thread_count = settings.threads or get_core_count()
        stream_count = 1 if use_all_threads else thread_count

        def get_graph_engine(f32_file: str, cpu_file: str, precision: Precision) -> Network:
            if settings.uses_gpu:
                return self._get_cuda_engine(f32_file, thread_count, mixed_precision=settings.precision is None)
            return self._get_cpu_engine(cpu_file, precision, thread_count, stream_count)

        precision = settings.precision or choose_fastest_precision(self.card.precisions)
        engine = get_graph_engine(GRAPH_FILES["f32"], GRAPH_FILES[precision], precision)
        if context := self.card.context:
            context_precision = choose_fastest_precision([] if settings.precision == "f32" else [context.precision])
            return BranchedNetwork(engine, get_graph_engine(CONTEXT_GRAPH_FILE, CONTEXT_GRAPH_FILE, context_precision))
        return engine

    def _prepare_inference(self) -> None:
        self._postprocessor = self.spec.create_postprocessor(self.model_directory)
        graph_files = {GRAPH_FILES[precision] for precision in self.card.precisions}
        if self.card.context:
            graph_files.add(CONTEXT_GRAPH_FILE)
        # Read eagerly, so that a damaged model fails on loading and one that is replaced on disk keeps working.
        self._graphs = {name: self.model_directory.read_file(name) for name in sorted(graph_files)}
        self._engines: dict[Hashable, Network] = {}
        self._engine_lock = threading.Lock()

    def _get_cpu_engine(self, graph_file: str, precision: Precision, thread_count: int, stream_count: int) -> Network:
        return self._get_cached_engine(
            (graph_file, precision, thread_count, stream_count),
            lambda: CpuEngine(self._graphs[graph_file], precision, thread_count, stream_count),
        )

    def _get_cuda_engine(self, graph_file: str, thread_count: int, mixed_precision: bool) -> Network:
        require_torch('device = "cuda"')
        get_cpu_engine = partial(self._get_cpu_engine, graph_file, "f32", thread_count, thread_count)
        # Imported dynamically, so that inspection on a CPU never loads torch.
        engine_class = import_module("waferlens.inference.cuda.engine").CudaEngine
        return self._get_cached_engine(
            (graph_file, "cuda", mixed_precision),
            lambda: engine_class(self._graphs[graph_file], get_cpu_engine, mixed_precision),
        )

    def _get_cached_engine(self, engine_key: Hashable, create_engine: Callable[[], Network]) -> Network:
        # `functools.cache` would let concurrent threads compile the same engine twice.
        with self._engine_lock:
            if engine_key not in self._engines:
                self._engines[engine_key] = create_engine()
            return self._engines[engine_key]

    def _validate_settings(self, settings: InspectSettings) -> None:
        precision = settings.precision
        if precision not in (None, *self.card.precisions):
            choices = " or ".join(self.card.precisions)
            raise UsageError(f"This model was not validated with precision = {precision}. Use {choices}.")
        if settings.device == "cuda" and precision not in (None, "f32"):
            raise UsageError(
                f"precision = {precision} is not supported on a GPU. Use f32, or omit the setting for mixed precision."
            )
        if not self.spec.classifies_images:
            settings.reject_settings("error_rate", reason=f"{self.spec.name} models, and is only for classifiers")
        self._postprocessor.get_thresholds(settings)  # raises if the settings yield no valid thresholds
