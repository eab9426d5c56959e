"""Read a segmentation dataset: one mask per image, or polygons in any of the box layouts."""

import math
import os
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from waferlens.core.arrays import Array
from waferlens.core.boxes import Boxes
from waferlens.core.concurrency import map_in_threads
from waferlens.core.errors import InputError, UsageError
from waferlens.datasets.box_layouts import read_box_dataset
from waferlens.datasets.class_names import is_clean_name
from waferlens.datasets.file_index import FileIndex
from waferlens.datasets.mask_pairs import MaskPair, find_data_root, pair_masks
from waferlens.datasets.samples import Dataset, NoLabelsError, Sample, check_deadline, get_class_key
from waferlens.datasets.yolo_layout import YoloLayout, find_data_yaml
from waferlens.formats.files import SIMULATED_PREFIX
from waferlens.formats.images import list_pages, open_page
from waferlens.formats.mask_labels import COLOR_LEVEL_OFFSET, MAX_MASK_LEVELS, WHITE_LEVEL, read_mask_levels

DEFAULT_CLASS_NAME = "defect"

_MAX_EMPTY_MASK_FRACTION = 0.2  # in a directory that names a class
_BACKGROUND_PATTERN = re.compile(r"_*(background|bg|unlabell?ed)_*")


def read_mask_dataset(data: str | Path, with_test: bool, deadline: float = math.inf) -> Dataset:
    """Read samples that have `load_mask` if they have boxes. No test file is opened unless `with_test` is set."""
    path = Path(os.path.abspath(data))
    try:
        if path.is_dir():
            file_index = FileIndex(find_data_root(path))
            pairs = pair_masks(file_index)
            if any(pair.mask for pair in pairs):
                selected_pairs = [pair for pair in pairs if with_test or pair.split != "test"]
                return _read_mask_pairs(file_index, selected_pairs, deadline)
    except InputError as error:
        raise UsageError(str(error)) from None
    try:
        return read_box_dataset(data, with_test, deadline, require_outlines=True)
    except NoLabelsError:
        raise NoLabelsError(
            f"No masks or polygons were found in {data} (the test split is not counted). "
            "Add a `masks` directory with the same file names as the images, or COCO, YOLO or LabelMe polygons."
        ) from None


@dataclass(frozen=True)
class _ScannedPair:
    pair: MaskPair
    sample: Sample  # without boxes, because the classes depend on all masks
    boxes_by_level: dict[int, tuple[int, ...]]  # a level is a pixel value of the mask


@dataclass(frozen=True)
class _ScanFailure:
    file: Path
    message: str


def _read_mask_pairs(file_index: FileIndex, pairs: list[MaskPair], deadline: float) -> Dataset:
    dataset = Dataset(file_index.root, "masks")
    dataset.simulated = all(pair.image.name.startswith(SIMULATED_PREFIX) for pair in pairs)
    dataset.unlabelled_images = [str(pair.image) for pair in pairs if not pair.mask and not _is_filed_as_clean(pair)]
    labelled_pairs = [pair for pair in pairs if pair.mask or _is_filed_as_clean(pair)]
    scans = []
    for pair, scan in zip(labelled_pairs, map_in_threads(_scan_pair, labelled_pairs), strict=True):
        check_deadline(deadline)
        if isinstance(scan, _ScannedPair):
            scans.append(scan)
        elif scan.file == pair.image:
            dataset.unreadable_images.append(f"{scan.file}: {scan.message}")
        else:
            dataset.problems.append(f"{scan.file}: {scan.message}")

    names_by_level = _infer_level_names(file_index, [set(scan.boxes_by_level) for scan in scans])
    class_directories = _find_class_directories(scans)
    class_names = names_by_level.values() if names_by_level else sorted(class_directories, key=get_class_key)
    for name in class_names:
        dataset.get_or_add_class(name)
    for scan in scans:
        pair = scan.pair
        is_in_class_directory = pair.class_directory in class_directories
        default_name = pair.class_directory if is_in_class_directory else DEFAULT_CLASS_NAME
        class_index_by_level = {
            level: dataset.get_or_add_class(names_by_level.get(level, default_name))
            for level in scan.boxes_by_level
            if level in names_by_level or not names_by_level
        }
        if not class_index_by_level and is_in_class_directory:
            dataset.conflicting_images.append(f"{pair.image} is filed as {pair.class_directory}, but its mask is empty")
        elif class_index_by_level and _is_filed_as_clean(pair):
            dataset.conflicting_images.append(
                f"{pair.image} is filed as {pair.class_directory}, but its mask marks a defect"
            )
        else:
            corners = [scan.boxes_by_level[level] for level in class_index_by_level]
            boxes = Boxes.from_labels(corners, list(class_index_by_level.values()))
            load_mask = partial(_load_mask, str(pair.mask), class_index_by_level) if class_index_by_level else None
            dataset.samples.append(replace(scan.sample, boxes=boxes, load_mask=load_mask))
    return dataset


def _scan_pair(pair: MaskPair) -> _ScannedPair | _ScanFailure:
    """Read the image size and the bounding box of each mask level."""
    page, *extra_pages = list_pages(str(pair.image))
    try:
        with open_page(page) as opened_page:
            sample = Sample(page, opened_page.width, opened_page.height, Boxes.from_labels([], []), pair.split)
    except InputError as error:
        return _ScanFailure(pair.image, str(error))
    if extra_pages:
        return _ScanFailure(pair.image, "has several pages, but its mask does not specify a page")
    if pair.mask is None:
        return _ScannedPair(pair, sample, {})
    try:
        levels = read_mask_levels(str(pair.mask))
    except InputError as error:
        return _ScanFailure(pair.mask, str(error))
    if levels.shape != (sample.height, sample.width):
        mask_size = f"{levels.shape[1]} x {levels.shape[0]}"
        return _ScanFailure(pair.mask, f"is {mask_size} pixels, but {pair.image} is {sample.width} x {sample.height}")
    boxes_by_level: dict[int, tuple[int, ...]] = {}
    for level in np.unique(levels[levels > 0]).tolist():
        x, y, width, height = cv2.boundingRect((levels == level).view(np.uint8))
        boxes_by_level[level] = x, y, x + width, y + height
    return _ScannedPair(pair, sample, boxes_by_level)


def _infer_level_names(file_index: FileIndex, levels_by_mask: list[set[int]]) -> dict[int, str]:
    """Return the class name of each mask level, or {} if the masks only mark an unnamed foreground."""
    levels = set[int]().union(*levels_by_mask)
    declared_names = _read_declared_level_names(file_index)
    is_binary = levels <= {1, WHITE_LEVEL} or (len(levels) == 1 and not levels <= declared_names.keys())
    if is_binary:
        is_name_unambiguous = len(declared_names) == 1 or levels == {1}
        foreground_name = declared_names.get(1)
        return dict.fromkeys(levels, foreground_name) if foreground_name and is_name_unambiguous else {}
    non_white_levels = levels - {WHITE_LEVEL}
    has_undeclared_levels = not non_white_levels <= declared_names.keys()
    if len(levels) > MAX_MASK_LEVELS and has_undeclared_levels:
        raise InputError(
            f"{file_index.root}: the masks contain {len(levels)} different values; "
            "if each is a class, list the class names in classes.txt"
        )
    has_white_only_mask = {WHITE_LEVEL} in levels_by_mask
    if not has_white_only_mask and max(non_white_levels) <= max(MAX_MASK_LEVELS, len(declared_names)):
        # The levels are class numbers. In such masks white is not a label.
        if declared_names and has_undeclared_levels:
            raise InputError(
                f"{file_index.root}: the masks contain the value {max(non_white_levels)}, "
                f"but the class list has only {len(declared_names)} names"
            )
        return {level: declared_names.get(level, str(level)) for level in sorted(non_white_levels)}
    return {
        level: f"#{level - COLOR_LEVEL_OFFSET:06x}" if level >= COLOR_LEVEL_OFFSET else str(level)
        for level in sorted(levels)
    }


def _read_declared_level_names(file_index: FileIndex) -> dict[int, str]:
    """Number the names in the dataset's class list from 1, without a leading background class."""
    class_names = YoloLayout(file_index, find_data_yaml(file_index)).read_class_names() or {}
    names = [name for name in class_names.values() if name != "__ignore__"]
    if names and _BACKGROUND_PATTERN.fullmatch(get_class_key(names[0])):
        names = names[1:]
    return dict(enumerate(names, start=1))


def _find_class_directories(scans: list[_ScannedPair]) -> set[str]:
    """Return the directory names that denote classes.

    A directory denotes the origin of its images instead if it has many empty masks, or if its name differs from
    another only in a number (`lot_1` and `lot_2`, but not `class_1` and `class_2`).
    """
    defect_flags_by_directory = defaultdict(list)
    for scan in scans:
        if scan.pair.class_directory and not _is_filed_as_clean(scan.pair):
            defect_flags_by_directory[scan.pair.class_directory].append(bool(scan.boxes_by_level))
    directories_by_base_name = defaultdict(set)
    for directory, defect_flags in defect_flags_by_directory.items():
        max_empty_count = max(1, _MAX_EMPTY_MASK_FRACTION * len(defect_flags))
        if any(defect_flags) and defect_flags.count(False) <= max_empty_count:
            base_name = re.sub(r"\d+", "", get_class_key(directory))
            directories_by_base_name[base_name].add(directory)
    class_directories: set[str] = set()
    for base_name, directories in directories_by_base_name.items():
        is_numbered_series = len({get_class_key(directory) for directory in directories}) > 1
        if not is_numbered_series or "class" in base_name:
            class_directories |= directories
    return class_directories


def _is_filed_as_clean(pair: MaskPair) -> bool:
    return is_clean_name(pair.class_directory)


def _load_mask(path: str, class_index_by_level: dict[int, int]) -> Array:
    levels = read_mask_levels(path)
    mask = np.zeros(levels.shape, np.uint16)
    for level, class_index in class_index_by_level.items():
        mask[levels == level] = class_index + 1
    return mask
