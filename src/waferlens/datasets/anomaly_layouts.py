"""Read a dataset of any layout as good and defective images, for anomaly detection."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from waferlens.core.boxes import Boxes
from waferlens.datasets.box_layouts import BOX_DATASET_SUFFIXES, read_box_dataset
from waferlens.datasets.class_layouts import CLASS_TABLE_LAYOUT, choose_class_directory, read_class_dataset
from waferlens.datasets.class_names import DEFAULT_CLEAN_NAME, is_batch_name, is_clean_name, is_defective_name
from waferlens.datasets.mask_layouts import read_mask_dataset
from waferlens.datasets.samples import Dataset, NoLabelsError, get_class_key
from waferlens.formats.files import get_suffix

UNLABELLED_LAYOUT = "unlabelled images"

_MAX_LISTED_CLASSES = 8


def read_anomaly_dataset(
    data: Path,
    with_test: bool,
    deadline: float = math.inf,
    clean_names: Sequence[str] | None = None,
    extra_clean_names: Sequence[str] = (),
) -> Dataset:
    """Read a dataset in which a sample has no boxes if and only if its image is good.

    `clean_names` replaces the default names of good classes, and `extra_clean_names` adds to them.
    If no directory name looks like a class, every image is good.
    """
    if annotated_dataset := read_mask_or_box_dataset(data, with_test, deadline):
        return annotated_dataset
    clean_keys = {get_class_key(name) for name in (*(clean_names or ()), *extra_clean_names)}

    def is_good_class(name: str) -> bool:
        return get_class_key(name) in clean_keys or (clean_names is None and is_clean_name(name))

    def choose_label(directory_names: Sequence[str]) -> str:
        # The innermost good or defective name decides: `product_a/pass` is good, and `good/fail` is not.
        for name in reversed(directory_names):
            if is_good_class(name) or is_defective_name(name):
                return name
        return choose_class_directory(directory_names)

    try:
        dataset = read_class_dataset(data, with_test, deadline, choose_label=choose_label)
    except NoLabelsError:
        dataset = Dataset(data, UNLABELLED_LAYOUT)
    is_good_by_class = [is_good_class(name) for name in dataset.classes]
    if not any(is_good_by_class) and not dataset.problems:
        _check_no_class_labels(dataset)
        dataset = read_class_dataset(data, with_test, deadline, default_label=DEFAULT_CLEAN_NAME)
        dataset.layout = UNLABELLED_LAYOUT
        is_good_by_class = [True] * len(dataset.classes)
    empty_boxes = Boxes.from_labels([], [])
    dataset.samples = [
        replace(sample, boxes=empty_boxes) if is_good_by_class[sample.boxes.classes[0]] else sample
        for sample in dataset.samples
    ]
    return dataset


def list_assumption_notes(dataset: Dataset) -> list[str]:
    """Return a note if the images of several directories were assumed to be good."""
    directory_names = [name for name in dataset.classes if name != DEFAULT_CLEAN_NAME]
    if dataset.layout != UNLABELLED_LAYOUT or len(directory_names) < 2:
        return []
    name_list = ", ".join(directory_names[:_MAX_LISTED_CLASSES])
    return [f"No directory is named {DEFAULT_CLEAN_NAME}, so all images in {name_list} are assumed to be good."]


def read_mask_or_box_dataset(data: Path, with_test: bool, deadline: float = math.inf) -> Dataset | None:
    """Read the masks if they are valid, and otherwise the boxes. Return None if `data` has neither."""
    if data.is_file() and get_suffix(data) not in BOX_DATASET_SUFFIXES:
        return None
    try:
        mask_dataset = read_mask_dataset(data, with_test, deadline)
    except NoLabelsError:
        return None
    if not mask_dataset.problems:
        return mask_dataset
    try:
        return read_box_dataset(data, with_test, deadline)
    except NoLabelsError:
        return mask_dataset


def _check_no_class_labels(dataset: Dataset) -> None:
    """Raise unless the directories only group the images by batch, or a single directory contains all images."""
    class_names = [name for name in dataset.classes if not is_batch_name(name)]
    if not class_names:
        return
    has_several_groups = len(dataset.classes) > 1 or bool(dataset.unlabelled_images)
    if has_several_groups or dataset.layout == CLASS_TABLE_LAYOUT or any(map(is_defective_name, class_names)):
        name_list = ", ".join(class_names[:_MAX_LISTED_CLASSES])
        raise NoLabelsError(
            f"{dataset.root} has the classes {name_list}, and none of them is recognized as a class of good images. "
            f"Name each good class with --clean NAME when training, or rename its directory to {DEFAULT_CLEAN_NAME}."
        )
