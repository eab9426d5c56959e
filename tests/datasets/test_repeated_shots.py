import cv2
import numpy as np

from tests.builders.scenes import create_classified_scene, create_detection_scene, create_surface_shot
from waferlens.core.boxes import Boxes
from waferlens.datasets.repeated_shots import extract_defect_shot, group_repeated_shots, merge_groups


def group_scenes(scenes):
    """The names are in a random order, so that only the pixels can link two scenes."""
    names = [f"{index:03}" for index in np.random.default_rng(0).permutation(len(scenes))]
    return group_repeated_shots([extract_defect_shot(pixels, boxes) for pixels, boxes in scenes], names)


def test_exposures_of_one_defect_form_one_group():
    groups = group_scenes([create_surface_shot(site, shot) for site in range(12) for shot in range(5)]).reshape(12, 5)
    assert (groups == groups[:, :1]).all()
    assert len(set(groups[:, 0])) == 12


def test_overlapping_tiles_of_one_scan_form_one_group():
    scenes = []
    for site in range(10):
        scan = cv2.GaussianBlur(np.random.default_rng(site).normal(128, 60, (300, 300)), (0, 0), 2).astype(np.uint8)
        for x, y in ((0, 0), (100, 0), (0, 100), (100, 100)):
            scenes.append(
                (scan[y : y + 200, x : x + 200], Boxes.from_labels([[145 - x, 145 - y, 155 - x, 155 - y]], [0]))
            )
    groups = group_scenes(scenes).reshape(10, 4)
    assert (groups == groups[:, :1]).all()
    assert len(set(groups[:, 0])) == 10


def test_similar_defects_on_one_layout_stay_distinct():
    scenes = [create_detection_scene(seed) for seed in range(80) if seed % 4]
    assert len(set(group_scenes(scenes))) >= 0.8 * len(scenes)


def test_images_with_class_labels_on_one_layout_stay_distinct():
    whole_image = [[0, 0, 96, 96]]
    scenes = [(create_classified_scene(seed)[0], Boxes.from_labels(whole_image, [seed % 3])) for seed in range(90)]
    scenes = [scene for seed, scene in enumerate(scenes) if seed % 3 != 2]  # only defective images are grouped
    assert len(set(group_scenes(scenes))) >= 0.8 * len(scenes)


def test_no_shot_one_shot_and_blank_shots():
    blank = (np.zeros((8, 8), np.uint8), Boxes.from_labels([[0, 0, 1, 1]], [0]))
    assert [group_scenes([blank] * count).tolist() for count in range(3)] == [[], [0], [0, 1]]


def test_merged_groups_are_the_transitive_closure():
    assert merge_groups(np.array([5, 5, 6, 7, 8]), np.array([0, 1, 1, 2, 3])).tolist() == [0, 0, 0, 1, 2]
