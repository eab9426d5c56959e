import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask

from tests.builders.scenes import create_random_boxes
from waferlens.core.boxes import Boxes, compute_intersection_area, compute_iou, find_overlapping_pairs, get_box_sides


@given(
    st.integers(0, 10**6),
    st.sampled_from([0, 1, 2, 9, 100, 101, 160]),
    st.sampled_from([20, 300, 20000]),
    st.booleans(),
)
def test_overlapping_pairs_match_brute_force(seed, count, extent, round_corners):
    corners = create_random_boxes(np.random.default_rng(seed), count, extent).corners - 50
    if round_corners:
        corners = corners.round()
    expected = np.argwhere(np.triu(compute_intersection_area(corners[:, None], corners) > 0, 1)).tolist()
    assert sorted(np.column_stack(find_overlapping_pairs(corners)).tolist()) == expected


def test_overlapping_pairs_scale_to_160000_boxes():
    top_left = np.indices((400, 400)).reshape(2, -1).T * 10.0
    first, _ = find_overlapping_pairs(np.hstack([top_left, top_left + np.array([12, 8])]))
    assert len(first) == 399 * 400


def test_iou_matches_pycocotools():
    corners = create_random_boxes(np.random.default_rng(0), 40).corners
    coco_boxes = np.hstack([corners[:, :2], get_box_sides(corners)])
    expected = mask.iou(coco_boxes, coco_boxes, [0] * 40)
    np.testing.assert_allclose(compute_iou(corners[:, None], corners), expected, atol=1e-12)


def test_clip_to_image_drops_boxes_outside():
    boxes = Boxes.from_labels([[-5, 2, 8, 30], [12, 0, 15, 5]], [0, 1]).clip_to_image(10, 20)
    assert boxes.corners.tolist() == [[0, 2, 8, 20]]
