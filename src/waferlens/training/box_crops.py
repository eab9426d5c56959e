"""Sample box-labelled training crops around defects, on the background and at hard examples."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from waferlens.core.arrays import Array, Bools, Floats, Ints
from waferlens.core.boxes import Boxes, get_box_sides
from waferlens.inference.network_configs import HEATMAP_STRIDE, PYRAMID_SCALE_FACTOR, AnchorConfig, HeatmapConfig
from waferlens.training.augmentation import (
    apply_illumination_gradient,
    sample_augmented_crop,
    sample_mosaic_tiles,
    sample_weighted_index,
)
from waferlens.training.data import Example
from waferlens.training.hard_examples import REPLAY_FLAG_INDEX, HardExampleBuffer, encode_crop_source
from waferlens.training.settings import CropAugmentation

_BACKGROUND_PROBABILITY = 0.25
_MIN_VISIBLE_FRACTION = 0.6
_NO_BOXES = np.empty((0, 4))


class CropLabels(NamedTuple):
    """A crop's labels, in crop coordinates."""

    corners: Floats  # not clipped
    classes: Ints
    ignored_boxes: Floats  # regions that count as neither defect nor background
    image_box: Floats  # the region that the source image covers
    pyramid_level: int


class BoxCropSampler:
    def __init__(
        self, examples: list[Example], network_config: HeatmapConfig | AnchorConfig, augmentation: CropAugmentation
    ) -> None:
        self._examples = examples
        self._augmentation = augmentation
        # A large, faint defect is easily mistaken for uneven lighting.
        self._varies_illumination = isinstance(network_config, HeatmapConfig) and network_config.context is not None
        self._pyramids = [
            [example.frame.downscale(PYRAMID_SCALE_FACTOR**level) for level in range(network_config.levels)]
            for example in examples
        ]
        # Each image's defect boxes, followed by the box of its whole frame.
        self._boxes_by_image = [
            np.vstack([example.boxes.corners, (0, 0, example.frame.width, example.frame.height)])
            for example in examples
        ]
        self._defects = Boxes.concatenate([example.boxes for example in examples])
        self._defect_image_indices = np.repeat(np.arange(len(examples)), [len(example.boxes) for example in examples])
        short_sides = get_box_sides(self._defects.corners).min(axis=1)
        self._defect_levels = _assign_pyramid_levels(short_sides, network_config.max_short_side, network_config.levels)
        # A class is sampled in proportion to the square root of its count: rare ones are boosted but not overfitted.
        class_counts = np.bincount(self._defects.classes)
        self._cumulative_defect_weights = np.cumsum(class_counts[self._defects.classes] ** -0.5)
        self._cumulative_image_areas = np.cumsum([example.frame.width * example.frame.height for example in examples])
        self.hard_examples = HardExampleBuffer(HEATMAP_STRIDE)

    @property
    def defect_count(self) -> int:
        return len(self._defects)

    def sample_batch(
        self,
        rng: np.random.Generator,
        batch_size: int,
        crop_size: int,
        create_targets: Callable[[list[CropLabels], int], tuple[Array, ...]],
    ) -> tuple[Array, ...]:
        crops = [self.sample_crop(rng, crop_size) for _ in range(batch_size)]
        pixels, crop_sources, labels = zip(*crops, strict=True)
        return np.stack(pixels), np.stack(crop_sources), *create_targets(list(labels), crop_size)

    def sample_crop(self, rng: np.random.Generator, crop_size: int) -> tuple[Floats, Floats, CropLabels]:
        """Return the pixels, the source (see `encode_crop_source`) and the labels of a plain crop or a mosaic."""
        pixels, crop_source, labels = self._sample_plain_crop(rng, crop_size, crop_size)
        tiles = sample_mosaic_tiles(self._augmentation.mosaic, crop_size, rng)
        if not tiles:
            return pixels, crop_source, labels
        visible_boxes = []
        truncated_boxes = []
        for tile in tiles:
            tile_pixels, _, tile_labels = self._sample_plain_crop(rng, crop_size, tile.short_side, labels.pyramid_level)
            tile.copy_to_mosaic(tile_pixels, pixels)
            # Multiplying a tuple repeats (x, y) for both corners.
            corners = tile_labels.corners + tile.offset * 2
            clipped_corners = np.clip(corners, tile.box[:2] * 2, tile.box[2:] * 2)
            is_visible = is_box_visible(corners, clipped_corners, tile.short_side / 2)
            overlaps_tile = (get_box_sides(clipped_corners) > 0).all(axis=1)
            visible_boxes.append(Boxes.from_labels(clipped_corners[is_visible], tile_labels.classes[is_visible]))
            truncated_boxes.append(clipped_corners[~is_visible & overlaps_tile])
        boxes = Boxes.concatenate(visible_boxes)
        image_box = np.array([0, 0, crop_size, crop_size])
        labels = CropLabels(boxes.corners, boxes.classes, np.vstack(truncated_boxes), image_box, labels.pyramid_level)
        # Keep the mosaic out of the hard example buffer: its errors do not map to a single image.
        crop_source[REPLAY_FLAG_INDEX] = True
        return pixels, crop_source, labels

    def _sample_plain_crop(
        self, rng: np.random.Generator, crop_size: int, visible_size: int, level: int | None = None
    ) -> tuple[Floats, Floats, CropLabels]:
        """Sample a crop of which only the central `visible_size` pixels are used. A fixed `level` disables replay."""
        draw = rng.random()
        defect_index = sample_weighted_index(self._cumulative_defect_weights, rng)
        is_replay = level is None and draw < self.hard_examples.replay_probability
        if level is None:
            level = int(self._defect_levels[defect_index])
        if is_replay:
            image_index, level, center = self.hard_examples.sample_location(rng, crop_size)
        elif draw > 1 - _BACKGROUND_PROBABILITY:
            image_index = sample_weighted_index(self._cumulative_image_areas, rng)
            frame = self._pyramids[image_index][level]
            center = rng.random(2) * (frame.width, frame.height)
        else:
            image_index = int(self._defect_image_indices[defect_index])
            box = self._defects.corners[defect_index] / PYRAMID_SCALE_FACTOR**level
            # The shift keeps a small box in view, and moves along a box that is longer than the crop.
            slack = np.maximum(np.abs(visible_size - get_box_sides(box)), visible_size / 3.6)
            shift_range = slack * 2 * self._augmentation.shift
            center = (box[:2] + box[2:]) / 2 + (rng.random(2) - 0.5) * shift_range

        example = self._examples[image_index]
        frame = self._pyramids[image_index][level]
        crop = sample_augmented_crop(frame, center, crop_size, self._augmentation, rng)
        if self._varies_illumination:
            apply_illumination_gradient(crop.pixels, self._augmentation, rng)
        scale_x = frame.width / example.frame.width
        scale_y = frame.height / example.frame.height
        corners = crop.transform_boxes(self._boxes_by_image[image_index] * (scale_x, scale_y, scale_x, scale_y))
        labels = CropLabels(corners[:-1], example.boxes.classes, _NO_BOXES, corners[-1], level)
        return crop.pixels, encode_crop_source(crop, image_index, level, is_replay), labels


def is_box_visible(corners: Floats, clipped_corners: Floats, sufficient_length: float) -> Bools:
    """Return whether enough of each box remains after clipping to train on it.

    Each side must keep a minimum fraction of its length or, for a long box, `sufficient_length` pixels.
    """
    min_sides = np.minimum(_MIN_VISIBLE_FRACTION * get_box_sides(corners), sufficient_length)
    return np.asarray((get_box_sides(clipped_corners) >= min_sides).all(axis=1))


def _assign_pyramid_levels(short_sides: Floats, max_short_side: float, level_count: int) -> Ints:
    """Return the pyramid level that is responsible for detecting each box."""
    max_side_by_level = max_short_side * PYRAMID_SCALE_FACTOR ** np.arange(level_count - 1)
    return np.searchsorted(max_side_by_level, short_sides)
