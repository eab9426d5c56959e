"""Loss of the context branch: quality focal loss on each cell's IoU with its box, and distance-IoU loss on the box."""

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import distance_box_iou_loss

from waferlens.tasks.detect.postprocess.context import DISTANCE_OFFSET, MAX_LOG_DISTANCE

_CELLS_PER_BOX = 20  # the positive ones, nearest to its center
_MIN_HALF_SIDE = 0.55  # in cells; a thinner box still contains a cell center
_MIN_TARGET_SCORE = 0.1


def compute_loss(outputs: Tensor, is_valid: Tensor, corners: Tensor, classes: Tensor) -> Tensor:
    """`is_valid` is batch x rows x columns. `corners` is batch x boxes x 4, in cells, padded with empty boxes."""
    rows, columns = (torch.arange(side, device=outputs.device) for side in outputs.shape[2:])
    points = torch.cartesian_prod(rows, columns).flip(1) + 0.5  # cells x (x, y)
    outputs = outputs.flatten(2).transpose(1, 2)
    is_valid = is_valid.flatten(1)
    logits = outputs[..., :-4]
    distances = outputs[..., -4:].clamp(max=MAX_LOG_DISTANCE).exp() - DISTANCE_OFFSET
    predicted_corners = torch.cat([points - distances[..., :2], points + distances[..., 2:]], dim=2)

    with torch.no_grad():
        is_positive = _select_central_cells(corners, points) & is_valid[:, None]  # batch x boxes x cells
        ious = _compute_iou(predicted_corners[:, None], corners[:, :, None])
        # A cell of several boxes learns the one that it already predicts best.
        target_scores, box_indices = (is_positive * ious.clamp(min=_MIN_TARGET_SCORE)).max(dim=1)
        target_corners = corners.take_along_dim(box_indices[..., None], dim=1)
        class_targets = functional.one_hot(classes.gather(1, box_indices), logits.shape[2]) * target_scores[..., None]

    cross_entropy = functional.binary_cross_entropy_with_logits(logits, class_targets, reduction="none")
    focal_loss = cross_entropy * (logits.sigmoid() - class_targets) ** 2 * is_valid[..., None]
    has_target = target_scores > 0
    box_loss: Tensor = distance_box_iou_loss(predicted_corners[has_target], target_corners[has_target])
    return (focal_loss.sum() + (box_loss * target_scores[has_target]).sum()) / target_scores.sum().clamp(min=1)


def _select_central_cells(corners: Tensor, points: Tensor) -> Tensor:
    centers = (corners[..., None, :2] + corners[..., None, 2:]) / 2
    half_sides = (corners[..., None, 2:] - corners[..., None, :2]) / 2
    offsets = (points - centers).abs() / half_sides.clamp(min=_MIN_HALF_SIDE)  # batch x boxes x cells x 2
    is_inside = (offsets < 1).all(dim=3) & (half_sides > 0).all(dim=3)
    radii = offsets.square().sum(dim=3)
    return is_inside & (radii <= radii.kthvalue(min(_CELLS_PER_BOX, len(points)), dim=2, keepdim=True).values)


def _compute_iou(first: Tensor, second: Tensor) -> Tensor:
    def compute_area(starts: Tensor, stops: Tensor) -> Tensor:
        return (stops - starts).clamp(min=0).prod(dim=-1)

    intersection = compute_area(first[..., :2].maximum(second[..., :2]), first[..., 2:].minimum(second[..., 2:]))
    areas = compute_area(first[..., :2], first[..., 2:]) + compute_area(second[..., :2], second[..., 2:])
    return intersection / (areas - intersection + 1e-6)
