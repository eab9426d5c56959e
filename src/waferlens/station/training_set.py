"""Converting reviewed items to a dataset that `train` can read."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile
import yaml

from waferlens.core.arrays import Array
from waferlens.core.boxes import Boxes, compute_box_area, compute_intersection_area
from waferlens.core.concurrency import map_in_threads
from waferlens.core.errors import InputError
from waferlens.core.image import Image
from waferlens.core.settings import ReadSettings
from waferlens.core.text import format_count
from waferlens.datasets.duplicates import list_possible_digests
from waferlens.formats.images import read_image
from waferlens.formats.masks import MASKS_DIRECTORY, read_map_file
from waferlens.formats.pages import Page
from waferlens.formats.tables import encode_csv_header, encode_csv_rows
from waferlens.formats.yolo import format_yolo_labels
from waferlens.imaging.regions import find_regions
from waferlens.predictors.model import Model
from waferlens.station.database import Database
from waferlens.station.items import LabelledBox, ReviewItem
from waferlens.tasks.base import TaskSpec
from waferlens.tasks.registry import get_task_spec

_HELD_OUT_FRACTION = 0.25


@dataclass(frozen=True)
class LabelledImage:
    page: Page
    read_settings: ReadSettings
    label: str
    is_clean: bool
    boxes: list[LabelledBox]
    load_mask: Callable[[], Array] | None  # the mask's background is 0
    mask_classes: list[str] | None = None  # the classes of mask values 1, 2, ...; if None, the boxes provide them
    is_held_out: bool = False


class _WriteResult(NamedTuple):
    digests: set[str]
    file_name: str | None = None  # None if the image is excluded or unreadable
    error_message: str | None = None


def get_retraining_spec(model: Model | None) -> TaskSpec:
    """Return the task of `model`, or classification if there is no model."""
    return model.spec if model else get_task_spec("classify")


def collect_labelled_images(
    items: list[ReviewItem], clean_classes: list[str], database: Database
) -> list[LabelledImage]:
    """Return the images of `items` with their splits. If several items share an image, the last item is used."""
    latest_items = {_get_image_key(item): item for item in items}
    held_out_by_key = _assign_splits(latest_items, database)
    return [
        replace(image, is_held_out=held_out_by_key[key])
        for key, item in latest_items.items()
        for image in _iterate_item_images(item, clean_classes)
    ]


def write_training_set(
    output_directory: Path,
    spec: TaskSpec,
    images: list[LabelledImage],
    clean_name: str,
    trained_digests: Iterable[str] = (),
    skip_trained_images: bool = False,
) -> list[str]:
    """Write `images` in the label format of `spec`, and return notes on skipped images.

    Held-out images form the test split, except those in `trained_digests`. Duplicates of held-out images are excluded
    from the training split, and so are the images in `trained_digests` if `skip_trained_images` is set.
    """
    usable_images = [image for image in images if _has_required_labels(image, spec)]
    class_names = _list_defect_classes(usable_images)
    excluded_digests = set(trained_digests)
    rows = []
    read_errors = []
    for split in ("test", "train"):  # the test split determines which digests the training split excludes
        numbered_images = [
            (number, image) for number, image in enumerate(usable_images, 1) if _get_split(image) == split
        ]
        write_sample = partial(_write_sample, output_directory, spec, class_names, excluded_digests)
        write_results = list(map_in_threads(write_sample, numbered_images))
        if not skip_trained_images:
            excluded_digests = set()
        for (_, image), write_result in zip(numbered_images, write_results, strict=True):
            excluded_digests |= write_result.digests
            if write_result.error_message:
                read_errors.append(write_result.error_message)
            elif write_result.file_name:
                label = clean_name if image.is_clean and spec.learns_from_good_images else image.label
                rows.append((write_result.file_name, label, split))
    _write_dataset_index(output_directory, spec, class_names, rows)

    notes = []
    unlabelled_count = len(images) - len(usable_images)
    if unlabelled_count:
        notes.append(f"Skipped {format_count(unlabelled_count, 'image')} whose defect has no box or mask.")
    if read_errors:
        notes.append(f"{format_count(len(read_errors), 'image')} cannot be read, such as {read_errors[0]}.")
    return notes


def _get_image_key(item: ReviewItem) -> bytes:
    """Return the item's key in the `roles` table."""
    result = item.results[0]
    return os.fsencode(f"{os.path.abspath(item.resolve_path(result.image))}#{result.page}")


def _assign_splits(items_by_key: dict[bytes, ReviewItem], database: Database) -> dict[bytes, bool]:
    """Hold out a fraction of each class, and return whether each image is held out.

    Assignments are stored and never change, so no image moves between the training and test splits.
    """
    with database.transaction() as connection:
        rows = connection.execute("SELECT image, held_out FROM roles")
        held_out_by_key = {row["image"]: bool(row["held_out"]) for row in rows}
        class_counts = Counter(item.reviewed_label for item in items_by_key.values())
        held_out_counts = Counter(item.reviewed_label for key, item in items_by_key.items() if held_out_by_key.get(key))
        new_keys = items_by_key.keys() - held_out_by_key.keys()
        for key in sorted(new_keys, key=lambda key: hashlib.sha256(key).digest()):  # a deterministic shuffle
            label = items_by_key[key].reviewed_label
            is_held_out = held_out_counts[label] < int(_HELD_OUT_FRACTION * class_counts[label])
            if is_held_out:
                held_out_counts[label] += 1
            held_out_by_key[key] = is_held_out
            connection.execute("INSERT INTO roles VALUES (?, ?)", (key, is_held_out))
    return held_out_by_key


def _iterate_item_images(item: ReviewItem, clean_classes: list[str]) -> Iterator[LabelledImage]:
    """The label applies to all images of the item; the boxes and the mask only to the image that the reviewer saw."""
    merged_result = item.merged_result
    read_settings = item.read_settings
    item_boxes = item.boxes
    predicted_corners = [list(defect.box) for defect in merged_result.accepted_defects]
    # The run's mask is only valid if the reviewer left the predicted boxes unchanged.
    is_mask_valid = bool(predicted_corners) and [box["box"] for box in item_boxes] == predicted_corners
    for result in item.results:
        if result.verdict == "error":
            continue
        is_displayed = (result.image, result.page) == (merged_result.image, merged_result.page)
        mask_path = item.find_map_file(MASKS_DIRECTORY, result) if is_displayed and is_mask_valid else None
        yield LabelledImage(
            page=item.get_page_with_reference(result),
            read_settings=read_settings,
            label=item.reviewed_label or "",
            is_clean=item.reviewed_label in clean_classes,
            boxes=item_boxes if is_displayed else [],
            load_mask=partial(read_map_file, mask_path) if mask_path else None,
        )


def _get_split(image: LabelledImage) -> str:
    return "test" if image.is_held_out else "train"


def _has_required_labels(image: LabelledImage, spec: TaskSpec) -> bool:
    if image.is_clean:
        return True
    if spec.label_format == "boxes":
        return bool(image.boxes)
    if spec.label_format == "masks":
        return image.load_mask is not None
    return True


def _list_defect_classes(images: list[LabelledImage]) -> list[str]:
    """Return the class names in order of first appearance."""
    labels = []
    for image in images:
        if not image.is_clean:
            labels.append(image.label)
            labels.extend(box["label"] for box in image.boxes)
    return list(dict.fromkeys(labels))


def _write_dataset_index(
    output_directory: Path, spec: TaskSpec, class_names: list[str], rows: list[tuple[str, str, str]]
) -> None:
    """Write `classes.csv` or `data.yaml`. `rows` has the file name, class and split of each image."""
    output_directory.mkdir(parents=True, exist_ok=True)
    if spec.label_format == "classes":
        content = encode_csv_header(("file", "class", "split")) + encode_csv_rows(rows)
        (output_directory / "classes.csv").write_bytes(content)
    elif spec.label_format == "boxes":
        split_paths = {split: f"images/{split}" for _, _, split in rows}
        (output_directory / "data.yaml").write_text(yaml.safe_dump(split_paths | {"names": class_names}))
    else:
        (output_directory / "data.yaml").write_text(yaml.safe_dump({"names": ["background", *class_names]}))


def _write_sample(
    output_directory: Path,
    spec: TaskSpec,
    class_names: list[str],
    excluded_digests: set[str],
    numbered_image: tuple[int, LabelledImage],
) -> _WriteResult:
    """Write one image with its reference and labels, unless it has one of the `excluded_digests`."""
    number, sample = numbered_image
    page = sample.page
    mask = None
    try:
        image = read_image(page, sample.read_settings)
        reference = read_image(page.reference, sample.read_settings) if page.reference else None
        if spec.label_format == "masks" and sample.load_mask and not sample.is_clean:
            mask = sample.load_mask()
    except InputError as error:
        return _WriteResult(set(), error_message=f"{page.path}: {error}")
    digests = list_possible_digests(image, page)
    if digests & excluded_digests:
        return _WriteResult(digests)

    relative_path = Path(_get_split(sample), f"{number:06}.tif")
    _write_tiff(output_directory / "images" / relative_path, image)
    if reference:
        _write_tiff(output_directory / "references" / relative_path, reference)
    height, width = image.picture.shape[:2]
    if spec.label_format == "boxes":
        labelled_boxes = [] if sample.is_clean else sample.boxes
        corners = [box["box"] for box in labelled_boxes]
        class_indices = [class_names.index(box["label"]) for box in labelled_boxes]
        boxes = Boxes.from_labels(corners, class_indices).clip_to_image(width, height)
        label_path = output_directory / "labels" / relative_path.with_suffix(".txt")
        label_path.parent.mkdir(parents=True, exist_ok=True)
        label_path.write_text(format_yolo_labels(boxes, width, height))
    elif spec.label_format == "masks":
        if mask is None:
            class_mask = np.zeros((height, width), np.uint8)
        elif sample.mask_classes:
            class_values = [class_names.index(name) + 1 if name in class_names else 0 for name in sample.mask_classes]
            lookup_table = np.array([0, *class_values], np.uint8)
            class_mask = lookup_table[mask[:height]]
        else:
            class_mask = _label_regions(mask[:height], sample.boxes, class_names)
        _write_tiff(output_directory / "masks" / relative_path, Image(class_mask))
    return _WriteResult(digests, file_name=f"images/{relative_path.as_posix()}")


def _label_regions(mask: Array, boxes: list[LabelledBox], class_names: list[str]) -> Array:
    """Assign each connected region of a run's mask the class of the smallest box that contains it.

    If touching defects form a region that no box contains, each pixel gets the class of the smallest box around it.
    """
    corners = np.array([box["box"] for box in boxes], float)
    box_areas = compute_box_area(corners)
    class_values = [class_names.index(box["label"]) + 1 for box in boxes]
    fallback_mask = np.zeros(mask.shape, np.uint8)
    for box_index in np.argsort(-box_areas):  # smaller boxes overwrite larger ones
        x1, y1, x2, y2 = np.rint(corners[box_index]).astype(int)
        fallback_mask[y1:y2, x1:x2] = class_values[box_index]

    class_mask = np.zeros(mask.shape, np.uint8)
    for mask_value in np.unique(mask[mask > 0]):
        for region in find_regions((mask == mask_value).view(np.uint8), 1):
            patch = region.cells
            region_box = np.array(patch.box, float)
            contains_region = compute_intersection_area(corners, region_box) >= compute_box_area(region_box)
            candidate_indices = np.flatnonzero(contains_region)
            if len(candidate_indices):
                box_index = candidate_indices[box_areas[candidate_indices].argmin()]
                class_mask[patch.slices][patch.pixels] = class_values[box_index]
            else:
                class_mask[patch.slices][patch.pixels] = fallback_mask[patch.slices][patch.pixels]
    return class_mask


def _write_tiff(path: Path, image: Image) -> None:
    """Write `image` at its full bit depth and with its pixel size, but without its data bar."""
    path.parent.mkdir(parents=True, exist_ok=True)
    resolution = None
    description = None
    if image.pixel_size_nm:
        pixels_per_micrometer = 1000 / image.pixel_size_nm
        resolution = (pixels_per_micrometer, pixels_per_micrometer)
        description = "ImageJ=1.11a\nunit=um\n"
    tifffile.imwrite(
        path,
        image.picture,
        photometric="minisblack" if image.pixels.ndim == 2 else "rgb",
        compression="zlib",
        resolution=resolution,
        description=description,
        metadata=None,
    )
