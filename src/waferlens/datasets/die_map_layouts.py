"""Read die maps labelled with a pattern: map archives, or images and KLARF files in one directory per pattern."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from waferlens.core.arrays import Array
from waferlens.core.boxes import Boxes
from waferlens.core.errors import InputError, UsageError
from waferlens.datasets.class_layouts import read_class_dataset
from waferlens.datasets.dies import create_die_map
from waferlens.datasets.samples import (
    Dataset,
    NoLabelsError,
    Sample,
    Split,
    parse_split_directory,
    parse_split_name,
    resolve_split,
)
from waferlens.formats.files import SIMULATED_PREFIX, get_suffix, walk_files
from waferlens.formats.klarf.reading import is_klarf, read_klarf
from waferlens.formats.map_archive import ARCHIVE_SUFFIX, read_map_archive
from waferlens.formats.pages import Page


def is_die_map_file(path: str | Path) -> bool:
    return get_suffix(path) == ARCHIVE_SUFFIX or is_klarf(path)


def iterate_die_map_pages(path: str) -> Iterator[Page]:
    """Yield a page for each map of an archive, or for each wafer of a KLARF file."""
    die_maps: Iterable[Array | None]
    try:
        if get_suffix(path) == ARCHIVE_SUFFIX:
            die_maps = [entry.pixels for entry in read_map_archive(path)]
        else:
            die_maps = map(create_die_map, read_klarf(path).wafers)
        for index, pixels in enumerate(die_maps):
            problem = "the defects of this wafer have no positions" if pixels is None else None
            yield Page(path, index, pixels=pixels, problem=problem)
    except InputError as error:
        yield Page(path, problem=str(error))


def read_die_map_dataset(data: str | Path, with_test: bool, deadline: float = math.inf) -> Dataset:
    root = Path(data)
    candidates = walk_files(root) if root.is_dir() else [str(root)]
    files = [Path(file) for file in candidates if is_die_map_file(file)]
    if not files:
        return read_class_dataset(data, with_test, deadline)
    is_simulated = all(file.name.startswith(SIMULATED_PREFIX) for file in files)
    dataset = Dataset(root, "die maps", has_image_level_labels=True, simulated=is_simulated)
    # Images next to a KLARF file are its defect images, not die maps.
    if root.is_dir() and not any(map(is_klarf, files)):
        with suppress(NoLabelsError):
            dataset = read_class_dataset(data, with_test, deadline)
    boxes_by_label: dict[str, Boxes] = {}
    for file in files:
        for page, label, split in _iterate_labelled_pages(file, file.relative_to(root).parts[:-1]):
            if page.pixels is None:
                dataset.unreadable_images.append(f"{file}: {page.problem}")
            elif not label.strip():
                dataset.unlabelled_images.append(str(file))
            elif with_test or split != "test":
                if label not in boxes_by_label:
                    boxes_by_label[label] = Boxes.from_labels([0, 0, 1, 1], [dataset.get_or_add_class(label)])
                height, width = page.pixels.shape[:2]
                dataset.samples.append(Sample(page, width, height, boxes_by_label[label], split))
    return dataset


def _iterate_labelled_pages(file: Path, directory_names: tuple[str, ...]) -> Iterator[tuple[Page, str, Split | None]]:
    """Yield the page, label and split of each die map in `file`."""
    directory_label = next((name for name in directory_names if not parse_split_directory([name])), "")
    directory_split = parse_split_directory(directory_names)
    if get_suffix(file) != ARCHIVE_SUFFIX:
        for page in iterate_die_map_pages(str(file)):
            yield page, directory_label, directory_split
        return
    try:
        entries = read_map_archive(file)
    except InputError as error:
        raise UsageError(str(error)) from None
    file_split = directory_split or parse_split_name([file.stem])
    split_names = {entry.split for entry in entries if entry.split}
    splits_by_name = {name: parse_split_name([name]) for name in split_names}
    if invalid_names := [name for name, split in splits_by_name.items() if not split]:
        raise UsageError(f"{file}: the split '{invalid_names[0]}' is not train, val or test.")
    for index, entry in enumerate(entries):
        split = resolve_split(splits_by_name.get(entry.split), file_split)
        yield Page(str(file), index, pixels=entry.pixels), entry.label or directory_label, split
