"""The training and test splits that a retraining writes."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

import waferlens
from tests.builders.scenes import (
    append_data_bar,
    create_detection_scene,
    create_striped_scene,
    save_image,
    write_mask_dataset,
)
from waferlens.core.settings import ReadSettings
from waferlens.datasets.mask_layouts import read_mask_dataset
from waferlens.formats.pages import Page
from waferlens.station import retraining
from waferlens.station.training_jobs import RetrainingRequest
from waferlens.station.training_set import LabelledImage, write_training_set
from waferlens.tasks.registry import get_task_spec

CLEAN_CLASSES = ["pass", "good"]


def create_good_image(path, pixels, is_held_out=False):
    page = Page(str(save_image(path, pixels)))
    return LabelledImage(page, ReadSettings(), "good", True, [], None, is_held_out=is_held_out)


def create_nested_scene(seed):
    """Return an image and a mask with a diagonal `pit` that has a `spot` inside its bounding box."""
    pixels, _ = create_detection_scene(seed)
    mask = np.zeros((96, 96), np.uint8)
    cv2.line(mask, (10, 10), (80, 80), color=2, thickness=3)
    cv2.circle(mask, (60, 25), radius=5, color=1, thickness=cv2.FILLED)
    return pixels, mask


def count_class_pixels(data_directory):
    """Return, for each sample, the number of mask pixels by class name."""
    dataset = read_mask_dataset(data_directory, with_test=False)
    masks = [sample.load_mask() for sample in dataset.samples]
    return [{name: int((mask == value).sum()) for value, name in enumerate(dataset.classes, 1)} for mask in masks]


def write_snapshot(monkeypatch, request):
    """Run a retraining until it calls `train`, and return the directory of its dataset snapshot."""

    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(retraining, "train", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        retraining.run_retraining(request)
    return request.job_directory / "data"


def test_masks_of_the_base_dataset_keep_their_classes(segmenter, tmp_path, monkeypatch):
    def create_scene(seed):
        pixels, mask = create_nested_scene(seed)
        lookup_table = np.array([0, 2, 1] if seed % 2 else [0, 1, 2], np.uint8)  # odd seeds swap the two classes
        return pixels, lookup_table[mask]

    base_data = write_mask_dataset(tmp_path / "base", {"": range(4)}, create_scene)
    reviewed_images = [create_good_image(tmp_path / "a.png", create_detection_scene(900)[0], is_held_out=True)]
    request = RetrainingRequest(tmp_path / "job", segmenter.path, {}, base_data, reviewed_images, CLEAN_CLASSES, {})

    snapshot_directory = write_snapshot(monkeypatch, request)

    assert count_class_pixels(snapshot_directory) == count_class_pixels(base_data)


@pytest.mark.parametrize("reverse_boxes", [False, True])
def test_reviewed_defect_inside_another_box_keeps_its_class(tmp_path, reverse_boxes):
    pixels, mask = create_nested_scene(0)
    cv2.circle(mask, (45, 37), radius=2, color=1, thickness=cv2.FILLED)
    boxes = [
        {"label": "pit", "box": [8, 8, 83, 83]},
        {"label": "spot", "box": [55, 20, 66, 31]},
        {"label": "spot", "box": [40, 35, 48, 42]},  # wide enough to cover part of the pit
    ]
    if reverse_boxes:
        boxes.reverse()
    page = Page(str(save_image(tmp_path / "a.png", pixels)))
    binary_mask = (mask > 0) * np.uint8(255)
    image = LabelledImage(page, ReadSettings(), "pit", False, boxes, lambda: binary_mask)

    write_training_set(tmp_path / "set", get_task_spec("segment"), [image], "good")

    assert count_class_pixels(tmp_path / "set") == [{"pit": (mask == 2).sum(), "spot": (mask == 1).sum()}]


@pytest.mark.parametrize("variant", ["rgb", "data bar"])
def test_variant_of_a_training_image_is_excluded_from_the_test_split(screen, tmp_path, monkeypatch, variant):
    images = [
        create_good_image(tmp_path / "new.png", create_striped_scene(900)[0], is_held_out=True),
        create_good_image(tmp_path / "train.png", create_striped_scene(901)[0]),
    ]
    for seed in range(0, 200, 4):  # the good images of the dataset that `screen` was trained on
        pixels, _ = create_striped_scene(seed)
        pixels = np.dstack([pixels] * 3) if variant == "rgb" else append_data_bar(pixels, 24, text="WD 4.2 mm")
        image = create_good_image(tmp_path / f"{seed}.png", pixels, is_held_out=True)
        images.append(replace(image, read_settings=ReadSettings(data_bar_height=len(pixels) - 96)))
    request = RetrainingRequest(tmp_path / "job", screen.path, {}, None, images, CLEAN_CLASSES, {})

    snapshot_directory = write_snapshot(monkeypatch, request)

    test_image_paths = list((snapshot_directory / "images/test").iterdir())
    assert len(test_image_paths) == 1 + screen.card.metrics["overkill"]["of"]


def test_autoencoder_retrains_on_the_base_dataset_and_keeps_its_data_bar_height(tmp_path):
    def create_pixels(seed):
        return np.vstack([create_striped_scene(seed)[0], np.zeros((20, 96), np.uint8)])

    base_data = tmp_path / "base"
    for seed in range(7):
        class_name = "fail" if seed == 0 else "pass"
        save_image(base_data / class_name / f"{seed}.png", create_pixels(seed))
    settings = {"epochs": 1, "precision": "f32", "progress": False}
    old_model = waferlens.train(
        "anomaly", base_data, tmp_path / "old", arch="autoencoder", size=32, data_bar_height=20, **settings
    )
    images = []
    for seed in (10, 11, 12):
        image = create_good_image(tmp_path / f"{seed}.png", create_pixels(seed), is_held_out=seed == 10)
        images.append(replace(image, read_settings=old_model.settings))
    request = RetrainingRequest(tmp_path / "job", old_model.path, {}, base_data, images, CLEAN_CLASSES, settings)

    outcome = retraining.run_retraining(request)

    new_model = waferlens.load(tmp_path / "job" / outcome["model"])
    trained_on = new_model.card.trained_on
    assert trained_on.training_images + new_model.card.metrics["overkill"]["of"] == 6 + 2
    assert new_model.inspect(create_pixels(20)).inspected_box == (0, 0, 96, 96)
    assert new_model.identity == outcome["identity"]
