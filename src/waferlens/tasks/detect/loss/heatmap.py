"""Targets and loss of the heatmap detector: focal loss on each cell's centerness, IoU and L1 loss on the boxes."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from waferlens.core.arrays import Bools, Floats, Ints
from waferlens.core.boxes import compute_box_area, get_box_sides
from waferlens.inference.network_configs import HEATMAP_STRIDE, PYRAMID_SCALE_FACTOR, HeatmapConfig
from waferlens.tasks.detect.dataset import LEVEL_OVERLAP_FACTOR
from waferlens.training.box_crops import CropLabels, is_box_visible

_L1_GAIN = 0.25
_SIGMA_PER_BOX_SIDE = 0.17  # of the Gaussian that defines centerness
_MIN_SIGMA = 3.0
_MIN_CENTERNESS = 0.1
_SMALL_BOX_CELL_COUNT = 3.0


class HeatmapTargets(NamedTuple):
    """`pyramid_levels` has one value per crop. The other arrays are crops x rows x columns."""

    pyramid_levels: Ints
    centerness: Floats  # 1 at a box's center or, in a long box, along its ridge; 0 on the background
    classes: Ints
    distances: Floats  # with a last axis of 4: to the box's edges, at most `max_edge_distance`
    weights: Floats  # 0 for cells that the loss ignores


def compute_loss(outputs: Tensor, targets: list[Tensor], level_count: int, max_distance: int) -> tuple[Tensor, Tensor]:
    """Return the loss, and each cell's absolute score error. `targets` are the fields of `HeatmapTargets`."""
    pyramid_levels, centerness, classes, distances, weights = targets
    cells = torch.unflatten(outputs.permute(0, 2, 3, 1), 3, (level_count, -1))
    cells = cells[torch.arange(len(cells)), :, :, pyramid_levels]  # crops x rows x columns x (classes + 4)
    logits = cells[..., :-4]
    is_positive = centerness > 0

    predicted_distances = cells[..., -4:][is_positive]
    target_distances = distances[is_positive]
    intersection = _compute_area(torch.minimum(predicted_distances, target_distances))
    union = _compute_area(predicted_distances) + _compute_area(target_distances) - intersection
    iou_loss = 1 - intersection / (union + 1e-6)
    l1_loss = _L1_GAIN * (predicted_distances - target_distances).abs().mean(1) / (max_distance / 4)
    box_weights = (centerness * weights)[is_positive]
    box_loss = (iou_loss + l1_loss) * box_weights

    target_scores = functional.one_hot(classes, logits.shape[-1]) * centerness[..., None]
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, target_scores, reduction="none")
    score_errors = logits.sigmoid() - target_scores
    focal_loss = cross_entropy * score_errors**2 * weights[..., None]
    loss = (focal_loss.sum() + box_loss.sum()) / box_weights.sum().clamp(min=1)
    return loss, score_errors.detach().abs().amax(3) * (weights > 0)


def create_heatmap_targets(
    crop_labels: list[CropLabels], crop_size: int, network_config: HeatmapConfig
) -> HeatmapTargets:
    crop_count = len(crop_labels)
    max_distance = network_config.max_edge_distance
    cell_centers = (np.arange(crop_size // HEATMAP_STRIDE) + 0.5) * HEATMAP_STRIDE
    shape = (crop_count, len(cell_centers), len(cell_centers))
    image_boxes = np.stack([labels.image_box for labels in crop_labels])
    targets = HeatmapTargets(
        pyramid_levels=np.array([labels.pyramid_level for labels in crop_labels]),
        centerness=np.zeros(shape, np.float32),
        classes=np.zeros(shape, np.int64),
        distances=np.ones((*shape, 4), np.float32),
        weights=_compute_cell_masks(image_boxes, cell_centers).astype(np.float32),
    )

    crop_indices = np.repeat(np.arange(crop_count), [len(labels.classes) for labels in crop_labels])
    corners = np.concatenate([labels.corners for labels in crop_labels])
    classes = np.concatenate([labels.classes for labels in crop_labels])
    clipped_corners = np.clip(corners, 0, crop_size)
    short_sides = get_box_sides(corners).min(axis=1)
    size_mismatch = _compute_size_mismatch(short_sides, network_config, targets.pyramid_levels[crop_indices])
    is_relevant = (get_box_sides(clipped_corners) > 0).all(axis=1) & (size_mismatch <= LEVEL_OVERLAP_FACTOR**3)
    is_visible = is_box_visible(corners, clipped_corners, 0.75 * max_distance)
    is_positive = is_relevant & is_visible & (size_mismatch <= LEVEL_OVERLAP_FACTOR)

    # A box that is truncated, or slightly outside its level's size range, is neither a target nor background.
    is_ambiguous = is_relevant & ~is_positive
    ignored_corners = np.concatenate([corners[is_ambiguous], *(labels.ignored_boxes for labels in crop_labels)])
    ignored_counts = [len(labels.ignored_boxes) for labels in crop_labels]
    ignored_crop_indices = np.append(crop_indices[is_ambiguous], np.repeat(np.arange(crop_count), ignored_counts))
    box_indices, rows, columns = np.nonzero(_compute_cell_masks(ignored_corners, cell_centers))
    targets.weights[ignored_crop_indices[box_indices], rows, columns] = 0

    _assign_positive_cells(
        targets, crop_indices[is_positive], corners[is_positive], classes[is_positive], cell_centers, max_distance
    )
    return targets


def _compute_area(distances: Tensor) -> Tensor:
    width, height = (distances[:, :2] + distances[:, 2:]).clamp(min=0).unbind(1)
    return width * height


def _compute_size_mismatch(short_sides: Floats, network_config: HeatmapConfig, pyramid_levels: Ints) -> Floats:
    """Return the factor by which each box is too large or too small for its pyramid level; at most 1 if it fits."""
    max_side = network_config.max_short_side
    min_side = max_side / PYRAMID_SCALE_FACTOR
    # The coarsest level has no upper limit, and the finest no lower limit.
    oversize = np.where(pyramid_levels < network_config.levels - 1, short_sides / max_side, 0)
    undersize = np.where(pyramid_levels > 0, min_side / np.maximum(short_sides, 1e-6), 0)
    return np.maximum(oversize, undersize)


def _compute_cell_masks(corners: Floats, cell_centers: Floats) -> Bools:
    """Return which cells each box overlaps: boxes x rows x columns."""
    starts = corners[:, :2, None] - HEATMAP_STRIDE / 2
    stops = corners[:, 2:, None] + HEATMAP_STRIDE / 2
    axis_masks = (cell_centers > starts) & (cell_centers < stops)  # boxes x (x, y) x cells
    return np.asarray(axis_masks[:, 1, :, None] & axis_masks[:, 0, None, :])


def _compute_centerness(corners: Floats, cell_centers: Floats, max_distance: int) -> Floats:
    """Return a Gaussian around each box's center: boxes x rows x columns."""
    # Along a long side the peak becomes a ridge, which ends `max_distance / 2` inside the box.
    insets = np.minimum(get_box_sides(corners) / 2, max_distance / 2)[..., None]
    before_ridge = corners[:, :2, None] + insets - cell_centers
    after_ridge = cell_centers - corners[:, 2:, None] + insets
    ridge_distances = np.maximum(np.maximum(before_ridge, after_ridge), 0)  # boxes x (x, y) x cells
    sigmas = np.maximum(2 * _SIGMA_PER_BOX_SIDE * insets, _MIN_SIGMA)
    exponents = (ridge_distances / sigmas) ** 2 / 2
    # The nearest cell is normalized to 1, unless the center is outside the crop.
    profiles = np.exp(np.minimum(exponents.min(axis=2, keepdims=True), 1) - exponents)
    return np.asarray(profiles[:, 1, :, None] * profiles[:, 0, None, :])


def _assign_positive_cells(
    targets: HeatmapTargets, crop_indices: Ints, corners: Floats, classes: Ints, cell_centers: Floats, max_distance: int
) -> None:
    """Write the boxes into `targets`, in place. `crop_indices`, `corners` and `classes` have one row per box."""
    centerness = _compute_centerness(corners, cell_centers, max_distance)
    box_indices, rows, columns = np.nonzero(centerness > _MIN_CENTERNESS)
    # A cell is assigned to the box with the highest centerness there; on a tie, to the smaller box.
    order = np.lexsort((compute_box_area(corners)[box_indices], -centerness[box_indices, rows, columns]))
    flat_cell_indices = np.ravel_multi_index((crop_indices[box_indices], rows, columns), targets.weights.shape)
    _, first_indices = np.unique(flat_cell_indices[order], return_index=True)
    selected = order[first_indices]
    box_indices = box_indices[selected]
    rows = rows[selected]
    columns = columns[selected]

    cell_indices = (crop_indices[box_indices], rows, columns)
    points = np.column_stack([cell_centers[columns], cell_centers[rows]])
    edge_distances = np.hstack([points - corners[box_indices, :2], corners[box_indices, 2:] - points])
    targets.centerness[cell_indices] = centerness[box_indices, rows, columns]
    targets.classes[cell_indices] = classes[box_indices]
    targets.distances[cell_indices] = np.minimum(edge_distances, max_distance)
    # A large box has hundreds of cells, which would otherwise dominate the loss of small boxes.
    cell_counts = centerness.sum(axis=(1, 2))[box_indices]
    targets.weights[cell_indices] = np.minimum(1, _SMALL_BOX_CELL_COUNT / cell_counts) ** 0.5
