"""The per-image work of a run (prediction, map encoding, thumbnail), in threads, in processes or on a cluster."""

import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched, chain
from typing import Any

from waferlens.core.concurrency import get_core_count, map_in_executor
from waferlens.core.image import Image
from waferlens.core.result import Result
from waferlens.formats.masks import encode_maps
from waferlens.formats.pages import Page
from waferlens.inference.inputs import Source
from waferlens.inference.pipeline import MAX_SHARED_PIXELS, Pipeline
from waferlens.predictors.base import Predictor
from waferlens.report.thumbnails import render_thumbnail
from waferlens.runs.process_executor import MAX_PROCESSES, ProcessExecutor, iterate_until_gil_bound
from waferlens.runs.ray_executor import RayCluster

_IMAGES_PER_BATCH = 32
_MAX_PENDING_BATCHES_PER_PROCESS = 4


@dataclass(frozen=True)
class WorkerOutput:
    result: Result
    encoded_maps: dict[str, bytes] = field(default_factory=dict)
    thumbnail: bytes | None = None


@dataclass(frozen=True)
class InspectionWorker:
    predictor: Predictor[Any]
    write_heat_maps: bool
    thumbnail_side: int | None  # for the defects of KLARF files; None for no thumbnails

    def inspect_pages(self, pages: Iterator[Page], cluster: RayCluster | None) -> Generator[WorkerOutput]:
        """Yield one output for each page, in order.

        Without `cluster`, the work starts in threads, and moves to processes if the GIL limits it.
        """
        if cluster:
            inspect_batch = partial(self._inspect_batch, thread_count=1, max_pixels=math.inf)
            for outputs in cluster.map(inspect_batch, batched(pages, _IMAGES_PER_BATCH, strict=False)):
                yield from outputs
            return
        settings = self.predictor.settings
        core_count = 1 if settings.uses_gpu else (settings.threads or get_core_count())
        prefetched_pages: list[Page] = []
        yield from self._create_pipeline({}).stream(iterate_until_gil_bound(pages, core_count, prefetched_pages))
        if prefetched_pages:
            yield from self._inspect_in_processes(chain(prefetched_pages, pages), core_count)

    def _inspect_in_processes(self, pages: Iterator[Page], core_count: int) -> Generator[WorkerOutput]:
        """A batch with an image above a worker's share of the pixel budget falls back to this process."""
        process_count = min(core_count, MAX_PROCESSES)
        inspect_batch = partial(
            self._inspect_batch, thread_count=core_count // process_count, max_pixels=MAX_SHARED_PIXELS / core_count
        )
        executor = ProcessExecutor(process_count, fallback=lambda batch: list(self._create_pipeline({}).stream(batch)))
        batches = batched(pages, _IMAGES_PER_BATCH, strict=False)
        max_pending = _MAX_PENDING_BATCHES_PER_PROCESS * process_count
        with closing(map_in_executor(executor, inspect_batch, batches, max_pending, yield_eagerly=True)) as stream:
            for outputs in stream:
                yield from outputs

    def _inspect_batch(self, pages: Iterable[Page], thread_count: int, max_pixels: float) -> list[WorkerOutput]:
        pipeline = self._create_pipeline({"threads": thread_count})
        pipeline = replace(pipeline, worker_count=thread_count, max_pixels=max_pixels)
        return list(pipeline.stream(pages))

    def _create_pipeline(self, setting_overrides: dict[str, Any]) -> Pipeline[WorkerOutput]:
        pipeline = self.predictor.create_pipeline(setting_overrides, use_klarf_references=True)

        def process_image(source: Source, image: Image) -> WorkerOutput:
            result = pipeline.process_image(source, image)
            encoded_maps = encode_maps(result, self.write_heat_maps)
            thumbnail = render_thumbnail(image, self.thumbnail_side) if self.thumbnail_side and result.site else None
            return WorkerOutput(result, encoded_maps, thumbnail)

        def handle_failure(source: Source, reason: str) -> WorkerOutput:
            return WorkerOutput(pipeline.on_failure(source, reason))

        return pipeline.with_callbacks(process_image, handle_failure)
