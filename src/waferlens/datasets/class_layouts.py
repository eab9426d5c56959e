"""Read a dataset with one class per image: one directory per class, or a table of files and classes."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from waferlens.core.boxes import Boxes
from waferlens.core.errors import InputError, UsageError
from waferlens.core.settings import KlarfSettings
from waferlens.datasets.class_names import is_batch_name
from waferlens.datasets.file_index import FileIndex, get_name_key, strip_wrapper_directories
from waferlens.datasets.lot_layout import read_lot_dataset
from waferlens.datasets.samples import (
    SPLIT_PRECEDENCE,
    Dataset,
    NoLabelsError,
    Sample,
    Split,
    check_deadline,
    get_class_key,
    parse_split_directory,
    parse_split_name,
    resolve_split,
)
from waferlens.formats.class_table import TABLE_SUFFIXES, ClassTableRow, NoTableError, read_class_table
from waferlens.formats.defect_table import DEFECTS_FILE
from waferlens.formats.files import SIMULATED_PREFIX, get_suffix
from waferlens.formats.images import list_pages, open_page

# Values of `Dataset.layout`, which model cards store.
CLASS_TABLE_LAYOUT = "class table"
CLASS_DIRECTORY_LAYOUT = "class folders"

type LabelChooser = Callable[[Sequence[str]], str]


def choose_class_directory(names: Sequence[str]) -> str:
    """Return the first directory name that is not a batch name, so that `lot_7/scratch` has the class `scratch`."""
    for name in names:
        if not is_batch_name(name):
            return name
    return names[0] if names else ""


def read_class_dataset(
    data: str | Path,
    with_test: bool,
    deadline: float = math.inf,
    default_label: str = "",
    klarf_settings: KlarfSettings | None = None,
    choose_label: LabelChooser = choose_class_directory,
) -> Dataset:
    """Read samples with one box each, which covers the image. No test image is opened unless `with_test` is set.

    An image without a class gets `default_label`, if that is set. KLARF files are read only with `klarf_settings`.
    `choose_label` selects an image's class from the names of its parent directories.
    """
    path = Path(os.path.abspath(data))
    if not path.exists():
        raise UsageError(f"{data} does not exist.")
    if klarf_settings:
        lot_dataset = read_lot_dataset(path, with_test, klarf_settings, deadline)
        if lot_dataset:
            return lot_dataset
    if path.is_file() and get_suffix(path) not in TABLE_SUFFIXES:
        alternatives = "a CSV file, or KLARF files" if klarf_settings else "or a CSV file"
        raise UsageError(f"{data} is not a data set. Give a directory with one subdirectory per class, {alternatives}.")
    dataset = Dataset(path.parent if path.is_file() else path, CLASS_TABLE_LAYOUT, has_image_level_labels=True)
    try:
        entries = _read_table(path, dataset) if path.is_file() else _read_directory(dataset, choose_label)
    except InputError as error:
        raise UsageError(str(error)) from None
    entries = [
        replace(entry, label=entry.label or default_label)
        for entry in _deduplicate_entries(entries, dataset.problems)
        if with_test or entry.split != "test"
    ]
    dataset.unlabelled_images = [str(entry.image) for entry in entries if not entry.label]
    entries = [entry for entry in entries if entry.label]
    entries.sort(key=lambda entry: (get_class_key(entry.label), entry.image))
    if not entries and not dataset.problems:
        if default_label:
            raise NoLabelsError(f"{data} contains no images (the test split is not counted).")
        raise NoLabelsError(
            f"No images with a class were found in {data} (the test split is not counted). "
            "Put the images in one directory per class, or give a CSV file with the columns file and class."
        )
    for entry in entries:
        check_deadline(deadline)
        _add_samples(dataset, entry)
    dataset.simulated = all(entry.image.name.startswith(SIMULATED_PREFIX) for entry in entries)
    return dataset


@dataclass(frozen=True)
class _ImageEntry:
    image: Path
    page_index: int | None  # None selects all pages
    label: str  # empty if the image is unlabelled
    split: Split | None
    location: str  # the table row or the image path, for messages


def _read_directory(dataset: Dataset, choose_label: LabelChooser) -> list[_ImageEntry]:
    """Read the class tables under `dataset.root`. If there are none, take the classes from the directory names."""
    file_index = FileIndex(dataset.root)

    def create_entry(image: Path, label: str) -> _ImageEntry:
        return _ImageEntry(image, None, label, file_index.get_split(image), str(image))

    entries = []
    for table_path in file_index.list_files(*TABLE_SUFFIXES):
        if table_path.name != DEFECTS_FILE and not _list_label_directories(file_index, table_path):
            with suppress(NoTableError):
                entries += _read_table(table_path, dataset, file_index)
    if entries or dataset.problems:
        table_images = {entry.image for entry in entries}
        return entries + [create_entry(image, "") for image in file_index.images if image not in table_images]

    dataset.layout = CLASS_DIRECTORY_LAYOUT
    directories_by_image = strip_wrapper_directories(
        {image: _list_label_directories(file_index, image) for image in file_index.images}
    )
    return [create_entry(image, choose_label(names).strip()) for image, names in directories_by_image.items()]


def _list_label_directories(file_index: FileIndex, path: Path) -> list[str]:
    """Return the names of the parent directories of `path`, except `images` and split names."""
    return [
        name
        for name in file_index.get_directory_names(path)
        if get_name_key(name) != "images" and not parse_split_directory([name])
    ]


def _read_table(table_path: Path, dataset: Dataset, file_index: FileIndex | None = None) -> list[_ImageEntry]:
    table_split = None
    if file_index:
        table_split = file_index.get_split(table_path) or parse_split_name([table_path.stem])

    @cache
    def get_file_index() -> FileIndex:
        # Lazy, so that the directory is only walked if the path in a row does not exist.
        return file_index or FileIndex(dataset.root)

    def parse_row(row: ClassTableRow) -> _ImageEntry:
        split = parse_split_name([row.split]) if row.split else table_split
        if row.split and not split:
            raise InputError(f"the split '{row.split}' is not train, val or test")
        if row.page and not row.page.isdecimal():
            raise InputError(f"the page '{row.page}' must be an integer, 0 or greater")
        image = Path(os.path.normpath(table_path.parent / row.file.replace("\\", "/")))
        if not os.path.isfile(image):
            image = get_file_index().find_image([row.file], table_path, split)
        common_depth = len(Path(os.path.commonpath([image, dataset.root])).parts)
        directory_split = parse_split_directory(image.parts[common_depth:-1])
        page_index = int(row.page) if row.page else None
        return _ImageEntry(image, page_index, row.label, resolve_split(split, directory_split), row.location)

    entries = []
    for row in read_class_table(table_path, dataset.problems):
        try:
            entries.append(parse_row(row))
        except InputError as error:
            message = str(error).removeprefix(f"{table_path}: ")
            dataset.problems.append(f"{row.location}: {message}")
    return entries


def _deduplicate_entries(entries: list[_ImageEntry], problems: list[str]) -> list[_ImageEntry]:
    """Keep one entry per page, preferring one with a label. Conflicting labels are appended to `problems`."""
    split_order = (*SPLIT_PRECEDENCE, None)
    unique_entries: dict[tuple[Path, int | None], _ImageEntry] = {}
    for entry in sorted(entries, key=lambda entry: (not entry.label, split_order.index(entry.split))):
        first_entry = unique_entries.setdefault((entry.image, entry.page_index), entry)
        if entry.label and get_class_key(entry.label) != get_class_key(first_entry.label):
            problems.append(
                f"{entry.location}: {entry.image.name} has the class '{entry.label}' here, "
                f"but '{first_entry.label}' at {first_entry.location}"
            )
    return list(unique_entries.values())


def _add_samples(dataset: Dataset, entry: _ImageEntry) -> None:
    pages = [page for page in list_pages(str(entry.image)) if entry.page_index in (None, page.index) or page.problem]
    if not pages:
        dataset.problems.append(f"{entry.location}: {entry.image.name} has no page {entry.page_index}")
    for page in pages:
        try:
            with open_page(page) as opened_page:
                width, height = opened_page.width, opened_page.height
        except InputError as error:
            dataset.unreadable_images.append(f"{entry.image}: {error}")
            continue
        boxes = Boxes.from_labels([0, 0, width, height], [dataset.get_or_add_class(entry.label)])
        dataset.samples.append(Sample(page, width, height, boxes, entry.split))
