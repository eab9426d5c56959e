"""What the detector derives from the labelled boxes: scale, network depth, crop size, anchors and validation views."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from waferlens.core.arrays import Bools, Floats, Ints
from waferlens.core.boxes import Boxes, compute_box_area, get_box_sides
from waferlens.inference.network_configs import (
    ANCHOR_STRIDES,
    PYRAMID_SCALE_FACTOR,
    AnchorConfig,
    AnchorShapes,
    HeatmapConfig,
    StageCount,
)
from waferlens.training.data import Example
from waferlens.training.validation import ValidationView
from waferlens.training.validation_budget import split_frame

# A box within this factor of the size limit between two pyramid levels is a target on both.
LEVEL_OVERLAP_FACTOR = 1.2

# A fourth stage gets too few steps in a training of minutes; another pyramid level is more accurate.
_STAGE_COUNTS: tuple[StageCount, ...] = (2, 3)
_SCALES = (2, 1.5, 1, 3 / 4, 5 / 8, 1 / 2, 1 / 3, 1 / 4, 1 / 6, 1 / 8, 1 / 12, 1 / 16)
# Target sizes of the small defects, in working pixels. Upscaling adds no detail, so its target is lower.
_UPSCALE_TARGET_SIZE = 12
_DOWNSCALE_TARGET_SIZE = 17
_MIN_IMAGE_SIDE = 320  # further downscaling saves little time and loses texture
_MIN_CROP_SIZE = 128
_MAX_CROP_SIZE = 640
_KMEANS_SAMPLE_COUNT = 2000
_DEFAULT_VIEW_SIDE = 1536
_MIN_CONTEXT_CELL_SIZE = 16
_MAX_CONTEXT_CELL_COUNT = 360  # of a typical image; a transformer takes about 0.25 ms for each on two cores
_MIN_CELLS_PER_LARGE_BOX = 3
_MIN_DELEGATED_SHARE = 0.25  # of large boxes in a class; fewer are too few for the context branch to learn
_CONTEXT_TILE_HEADROOM = 1.25
_CONTEXT_TILE_CELL_RANGE = (24, 48)


@dataclass(frozen=True)
class BoxView(ValidationView):
    boxes: Boxes


def choose_scale(box_sides: Floats, classes: Ints, image_sides: Floats) -> float:
    """Return the smallest scale that keeps the small defects detectable, since time grows with its square."""
    sizes = _compute_effective_sizes(box_sides)
    class_medians = [np.median(sizes[classes == class_index]) for class_index in np.unique(classes)]
    small_size = min(np.quantile(sizes, 0.1), *class_medians)
    # Large boxes may contain fine structure (a crack, a texture), so they are downscaled less than proportionally.
    target_size = _DOWNSCALE_TARGET_SIZE * max(1, math.sqrt(small_size / (2 * _DOWNSCALE_TARGET_SIZE)))
    min_scale = _MIN_IMAGE_SIDE / float(np.median(image_sides.max(axis=1)))
    reduced_scale = min(1, max(target_size / small_size, min_scale))
    ideal_scale = max(_UPSCALE_TARGET_SIZE / small_size, reduced_scale)
    return min(_SCALES, key=lambda scale: abs(math.log(scale / ideal_scale)))


def choose_heatmap_config(
    box_sides: Floats, classes: Ints, backbone: str, stages: StageCount | None = None
) -> HeatmapConfig:
    """Choose the fewest stages whose receptive field covers most defects, and enough pyramid levels for the largest."""
    stage_counts = (stages,) if stages else _STAGE_COUNTS
    candidates = [HeatmapConfig(backbone=backbone, stages=stage_count, levels=1) for stage_count in stage_counts]
    deepest = candidates[-1]
    sizes = _compute_effective_sizes(box_sides)
    covered_sizes = sizes[sizes <= deepest.max_short_side]
    typical_size = np.quantile(covered_sizes, 0.85) if len(covered_sizes) else math.inf
    config = next((candidate for candidate in candidates if typical_size <= candidate.max_short_side), deepest)

    # A pyramid level needs training examples, so a rare large box is left to `merge_open_boxes`.
    short_sides = box_sides.min(axis=1)
    class_quantiles = [np.quantile(short_sides[classes == class_index], 0.9) for class_index in np.unique(classes)]
    large_side = max(np.quantile(short_sides, 0.99), *class_quantiles)
    size_ratio = large_side / (config.max_short_side * LEVEL_OVERLAP_FACTOR)
    extra_level_count = max(0, math.ceil(math.log(size_ratio, PYRAMID_SCALE_FACTOR)))
    return config.model_copy(update={"levels": 1 + extra_level_count})


def choose_context_cells(examples: list[Example]) -> tuple[float, int]:
    """Return the cell size of the context branch in working pixels, and the side of its tiles in cells."""
    frame_sides = np.array([(example.frame.width, example.frame.height) for example in examples])
    cell_size = max(_MIN_CONTEXT_CELL_SIZE, math.sqrt(np.median(frame_sides.prod(axis=1)) / _MAX_CONTEXT_CELL_COUNT))
    longest_side = _CONTEXT_TILE_HEADROOM * np.quantile(frame_sides.max(axis=1), 0.95) / cell_size
    return round(cell_size, 2), int(np.clip(longest_side, *_CONTEXT_TILE_CELL_RANGE))


def needs_context(examples: list[Example]) -> bool:
    """Return whether there are defects too large for the fine branch, and large enough for the context branch."""
    boxes = Boxes.concatenate([example.boxes for example in examples])
    box_sides = get_box_sides(boxes.corners)
    config = choose_heatmap_config(box_sides, boxes.classes, backbone="")
    if config.levels == 1:
        return False
    large_sides = box_sides[box_sides.min(axis=1) > config.max_short_side]
    cell_size, _ = choose_context_cells(examples)
    return bool(np.median(large_sides.max(axis=1)) >= _MIN_CELLS_PER_LARGE_BOX * cell_size)


def find_large_classes(examples: list[Example], cell_size: float, class_count: int) -> Bools:
    """Return for each class whether enough of its boxes are long enough for the context branch to locate."""
    boxes = Boxes.concatenate([example.boxes for example in examples])
    is_long = get_box_sides(boxes.corners).max(axis=1) >= _MIN_CELLS_PER_LARGE_BOX * cell_size
    box_counts = np.bincount(boxes.classes, minlength=class_count)
    return np.asarray(np.bincount(boxes.classes, is_long, class_count) > _MIN_DELEGATED_SHARE * box_counts)


def omit_context_boxes(
    examples: list[Example], network_config: HeatmapConfig | AnchorConfig, is_learned: Bools
) -> tuple[list[Example], Bools]:
    """Return the examples of the fine branch, and for each class whether its large boxes were removed from them.

    Two stages see too little of a large box, such as that of a diagonal scratch, to learn much from it. It is left to
    the context branch if its class `is_learned` by that branch.
    """

    def find_large_boxes(boxes: Boxes) -> Bools:
        short_sides = get_box_sides(boxes.corners).min(axis=1)
        return np.asarray(short_sides > LEVEL_OVERLAP_FACTOR * network_config.max_short_side)

    boxes = Boxes.concatenate([example.boxes for example in examples])
    is_large = find_large_boxes(boxes)
    if not isinstance(network_config, HeatmapConfig) or network_config.stages > 2 or is_large.all():
        return examples, np.zeros_like(is_learned)
    box_counts = np.bincount(boxes.classes, minlength=len(is_learned))
    large_counts = np.bincount(boxes.classes, is_large, len(is_learned))
    is_delegated = is_learned & (large_counts > _MIN_DELEGATED_SHARE * box_counts)
    fine_examples = [
        replace(example, boxes=example.boxes[~(find_large_boxes(example.boxes) & is_delegated[example.boxes.classes])])
        for example in examples
    ]
    return fine_examples, is_delegated


def choose_crop_size(box_sides: Floats) -> int:
    """Return a crop size that fits nearly every box, with some background around it."""
    required_size = 1.5 * float(np.quantile(box_sides.max(axis=1), 0.98))
    crop_size = math.ceil(required_size / ANCHOR_STRIDES[-1]) * ANCHOR_STRIDES[-1]
    return min(max(crop_size, _MIN_CROP_SIZE), _MAX_CROP_SIZE)


def fit_anchor_shapes(box_sides: Floats, anchors_per_level: int, seed: int) -> AnchorShapes:
    """Cluster the logarithms of `box_sides` with k-means. Jitter allows more anchors than there are boxes."""
    from scipy.cluster.vq import kmeans2

    rng = np.random.default_rng(seed)
    sampled_sides = rng.choice(box_sides, _KMEANS_SAMPLE_COUNT)
    jitter = rng.normal(0, 0.1, (_KMEANS_SAMPLE_COUNT, 2))
    points = np.log(np.maximum(sampled_sides, 2)) + jitter
    centroids, _ = kmeans2(points, len(ANCHOR_STRIDES) * anchors_per_level, minit="++", seed=rng)
    shapes = np.exp(centroids).round(1)
    sorted_shapes = shapes[np.argsort(shapes.prod(axis=1))]
    shapes_by_level = sorted_shapes.reshape(len(ANCHOR_STRIDES), anchors_per_level, 2).tolist()
    return tuple(tuple(map(tuple, level_shapes)) for level_shapes in shapes_by_level)


def create_default_anchor_shapes() -> AnchorShapes:
    """Return RetinaNet's three sizes in three aspect ratios, halved: defects are smaller than objects in photos."""
    sizes = [2 ** (1 + index / 3) for index in range(3)]  # in strides
    ratio_roots = [aspect_ratio**0.5 for aspect_ratio in (0.5, 1, 2)]
    return tuple(
        tuple((stride * size / root, stride * size * root) for root in ratio_roots for size in sizes)
        for stride in ANCHOR_STRIDES
    )


def create_validation_views(example: Example, network_config: HeatmapConfig | AnchorConfig) -> Iterator[BoxView]:
    """Split the example's frame into views, each with the boxes that are sufficiently visible in it."""
    coarsest_level_factor = PYRAMID_SCALE_FACTOR ** (network_config.levels - 1)
    view_side = max(_DEFAULT_VIEW_SIDE, int(2 * network_config.max_short_side) * coarsest_level_factor)
    if isinstance(network_config, HeatmapConfig) and (context := network_config.context):
        view_side = max(view_side, math.ceil(context.tile_cells * context.cell_size))
    min_visible_areas = np.minimum(0.4 * compute_box_area(example.boxes.corners), network_config.max_edge_distance**2)
    for x, y, frame in split_frame(example.frame, view_side, network_config.side_multiple):
        corners = np.clip(example.boxes.corners - (x, y, x, y), 0, (frame.width, frame.height) * 2)
        is_visible = compute_box_area(corners) >= min_visible_areas
        boxes = Boxes.from_labels(corners[is_visible], example.boxes.classes[is_visible])
        yield BoxView(example, frame, len(boxes) > 0, boxes)


def _compute_effective_sizes(box_sides: Floats) -> Floats:
    """Return each box's geometric mean side, at most twice its short side.

    A thin box is as hard to detect as a small one, whatever its length.
    """
    return np.asarray(np.minimum(np.sqrt(box_sides.prod(axis=1)), 2 * box_sides.min(axis=1)))
