"""Evaluation of a model on a dataset: its task's metrics, combined with mask metrics."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from waferlens.core.errors import UsageError
from waferlens.core.image import Image
from waferlens.core.result import Result
from waferlens.datasets.mask_layouts import read_mask_dataset
from waferlens.datasets.samples import Dataset, NoLabelsError, Sample
from waferlens.evaluation.labelled_results import collect_labelled_results
from waferlens.evaluation.masks import evaluate_masks
from waferlens.formats.files import get_suffix
from waferlens.inference.inputs import Source
from waferlens.inference.pipeline import Pipeline, get_source_location
from waferlens.predictors.model import Model
from waferlens.tasks.base import LabelledResults, create_no_samples_error

type Evaluation = dict[str, Any]


class Evaluator:
    def __init__(self, data: Path, models: list[Model], progress: bool) -> None:
        self._data = data
        self._progress = progress
        self._mask_notes: list[str] = []
        self.mask_dataset: Dataset | None = None
        if not all(model.spec.compute_metrics for model in models):
            self.mask_dataset = read_mask_dataset(data, with_test=True)
        elif any(model.gives_masks and not model.reads_die_maps for model in models) and _may_contain_masks(data):
            self._read_optional_masks()

    def evaluate_model(self, model: Model) -> Evaluation:
        spec = model.spec
        context = ModelContext(model, self._data, self._progress)
        task_metrics: Evaluation = {}
        no_labels_error = None
        if spec.compute_metrics:
            try:
                task_metrics = spec.compute_metrics(context)
            except NoLabelsError as error:
                no_labels_error = error
        mask_metrics: Evaluation = {}
        if spec.gives_masks and self.mask_dataset:
            mask_metrics = evaluate_masks(context, self.mask_dataset)
        if not (task_metrics or mask_metrics):
            raise no_labels_error or create_no_samples_error(self._data)

        notes = [*task_metrics.get("notes", []), *mask_metrics.get("notes", [])]
        if spec.gives_masks:
            notes += self._mask_notes
        if no_labels_error:
            notes.append(f"Only mask metrics were computed. {no_labels_error}")
        failed_inputs = task_metrics.get("failed_inputs", []) + mask_metrics.get("failed_inputs", [])
        return {
            "model": str(model.model_directory.path),
            "task": model.card.task,
            "data": str(self._data),
            "thresholds": model.thresholds.model_dump(),
            **mask_metrics,
            **task_metrics,
            "failed_inputs": list(dict.fromkeys(failed_inputs)),
            "notes": list(dict.fromkeys(notes)),
        }

    def _read_optional_masks(self) -> None:
        """Read masks if there are any. Invalid masks only produce a note, because the task has other metrics."""
        try:
            dataset = read_mask_dataset(self._data, with_test=True)
            dataset.require_valid_labels()
            self.mask_dataset = dataset
        except NoLabelsError:
            pass
        except UsageError as error:
            summary = " ".join(str(error).splitlines()[:2])
            self._mask_notes = [f"Mask metrics were not computed. {summary}"]


class ModelContext:
    """The `EvaluationContext` of a model. Results are cached, so that task and mask metrics share one inspection."""

    def __init__(self, model: Model, data: Path, progress: bool, with_test: bool = True) -> None:
        self.data = data
        self.with_test = with_test
        self.model_directory = model.model_directory
        self.settings = model.settings
        self.thresholds = model.thresholds
        self.quality_gate = model.quality_gate
        self._model = model
        self._progress = progress
        self._result_cache: dict[tuple[str, int, float | None], Result] = {}

    def predict_dataset(
        self,
        dataset: Dataset,
        *,
        check_classes: bool = True,
        min_score: float | None = None,
        on_result: Callable[[Sample, Result], None] | None = None,
    ) -> LabelledResults:
        overrides = {"min_score": min_score} if min_score is not None and self.settings.min_score is None else {}
        pipeline = self._model.create_pipeline(overrides)
        samples_by_location = {get_source_location(sample.page): sample for sample in dataset.samples}

        def predict_with_cache(source: Source, image: Image) -> Result:
            location = get_source_location(source)
            key = (*location, min_score)
            if on_result or key not in self._result_cache:  # `on_result` needs the evidence, which is not cached
                result = pipeline.process_image(source, image)
                if on_result:
                    on_result(samples_by_location[location], result)
                self._result_cache[key] = replace(result, evidence=None)
            return self._result_cache[key]

        caching_pipeline = replace(pipeline, process_image=predict_with_cache)
        return collect_labelled_results(
            [self.model_directory], caching_pipeline, dataset, self._progress, check_classes
        )

    def map_images[T](self, function: Callable[[Image], T], samples: Sequence[Sample]) -> list[T | None]:
        pipeline = Pipeline[T | None](
            process_image=lambda _, image: function(image),
            on_failure=lambda *_: None,
            settings=self.settings,
            color=self._model.color,
        )
        return list(pipeline.stream(sample.page for sample in samples))


def _may_contain_masks(data: Path) -> bool:
    return data.is_dir() or get_suffix(data) in (".json", ".yaml", ".yml")
