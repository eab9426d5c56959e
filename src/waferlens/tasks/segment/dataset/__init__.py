"""Training data of the segmenters: mask encoding, choice of scale and crop size, and augmented crops.

A label mask is stored as two "mask planes" that can be interpolated: the defect coverage of each pixel, from 0 to
`FULL_COVERAGE`, and that coverage times the class number (the class index plus 1).
"""

import math
from collections import defaultdict
from typing import NamedTuple

import cv2
import numpy as np

from waferlens.core.arrays import Array, Floats, Ints
from waferlens.core.concurrency import map_in_threads
from waferlens.datasets.samples import Sample
from waferlens.imaging.regions import find_regions
from waferlens.inference.frames import Frame
from waferlens.tasks.segment.dataset.paste import FULL_COVERAGE, paste_defects, paste_distorted_defects
from waferlens.tasks.segment.postprocess import BLOCK_SIZE
from waferlens.tasks.segment.settings import MaskAugmentation
from waferlens.training.augmentation import (
    Crop,
    apply_illumination_gradient,
    sample_augmented_crop,
    sample_mosaic_tiles,
    sample_weighted_index,
)
from waferlens.training.data import Example
from waferlens.training.hard_examples import HardExampleBuffer, encode_crop_source

_MAX_MEASURED_IMAGES_PER_CLASS = 30
_SCALES = (2, 1.5, 1, 3 / 4, 5 / 8, 1 / 2, 3 / 8, 1 / 4, 1 / 6, 1 / 8, 1 / 12, 1 / 16)
# Target thicknesses of the thin defects, in working pixels.
_UPSCALE_TARGET_THICKNESS = 2.0
_DOWNSCALE_TARGET_THICKNESS = 3.5
_LINE_TARGET_THICKNESS = 9.0
_SUFFICIENT_LINE_SCALE = 5 / 8
_MIN_LINE_ASPECT_RATIO = 6
_MIN_IMAGE_SIDE = 192  # further downscaling saves little time and loses texture
_CROP_SIZES = (64, 80, 128)
_CROP_SIZE_PER_THICKNESS = 3

_BACKGROUND_CROP_PROBABILITY = 0.3
_MAX_PASTE_AREA_RATIO = 1 / 2  # of a crop; a larger defect leaves too little background to match
_MAX_POINTS_PER_DEFECT = 64


class _LabelledDefect(NamedTuple):
    """`points` and `area` are in the frame's pixels."""

    image_index: int
    points: Floats  # a sample of the defect's pixels: points x (x, y)
    class_index: int
    area: float


class MaskCropSampler:
    """Samples augmented training crops around defects, hard examples and random locations."""

    def __init__(self, examples: list[Example], augmentation: MaskAugmentation) -> None:
        self._augmentation = augmentation
        self._frames = [example.frame for example in examples]
        self._masks = [create_mask_frame(example) for example in examples]
        self._defects: list[_LabelledDefect] = []
        for image_index, mask in enumerate(self._masks):
            if mask:
                self._defects.extend(_find_labelled_defects(mask, image_index))
        self.defect_areas = np.array([defect.area for defect in self._defects])
        if self._defects:
            image_indices = np.array([defect.image_index for defect in self._defects])
            classes = np.array([defect.class_index for defect in self._defects])
            # Each image has the same total weight. A class is then sampled by the square root of its frequency.
            sizes = self.defect_areas**0.5
            weights = sizes / np.bincount(image_indices, sizes)[image_indices]
            class_totals = np.bincount(classes, weights)[classes]
            self._cumulative_defect_weights = np.cumsum(weights * class_totals**-0.5)
        self._cumulative_image_areas = np.cumsum([frame.width * frame.height for frame in self._frames])
        self.hard_examples = HardExampleBuffer(BLOCK_SIZE)

    def sample_batch(self, rng: np.random.Generator, batch_size: int, crop_size: int) -> tuple[Array, ...]:
        """Return the images, the crop sources, each pixel's coverage and each block's class."""
        crops = [self._sample_crop(rng, crop_size) for _ in range(batch_size)]
        return tuple(np.stack(column) for column in zip(*crops, strict=True))

    def _sample_crop(self, rng: np.random.Generator, crop_size: int) -> tuple[Array, ...]:
        random_value = rng.random()
        is_replay = random_value < self.hard_examples.replay_probability
        if is_replay:
            image_index, _, center = self.hard_examples.sample_location(rng, crop_size)
        elif random_value > 1 - _BACKGROUND_CROP_PROBABILITY:
            image_index = sample_weighted_index(self._cumulative_image_areas, rng)
            frame = self._frames[image_index]
            center = rng.random(2) * (frame.width, frame.height)
        else:
            defect, center = self._sample_defect(rng, crop_size)
            image_index = defect.image_index
        crop, mask_planes = self._extract_crop(image_index, center, rng, crop_size)

        for tile in sample_mosaic_tiles(self._augmentation.mosaic, crop_size, rng):
            defect, center = self._sample_defect(rng, tile.short_side)
            source_crop, source_planes = self._extract_crop(defect.image_index, center, rng, crop_size)
            tile.copy_to_mosaic(source_crop.pixels, crop.pixels)
            tile.copy_to_mosaic(source_planes, mask_planes)
            is_replay = True  # keeps it out of the hard example buffer: its errors belong to no single image
        paste_probability = self._augmentation.paste * (0.6 if mask_planes.any() else 1)
        if rng.random() < paste_probability:
            defect, center = self._sample_defect(rng, crop_size)
            if defect.area < _MAX_PASTE_AREA_RATIO * crop_size**2:
                source_crop, source_planes = self._extract_crop(defect.image_index, center, rng, crop_size)
                if rng.random() < self._augmentation.distort:
                    rotate = self._augmentation.transpose  # otherwise direction may tell a defect from the pattern
                    paste_distorted_defects(crop.pixels, mask_planes, source_crop.pixels, source_planes, rotate, rng)
                else:
                    paste_defects(crop.pixels, mask_planes, source_crop.pixels, source_planes)
        apply_illumination_gradient(crop.pixels, self._augmentation, rng)

        grid_size = crop_size // BLOCK_SIZE
        blocks = mask_planes.reshape(2, grid_size, BLOCK_SIZE, grid_size, BLOCK_SIZE)
        # The layout of the network's output: pixels of a block x block rows x block columns.
        coverage = blocks[0].transpose(1, 3, 0, 2).reshape(BLOCK_SIZE**2, grid_size, grid_size) / FULL_COVERAGE
        block_classes = _decode_classes(blocks.sum(axis=(2, 4)))
        return crop.pixels, encode_crop_source(crop, image_index, 0, is_replay), coverage, block_classes

    def _sample_defect(self, rng: np.random.Generator, crop_size: int) -> tuple[_LabelledDefect, Floats]:
        """Return a random defect, and a crop center near it."""
        defect = self._defects[sample_weighted_index(self._cumulative_defect_weights, rng)]
        point = rng.choice(defect.points)
        offset = (rng.random(2) - 0.5) * 2 * self._augmentation.shift * crop_size
        return defect, point + offset

    def _extract_crop(
        self, image_index: int, center: Floats, rng: np.random.Generator, crop_size: int
    ) -> tuple[Crop, Floats]:
        """Return an augmented crop, and its mask planes under the same transform."""
        crop = sample_augmented_crop(self._frames[image_index], center, crop_size, self._augmentation, rng)
        mask = self._masks[image_index]
        if mask is None:
            return crop, np.zeros((2, crop_size, crop_size), np.float32)
        return crop, mask.extract_affine_window(crop.axes, crop.origin, crop_size, crop_size)


def create_mask_planes(class_map: Array, frame: Frame) -> Array:
    """Encode `class_map`, which is 0 on the background, at the size of the frame's stored pixels."""
    planes = np.stack([class_map > 0, class_map], axis=2, dtype=np.uint16, casting="unsafe") * np.uint16(FULL_COVERAGE)
    height, width = frame.pixels.shape[:2]
    return cv2.resize(planes, (width, height), interpolation=cv2.INTER_AREA)


def create_mask_frame(example: Example) -> Frame | None:
    """Wrap the example's mask planes in a frame whose windows align with those of `example.frame`."""
    if example.task_data is None:
        return None
    # A black level of -1 and an intensity range of 2 make the frame's normalization an identity.
    return Frame(example.task_data, example.frame.width, example.frame.height, -1, 2)


def crop_foreground_mask(mask: Frame, x: int, y: int, width: int, height: int) -> Array:
    coverage = mask.extract_window(x, y, width, height)[0]
    return np.asarray(coverage > FULL_COVERAGE / 2).view(np.uint8)


def choose_scale(samples: list[Sample]) -> tuple[float, Floats]:
    """Return the scale, and the thicknesses of a sample of the defects in image pixels.

    The scale is the smallest that the thinnest class allows, since time grows with its square.
    """
    class_measurements = _measure_defects_by_class(samples)
    class_thicknesses = [measurements[:, 0] for measurements in class_measurements]
    low_thickness = min(float(np.quantile(thicknesses, 0.3)) for thicknesses in class_thicknesses)

    min_scale = _MIN_IMAGE_SIDE / float(np.median([max(sample.width, sample.height) for sample in samples]))
    for measurements in class_measurements:
        thicknesses, areas = measurements.T
        if np.median(areas / thicknesses**2) > _MIN_LINE_ASPECT_RATIO:
            # A crack may be one pixel wide, whatever brush width it was labelled with.
            line_scale = _LINE_TARGET_THICKNESS / float(np.median(thicknesses))
            min_scale = max(min_scale, min(_SUFFICIENT_LINE_SCALE, line_scale))

    # A mask is often drawn wider than its defect, so thick ones are downscaled less than proportionally.
    thickness_factor = max(1, math.sqrt(low_thickness / (2 * _DOWNSCALE_TARGET_THICKNESS)))
    target_thickness = _DOWNSCALE_TARGET_THICKNESS * thickness_factor
    reduced_scale = min(1, max(target_thickness / low_thickness, min_scale))
    ideal_scale = max(_UPSCALE_TARGET_THICKNESS / low_thickness, reduced_scale)
    return min(_SCALES, key=lambda scale: abs(math.log(scale / ideal_scale))), np.concatenate(class_thicknesses)


def choose_crop_size(defect_thicknesses: Floats) -> int:
    """A crop must include a defect's edge and some background. Beyond that, more crops gain more than larger ones."""
    typical_size, large_size = _CROP_SIZE_PER_THICKNESS * np.quantile(defect_thicknesses, (0.5, 0.85))
    small_crop, medium_crop, large_crop = _CROP_SIZES
    if typical_size > medium_crop:
        return large_crop
    return medium_crop if large_size > small_crop else small_crop


def _decode_classes(mask_planes: Floats) -> Ints:
    """Return the class index at each position; -1 on the background and on a defect without a class."""
    class_numbers = mask_planes[1] / np.maximum(mask_planes[0], 1)
    return np.asarray(np.rint(class_numbers - 1).clip(min=-1).astype(np.int64))


def _find_labelled_defects(mask: Frame, image_index: int) -> list[_LabelledDefect]:
    stored_height, stored_width = mask.pixels.shape[:2]
    scale_factors = np.array([mask.width / stored_width, mask.height / stored_height])
    defects = []
    for region in find_regions(np.ascontiguousarray(mask.pixels[..., 0]), FULL_COVERAGE / 4):
        rows, columns = np.nonzero(region.cells.pixels)
        point_indices = np.linspace(0, region.area - 1, min(region.area, _MAX_POINTS_PER_DEFECT)).astype(int)
        rows = rows[point_indices] + region.cells.y
        columns = columns[point_indices] + region.cells.x
        points = (np.column_stack([columns, rows]) + 0.5) * scale_factors
        point_classes = _decode_classes(mask.pixels[rows, columns].T.astype(np.float32))
        majority_class = int(np.bincount(point_classes).argmax())
        area = region.area * float(scale_factors.prod())
        defects.append(_LabelledDefect(image_index, points, majority_class, area))
    return defects


def _measure_defects_by_class(samples: list[Sample]) -> list[Floats]:
    """Return, for each class, an array of defects x (thickness, area) from some of the images with that class."""
    samples_by_class = defaultdict(list)
    for sample in samples:
        for class_index in set(sample.boxes.classes.tolist()):
            samples_by_class[class_index].append(sample)
    class_measurements = []
    for class_samples in samples_by_class.values():
        step = math.ceil(len(class_samples) / _MAX_MEASURED_IMAGES_PER_CLASS)
        image_measurements = map_in_threads(_measure_defects, class_samples[::step])
        rows = [row for measurements in image_measurements for row in measurements]
        if rows:
            class_measurements.append(np.array(rows))
    return class_measurements or [np.ones((1, 2))]


def _measure_defects(sample: Sample) -> list[tuple[float, int]]:
    """Return each defect's thickness (the diameter of its largest inscribed circle) and area."""
    if sample.load_mask is None:
        return []
    regions = list(find_regions((sample.load_mask() > 0).view(np.uint8), 1))
    largest_area = max((region.area for region in regions), default=0)
    max_noise_area = min(20, largest_area / 20)  # tiny regions beside a much larger one are labelling noise
    measurements = []
    for region in regions:
        if region.area > max_noise_area:
            padded_mask = np.pad(region.cells.pixels.view(np.uint8), 1)
            radius = float(cv2.distanceTransform(padded_mask, cv2.DIST_L2, 3).max())
            measurements.append((2 * radius - 0.5, int(padded_mask.sum())))
    return measurements
