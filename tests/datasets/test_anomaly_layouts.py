from pathlib import Path

import pytest

import waferlens
from tests.builders.scenes import (
    create_detection_scene,
    create_masked_scene,
    save_image,
    write_class_dataset,
    write_mask_dataset,
    write_yolo_dataset,
)
from waferlens import UsageError
from waferlens.datasets.anomaly_layouts import list_assumption_notes, read_anomaly_dataset


def list_good_image_numbers(root, with_test=False):
    samples = read_anomaly_dataset(root, with_test).samples
    return sorted(int(Path(sample.page.path).stem) for sample in samples if not len(sample.boxes))


def write_one_image_per_directory(root, *names):
    for index, name in enumerate(names):
        save_image(root / name / f"{index}.png", create_detection_scene(0)[0])
    return root


@pytest.mark.parametrize(
    ("write_dataset", "expected"),
    [(write_yolo_dataset, [0, 4]), (write_mask_dataset, [0, 4]), (write_class_dataset, [2, 5])],
)
def test_good_images_are_found_in_box_mask_and_class_layouts(tmp_path, write_dataset, expected):
    root = write_dataset(tmp_path, {"train": range(6), "test": range(6, 12)})
    assert list_good_image_numbers(root) == expected


def test_mvtec_layout_includes_test_images_only_on_request(tmp_path):
    for seed, name in enumerate(("train/good", "test/good", "test/spot")):
        save_image(tmp_path / name / f"{seed}.png", create_detection_scene(seed)[0])
    save_image(tmp_path / "ground_truth/spot/2_mask.png", (create_masked_scene(2)[1] > 0).astype("uint8") * 255)
    assert list_good_image_numbers(tmp_path) == [0]
    assert list_good_image_numbers(tmp_path, with_test=True) == [0, 1]


def test_unlabelled_images_are_good_and_a_note_lists_their_directories(tmp_path):
    write_one_image_per_directory(tmp_path, "", "lot a", "lot b", "test", "references")
    assert list_good_image_numbers(tmp_path) == [0, 1, 2]
    assert list_good_image_numbers(tmp_path / "lot a") == [1]
    assert "lot a, lot b" in list_assumption_notes(read_anomaly_dataset(tmp_path, False))[0]


def test_empty_directory_is_rejected(tmp_path):
    with pytest.raises(UsageError, match="no images"):
        read_anomaly_dataset(tmp_path, False)


@pytest.mark.parametrize(
    "names",
    [
        ("pass", "fail"),
        ("PASS", "scratch"),
        ("No Defect", "particle"),
        ("non-defective", "defective"),
        ("0_OK", "1_NG"),
        ("Good Images", "not good"),
        ("defect_free", "bridge"),
        ("양품", "불량"),
        ("lot_1/pass", "lot_1/fail"),
        ("product a/passed", "product b/failed"),
        ("good", "good/rejects"),
    ],
)
def test_only_directory_with_clean_name_is_good(tmp_path, names):
    assert list_good_image_numbers(write_one_image_per_directory(tmp_path, *names)) == [0]


@pytest.mark.parametrize(
    "names", [("keep", "discard"), ("0", "1"), ("class_0", "class_1"), ("", "scratches"), ("fail",), ("w1/a", "w1/b")]
)
def test_classes_without_clean_name_are_rejected(tmp_path, names):
    with pytest.raises(UsageError, match="--clean"):
        read_anomaly_dataset(write_one_image_per_directory(tmp_path, *names), False)


@pytest.mark.parametrize("names", [("W01", "W02"), ("2027-01-05", "2027-01-06"), ("A12345.1", "Lot_7"), ("unzipped",)])
def test_images_in_batch_directories_are_good(tmp_path, names):
    assert list_good_image_numbers(write_one_image_per_directory(tmp_path, *names)) == list(range(len(names)))


def test_clean_setting_selects_good_directories(tmp_path, backbone):
    for seed in range(8):
        class_name = "keep" if seed < 6 else "discard"
        save_image(tmp_path / "data" / class_name / f"{seed}.png", create_detection_scene(seed)[0])
    settings = {"backbone": backbone, "precision": "f32", "memory_size": 16, "progress": False}
    with pytest.raises(UsageError, match=r"Did you mean 'keep'|--clean"):
        waferlens.train("anomaly", tmp_path / "data", tmp_path / "model", clean="kep", **settings)
    model = waferlens.train("anomaly", tmp_path / "data", tmp_path / "model", clean="Keep", **settings)
    verdict_counts = model.card.metrics["verdicts"]
    assert model.card.trained_on.training_images + sum(verdict_counts["clean"].values()) == 6
    assert sum(verdict_counts["defective"].values()) == 2
    assert waferlens.evaluate(model, tmp_path / "data", progress=False)["escapes"]["of"] == 2
