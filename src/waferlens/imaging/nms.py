"""Non-maximum suppression, which reduces overlapping boxes to one per defect."""

import numpy as np

from waferlens.core.arrays import Bools, Ints
from waferlens.core.boxes import Boxes, compute_box_area, compute_intersection_area, compute_iou, find_overlapping_pairs

_SAME_CLASS_IOU_THRESHOLD = 0.35
_CLASS_AGNOSTIC_IOU_THRESHOLD = 0.5
_CONTAINMENT_THRESHOLD = 0.8  # fraction of the lower-scoring box's area


def suppress_duplicates(boxes: Boxes) -> Boxes:
    """Non-maximum suppression within each class. It also removes a box that lies inside one with a higher score."""
    boxes = boxes.sort_by_score()
    higher_indices, lower_indices = find_overlapping_pairs(boxes.corners)
    if not len(higher_indices):
        return boxes
    higher_corners = boxes.corners[higher_indices]
    lower_corners = boxes.corners[lower_indices]
    is_duplicate = compute_iou(higher_corners, lower_corners) > _SAME_CLASS_IOU_THRESHOLD
    intersections = compute_intersection_area(higher_corners, lower_corners)
    is_duplicate |= intersections > _CONTAINMENT_THRESHOLD * compute_box_area(lower_corners)
    is_duplicate &= boxes.classes[higher_indices] == boxes.classes[lower_indices]
    return boxes[compute_keep_mask(len(boxes), higher_indices[is_duplicate], lower_indices[is_duplicate])]


def compute_class_agnostic_keep_mask(boxes: Boxes) -> Bools:
    """Return False where a higher-scoring box of any class covers the same defect. `boxes` must be sorted by score."""
    higher_indices, lower_indices = find_overlapping_pairs(boxes.corners)
    ious = compute_iou(boxes.corners[higher_indices], boxes.corners[lower_indices])
    is_duplicate = ious > _CLASS_AGNOSTIC_IOU_THRESHOLD
    return compute_keep_mask(len(boxes), higher_indices[is_duplicate], lower_indices[is_duplicate])


def compute_keep_mask(box_count: int, suppressor_indices: Ints, candidate_indices: Ints) -> Bools:
    """Suppress each candidate whose suppressor is kept. Indices refer to boxes in descending order of score."""
    keep = [True] * box_count
    for suppressor, candidate in sorted(zip(suppressor_indices.tolist(), candidate_indices.tolist(), strict=True)):
        if keep[suppressor]:
            keep[candidate] = False
    return np.array(keep, bool)
