import cv2
import numpy as np
import pytest

import waferlens
from waferlens.simulation.lines import CLASSES, LinePattern
from waferlens.simulation.scenes import generate_line_space_scene


@pytest.mark.parametrize("seed", range(20))
def test_boxes_and_mask_label_same_defects(seed):
    scene = generate_line_space_scene(192, np.random.default_rng(seed))
    covered_by_boxes = np.zeros_like(scene.mask, bool)
    for (x1, y1, x2, y2), class_index in zip(scene.boxes.corners.astype(int), scene.boxes.classes, strict=True):
        class_mask = scene.mask[y1 : y2 + 1, x1 : x2 + 1] == class_index + 1
        assert class_mask.any()
        covered_by_boxes[y1 : y2 + 1, x1 : x2 + 1] |= class_mask
    np.testing.assert_array_equal(covered_by_boxes, scene.mask > 0)


@pytest.mark.parametrize(
    ("class_name", "expected_change"),
    [("line_collapse", -1), ("gap", 1), ("probable_gap", 0), ("bridge", -1), ("microbridge", -1)],
)
def test_defect_class_determines_change_in_component_count(class_name, expected_change):
    pattern = LinePattern(400, 24, 0.5, 0.0, np.random.default_rng(1))

    def count_components():
        return cv2.connectedComponents((pattern.compute_height_map() > 0.4).astype(np.uint8))[0]

    initial_count = count_components()
    pattern.add_defect(class_name)
    assert count_components() - initial_count == expected_change


def test_dataset_is_reproducible_and_marked_as_simulated(tmp_path):
    directories = [
        waferlens.simulate(tmp_path / str(index), images=30, size=128, seed=seed)
        for index, seed in enumerate((1, 1, 2))
    ]
    first_images = [(directory / "images/train/simulated_00000.png").read_bytes() for directory in directories]
    assert first_images[0] == first_images[1]
    assert first_images[1] != first_images[2]
    dataset_info = waferlens.info(directories[0])
    assert dataset_info["simulated"] is True
    assert dataset_info["classes"] == list(CLASSES)
    assert dataset_info["problems"] == []
    assert [split["images"] for split in dataset_info["splits"].values()] == [24, 3, 3]
    assert len(list(directories[0].glob("masks/*/*.png"))) == 30
    with pytest.raises(waferlens.UsageError, match="--overwrite"):
        waferlens.simulate(directories[0])


def test_classes_dataset_has_six_class_directories_with_masks(tmp_path):
    dataset_info = waferlens.info(waferlens.simulate(tmp_path, kind="classes", images=60))
    assert dataset_info["splits"]["train"]["clean"] == 8
    assert not dataset_info["unclear"]
    assert dataset_info["classes"] == ["crystal", "particle", "pattern", "scratch", "thin_film"]
    assert dataset_info["simulated"]
    assert set(dataset_info["splits"]["train"]["defects"].values()) == {8}
    for path in (tmp_path / "images").rglob("*.png"):
        mask = cv2.imread(str(tmp_path / "masks" / path.relative_to(tmp_path / "images")), cv2.IMREAD_UNCHANGED)
        assert mask.shape == (128, 128)
        assert (np.count_nonzero(mask) > 15) == (path.parent.name != "normal")
