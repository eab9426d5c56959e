"""Decoding inverts target encoding: a network that outputs the targets must reproduce the labelled boxes."""

from itertools import product

import numpy as np
import pytest

from waferlens.core.boxes import Boxes, compute_iou
from waferlens.inference.frames import Frame
from waferlens.inference.network_configs import HEATMAP_STRIDE, PYRAMID_SCALE_FACTOR, HeatmapConfig
from waferlens.tasks.detect.dataset import choose_heatmap_config, choose_scale
from waferlens.tasks.detect.loss.heatmap import HeatmapTargets, create_heatmap_targets
from waferlens.tasks.detect.postprocess import find_boxes
from waferlens.training.box_crops import CropLabels

KNOWN_UNDERSIZED_BOX = pytest.mark.xfail(
    reason="about 1.5% of random boxes are decoded too small, with an IoU of 0.8 to 0.9",
    raises=AssertionError,
    strict=True,
)


class CoordinateFrame(Frame):
    """Passes the network a window's coordinates instead of its pixels."""

    def extract_window(self, x, y, width, height):
        return self, x, y, width, height


def encode_and_decode_boxes(labels, width, height, stages=2, levels=1):
    config = HeatmapConfig(backbone="", stages=stages, levels=levels)

    def run_ideal_network(window):
        frame, x, y, tile_width, tile_height = window
        downscale_factor = max(width, height) / max(frame.width, frame.height)
        level = round(np.log(downscale_factor) / np.log(PYRAMID_SCALE_FACTOR))
        corners = labels.scale_corners(frame.width / width, frame.height / height).corners - (x, y, x, y)
        crop_size = max(tile_width, tile_height)
        crop_labels = CropLabels(
            corners, labels.classes, np.empty((0, 4)), np.array([0, 0, crop_size, crop_size]), level
        )
        # Another crop precedes it in the batch, to check that the targets of different crops do not mix.
        shifted_labels = crop_labels._replace(corners=corners + 9)
        batch_targets = create_heatmap_targets([shifted_labels, crop_labels], crop_size, config)
        targets = HeatmapTargets(*(field[1] for field in batch_targets))
        scores = np.clip(np.eye(2)[targets.classes] * targets.centerness[..., None], 1e-4, 0.99)
        cells = np.dstack([np.log(scores / (1 - scores)), targets.distances])
        cells = cells[: tile_height // HEATMAP_STRIDE, : tile_width // HEATMAP_STRIDE]
        return [np.tile(cells.transpose(2, 0, 1), (levels, 1, 1))]

    return find_boxes(CoordinateFrame(np.zeros((1, 1), np.uint8), width, height, 0, 1), run_ideal_network, config, 0.3)


def assert_boxes_match(actual, expected):
    assert len(actual) == len(expected)
    ious = compute_iou(actual.corners[:, None], expected.corners)
    assert (ious.max(axis=0) > 0.9).all()
    assert (actual.classes[ious.argmax(axis=0)] == expected.classes).all()


@pytest.mark.parametrize(
    ("seed", "stages"),
    [
        *product(range(30), (2, 3)),
        pytest.param(878, 2, marks=KNOWN_UNDERSIZED_BOX),  # a thin box
        pytest.param(238, 2, marks=KNOWN_UNDERSIZED_BOX),  # a large box
    ],
)
def test_box_of_any_shape_and_position_is_decoded_once(seed, stages):
    rng = np.random.default_rng(seed)
    image_size = rng.integers(100, 2300, 2)
    box_size = np.minimum(np.exp(rng.uniform(np.log(8), np.log(2000), 2)), image_size)
    top_left = rng.random(2) * (image_size - box_size)
    labels = Boxes.from_labels([*top_left, *(top_left + box_size)], [seed % 2])
    levels = choose_heatmap_config(box_size[None], labels.classes, "", stages).levels
    assert_boxes_match(encode_and_decode_boxes(labels, *image_size.tolist(), stages, levels), labels)


@pytest.mark.parametrize("shift", range(0, 24, 3))
def test_adjacent_boxes_at_tile_corner_are_not_merged(shift):
    corners = np.array([[0, 0, 14, 14], [15, 0, 29, 14], [0, 15, 14, 29], [15, 15, 29, 29]]) + 580 + shift
    labels = Boxes.from_labels(corners, [0, 0, 0, 1])
    assert_boxes_match(encode_and_decode_boxes(labels, 1200, 1200), labels)


def test_parallel_and_collinear_long_boxes_are_not_merged():
    labels = Boxes.from_labels([[10, 100, 1500, 112], [10, 116, 1500, 128], [1520, 100, 2400, 112]], [0, 0, 0])
    assert_boxes_match(encode_and_decode_boxes(labels, 2500, 200), labels)


def test_small_box_inside_image_sized_box_is_decoded():
    labels = Boxes.from_labels([[20, 20, 980, 900], [500, 450, 510, 460]], [0, 1])
    assert_boxes_match(encode_and_decode_boxes(labels, 1000, 1000, levels=4), labels)


@pytest.mark.parametrize(
    ("box_sizes", "image_side", "expected_scale", "expected_stages", "expected_levels"),
    [
        ([4, 6], 5000, 2, 2, 1),
        ([12, 20], 1024, 1, 2, 1),
        ([34, 50], 1024, 1 / 2, 2, 1),
        ([40, 190], 200, 1, 2, 2),
        ([70, 190], 200, 1, 3, 2),
        ([12, 900], 1024, 1, 2, 3),
    ],
)
def test_scale_and_config_depend_on_box_sizes(box_sizes, image_side, expected_scale, expected_stages, expected_levels):
    box_sides = np.repeat(box_sizes, 40).reshape(-1, 2).astype(float)
    classes = np.repeat([0, 1], 20)
    scale = choose_scale(box_sides, classes, np.array([[image_side, image_side]], float))
    config = choose_heatmap_config(box_sides * scale, classes, "")
    assert (scale, config.stages, config.levels) == (expected_scale, expected_stages, expected_levels)
