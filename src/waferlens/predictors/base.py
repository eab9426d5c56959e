"""The `Predictor` base class of trained models, recipes and the comparison with a reference."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL.Image import Image as PillowImage

from waferlens.core.concurrency import get_core_count
from waferlens.core.errors import UsageError
from waferlens.core.image import Image
from waferlens.core.result import Defect, Result, Site
from waferlens.formats.pages import Page
from waferlens.imaging.drawing import render_result
from waferlens.imaging.measurement import measure_defect
from waferlens.inference.inputs import Input, Source, convert_to_source, is_path, list_inputs
from waferlens.inference.pipeline import (
    Pipeline,
    References,
    get_source_location,
    needs_entire_pixel_budget,
    open_references,
    read_source,
)
from waferlens.inference.settings import RunSettings
from waferlens.inference.verdict import Findings, Prediction, decide_verdict
from waferlens.predictors.description import PredictorDescription

_MIN_GPU_WORKERS = 32  # GPU batches are formed from the pending tiles of the worker threads


class Predictor[SettingsT: RunSettings](ABC):
    """Thread-safe. Settings and references passed to a call override those of the instance."""

    path: Path | None = None
    identities: tuple[str, str]  # see `ModelDirectory.identities`
    color: bool
    needs_references: bool
    gives_masks: bool
    reads_die_maps = False
    stored_data_bar_height: int | None = None  # from training; the default for the setting `data_bar_height`

    def __init__(self, settings: SettingsT, references: Input | References | None) -> None:
        self.settings = self._apply_stored_defaults(settings)
        self.references = self._open_references(references)
        self._validate_settings(settings)

    @property
    def identity(self) -> str:
        """A hash that changes whenever any component of the predictor changes."""
        return self.identities[0]

    @property
    @abstractmethod
    def description(self) -> PredictorDescription: ...

    def inspect(
        self, image: Input, page: int | None = None, *, references: Input | None = None, **settings: Any
    ) -> Result:
        """Inspect one image, given as a path or an array. An unreadable image gets the verdict `error`."""
        source = self._select_source(image, page, self._merge_settings(settings), references)
        is_klarf_image = _get_site(source) is not None
        pipeline = self.create_pipeline(settings, references, use_all_threads=True, use_klarf_references=is_klarf_image)
        return pipeline.run(source)

    def inspect_many(
        self, inputs: Input | Iterable[Input], *, references: Input | None = None, **settings: Any
    ) -> Generator[Result]:
        """Inspect image files, directories, arrays and KLARF files. Results are yielded in input order, once ready."""
        is_single_input = isinstance(inputs, str | os.PathLike | Page | np.ndarray | PillowImage)
        items: Iterable[Input] = [inputs] if is_single_input else inputs  # type: ignore[assignment, list-item]
        sources, may_contain_klarf = self._list_sources(items, self._merge_settings(settings), references)
        pipeline = self.create_pipeline(settings, references, use_klarf_references=may_contain_klarf)
        return pipeline.stream(sources)

    def create_pipeline(
        self,
        overrides: dict[str, Any],
        references: Input | None = None,
        use_all_threads: bool = False,
        use_klarf_references: bool = False,
    ) -> Pipeline[Result]:
        """Return a pipeline that inspects with the settings in `overrides` applied.

        `use_all_threads` runs each image on all cores, which is faster for one image and slower for many.
        `use_klarf_references` allows the references that KLARF files list.
        """
        settings = self._merge_settings(overrides)
        self._validate_settings(settings)
        resolved_references = self._resolve_references(references)
        if self.needs_references and resolved_references is None and not use_klarf_references:
            raise UsageError(f"{self.description.name} needs a reference for each image: give --references.")
        # With two workers per core, a decoded image is always ready when the network becomes idle.
        worker_count = 2 * (settings.threads or get_core_count())
        if settings.uses_gpu:
            worker_count = max(worker_count, _MIN_GPU_WORKERS)
        return Pipeline(
            process_image=partial(self._create_result, settings=settings, use_all_threads=use_all_threads),
            on_failure=_create_error_result,
            settings=settings,
            color=self.color,
            worker_count=worker_count,
            references=resolved_references,
            use_klarf_references=use_klarf_references and self.needs_references,
        )

    def with_settings(self, overrides: dict[str, Any], references: Input | References | None = None) -> Self:
        """Return a shallow copy with other settings, which shares the loaded networks."""
        clone = object.__new__(type(self))  # `copy.copy` would call `__reduce__`, which reloads the networks
        vars(clone).update(vars(self))
        if references is None:
            references = self.references
        Predictor.__init__(clone, self._merge_settings(overrides), references)
        return clone

    @abstractmethod
    def find_defects(self, image: Image, settings: SettingsT, use_all_threads: bool) -> Findings: ...

    def apply_limits(self, prediction: Prediction, image: Image) -> Prediction:
        """Return `prediction` unchanged: only a recipe has limits."""
        return prediction

    def predict(self, image: Image, settings: SettingsT, use_all_threads: bool) -> Prediction:
        findings = self.find_defects(image, settings, use_all_threads)
        return decide_verdict(findings, image.alignment_failure, partial(self.apply_limits, image=image))

    @abstractmethod
    def _validate_settings(self, settings: SettingsT) -> None:
        """Raise `UsageError` for settings that do not apply to this predictor."""

    def _merge_settings(self, overrides: dict[str, Any]) -> SettingsT:
        if not overrides:
            return self.settings
        merged = self.settings.parse(self.settings.model_dump() | overrides)
        return self._apply_stored_defaults(merged)

    def _apply_stored_defaults(self, settings: SettingsT) -> SettingsT:
        if settings.data_bar_height is not None:
            return settings
        return settings.model_copy(update={"data_bar_height": self.stored_data_bar_height})

    def _open_references(self, references: Input | References | None) -> References | None:
        if references is None:
            return None
        if not self.needs_references:
            raise UsageError(f"{self.description.name} was trained without references: remove --references.")
        return open_references(references)

    def _resolve_references(self, references: Input | None) -> References | None:
        """Return the references of a call, which default to those of the instance."""
        return self.references if references is None else self._open_references(references)

    def _select_source(self, image: Input, page: int | None, settings: SettingsT, references: Input | None) -> Source:
        """Return the image at index `page` of the input `image`, or its only image if `page` is None."""
        sources, _ = self._list_sources([image], settings, references)
        if page is None:
            matches = list(islice(sources, 2))
        else:
            matches = list(islice((source for source in sources if get_source_location(source)[1] == page), 1))
        if len(matches) == 1:
            return matches[0]
        name = image if isinstance(image, str | Path) else "The array"
        if matches:
            raise UsageError(f"{name} contains several images: specify page, or use inspect_many.")
        if page is None:
            raise UsageError(f"{name} contains no image.")
        raise UsageError(f"{name} contains no image with page = {page}. Pages are counted from 0.")

    def _list_sources(
        self, inputs: Iterable[Any], settings: SettingsT, references: Input | None
    ) -> tuple[Iterator[Source], bool]:
        """Return the images of `inputs`, and whether `inputs` may contain a KLARF file."""
        list_paths = partial(
            list_inputs,
            settings=settings,
            reads_die_maps=self.reads_die_maps,
            references=self._resolve_references(references),
        )
        if isinstance(inputs, Collection) and all(map(is_path, inputs)):
            input_list = list_paths(inputs)
            return input_list.iterate_pages(), input_list.has_klarf

        def iterate_sources() -> Iterator[Source]:
            for item in inputs:
                if is_path(item):
                    yield from list_paths([item]).iterate_pages()
                elif isinstance(item, np.ndarray) and isinstance(inputs, Iterator):
                    yield item.copy()  # a camera's generator may refill its buffer while this image is queued
                else:
                    yield convert_to_source(item)

        may_contain_klarf = not isinstance(inputs, Collection) or any(map(is_path, inputs))
        return iterate_sources(), may_contain_klarf

    def _create_result(self, source: Source, image: Image, settings: SettingsT, use_all_threads: bool) -> Result:
        prediction = self.predict(image, settings, use_all_threads or needs_entire_pixel_budget(image))
        findings = prediction.findings
        reason = prediction.reason
        return Result(
            *get_source_location(source),
            verdict=prediction.verdict,
            reason=str(reason) if reason else None,
            reason_code=reason.code if reason else None,
            label=findings.label,
            score=findings.score,
            width=image.width,
            height=image.height,
            pixel_size_nm=image.pixel_size_nm,
            inspected_box=image.reference.overlap_box if image.reference else (0, 0, image.width, len(image.picture)),
            defects=[_add_measurements(defect, image) for defect in findings.defects],
            probabilities=findings.probabilities,
            site=_get_site(source),
            reference=image.reference.origin if image.reference else None,
            appearance=findings.appearance,
            evidence=findings.evidence,
            reopen=partial(read_source, source, settings),
            renderer=render_result,
        )


def _add_measurements(defect: Defect, image: Image) -> Defect:
    return replace(defect, measurements=measure_defect(defect.patch, image)) if defect.patch else defect


def _create_error_result(source: Source, reason: str) -> Result:
    return Result.from_error(*get_source_location(source), reason, _get_site(source))


def _get_site(source: Source) -> Site | None:
    return source.site if isinstance(source, Page) else None
