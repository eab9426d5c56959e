"""Combination of the boxes of one or more models, by non-maximum suppression or by weighted box fusion."""

from collections.abc import Sequence

import numpy as np

from waferlens.core.arrays import Floats, Ints
from waferlens.core.boxes import Boxes, compute_box_area, compute_iou, find_overlapping_pairs
from waferlens.imaging.nms import compute_keep_mask

_COMPONENT_IOU_FACTOR = 0.3  # of the IoU threshold; boxes that overlap less do not end up in one cluster


def combine_with_nms(boxes_by_model: Sequence[Boxes], weights: Sequence[float], iou_threshold: float) -> Boxes:
    """Non-maximum suppression within each class. Scores are scaled by their model's weight / the largest weight."""
    boxes, _ = _pool_boxes(boxes_by_model, weights, max(weights))
    higher_indices, lower_indices = find_same_class_pairs(boxes, iou_threshold)
    return boxes[compute_keep_mask(len(boxes), higher_indices, lower_indices)]


def fuse_boxes(boxes_by_model: Sequence[Boxes], weights: Sequence[float], iou_threshold: float) -> Boxes:
    """Weighted box fusion (Solovyev et al., 2021).

    The score of a cluster is the weighted mean of each model's highest score in it.
    """
    boxes, model_indices = _pool_boxes(boxes_by_model, weights, sum(weights))
    if not len(boxes):
        return boxes
    component_ids = _label_connected_components(boxes, _COMPONENT_IOU_FACTOR * iou_threshold)
    order = np.argsort(component_ids, kind="stable")
    boxes = boxes[order]
    model_indices = model_indices[order]
    component_sizes = np.bincount(component_ids)
    component_starts = np.cumsum(component_sizes) - component_sizes

    # Each box joins the existing cluster with the highest IoU. A cluster's id is the index of its first box.
    # Components are independent, so each iteration processes one box of every component.
    cluster_ids = np.arange(len(boxes))
    fused_corners = boxes.corners.astype(float)
    score_sums = boxes.scores.astype(float)
    for rank in range(1, component_sizes.max()):
        is_active = component_sizes > rank
        component_starts = component_starts[is_active]
        component_sizes = component_sizes[is_active]
        current_indices = component_starts + rank
        previous_indices = component_starts[:, None] + np.arange(rank)  # (components, rank)
        is_cluster = cluster_ids[previous_indices] == previous_indices
        ious = compute_iou(fused_corners[previous_indices], boxes.corners[current_indices, None]) * is_cluster
        is_matched = ious.max(axis=1) > iou_threshold
        sources = current_indices[is_matched]
        targets = (component_starts + ious.argmax(axis=1))[is_matched]
        cluster_ids[sources] = targets
        score_sums[targets] += score_sums[sources]
        source_weights = score_sums[sources] / score_sums[targets]
        fused_corners[targets] += (fused_corners[sources] - fused_corners[targets]) * source_weights[:, None]

    max_scores = np.zeros((len(boxes), len(boxes_by_model)))  # (clusters, models)
    np.maximum.at(max_scores, (cluster_ids, model_indices), boxes.scores)
    fused = Boxes(fused_corners, boxes.classes, np.minimum(max_scores.sum(axis=1), 1))
    return fused[cluster_ids == np.arange(len(boxes))].sort_by_score()


BOX_COMBINERS = {"nms": combine_with_nms, "fusion": fuse_boxes}


def _pool_boxes(boxes_by_model: Sequence[Boxes], weights: Sequence[float], weight_divisor: float) -> tuple[Boxes, Ints]:
    """Return all boxes with a positive area and weighted score, in descending order of it, and their model indices."""
    boxes = Boxes.concatenate(list(boxes_by_model))
    box_counts = [len(model_boxes) for model_boxes in boxes_by_model]
    model_indices = np.repeat(np.arange(len(boxes_by_model)), box_counts)
    scores: Floats = boxes.scores * (np.array(weights) / weight_divisor)[model_indices]
    order = np.argsort(-scores, kind="stable")
    order = order[(scores[order] > 0) & (compute_box_area(boxes.corners[order]) > 0)]
    return Boxes(boxes.corners, boxes.classes, scores)[order], model_indices[order]


def find_same_class_pairs(boxes: Boxes, iou_threshold: float) -> tuple[Ints, Ints]:
    """Return the indices i < j of the boxes of equal class whose IoU exceeds `iou_threshold`."""
    # Each class gets its own x offset, so that boxes of different classes never overlap.
    class_spacing = np.ptp(boxes.corners) + 1 if len(boxes) else 0
    x_offsets = boxes.classes * class_spacing
    first, second = find_overlapping_pairs(boxes.corners + x_offsets[:, None] * (1, 0, 1, 0))
    keep = compute_iou(boxes.corners[first], boxes.corners[second]) > iou_threshold
    return first[keep], second[keep]


def _label_connected_components(boxes: Boxes, iou_threshold: float) -> Ints:
    """Return a component id for each box, by vectorized union-find over the overlapping pairs."""
    first, second = find_same_class_pairs(boxes, iou_threshold)
    roots = np.arange(len(boxes))
    while True:
        is_unmerged = roots[first] != roots[second]
        if not is_unmerged.any():
            return np.unique(roots, return_inverse=True)[1]
        first_roots = roots[first[is_unmerged]]
        second_roots = roots[second[is_unmerged]]
        np.minimum.at(roots, np.maximum(first_roots, second_roots), np.minimum(first_roots, second_roots))
        while (roots != roots[roots]).any():  # path compression
            roots = roots[roots]
