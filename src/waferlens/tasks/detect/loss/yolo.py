"""Anchor assignment and loss of YOLOv7: CIoU on the boxes, cross-entropy on objectness and classes."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from waferlens.inference.network_configs import ANCHOR_STRIDES, AnchorConfig, AnchorShapes
from waferlens.tasks.detect.loss.anchor_targets import AnchorTargets, unpack_box_table
from waferlens.tasks.detect.settings import YoloSettings

# The published gains assume whole photographs with about 20 objects. These factors convert them to gains per box.
_OBJECT_GAIN_FACTOR = 1 / 240
_CLASS_GAIN_FACTOR = 1 / 20
_TOP_IOU_COUNT = 10
_IOU_COST_WEIGHT = 3.0


def compute_loss(
    outputs: Tensor, box_table: Tensor, crop_size: int, network_config: AnchorConfig, settings: YoloSettings
) -> tuple[Tensor, AnchorTargets]:
    crop_count, anchor_count, values_per_anchor = outputs.shape
    targets = unpack_box_table(box_table, network_config, crop_size)
    anchor_indices, candidate_mask = find_candidate_anchors(
        targets.corners, network_config.shapes, crop_size, settings.anchor_threshold
    )
    box_count, candidate_count = anchor_indices.shape
    candidate_outputs = outputs[targets.crop_indices[:, None], anchor_indices]  # boxes x candidates x values
    predicted_corners = _decode_corners(candidate_outputs, targets.anchors[anchor_indices])
    iou, ciou = compute_iou_and_ciou(predicted_corners, targets.corners[:, None])
    batch_anchor_indices = targets.crop_indices[:, None] * anchor_count + anchor_indices
    with torch.no_grad():
        is_positive = assign_anchors(
            batch_anchor_indices,
            candidate_mask,
            iou,
            candidate_outputs[..., 4:],
            targets.classes,
            settings.iou_threshold,
        )

    object_logits = outputs[..., 4]
    positive_scores = ciou.detach()[is_positive].clamp(min=0)
    object_targets = object_logits.new_zeros(object_logits.numel())
    object_targets[batch_anchor_indices[is_positive]] = positive_scores
    object_targets = object_targets.view_as(object_logits)
    loss_mask = ~targets.ignored_mask | (object_targets > 0)
    object_losses = _compute_focal_loss(object_logits, object_targets, settings.focal_gamma) * loss_mask
    object_loss = object_losses.sum() / max(box_count, crop_count / 2)
    loss = settings.object_gain * _OBJECT_GAIN_FACTOR * object_loss

    positive_count = is_positive.sum().clamp(min=1)
    loss = loss + settings.box_gain * (1 - ciou)[is_positive].sum() / positive_count

    class_count = values_per_anchor - 5
    if class_count > 1:
        one_hot_classes = functional.one_hot(targets.classes, class_count)
        class_targets = one_hot_classes[:, None].expand(-1, candidate_count, -1)[is_positive].float()
        class_logits = candidate_outputs[is_positive][:, 5:]
        class_loss = _compute_focal_loss(class_logits, class_targets, settings.focal_gamma).sum() / positive_count
        loss = loss + settings.class_gain * _CLASS_GAIN_FACTOR * class_loss
    return loss, targets


def compute_iou_and_ciou(predicted_corners: Tensor, target_corners: Tensor) -> tuple[Tensor, Tensor]:
    """Return IoU and complete IoU, which also penalizes the center distance and the difference in aspect ratio."""
    predicted_min, predicted_max = predicted_corners.chunk(2, dim=-1)
    target_min, target_max = target_corners.chunk(2, dim=-1)
    intersection_sides = torch.minimum(predicted_max, target_max) - torch.maximum(predicted_min, target_min)
    intersection = intersection_sides.clamp(min=0).prod(dim=-1)
    predicted_sides = predicted_max - predicted_min
    target_sides = target_max - target_min
    union = predicted_sides.prod(dim=-1) + target_sides.prod(dim=-1) - intersection
    iou = intersection / (union + 1e-7)

    enclosing_sides = torch.maximum(predicted_max, target_max) - torch.minimum(predicted_min, target_min)
    squared_diagonal = enclosing_sides.square().sum(dim=-1) + 1e-7
    center_offset = (predicted_min + predicted_max - target_min - target_max) / 2
    squared_distance = center_offset.square().sum(dim=-1)
    predicted_angle = torch.atan(predicted_sides[..., 0] / (predicted_sides[..., 1] + 1e-4))
    target_angle = torch.atan(target_sides[..., 0] / (target_sides[..., 1] + 1e-4))
    aspect_penalty = (2 / math.pi * (predicted_angle - target_angle)) ** 2
    distance_iou = iou - squared_distance / squared_diagonal
    aspect_weight = (aspect_penalty / (1 - iou + aspect_penalty + 1e-7)).detach()
    return iou, distance_iou - aspect_weight * aspect_penalty


def find_candidate_anchors(
    corners: Tensor, anchor_shapes: AnchorShapes, crop_size: int, anchor_threshold: float
) -> tuple[Tensor, Tensor]:
    """Return anchor indices and a mask of the eligible ones, both boxes x candidates.

    The candidates of a box are, on each level, the anchors of the cell at its center and of the two nearest neighbors.
    An anchor is eligible if it is inside the crop and its sides match the box's within a factor of `anchor_threshold`.
    """
    anchor_sides = corners.new_tensor(anchor_shapes)  # levels x shapes x 2
    strides = corners.new_tensor(ANCHOR_STRIDES)
    box_sides = (corners[:, 2:] - corners[:, :2]).clamp(min=1)
    ratios = box_sides[:, None, None] / anchor_sides
    size_mismatch = torch.maximum(ratios, 1 / ratios).amax(dim=3)  # boxes x levels x shapes
    # A box that matches no anchor shape, such as a thin scratch, still gets the closest one.
    is_closest_shape = size_mismatch == size_mismatch.amin(dim=(1, 2), keepdim=True)
    is_matching_shape = (size_mismatch < anchor_threshold) | is_closest_shape

    centers = ((corners[:, :2] + corners[:, 2:]) / 2)[:, None] / strides[:, None]  # boxes x levels x 2, in cells
    directions = torch.where(centers % 1 < 0.5, -1, 1)
    neighbor_offsets = directions[:, :, None] * directions.new_tensor([[0, 0], [1, 0], [0, 1]])
    cells = centers.long()[:, :, None] + neighbor_offsets  # boxes x levels x 3 x (x, y)
    grid_sizes = (crop_size // strides).long()[:, None]
    is_inside = ((cells >= 0) & (cells < grid_sizes[..., None])).all(dim=3)  # boxes x levels x 3
    level_offsets = (grid_sizes**2).cumsum(dim=0) - grid_sizes**2
    cell_indices = torch.where(is_inside, level_offsets + cells[..., 1] * grid_sizes + cells[..., 0], 0)
    anchors_per_cell = anchor_sides.shape[1]
    shape_indices = torch.arange(anchors_per_cell, device=corners.device)
    anchor_indices = cell_indices[..., None] * anchors_per_cell + shape_indices
    candidate_mask = is_inside[..., None] & is_matching_shape[:, :, None]
    return anchor_indices.flatten(1), candidate_mask.flatten(1)


def assign_anchors(
    anchor_indices: Tensor, candidate_mask: Tensor, ious: Tensor, logits: Tensor, classes: Tensor, iou_threshold: float
) -> Tensor:
    """Return which candidates are positive: boxes x candidates.

    A box selects its k lowest-cost candidates, where k is the sum of its highest IoUs. All but the first need an IoU
    of `iou_threshold`. `anchor_indices` are unique across the batch; `logits` are objectness, then the classes.
    """
    ious = ious * candidate_mask
    probabilities = logits.sigmoid()
    class_scores = (probabilities[..., :1] * probabilities[..., 1:]).sqrt().clamp(1e-6, 1 - 1e-6)
    is_target_class = functional.one_hot(classes, class_scores.shape[2])[:, None] > 0
    class_costs = -torch.where(is_target_class, class_scores, 1 - class_scores).log().sum(dim=2)
    costs = class_costs - _IOU_COST_WEIGHT * (ious + 1e-8).log()
    costs = costs.masked_fill(~candidate_mask, torch.inf)

    top_ious = ious.topk(min(_TOP_IOU_COUNT, ious.shape[1]), dim=1).values
    positive_counts = top_ious.sum(dim=1, keepdim=True).floor()
    ranks = costs.argsort(dim=1, stable=True).argsort(dim=1)
    is_in_top_k = (ranks < positive_counts) & (ious >= iou_threshold)
    is_selected = candidate_mask & ((ranks == 0) | is_in_top_k)

    # An anchor that several boxes select is assigned to the one with the lowest cost.
    costs = costs.masked_fill(~is_selected, torch.inf)
    unique_indices, inverse_indices = torch.unique(anchor_indices, return_inverse=True)
    min_costs = costs.new_full(unique_indices.shape, torch.inf)
    min_costs = min_costs.scatter_reduce(0, inverse_indices.flatten(), costs.flatten(), "amin")
    is_positive: Tensor = is_selected & (costs == min_costs[inverse_indices])
    return is_positive


def _decode_corners(outputs: Tensor, anchors: Tensor) -> Tensor:
    """Convert `outputs` to box corners. `anchors` has the corresponding rows of the anchor table."""
    activations = outputs[..., :4].sigmoid()
    centers = anchors[..., :2] + (2 * activations[..., :2] - 1) * anchors[..., 4:]
    half_sizes = 2 * activations[..., 2:] ** 2 * anchors[..., 2:4]
    return torch.cat([centers - half_sizes, centers + half_sizes], dim=2)


def _compute_focal_loss(logits: Tensor, targets: Tensor, gamma: float) -> Tensor:
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    if gamma == 0:
        return cross_entropy
    probabilities = logits.sigmoid()
    errors = targets * (1 - probabilities) + (1 - targets) * probabilities
    return cross_entropy * (errors + 1e-6) ** gamma
