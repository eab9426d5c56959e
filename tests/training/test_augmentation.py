"""Augmented crops and mosaics, and the labels that are transformed with them."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.builders.scenes import create_detection_scene
from waferlens.core.image import Image
from waferlens.inference.card import InputSize, Preprocessing
from waferlens.inference.frames import Frame, create_frame
from waferlens.inference.network_configs import HeatmapConfig
from waferlens.tasks.classify.dataset import sample_augmented_view
from waferlens.training.augmentation import sample_augmented_crop
from waferlens.training.box_crops import BoxCropSampler
from waferlens.training.settings import Augmentation, CropAugmentation

NO_AUGMENTATION = {
    "flip_horizontal": False,
    "flip_vertical": False,
    "transpose": False,
    "zoom": 0,
    "brightness": 0,
    "noise": 0,
}


def create_frame_with_bar(scale):
    pixels = np.zeros((200, 300), np.uint8)
    pixels[96:104, 130:160] = 255
    frame = create_frame(Image(pixels), Preprocessing(channels=1, scale=scale))
    corners = np.array([[130.0, 96, 160, 104]]) * scale
    return frame, corners


def create_sampler(frame, boxes, augmentation):
    example = SimpleNamespace(frame=frame, boxes=boxes)
    return BoxCropSampler([example], HeatmapConfig(backbone="", stages=2, levels=1), augmentation)


def compute_bounding_box(mask):
    rows, columns = np.nonzero(mask)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@given(st.integers(0, 10**6), st.sampled_from([0.5, 1, 2]))
def test_thin_box_matches_its_pixels_after_zoom_and_flips(seed, scale):
    frame, corners = create_frame_with_bar(scale)
    augmentation = Augmentation(brightness=0, noise=0)
    crop = sample_augmented_crop(frame, corners[0, :2], 160, augmentation, np.random.default_rng(seed))
    expected = compute_bounding_box(crop.pixels[0] > 0)
    np.testing.assert_allclose(crop.transform_boxes(corners)[0], expected, atol=1)


@given(st.integers(0, 10**6))
def test_box_matches_its_pixels_after_rotation_and_shear(seed):
    frame, corners = create_frame_with_bar(1)
    augmentation = Augmentation(brightness=0, noise=0, rotation=90, shear=30)
    crop = sample_augmented_crop(frame, corners[0, :2], 160, augmentation, np.random.default_rng(seed))
    expected = compute_bounding_box(crop.pixels[0] > -0.5)
    np.testing.assert_allclose(crop.transform_boxes(corners)[0], expected, atol=2.5)


@given(st.integers(0, 10**6))
def test_mosaic_boxes_cover_all_defect_pixels(seed):
    pixels, boxes = create_detection_scene(3)
    sampler = create_sampler(Frame(pixels, 96, 96, 0, 255), boxes, CropAugmentation(**NO_AUGMENTATION, mosaic=1))
    (crop,), _, labels = sampler.sample_crop(np.random.default_rng(seed), 80)
    for (x1, y1, x2, y2), class_index in zip(labels.corners.astype(int), labels.classes, strict=True):
        polarity = 1 if class_index == 0 else -1  # bright spots, dark pits
        assert (crop[y1:y2, x1:x2] * polarity > 0.8).any()
    uncovered_defects = np.abs(crop) > 0.8
    for x1, y1, x2, y2 in np.vstack([labels.corners, labels.ignored_boxes]).astype(int):
        uncovered_defects[y1:y2, x1:x2] = False
    assert not uncovered_defects.any()


@pytest.mark.parametrize("name", ["hue", "saturation", "rotation", "shear", "shift", "flip_vertical"])
def test_optional_augmentation_changes_crops_and_whole_images(name):
    pixels, boxes = create_detection_scene(3)
    frame = Frame(np.dstack([pixels, pixels // 2, 255 - pixels]), 96, 96, 0, 255)
    input_size = InputSize(side=96, step=8, square=True, least_scale=1)

    def sample_crops_and_views(value):
        augmentation = CropAugmentation(**NO_AUGMENTATION | {"shift": 0, name: value})
        sampler = create_sampler(frame, boxes, augmentation)
        crops = [sampler.sample_crop(np.random.default_rng(seed), 48)[0] for seed in range(12)]
        views = [
            sample_augmented_view(frame, input_size, augmentation, np.random.default_rng(seed)) for seed in range(12)
        ]
        return np.stack(crops), np.stack(views)

    plain_crops, plain_views = sample_crops_and_views(0)
    augmented_crops, augmented_views = sample_crops_and_views(0.4)
    assert (augmented_crops != plain_crops).any()
    assert (augmented_views != plain_views).any()


@pytest.mark.parametrize("name", NO_AUGMENTATION)
def test_default_augmentation_changes_crops_only_when_enabled(name):
    frame, corners = create_frame_with_bar(1)

    def count_distinct_crops(settings):
        crops = [
            sample_augmented_crop(frame, corners[0, :2], 80, Augmentation(**settings), np.random.default_rng(seed))
            for seed in range(12)
        ]
        return len({crop.pixels.tobytes() for crop in crops})

    default_value = getattr(Augmentation(), name)
    assert count_distinct_crops(NO_AUGMENTATION) == 1
    assert count_distinct_crops(NO_AUGMENTATION | {name: default_value}) > 1
