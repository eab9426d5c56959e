import numpy as np

from waferlens.core.boxes import Boxes
from waferlens.imaging.nms import compute_class_agnostic_keep_mask, suppress_duplicates


def create_boxes(*rows):
    """Each row is x1, y1, x2, y2, class index, score."""
    table = np.array(rows, float)
    return Boxes(table[:, :4], table[:, 4].astype(int), table[:, 5])


def test_nms_removes_duplicates_and_contained_boxes_but_keeps_neighbors():
    boxes = create_boxes(
        [1, 1, 11, 11, 0, 0.8], [0, 0, 10, 10, 0, 0.9], [8, 0, 18, 10, 0, 0.7],
        [50, 0, 60, 200, 0, 0.6], [51, 40, 59, 50, 0, 0.5],
    )  # fmt: skip
    assert suppress_duplicates(boxes).scores.tolist() == [0.9, 0.7, 0.6]


def test_suppressed_box_does_not_suppress_others():
    boxes = create_boxes([0, 0, 10, 10, 0, 0.9], [4, 0, 14, 10, 0, 0.8], [8, 0, 18, 10, 0, 0.7])
    assert suppress_duplicates(boxes).scores.tolist() == [0.9, 0.7]


def test_overlapping_box_of_other_class_is_removed_only_by_class_agnostic_nms():
    boxes = suppress_duplicates(create_boxes([0, 0, 10, 10, 0, 0.9], [0, 0, 10, 11, 1, 0.6]))
    assert compute_class_agnostic_keep_mask(boxes).tolist() == [True, False]
