import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.builders.scenes import draw_defect
from waferlens.core.image import Image
from waferlens.datasets.duplicates import compute_fingerprint, find_duplicate_groups
from waferlens.datasets.splits import choose_folds, choose_validation_split


def create_smooth_image(seed):
    return cv2.resize(np.random.default_rng(seed).uniform(40, 200, (12, 12)), (128, 128)).astype(np.uint8)


def compute_group_ids(images, include_near_duplicates=False):
    fingerprints = [compute_fingerprint(Image(np.ascontiguousarray(pixels)), "a.png") for pixels in images]
    return find_duplicate_groups(fingerprints, include_near_duplicates).tolist()


def test_flips_rotations_and_exposures_are_duplicates():
    original = create_smooth_image(0)
    darker = (255 * (original / 255) ** 1.4).astype(np.uint8)
    copies = [
        original[::-1],
        original.T,
        np.rot90(original),
        original.astype(np.uint16) * 16,
        darker,
        cv2.resize(original, (90, 90)),
    ]
    groups = compute_group_ids([original, *copies, *map(create_smooth_image, range(1, 60))])
    assert len(set(groups[:7])) == 1
    assert len(set(groups)) == 60


def test_dies_of_one_layout_are_not_one_group():
    dies = [create_smooth_image(0) for _ in range(40)]
    for index, die in enumerate(dies):
        draw_defect(die, 15 + index % 7 * 15, 15 + index // 7 * 15, index % 2, radius=3)
    groups = compute_group_ids([*dies, dies[0][::-1]])
    assert np.bincount(groups).max() <= 12
    assert groups[0] == groups[-1]


@given(st.integers(0, 10**6))
def test_validation_split_is_stratified_and_keeps_groups_together(seed):
    rng = np.random.default_rng(seed)
    labels = np.repeat([0, 1, 2, 3, -1], [100, 30, 4, 2, 40])  # -1 is a clean image
    groups = np.arange(len(labels)) // 2
    classes_by_image = [np.array([label] if label >= 0 else [], np.int64) for label in labels]
    is_validation = choose_validation_split(classes_by_image, groups, 0.2, rng.integers(99))
    assert (is_validation[::2] == is_validation[1::2]).all()
    assert [is_validation[labels == label].sum() for label in (0, 1, 2, 3, -1)] == [20, 6, 2, 0, 8]


def test_repeat_acquisition_is_near_duplicate_but_not_duplicate():
    images = [create_smooth_image(0)[4:, :-5] // 2, *map(create_smooth_image, range(40))]
    near_duplicate_groups = compute_group_ids(images, include_near_duplicates=True)
    duplicate_groups = compute_group_ids(images)
    assert near_duplicate_groups[0] == near_duplicate_groups[1]
    assert duplicate_groups[0] != duplicate_groups[1]
    assert len(set(near_duplicate_groups)) > 30


@given(st.lists(st.integers(0, 3), min_size=2, max_size=80), st.integers(0, 99))
def test_folds_are_stratified_and_keep_groups_together(classes, seed):
    classes = np.array(classes)
    folds = choose_folds(classes, np.arange(len(classes)), 5, seed)
    assert all(np.ptp(np.bincount(folds[classes == label], minlength=5)) <= 1 for label in set(classes))
    groups = np.arange(len(classes)) // 3
    grouped_folds = choose_folds(classes, groups, 5, seed)
    assert len(set(zip(groups, grouped_folds, strict=True))) == len(set(groups))
