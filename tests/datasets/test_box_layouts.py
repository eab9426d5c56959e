import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

import waferlens
from tests.builders.scenes import (
    create_coco_document,
    create_detection_scene,
    create_voc_document,
    save_image,
    write_text_file,
    write_yolo_dataset,
)
from waferlens import UsageError
from waferlens.datasets.box_layouts import read_box_dataset
from waferlens.formats.yolo import read_yolo_labels

SPLITS = {"train": [1, 2, 4], "val": [5], "test": [7]}


def write_yolo_with_data_yaml(root):
    write_yolo_dataset(root, SPLITS)
    (root / "classes.txt").unlink()
    names = "names:\n  0: spot\n  1: pit\n"
    write_text_file(
        root / "data.yaml", f"path: C:\\old\\place\ntrain: images/train\nval: [images/val]\ntest: images\\test\n{names}"
    )


def write_yolo_with_top_level_splits(root):
    for split, seeds in SPLITS.items():
        write_yolo_dataset(root / {"val": "valid"}.get(split, split), {"": seeds})
    write_text_file(root / "data.yaml", "train: ../train/images\nval: ../valid/images\nnames: ['spot', 'pit']\n")


def write_yolo_with_uppercase_names(root):
    write_yolo_dataset(root, {split.title(): seeds for split, seeds in SPLITS.items()})
    for path in sorted(root.rglob("*"), reverse=True):
        path.rename(path.with_name(path.name.upper()))


def write_yolo_with_image_lists(root):
    write_yolo_dataset(root, {"": [1, 2, 4, 5, 7]})
    for split, seeds in SPLITS.items():
        write_text_file(root / f"{split}.txt", "".join(f"./images/{seed}.png\r\n\r\n" for seed in seeds))
    write_text_file(root / "wafers.yml", "train: train.txt\nval: val.txt\ntest: test.txt\nnames: [spot, pit]\n")


def write_coco_dataset(root, image_directory="{}2017", label_file="annotations/instances_{}2017.json"):
    for split, seeds in SPLITS.items():
        scenes = {f"{seed}.png": create_detection_scene(seed) for seed in seeds}
        for name, (pixels, _) in scenes.items():
            save_image(root / image_directory.format(split) / name, pixels)
        write_text_file(root / label_file.format(split), json.dumps(create_coco_document(scenes)))


def write_voc_dataset(root, image_directory="JPEGImages", label_directory="Annotations"):
    for split, seeds in SPLITS.items():
        for seed in seeds:
            save_image(root / image_directory.format(split) / f"{seed}.png", create_detection_scene(seed)[0])
            write_text_file(
                root / label_directory.format(split) / f"{seed}.xml",
                create_voc_document("renamed.jpg", *create_detection_scene(seed)),
            )
        if "{}" not in image_directory:
            write_text_file(root / "ImageSets/Main" / f"{split}.txt", "\n".join(map(str, seeds)))


DATASET_WRITERS = [
    lambda root: write_yolo_dataset(root, SPLITS),
    write_yolo_with_data_yaml,
    write_yolo_with_top_level_splits,
    write_yolo_with_uppercase_names,
    write_yolo_with_image_lists,
    write_coco_dataset,
    lambda root: write_coco_dataset(root, "{}", "{}/_annotations.coco.json"),
    lambda root: write_coco_dataset(root, "images", "{}.json"),
    write_voc_dataset,
    lambda root: write_voc_dataset(root, "{}", "{}"),
]


@pytest.mark.parametrize("write_dataset", DATASET_WRITERS)
def test_all_layouts_give_equal_samples(tmp_path, write_dataset):
    write_dataset(tmp_path)
    dataset = read_box_dataset(tmp_path, with_test=True)
    assert (dataset.problems, dataset.unlabelled_images, dataset.unreadable_images) == ([], [], [])
    samples_by_seed = {int(sample.page.path[-5]): sample for sample in dataset.samples}
    expected_splits = {seed: split for split, seeds in SPLITS.items() for seed in seeds}
    assert {seed: sample.split for seed, sample in samples_by_seed.items()} == expected_splits
    for seed, sample in samples_by_seed.items():
        expected = create_detection_scene(seed)[1]
        np.testing.assert_allclose(sample.boxes.corners, expected.corners, atol=1e-3)
        expected_names = [["spot", "pit"][index] for index in expected.classes]
        assert [dataset.classes[index] for index in sample.boxes.classes] == expected_names


@pytest.mark.parametrize("write_dataset", DATASET_WRITERS)
def test_test_split_is_not_opened_without_with_test(tmp_path, write_dataset):
    write_dataset(tmp_path)
    for path in tmp_path.rglob("*.*"):
        if path.stem == "7" or (path.suffix == ".json" and "test" in str(path.relative_to(tmp_path))):
            path.write_text('{"images": broken')
    dataset = read_box_dataset(tmp_path, with_test=False)
    assert len(dataset.samples) == 4
    assert (dataset.problems, dataset.unlabelled_images, dataset.unreadable_images) == ([], [], [])


@given(
    st.sampled_from(["", "\ufeff"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n", "\n;;;;\n"]),
    st.sampled_from([(" ", "."), ("\t", "."), (",", "."), (", ", "."), (";", "."), (";", ","), ("  ", ",")]),
    st.sampled_from(["{}", '"{}"']),
)
def test_yolo_labels_accept_common_separators_and_line_endings(
    tmp_path_factory, byte_order_mark, line_ending, punctuation, quoting
):
    separator, decimal = punctuation
    row = separator.join(quoting.format(field) for field in "1 0.5 0.5 0.25 0.5".replace(".", decimal).split())
    path = write_text_file(tmp_path_factory.getbasetemp() / "a.txt", byte_order_mark + row + line_ending + row)
    problems = []
    labels = read_yolo_labels(path, {0: "spot", 1: "pit"}, problems).labels
    assert [(label.name, label.box) for label in labels] == [("pit", (0.375, 0.25, 0.625, 0.75))] * 2
    assert problems == []


def test_all_malformed_rows_are_reported_in_one_pass(tmp_path):
    write_yolo_dataset(tmp_path, {"": [1, 2]})
    write_text_file(tmp_path / "labels/1.txt", "0 .5 .5 .1 .1\n0 .5 .5 .1\n5 .5 .5 .1 .1\n0 40 40 9 9\n0 .5 .5 0 .1\n")
    write_text_file(tmp_path / "labels/2.txt", "\nspot .5 .5 .1 .1\n0 nan .5 .1 .1\n0.5 .5 .5 .1 .1\n")
    with pytest.raises(UsageError) as error:
        waferlens.train("detect", tmp_path, tmp_path.parent / "unwritten")
    locations = sorted(line.split(": ")[0][-7:] for line in str(error.value).splitlines()[1:])
    assert locations == ["1.txt:2", "1.txt:3", "1.txt:4", "1.txt:5", "2.txt:2", "2.txt:3", "2.txt:4"]


def test_empty_label_is_clean_and_missing_files_are_reported(tmp_path):
    write_yolo_dataset(tmp_path, {"": [0, 1, 2, 3, 5]})
    (tmp_path / "labels/1.txt").unlink()
    (tmp_path / "images/2.png").unlink()
    (tmp_path / "images/5.png").write_text("damaged")
    info = waferlens.info(tmp_path)
    assert info["splits"]["unsplit"]["images"] == 2
    assert info["splits"]["unsplit"]["clean"] == 1
    assert info["unlabelled"] == [str(tmp_path / "images/1.png")]
    assert [line.split(": ")[0][-5:] for line in info["problems"]] == ["2.txt", "5.png"]


def test_coco_problems_identify_their_entry(tmp_path):
    document = create_coco_document(
        {"3.png": create_detection_scene(3), "gone.png": create_detection_scene(0), "4.png": create_detection_scene(4)}
    )
    document["annotations"][0]["category_id"] = 99
    del document["annotations"][1]["bbox"]
    document["images"][2]["width"] = 50
    write_text_file(tmp_path / "labels.json", json.dumps(document))
    for seed in (3, 4):
        save_image(tmp_path / f"{seed}.png", create_detection_scene(seed)[0])
    problems = "\n".join(read_box_dataset(tmp_path / "labels.json", True).problems)
    for detail in (
        "annotation 1: image 0 or category 99",
        "annotation 2: 'bbox' is missing",
        "gone.png",
        "for 50 x 96",
    ):
        assert detail in problems


def test_yaml_class_names_are_read_as_strings(tmp_path):
    write_yolo_dataset(tmp_path, {"": [3]})
    write_text_file(tmp_path / "data.yaml", "\ufeffnames: [no, 划痕, 01]\r\n")
    assert read_box_dataset(tmp_path, True).classes == ["no", "划痕", "01"]


def test_empty_class_name_is_rejected(tmp_path):
    write_yolo_dataset(tmp_path, {"": [3]})
    write_text_file(tmp_path / "data.yaml", "names:\n  0:\n  1: pit\n")
    with pytest.raises(UsageError, match=r"data.yaml.*a name each"):
        read_box_dataset(tmp_path, True)


def test_labels_align_with_exif_rotated_image(tmp_path):
    pixels, boxes = create_detection_scene(0, 120, 60, [(100, 20, 0)])
    write_yolo_dataset(tmp_path, {"": [0]}, scene_factory=lambda _: (pixels, boxes))
    rotated_image = Image.fromarray(np.rot90(pixels))
    rotated_image.getexif()[ExifTags.Base.Orientation] = 6
    rotated_image.save(tmp_path / "images/0.png", exif=rotated_image.getexif())
    np.testing.assert_allclose(read_box_dataset(tmp_path, True).samples[0].boxes.corners, boxes.corners, atol=1e-3)


def test_cross_split_duplicates_are_reported(tmp_path):
    write_yolo_dataset(tmp_path, {"train": range(1, 9), "test": [11, 13]})
    shutil.copy(tmp_path / "labels/train/3.txt", tmp_path / "labels/test/copy.txt")
    save_image(tmp_path / "images/test/copy.png", create_detection_scene(3)[0][::-1] // 2)
    (message,) = waferlens.info(tmp_path)["copies_across_splits"]
    assert "copy.png (test) looks like a copy of" in message
    assert "3.png (train)" in message
