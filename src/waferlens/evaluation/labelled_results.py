"""Inspection of the labelled images that a model was not trained on, which every evaluation starts from."""

import json
from contextlib import closing
from dataclasses import dataclass, replace

from waferlens.core.image import Image
from waferlens.core.progress import show_progress
from waferlens.core.result import Result
from waferlens.core.text import format_count
from waferlens.datasets.duplicates import list_possible_digests
from waferlens.datasets.samples import Dataset, NoLabelsError, Sample, get_class_key
from waferlens.formats.pages import Page
from waferlens.inference.inputs import Source
from waferlens.inference.model_directory import IMAGE_DIGESTS_FILE, ModelDirectory
from waferlens.inference.pipeline import Pipeline
from waferlens.tasks.base import LabelledResults


@dataclass(frozen=True)
class _SampleOutcome:
    sample: Sample
    result: Result | None  # None if the image was skipped
    digests: set[str]


def collect_labelled_results(
    model_directories: list[ModelDirectory],
    pipeline: Pipeline[Result],
    dataset: Dataset,
    progress: bool,
    check_classes: bool = True,
) -> LabelledResults:
    """Inspect the test split or, if there is none, all images except the models' training images."""
    dataset.require_valid_labels()
    if check_classes:
        _require_shared_class(dataset, model_directories[0])
    training_digests: set[str] = set()
    validation_digests: set[str] = set()
    for model_directory in model_directories:
        stored_digests = json.loads(model_directory.read_file(IMAGE_DIGESTS_FILE))
        training_digests.update(stored_digests["training"])
        validation_digests.update(stored_digests["validation"])

    test_samples = [sample for sample in dataset.samples if sample.split == "test"]
    if test_samples:
        split = "test"
        outcomes = _inspect_samples(pipeline, test_samples, set(), progress)
    else:
        split = "all but the training images"
        outcomes = _inspect_samples(pipeline, dataset.samples, training_digests, progress)

    notes = dataset.list_notes()
    if training_count := _count_matching_images(outcomes, training_digests):
        images = format_count(training_count, "test image")
        notes.append(f"The training data contained {images}, so the metrics are optimistic.")
    if validation_count := _count_matching_images(outcomes, validation_digests):
        notes.append(f"{validation_count} of the images chose the model's thresholds, so the metrics are optimistic.")
    pairs = [(outcome.sample, outcome.result) for outcome in outcomes if outcome.result]
    failures = [f"{result.image}: {result.reason}" for _, result in pairs if result.verdict == "error"]
    return LabelledResults(pairs, split, dataset.unreadable_images + failures, notes)


def _require_shared_class(dataset: Dataset, model_directory: ModelDirectory) -> None:
    dataset_classes = {dataset.classes[index] for sample in dataset.samples for index in sample.boxes.classes}
    model_classes = model_directory.card.classes
    dataset_keys = set(map(get_class_key, dataset_classes))
    if dataset_keys and dataset_keys.isdisjoint(map(get_class_key, model_classes)):
        raise NoLabelsError(
            f"The dataset's classes ({', '.join(sorted(dataset_classes))}) "
            f"match none of the model's classes ({', '.join(model_classes)})."
        )


def _count_matching_images(outcomes: list[_SampleOutcome], digests: set[str]) -> int:
    """Count the inspected images that have a digest in `digests`."""
    return sum(not digests.isdisjoint(outcome.digests) for outcome in outcomes if outcome.result)


def _inspect_samples(
    pipeline: Pipeline[Result], samples: list[Sample], skipped_digests: set[str], progress: bool
) -> list[_SampleOutcome]:
    def process_image(source: Source, image: Image) -> tuple[Result | None, set[str]]:
        assert isinstance(source, Page)
        digests = list_possible_digests(image, source)
        if digests & skipped_digests:
            return None, digests
        result = pipeline.process_image(source, image)
        return replace(result, evidence=None), digests

    def handle_failure(source: Source, reason: str) -> tuple[Result | None, set[str]]:
        return pipeline.on_failure(source, reason), set()

    outcomes = []
    stream = pipeline.with_callbacks(process_image, handle_failure).stream(sample.page for sample in samples)
    with show_progress("Evaluating", len(samples), progress) as update_progress, closing(stream):
        for sample, (result, digests) in zip(samples, stream, strict=True):
            outcomes.append(_SampleOutcome(sample, result, digests))
            update_progress(len(outcomes))
    return outcomes
