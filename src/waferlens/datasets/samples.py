"""The layout-independent `Dataset` and `Sample` types, and the parsing of class and split names."""

import re
import time
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Literal

import numpy as np

from waferlens.core.arrays import Array
from waferlens.core.boxes import Boxes
from waferlens.core.errors import InputError, UsageError
from waferlens.core.text import format_count
from waferlens.formats.labels import strip_invisible_characters
from waferlens.formats.pages import Page

type Split = Literal["train", "val", "test"]

# An image that is listed in several splits gets the first of these, so it is never both trained on and evaluated.
SPLIT_PRECEDENCE: tuple[Split, ...] = ("test", "train", "val")

_SPLITS_BY_WORD: dict[str, Split] = {
    "train": "train", "training": "train",
    "val": "val", "valid": "val", "validation": "val",
    "test": "test", "testing": "test",
}  # fmt: skip
_SPLIT_DIRECTORY_PATTERN = re.compile(
    r"(?:(?:images?|labels?|annotations?)[-_ ])?[a-z]+[-_ ]?(?:\d*|set|data|images?|labels?|annotations?)"
)
_MAX_LISTED_PROBLEMS = 200


class NoLabelsError(UsageError):
    """The dataset contains no labels of the requested type."""


@dataclass(frozen=True, eq=False)
class Sample:
    page: Page
    width: int
    height: int
    boxes: Boxes
    split: Split | None
    load_mask: Callable[[], Array] | None = None  # per pixel: 0 for background, or the dataset's class index plus 1


@dataclass
class Dataset:
    root: Path
    layout: str
    has_image_level_labels: bool = False  # each image has one class, stored as a box that covers the image
    simulated: bool = False
    classes: list[str] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    unlabelled_images: list[str] = field(default_factory=list)
    conflicting_images: list[str] = field(default_factory=list)  # excluded, because directory name and mask disagree
    unreadable_images: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # label errors, each with its file and location

    def get_or_add_class(self, name: str) -> int:
        """Return the index of `name` in `classes`."""
        name = strip_invisible_characters(name)
        if not name:
            raise InputError(f"{self.root}: a class has an empty name")
        key = get_class_key(name)
        for index, existing_name in enumerate(self.classes):
            if get_class_key(existing_name) == key:
                return index
        self.classes.append(name)
        return len(self.classes) - 1

    def filter_used_classes(self) -> tuple[list[str], list[Sample]]:
        """Return the classes that have at least one label, and the samples with class indices into that list."""
        counts = count_defects_by_class(self.samples, self.classes)
        new_indices = np.cumsum([count > 0 for count in counts.values()], dtype=np.int64) - 1
        samples = [
            replace(sample, boxes=replace(sample.boxes, classes=new_indices[sample.boxes.classes]))
            for sample in self.samples
        ]
        return [name for name, count in counts.items() if count], samples

    def require_valid_labels(self) -> None:
        if not self.problems:
            return
        lines = ["The labels have problems:", *self.problems[:_MAX_LISTED_PROBLEMS]]
        omitted_count = len(self.problems) - _MAX_LISTED_PROBLEMS
        if omitted_count > 0:
            lines.append(f"... and {omitted_count} more; `waferlens info` lists all of them")
        raise UsageError("\n".join(lines))

    def list_notes(self) -> list[str]:
        notes = []
        if self.unlabelled_images:
            note = _describe_excluded_images("unlabelled", self.unlabelled_images)
            notes.append(note if self.has_image_level_labels else f"{note} A clean image needs an empty label.")
        if self.conflicting_images:
            notes.append(_describe_excluded_images("unclear", self.conflicting_images))
        return notes


def check_deadline(deadline: float) -> None:
    """Raise if `time.monotonic()` is past `deadline`."""
    if time.monotonic() > deadline:
        raise UsageError("The time budget ran out while reading the labels. Increase --minutes, or set --epochs.")


@lru_cache(1024)
def get_class_key(name: str) -> str:
    """Return a key that is equal for class names that differ only in case, spacing or Unicode form."""
    return unicodedata.normalize("NFC", strip_invisible_characters(name)).casefold()


def parse_split_name(parts: Iterable[str]) -> Split | None:
    """Return the split in the first of `parts` that names one, such as `valid`, `train2017` or `instances_test`."""
    for part in parts:
        words = re.findall("[a-z]+", part.lower())
        splits = {_SPLITS_BY_WORD[word] for word in words if word in _SPLITS_BY_WORD}
        if splits:
            return splits.pop() if len(splits) == 1 else None
    return None


def parse_split_directory(parts: Iterable[str]) -> Split | None:
    """Like `parse_split_name`, but stricter: a directory such as `test_wafers` or `stress test` is not a split."""
    return parse_split_name(part for part in parts if _SPLIT_DIRECTORY_PATTERN.fullmatch(part.lower()))


def resolve_split(declared_split: Split | None, path_split: Split | None) -> Split | None:
    """Prefer the split that the labels declare, except that a test path always keeps its image in the test split."""
    return path_split if declared_split is None or path_split == "test" else declared_split


def count_defects_by_class(samples: Iterable[Sample], classes: list[str]) -> dict[str, int]:
    counts = Counter(index for sample in samples for index in sample.boxes.classes.tolist())
    return {name: counts[index] for index, name in enumerate(classes)}


def _describe_excluded_images(category: str, images: list[str]) -> str:
    return f"Left out as {category}: {format_count(len(images), 'image')}. The first: {images[0]}."
