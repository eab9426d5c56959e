"""`info`: describes an image, data set, KLARF file, model or recipe, and lists its problems."""

import math
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from waferlens.core.boxes import Boxes, get_box_sides
from waferlens.core.errors import InputError, UsageError
from waferlens.core.image import Image
from waferlens.core.settings import KlarfSettings, ReadSettings
from waferlens.datasets.box_layouts import read_box_dataset
from waferlens.datasets.class_layouts import read_class_dataset
from waferlens.datasets.die_map_layouts import read_die_map_dataset
from waferlens.datasets.dies import find_defective_dies
from waferlens.datasets.duplicates import (
    Fingerprint,
    compute_fingerprint,
    describe_cross_split_duplicates,
    find_duplicate_groups,
)
from waferlens.datasets.lot_classes import read_assigned_classes
from waferlens.datasets.lot_images import find_lot_images
from waferlens.datasets.mask_layouts import read_mask_dataset
from waferlens.datasets.samples import Dataset, NoLabelsError, count_defects_by_class
from waferlens.formats.class_table import TABLE_SUFFIXES
from waferlens.formats.files import get_suffix, list_image_files
from waferlens.formats.images import decode_page, list_pages, open_page
from waferlens.formats.klarf.lot import Wafer
from waferlens.formats.klarf.reading import is_klarf, read_klarf
from waferlens.formats.map_archive import ARCHIVE_SUFFIX
from waferlens.inference.inputs import Source
from waferlens.inference.model_directory import CARD_FILE, CHECKPOINT_FILE, ModelDirectory
from waferlens.inference.pipeline import Pipeline, format_failure, get_source_location
from waferlens.predictors.description import describe_verdict_rates
from waferlens.predictors.loading import is_recipe, load

_BOX_DATASET_SUFFIXES = (".yaml", ".yml", ".json")
_MAX_LISTED_SIZES = 10


def info(path: str | Path) -> dict[str, Any]:
    """Describe `path`. The key `problems` lists anything that prevents all or part of it from being used."""
    path = Path(path)
    if not path.exists():
        raise UsageError(f"{path} does not exist.")
    if path.name == CARD_FILE:
        return _describe_model(ModelDirectory.open(path.parent))
    if (path / CARD_FILE).exists() or (path / CHECKPOINT_FILE).exists():
        return _describe_model(ModelDirectory.open(path))
    if is_recipe(path):
        return _describe_recipe(path)
    if is_klarf(path):
        return _describe_klarf_file(path)
    suffix = get_suffix(path)
    if suffix in TABLE_SUFFIXES and path.is_file():
        return _describe_dataset(read_class_dataset(path, with_test=True))
    if suffix == ARCHIVE_SUFFIX or any(path.glob(f"*{ARCHIVE_SUFFIX}")):
        return _describe_dataset(read_die_map_dataset(path, with_test=True))
    if path.is_file() and suffix not in _BOX_DATASET_SUFFIXES:
        return _describe_image(path)
    try:
        return _describe_dataset(read_box_dataset(path, with_test=True))
    except NoLabelsError:
        if path.is_file():
            raise
    with suppress(NoLabelsError):
        return _describe_dataset(read_mask_dataset(path, with_test=True))
    with suppress(NoLabelsError):
        dataset = read_class_dataset(path, with_test=True, klarf_settings=KlarfSettings())
        if len(dataset.classes) > 1 or dataset.problems:
            return _describe_dataset(dataset)
    return _describe_unlabelled_images(path)


def _describe_model(model_directory: ModelDirectory) -> dict[str, Any]:
    card = model_directory.card
    problems = []
    for file_name in card.checksums:
        try:
            model_directory.read_file(file_name)  # verifies the checksum
        except UsageError as error:
            problems.append(str(error))
    return {
        "kind": "model",
        **card.model_dump(mode="json", exclude={"checksums"}),
        "metrics": card.current_metrics,
        **{title.lower().replace(" ", "_"): text for title, text in describe_verdict_rates(card).items()},
        "problems": problems,
    }


def _describe_recipe(path: Path) -> dict[str, Any]:
    try:
        description = load(path).description
    except UsageError as error:
        return {"kind": "recipe", "problems": [str(error)]}
    details = {name.lower(): value for name, value in (description.details | description.verdict_rates).items()}
    return {"kind": "recipe", "classes": description.classes, **details, "problems": []}


def _describe_image(path: Path) -> dict[str, Any]:
    """Describe the first page, and list the problems of all pages."""
    pages = list(list_pages(str(path)))
    properties: dict[str, Any] = dict.fromkeys(
        ("width", "height", "bit_depth", "channels", "pixel_size_nm", "data_bar_height")
    )
    problems = []
    try:
        with open_page(pages[0]) as opened_page:
            properties.update(width=opened_page.width, height=opened_page.height, bit_depth=opened_page.bit_depth)
            image = decode_page(opened_page, ReadSettings())
        channels = 1 if image.pixels.ndim == 2 else 3
        properties.update(channels=channels, pixel_size_nm=image.pixel_size_nm, data_bar_height=image.data_bar_height)
    except InputError as error:
        problems.append(str(error))
    problems += [f"page {page.index}: {page.problem}" for page in pages[1:] if page.problem]
    return {"kind": "image", "pages": sum(not page.problem for page in pages), **properties, "problems": problems}


def _describe_unlabelled_images(directory: Path) -> dict[str, Any]:
    def get_image_size(_: Source, image: Image) -> tuple[int, int] | str:
        return image.width, image.height

    pages = (page for file in list_image_files(directory) for page in list_pages(file))
    size_counts = Counter[str]()
    problems = []
    for size_or_error in Pipeline(get_image_size, format_failure, ReadSettings(), color=False).stream(pages):
        if isinstance(size_or_error, str):
            problems.append(size_or_error)
        else:
            width, height = size_or_error
            size_counts[f"{width} x {height}"] += 1
    return {
        "kind": "unlabelled images",
        "images": size_counts.total(),
        "sizes": dict(size_counts.most_common(_MAX_LISTED_SIZES)),
        "problems": problems,
    }


def _describe_dataset(dataset: Dataset) -> dict[str, Any]:
    def fingerprint_image(source: Source, image: Image) -> Fingerprint | str:
        return compute_fingerprint(image, get_source_location(source)[0])

    pipeline = Pipeline(fingerprint_image, format_failure, ReadSettings(), color=False)
    outputs = pipeline.stream(sample.page for sample in dataset.samples)
    readable_samples = []
    fingerprints = []
    read_errors = []
    for sample, fingerprint_or_error in zip(dataset.samples, outputs, strict=True):
        if isinstance(fingerprint_or_error, str):
            read_errors.append(fingerprint_or_error)
        else:
            readable_samples.append(sample)
            fingerprints.append(fingerprint_or_error)
    duplicates = describe_cross_split_duplicates(
        find_duplicate_groups(fingerprints),
        [sample.split for sample in readable_samples],
        [sample.page.display_name for sample in readable_samples],
    )
    # An image-level label has a box that covers the whole image.
    length_key = "image_side_px" if dataset.has_image_level_labels else "defect_length_px"
    return {
        "kind": "data set",
        "layout": dataset.layout,
        "simulated": dataset.simulated,
        "classes": dataset.classes,
        "splits": _describe_splits(dataset),
        length_key: _summarize_box_lengths(dataset),
        "unlabelled": dataset.unlabelled_images,
        "unclear": dataset.conflicting_images,
        "copies_across_splits": duplicates,
        "problems": dataset.problems + dataset.unreadable_images + read_errors,
    }


def _describe_splits(dataset: Dataset) -> dict[str, dict[str, Any]]:
    descriptions = {}
    for split in ("train", "val", "test", None):
        samples = [sample for sample in dataset.samples if sample.split == split]
        if not samples:
            continue
        class_counts = count_defects_by_class(samples, dataset.classes)
        description: dict[str, Any] = {"images": len(samples)}
        if dataset.has_image_level_labels:
            description["classes"] = class_counts
        else:
            description["clean"] = sum(len(sample.boxes) == 0 for sample in samples)
            description["defects"] = class_counts
        descriptions[split or "unsplit"] = description
    return descriptions


def _summarize_box_lengths(dataset: Dataset) -> dict[str, float | None]:
    """Return the minimum, median and maximum of the boxes' longer sides."""
    box_sides = get_box_sides(Boxes.concatenate([sample.boxes for sample in dataset.samples]).corners)
    if len(box_sides) == 0:
        return {"min": None, "median": None, "max": None}
    minimum, median, maximum = np.quantile(box_sides.max(axis=1), (0, 0.5, 1)).round(1).tolist()
    return {"min": minimum, "median": median, "max": maximum}


def _describe_klarf_file(path: Path) -> dict[str, Any]:
    """A KLARF file is often passed on without its images, so missing images are not listed under `problems`."""
    try:
        lot = read_klarf(path)
        images = find_lot_images(lot, KlarfSettings())
    except InputError as error:
        return {"kind": "KLARF", "problems": [str(error)]}
    return {
        "kind": "KLARF",
        "version": lot.version,
        "wafers": [_describe_wafer(wafer) for wafer in lot.wafers],
        "image_files_not_found": images.missing_files,
        "notes": images.notes,
        "problems": [images.page_mismatch] if images.page_mismatch else [],
    }


def _describe_wafer(wafer: Wafer) -> dict[str, Any]:
    assigned_classes = read_assigned_classes(wafer, KlarfSettings(), require_column=False)
    rows = zip(wafer.defect_ids.tolist(), wafer.positions.round(6).tolist(), wafer.class_numbers.tolist(), strict=True)
    defects = [
        {
            "id": defect_id,
            "x_um": _convert_nan_to_none(x),
            "y_um": _convert_nan_to_none(y),
            "class_number": None if math.isnan(class_number) else int(class_number),
        }
        for defect_id, (x, y), class_number in rows
    ]
    class_counts = Counter[str]()
    for class_number, count in Counter(defect["class_number"] for defect in defects).items():
        class_name = assigned_classes.get_name(math.nan if class_number is None else class_number)
        class_counts[class_name] += count
    return {
        "id": wafer.id,
        "lot": wafer.lot,
        "step": wafer.step,
        "defect_count": len(wafer),
        "defective_dies": len(find_defective_dies(wafer)),
        "listed_images": sum(map(len, wafer.images.values())),
        "classes": dict(class_counts.most_common()),
        "columns": wafer.columns,
        "unverified": wafer.layout.unverified_reasons,
        "defects": defects,
    }


def _convert_nan_to_none(value: float) -> float | None:
    return None if math.isnan(value) else value
