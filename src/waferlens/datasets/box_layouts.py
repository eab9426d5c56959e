"""Detect the layout of a dataset with box labels (YOLO, COCO, Pascal VOC or LabelMe), and read it."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from waferlens.core.arrays import Array
from waferlens.core.boxes import Boxes, compute_box_area
from waferlens.core.errors import InputError, UsageError
from waferlens.datasets.file_index import FileIndex, get_name_key
from waferlens.datasets.samples import (
    SPLIT_PRECEDENCE,
    Dataset,
    NoLabelsError,
    Sample,
    Split,
    check_deadline,
    parse_split_name,
    resolve_split,
)
from waferlens.datasets.yolo_layout import YoloLayout, find_data_yaml
from waferlens.formats.coco import read_coco
from waferlens.formats.files import get_suffix
from waferlens.formats.images import list_pages, open_page
from waferlens.formats.labelme import read_labelme
from waferlens.formats.labels import Annotation, Outline
from waferlens.formats.voc import read_voc
from waferlens.formats.yolo import read_lines, read_yolo_labels
from waferlens.imaging.polygons import fill_polygon

BOX_DATASET_SUFFIXES = (".yaml", ".yml", ".json")


def read_box_dataset(
    data: str | Path, with_test: bool, deadline: float = math.inf, require_outlines: bool = False
) -> Dataset:
    """Read a directory, a YOLO data.yaml or a COCO file. No test file is opened unless `with_test` is set.

    With `require_outlines`, each label must be a polygon or a mask, and the samples have `load_mask`.
    """
    path = Path(os.path.abspath(data))
    if not path.exists():
        raise UsageError(f"{data} does not exist.")
    root = path
    dataset_file = None
    if path.is_file():
        if get_suffix(path) not in BOX_DATASET_SUFFIXES:
            raise UsageError(f"{data} is not a data set. Give a directory, a YOLO data.yaml or a COCO .json file.")
        dataset_file = path
        root = path.parents[1] if get_name_key(path.parent.name) == "annotations" else path.parent
    dataset = Dataset(root, layout="")
    try:
        context = _ReadContext(FileIndex(root), dataset, with_test, require_outlines, deadline)
        dataset.layout = _read_annotations(context, dataset_file)
    except InputError as error:
        raise UsageError(str(error)) from None
    if not context.annotations_by_image and not dataset.problems:
        raise NoLabelsError(
            f"No box labels were found in {data} (the test split is not counted). "
            "The supported formats are YOLO, COCO, Pascal VOC and LabelMe."
        )
    for image, (annotation, split) in sorted(context.annotations_by_image.items()):
        if context.includes_split(split):
            with context.collect_problems():
                _add_sample(dataset, image, annotation, split, require_outlines)
    return dataset


@dataclass
class _ReadContext:
    """The options of one `read_box_dataset` call, and the annotations that it has read so far."""

    file_index: FileIndex
    dataset: Dataset
    with_test: bool
    require_outlines: bool
    deadline: float
    annotations_by_image: dict[Path, tuple[Annotation, Split | None]] = field(default_factory=dict)

    def includes_split(self, split: Split | None) -> bool:
        return self.with_test or split != "test"

    @contextmanager
    def collect_problems(self) -> Iterator[None]:
        """Check the deadline, then record an `InputError` of the block in `dataset.problems`."""
        check_deadline(self.deadline)
        try:
            yield
        except InputError as error:
            self.dataset.problems.append(str(error))

    def add_annotation(self, image: Path, annotation: Annotation, split: Split | None) -> None:
        previous, previous_split = self.annotations_by_image.get(image, (annotation, None))
        previous_labels = [(label.name, label.box) for label in previous.labels]
        if previous_labels != [(label.name, label.box) for label in annotation.labels]:
            raise InputError(f"{image} is labelled differently in {previous.source} and {annotation.source}")
        splits = (previous_split, resolve_split(split, self.file_index.get_split(image)))
        merged_split = next((candidate for candidate in SPLIT_PRECEDENCE if candidate in splits), None)
        self.annotations_by_image[image] = annotation, merged_split

    def collect_label_names(self) -> set[str]:
        return {label.name for annotation, _ in self.annotations_by_image.values() for label in annotation.labels}


def _read_annotations(context: _ReadContext, dataset_file: Path | None) -> str:
    """Add the annotations to `context`, and return the name of their layout."""
    if dataset_file and get_suffix(dataset_file) == ".json":
        _read_coco_files(context, [dataset_file])
        return "COCO"
    data_yaml = dataset_file or find_data_yaml(context.file_index)
    if not data_yaml:
        for layout, read_files, suffix in (
            ("COCO", _read_coco_files, ".json"),
            ("Pascal VOC", partial(_read_per_image_files, read_voc), ".xml"),
            ("LabelMe", partial(_read_per_image_files, read_labelme), ".json"),
        ):
            has_skipped_test_labels = read_files(context, context.file_index.list_files(suffix))
            if context.annotations_by_image or context.dataset.problems:
                context.dataset.unlabelled_images = _list_unlabelled_images(context, has_skipped_test_labels)
                return layout
    _read_yolo_files(context, YoloLayout(context.file_index, data_yaml))
    return "YOLO"


def _list_unlabelled_images(context: _ReadContext, has_skipped_test_labels: bool) -> list[str]:
    unlabelled_images = []
    for image in context.file_index.images:
        if image in context.annotations_by_image:
            continue
        split = context.file_index.get_split(image)
        may_have_test_label = has_skipped_test_labels and split is None
        if context.includes_split(split) and not may_have_test_label:
            unlabelled_images.append(str(image))
    return unlabelled_images


def _read_yolo_files(context: _ReadContext, layout: YoloLayout) -> None:
    dataset = context.dataset
    dataset.simulated = layout.is_simulated
    class_names = layout.read_class_names()
    used_label_files = set()
    for image, split in layout.iterate_images(context.with_test):
        label_file = layout.find_label_file(image)
        if label_file is None:
            dataset.unlabelled_images.append(str(image))
            continue
        used_label_files.add(label_file)
        with context.collect_problems():
            context.add_annotation(image, read_yolo_labels(label_file, class_names, dataset.problems), split)
    for label_file in layout.find_orphan_labels(used_label_files):
        dataset.unreadable_images.append(f"{label_file}: its image is missing")
    # Without a class list, the label names are the class numbers.
    ordered_names = class_names.values() if class_names else sorted(context.collect_label_names(), key=int)
    for name in ordered_names:
        dataset.get_or_add_class(name)


def _read_coco_files(context: _ReadContext, files: list[Path]) -> bool:
    """Return whether a file was skipped because it belongs to the test split."""
    has_skipped_test_labels = False
    for file in files:
        split = context.file_index.get_split(file) or parse_split_name([file.stem])
        if not context.includes_split(split):
            has_skipped_test_labels = True
            continue
        with context.collect_problems():
            class_names, annotations = read_coco(file, context.dataset.problems, context.require_outlines) or ([], [])
            for name in class_names:
                context.dataset.get_or_add_class(name)
            for annotation in annotations:
                with context.collect_problems():
                    image = context.file_index.find_image([annotation.image_name or ""], file, split)
                    context.add_annotation(image, annotation, split)
    return has_skipped_test_labels


def _read_per_image_files(
    read_annotation: Callable[[Path, list[str]], Annotation | None], context: _ReadContext, files: list[Path]
) -> bool:
    """Read one label file per image. Return whether a file was skipped because it belongs to the test split."""
    splits_by_stem = _read_image_sets(context.file_index) if files else {}
    has_skipped_test_labels = False
    for file in files:
        split = context.file_index.get_split(file) or splits_by_stem.get(get_name_key(file.stem))
        if not context.includes_split(split):
            has_skipped_test_labels = True
            continue
        with context.collect_problems():
            if annotation := read_annotation(file, context.dataset.problems):
                image_names = [file.stem, annotation.image_name] if annotation.image_name else [file.stem]
                image = context.file_index.find_image(image_names, file, split)
                context.add_annotation(image, annotation, split)
    for name in sorted(context.collect_label_names()):
        context.dataset.get_or_add_class(name)
    return has_skipped_test_labels


def _read_image_sets(file_index: FileIndex) -> dict[str, Split]:
    """Return the split of each image stem that is listed under Pascal VOC's `ImageSets` directory."""
    list_files = {
        get_name_key(path.stem): path
        for path in file_index.list_files(".txt")
        if "imagesets" in get_name_key(path.parent)
    }
    return {
        get_name_key(line): split
        for split in reversed(SPLIT_PRECEDENCE)
        if split in list_files
        for line in read_lines(list_files[split])
    }


def _add_sample(
    dataset: Dataset, image: Path, annotation: Annotation, split: Split | None, require_outlines: bool
) -> None:
    page, *extra_pages = list_pages(str(image))
    try:
        with open_page(page) as opened_page:
            width, height = opened_page.width, opened_page.height
    except InputError as error:
        dataset.unreadable_images.append(f"{image}: {error}")
        return
    if extra_pages:
        raise InputError(f"{image}: has several pages, but its labels do not specify a page")
    if annotation.image_size is not None and annotation.image_size != (width, height):
        label_width, label_height = annotation.image_size
        raise InputError(
            f"{annotation.source}: labels are for {label_width:g} x {label_height:g} pixels, "
            f"but {image} is {width} x {height}"
        )
    unique_labels = list({(label.name, label.box): label for label in annotation.labels}.values())
    class_indices = [dataset.get_or_add_class(label.name) for label in unique_labels]
    boxes = Boxes.from_labels([label.box for label in unique_labels], class_indices)
    if annotation.is_normalized:
        boxes = boxes.scale_corners(width, height)
    has_visible_area = compute_box_area(np.clip(boxes.corners, 0, (width, height, width, height))) > 0
    dataset.problems += [
        f"{label.location}: the box is empty or lies outside the image"
        for label, is_visible in zip(unique_labels, has_visible_area, strict=True)
        if not is_visible
    ]
    load_mask = None
    if require_outlines and unique_labels:
        dataset.problems += [
            f"{label.location}: the label is a box, but segmentation needs a polygon or a mask"
            for label in unique_labels
            if not label.outline
        ]
        outlines = [
            (dataset.get_or_add_class(label.name) + 1, label.outline) for label in annotation.labels if label.outline
        ]
        load_mask = partial(_rasterize_outlines, outlines, width, height, annotation.is_normalized)
    dataset.samples.append(Sample(page, width, height, boxes.clip_to_image(width, height), split, load_mask))


def _rasterize_outlines(outlines: list[tuple[int, Outline]], width: int, height: int, is_normalized: bool) -> Array:
    mask = np.zeros((height, width), np.uint16)
    scale = (width, height) if is_normalized else 1
    for mask_value, outline in outlines:
        if outline.run_lengths is not None:
            # COCO runs are column-major, and alternate between background and foreground.
            is_foreground_run = np.arange(len(outline.run_lengths)) % 2 == 1
            foreground = np.repeat(is_foreground_run, outline.run_lengths).reshape(width, height)
            mask.T[foreground] = mask_value
            continue
        for polygon in outline.polygons:
            patch = fill_polygon(polygon * scale, width, height)
            mask[patch.slices][patch.pixels] = mask_value
    return mask
