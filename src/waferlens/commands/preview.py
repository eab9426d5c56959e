"""`preview`: shows the effect of each augmentation setting on the user's images."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from waferlens.core.boxes import Boxes, get_box_sides
from waferlens.core.errors import UsageError
from waferlens.datasets.anomaly_layouts import read_mask_or_box_dataset
from waferlens.datasets.class_layouts import read_class_dataset
from waferlens.datasets.class_names import is_clean_name
from waferlens.datasets.samples import Dataset, Sample
from waferlens.formats.config import load_settings
from waferlens.formats.files import get_suffix
from waferlens.formats.storage import create_output_directory, write_atomically
from waferlens.inference.card import Preprocessing
from waferlens.inference.network_configs import HeatmapConfig
from waferlens.report.augmentations import render_augmentation_grid
from waferlens.tasks.registry import get_task_spec
from waferlens.training.box_crops import BoxCropSampler
from waferlens.training.data import read_training_data
from waferlens.training.job import TrainingJob
from waferlens.training.settings import CropAugmentation

_MAX_IMAGES = 12
_CROPS_PER_ROW = 7
_CROP_SIDE = 160
_NO_AUGMENTATION = dict.fromkeys(CropAugmentation.model_fields, 0) | {"transpose": False}
# The value that is shown for a setting that is turned off.
_EXAMPLE_VALUES = {
    "flip_horizontal": 0.5,
    "flip_vertical": 0.5,
    "transpose": True,
    "zoom": 0.5,
    "shift": 0.3,
    "rotation": 45,
    "shear": 15,
    "mosaic": 1,
    "brightness": 0.3,
    "noise": 0.3,
    "hue": 0.5,
    "saturation": 0.7,
}


def preview(
    data: str | Path,
    out: str | Path,
    *,
    task: str = "detect",
    config: str | Path | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> Path:
    """Draw training crops and their boxes into the PNG file `out`.

    The rows show all augmentations as configured for `task`, no augmentation, and each augmentation separately.
    """
    spec = get_task_spec(task)
    output_path = Path(out)
    train_settings = spec.settings_type.parse(load_settings(config, settings))
    if spec.learns_from_good_images:
        raise UsageError(f"The task {task} uses no augmentation, so there is nothing to preview.")
    if get_suffix(output_path) != ".png":
        raise UsageError(f"The output file {output_path} must end in .png.")
    dataset = read_mask_or_box_dataset(Path(data), with_test=False) or read_class_dataset(data, with_test=False)
    dataset.require_valid_labels()
    samples = [sample for sample in dataset.samples if _has_defect(sample, dataset)]
    if not samples:
        raise UsageError(f"{data} contains no labelled defect to preview.")
    create_output_directory(output_path.parent, [output_path.name], overwrite)

    sample_step = max(1, len(samples) // _MAX_IMAGES)
    samples = samples[::sample_step][:_MAX_IMAGES]
    preprocessing = Preprocessing(channels=3, scale=_choose_scale(samples, dataset.has_image_level_labels))
    with tempfile.TemporaryDirectory() as temporary_directory:
        job = TrainingJob(
            task_name=task,
            data_path=Path(data),
            output_directory=Path(temporary_directory),
            settings=train_settings.model_copy(update={"epochs": 1}),  # a budget in epochs sets no deadline for reading
            parent_model=None,
            references=None,
            resume=False,
            start_time=0,
            show_progress=False,
        )
        examples = read_training_data(samples, preprocessing, job).training_examples

    network_config = HeatmapConfig(backbone="", stages=2, levels=1)
    configured_values = train_settings.augment.model_dump(include=set(_NO_AUGMENTATION))
    crops_by_title = {}
    for title, values in _create_row_settings(configured_values).items():
        sampler = BoxCropSampler(examples, network_config, CropAugmentation.parse(_NO_AUGMENTATION | values))
        crops = []
        for column in range(_CROPS_PER_ROW):
            pixels, _, boxes = sampler.sample_crop(np.random.default_rng([train_settings.seed, column]), _CROP_SIDE)
            crops.append((pixels, boxes.corners, boxes.classes))
        crops_by_title[title] = crops
    write_atomically(output_path, render_augmentation_grid(crops_by_title, dataset.classes))
    return output_path


def _has_defect(sample: Sample, dataset: Dataset) -> bool:
    if dataset.has_image_level_labels:
        return any(not is_clean_name(dataset.classes[index]) for index in sample.boxes.classes)
    return len(sample.boxes) > 0


def _choose_scale(samples: list[Sample], has_image_level_labels: bool) -> float:
    """Scale a typical box to a quarter of a crop, but keep a typical image large enough to fill the crop."""
    boxes = Boxes.concatenate([sample.boxes for sample in samples])
    median_box_length = float(np.median(get_box_sides(boxes.corners).max(axis=1)))
    box_scale = min(2, _CROP_SIDE / 4 / median_box_length)
    median_image_side = float(np.median([min(sample.width, sample.height) for sample in samples]))
    margin_factor = 1 if has_image_level_labels else 1.5
    return max(box_scale, _CROP_SIDE / median_image_side * margin_factor)


def _create_row_settings(configured_values: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Map the title of each row to the augmentation settings that it turns on."""
    rows = {"all, as set": configured_values, "none": {}}
    for name, example_value in _EXAMPLE_VALUES.items():
        configured_value = configured_values.get(name)
        value = configured_value or example_value
        title = f"{name}\n{str(value).lower()}"
        if not configured_value:
            title += " (now off)"
        rows[title] = {name: value}
    return rows
