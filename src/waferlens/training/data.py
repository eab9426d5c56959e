"""Load labelled images into memory at the working scale, and split them into training and validation sets."""

import hashlib
import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np

from waferlens.core.arrays import Array, Bools, Ints
from waferlens.core.boxes import Boxes
from waferlens.core.errors import UsageError
from waferlens.core.image import Image
from waferlens.core.progress import show_progress
from waferlens.core.reasons import Reason
from waferlens.core.text import format_count
from waferlens.datasets.duplicates import (
    Fingerprint,
    compute_fingerprint,
    describe_cross_split_duplicates,
    find_duplicate_groups,
)
from waferlens.datasets.samples import Sample, count_defects_by_class
from waferlens.inference.card import Preprocessing
from waferlens.inference.frames import Frame, create_frame
from waferlens.inference.inputs import Source
from waferlens.inference.model_directory import IMAGES_READ_FILE
from waferlens.inference.pipeline import Pipeline, format_failure, get_source_location
from waferlens.training.job import AnyTrainingJob

MAX_TRAINING_DATA_BYTES = 6 * 2**30

# Fractions of the remaining time budget that reading may take.
_DEFAULT_READ_TIME_FRACTION = 0.35
_RESUME_READ_TIME_FRACTION = 0.8
_MIN_IMAGES_READ = 8

type TaskDataFactory = Callable[[Sample, Image, Frame], Array | None]


@dataclass(frozen=True, eq=False)
class Example:
    sample: Sample
    frame: Frame
    boxes: Boxes  # in frame coordinates
    fingerprint: Fingerprint
    pixel_size_nm: float | None
    data_bar_box_count: int  # labelled boxes that were dropped because they lie in the data bar
    alignment_failure: Reason | None
    task_data: Array | None = None  # task-specific: features from a frozen encoder, or a mask


@dataclass(frozen=True)
class DefectGroups:
    """Which physical defect each held-out defective image shows. A defect that training also sees is left out."""

    by_example: dict[Example, int] = field(default_factory=dict)
    labelled_count: int = 0  # of the distinct defects that could be held out
    max_share: float = 1  # of `labelled_count` that a split may hold out


@dataclass(frozen=True)
class TrainingData:
    preprocessing: Preprocessing
    training_examples: list[Example]
    validation_examples: list[Example]
    failed_inputs: list[str]
    notes: list[str]
    defect_groups: DefectGroups = field(default_factory=DefectGroups)

    @property
    def digest(self) -> str:
        """A hash that changes with any image, label or split."""
        hasher = hashlib.sha256(str(len(self.training_examples)).encode())
        for example in self.training_examples + self.validation_examples:
            boxes = example.boxes
            hasher.update(example.fingerprint.digest.encode() + boxes.corners.tobytes() + boxes.classes.tobytes())
        return hasher.hexdigest()

    def split_examples(self, training_mask: Bools, validation_mask: Bools, notes: list[str]) -> TrainingData:
        """Split `training_examples` by the two masks, which overlap under cross-validation."""
        training = list(compress(self.training_examples, training_mask))
        validation = list(compress(self.training_examples, validation_mask))
        pixel_sizes = [example.pixel_size_nm for example in training if example.pixel_size_nm]
        # A range from a few of the images says nothing about the magnification of the rest.
        pixel_size_range = (min(pixel_sizes), max(pixel_sizes)) if len(pixel_sizes) >= 0.9 * len(training) else None
        preprocessing = self.preprocessing.model_copy(update={"pixel_size_nm": pixel_size_range})
        return TrainingData(preprocessing, training, validation, self.failed_inputs, self.notes + notes)


def read_training_data(
    samples: list[Sample],
    preprocessing: Preprocessing,
    job: AnyTrainingJob,
    time_fraction: float = _DEFAULT_READ_TIME_FRACTION,
    create_task_data: TaskDataFactory | None = None,
    max_bytes: float = math.inf,
) -> TrainingData:
    """Read as many `samples` as fit in `max_bytes` and in `time_fraction` of the budget, all as training examples."""
    ordered_samples = _interleave_samples(samples, job.settings.seed)
    # The number of images read depends on the clock. It is stored because a resumed run needs the same images.
    read_count_path = job.output_directory / IMAGES_READ_FILE
    is_resuming = job.resume and read_count_path.exists()
    if is_resuming:
        ordered_samples = ordered_samples[: int(read_count_path.read_text())]
        time_fraction = _RESUME_READ_TIME_FRACTION
    examples, failures = _read_examples(ordered_samples, preprocessing, job, time_fraction, create_task_data, max_bytes)

    notes = []
    read_count = len(examples) + len(failures)
    if read_count < len(samples):
        read_count_path.parent.mkdir(exist_ok=True)
        read_count_path.write_text(str(read_count))
        notes.append(
            f"{len(samples) - read_count} of {len(samples)} images did not fit in the time or memory limit for "
            "reading, and were not used."
        )
    elif not is_resuming:
        read_count_path.unlink(missing_ok=True)
    notes += _describe_example_problems(examples)

    has_labels = any(len(sample.boxes) for sample in samples)
    usable_examples = [example for example in examples if len(example.boxes) or not has_labels]
    if not usable_examples:
        problem = "No image with a labelled defect could be read." if has_labels else "No image could be read."
        raise UsageError("\n".join([problem, *notes, *failures[:10]]))
    return TrainingData(preprocessing, examples, [], failures, notes)


def apply_predefined_split(
    training_data: TrainingData, validation_mask: Bools, duplicate_groups: Ints | None = None
) -> TrainingData:
    """Apply the dataset's own split, with a note if validation images have duplicates in the training split."""
    examples = training_data.training_examples
    if duplicate_groups is None:
        duplicate_groups = find_duplicate_groups([example.fingerprint for example in examples])
    splits = [example.sample.split for example in examples]
    names = [example.sample.page.display_name for example in examples]
    notes = []
    if leaks := describe_cross_split_duplicates(duplicate_groups, splits, names):
        notes.append(
            f"The training split has copies of {format_count(len(leaks), 'validation image')}, "
            f"so the validation metrics are too optimistic: {leaks[0]}."
        )
    return training_data.split_examples(~validation_mask, validation_mask, notes)


def describe_missing_classes(training_data: TrainingData, classes: list[str]) -> list[str]:
    notes = []
    for split_name, examples, consequence in (
        ("training", training_data.training_examples, "the model cannot find it"),
        ("validation", training_data.validation_examples, "its accuracy is unknown"),
    ):
        counts = count_defects_by_class((example.sample for example in examples), classes)
        if missing_classes := [name for name in classes if not counts[name]]:
            notes.append(f"No {split_name} image shows {', '.join(missing_classes)}, so {consequence}.")
    return notes


def _describe_example_problems(examples: list[Example]) -> list[str]:
    notes = []
    if names := [example.sample.page.display_name for example in examples if example.data_bar_box_count]:
        notes.append(f"Labels in the data bar were ignored in {format_count(len(names), 'image')}, such as {names[0]}.")
    if names := [example.sample.page.display_name for example in examples if example.alignment_failure]:
        notes.append(
            f"The reference could not be aligned with {format_count(len(names), 'image')}, such as {names[0]}."
        )
    return notes


def _interleave_samples(samples: list[Sample], seed: int) -> list[Sample]:
    """Shuffle, then order round-robin by split and class, so that a short prefix covers even the rarest class."""
    class_counts = np.bincount(np.concatenate([sample.boxes.classes for sample in samples]))
    shuffled = [samples[index] for index in np.random.default_rng(seed).permutation(len(samples))]
    stratum_sizes: Counter[tuple[bool, int]] = Counter()
    ranks = []
    for sample in shuffled:
        rarest_class = min(sample.boxes.classes.tolist(), key=class_counts.__getitem__, default=-1)
        stratum = (sample.split == "val", rarest_class)
        stratum_sizes[stratum] += 1
        ranks.append(stratum_sizes[stratum])
    return [shuffled[index] for index in np.argsort(ranks, kind="stable")]


def _read_examples(
    samples: list[Sample],
    preprocessing: Preprocessing,
    job: AnyTrainingJob,
    time_fraction: float,
    create_task_data: TaskDataFactory | None,
    max_bytes: float,
) -> tuple[list[Example], list[str]]:
    """Return the examples read within the time and memory limits, and a message for each unreadable image."""
    samples_by_location = {get_source_location(sample.page): sample for sample in samples}

    def create_example(page: Source, image: Image) -> Example | str:
        sample = samples_by_location[get_source_location(page)]
        frame = create_frame(image, preprocessing)
        picture_height = len(image.picture)
        boxes = sample.boxes.clip_to_image(image.width, picture_height)
        boxes = boxes.scale_corners(frame.width / image.width, frame.height / picture_height)
        if image.data_bar_height:  # a view would keep the data bar's pixels in memory
            frame = replace(frame, pixels=frame.pixels.copy())
        return Example(
            sample=sample,
            frame=frame,
            boxes=boxes,
            fingerprint=compute_fingerprint(image, sample.page.path),
            pixel_size_nm=image.pixel_size_nm,
            data_bar_box_count=len(sample.boxes) - len(boxes),
            alignment_failure=image.alignment_failure,
            task_data=create_task_data(sample, image, frame) if create_task_data else None,
        )

    examples = []
    failures = []
    total_bytes = 0
    is_color = preprocessing.channels == 3
    pipeline = Pipeline(create_example, format_failure, job.settings, is_color, references=job.references)
    remaining_seconds = max(0, job.get_deadline(1) - time.monotonic())
    deadline = time.monotonic() + remaining_seconds * time_fraction
    with (
        show_progress("Reading", len(samples), job.show_progress) as update_progress,
        closing(pipeline.stream(sample.page for sample in samples)) as stream,
    ):
        for read_count, result in enumerate(stream, 1):
            if isinstance(result, str):
                failures.append(result)
            else:
                examples.append(result)
                total_bytes += result.frame.pixels.nbytes
                if result.task_data is not None:
                    total_bytes += result.task_data.nbytes
            update_progress(read_count)
            is_past_deadline = time.monotonic() > deadline
            if is_past_deadline and read_count < min(len(samples), _MIN_IMAGES_READ):
                raise job.create_time_budget_error("starting up and reading the first images")
            if is_past_deadline or total_bytes > min(max_bytes, MAX_TRAINING_DATA_BYTES):
                break
    return examples, failures
