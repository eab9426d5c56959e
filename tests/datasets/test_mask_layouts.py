import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_masks

import waferlens
from tests.builders.scenes import save_image, write_text_file
from waferlens import UsageError
from waferlens.datasets.mask_layouts import read_mask_dataset

PIXELS = np.arange(600, dtype=np.uint8).reshape(20, 30)
MASK = np.zeros((20, 30), np.uint8)
MASK[4:12, 6:16] = 1
EMPTY_MASK = np.zeros_like(MASK)
TWO_CLASS_MASK = MASK.copy()
TWO_CLASS_MASK[14:18, 20:28] = 2
CORNERS = [[6, 4], [16, 4], [16, 12], [6, 12]]


def read_pixel_classes(data):
    """Return the class name of each pixel by image name, or None for an image without defects."""
    dataset = read_mask_dataset(data, with_test=True)
    dataset.require_valid_labels()
    names = np.array(["", *dataset.classes])
    return {
        Path(sample.page.path).name: names[sample.load_mask()].tolist() if sample.load_mask else None
        for sample in dataset.samples
    }


def to_class_names(mask, *classes):
    return np.array(["", *classes])[mask].tolist()


def create_palette_image(indices, colors):
    image = Image.fromarray(indices).convert("P")
    image.putpalette(colors)
    return image


BINARY_MASKS = {
    "0/1": Image.fromarray(MASK),
    "0/255": Image.fromarray(MASK * 255),
    "236-254": Image.fromarray(MASK * (236 + PIXELS % 19)),
    "soft": Image.fromarray(cv2.filter2D(MASK * 255, -1, np.array([[0, 1, 0], [1, 8, 1], [0, 1, 0]]) / 12)),
    "1-bit": Image.fromarray(MASK > 0),
    "16-bit": Image.fromarray(MASK.astype(np.uint16) * 65535),
    "palette": create_palette_image(MASK, [0, 0, 0, 128, 0, 0]),
    "reordered palette": create_palette_image(1 - MASK, [255, 255, 255, 0, 0, 0]),
    "red": Image.fromarray(MASK[..., None] * np.array([255, 0, 0], np.uint8)),
    "white RGBA": Image.fromarray(MASK * 255).convert("RGBA"),
    "alpha": Image.fromarray(np.dstack([EMPTY_MASK] * 3 + [MASK * 255])),
}


@pytest.mark.parametrize("encoding", BINARY_MASKS)
def test_binary_mask_encodings_give_equal_foreground(tmp_path, encoding):
    save_image(tmp_path / "images/a.png", PIXELS)
    (tmp_path / "masks").mkdir()
    BINARY_MASKS[encoding].save(tmp_path / "masks/a.png")
    assert (
        read_pixel_classes(tmp_path)
        == read_pixel_classes(tmp_path / "images")
        == {"a.png": to_class_names(MASK, "defect")}
    )


@pytest.mark.parametrize(
    ("image", "mask", "class_name"),
    [
        ("images/train/crack/a.jpg", "masks/train/crack/a.png", "crack"),
        ("train/Images/a.jpg", "train/Masks/A.PNG", "defect"),
        ("test/crack/a.jpg", "ground_truth/crack/a_mask.png", "crack"),
        ("a.jpg", "a_label.bmp", "defect"),
        ("a.jpg", "masks/a.tif", "defect"),
        ("export/JPEGImages/a.jpg", "export/SegmentationClass/a.png", "defect"),
    ],
)
def test_masks_pair_by_path(tmp_path, image, mask, class_name):
    save_image(tmp_path / image, PIXELS)
    save_image(tmp_path / mask, MASK * 255)
    assert read_pixel_classes(tmp_path) == {"a.jpg": to_class_names(MASK, class_name)}


def test_numbered_directories_are_not_classes_and_pair_separately(tmp_path):
    for directory, mask in (("lot_1", MASK), ("lot_2", EMPTY_MASK), ("lot_3", MASK[::-1])):
        save_image(tmp_path / directory / "a.png", PIXELS)
        save_image(tmp_path / directory / "a_mask.png", mask)
    dataset = read_mask_dataset(tmp_path, True)
    assert dataset.classes == ["defect"]
    assert not dataset.conflicting_images
    assert [sample.boxes.corners.tolist() for sample in dataset.samples] == [[[6, 4, 16, 12]], [], [[6, 8, 16, 16]]]


@pytest.mark.parametrize(
    ("values", "class_list", "expected_classes"),
    [
        ([0, 1, 2], None, ["1", "2"]),
        ([0, 1, 2], "spot\npit", ["spot", "pit"]),
        ([0, 1, 2], "\ufeff_background_\r\nspot\r\n\r\npit\r\n", ["spot", "pit"]),
        ([0, 128, 255], None, ["128", "255"]),
        ([[0, 0, 0], [0, 0, 255], [0, 255, 0]], None, ["#ff0000", "#00ff00"]),
    ],
)
def test_mask_values_determine_classes(tmp_path, values, class_list, expected_classes):
    save_image(tmp_path / "images/a.png", PIXELS)
    save_image(tmp_path / "masks/a.png", np.array(values, np.uint8)[TWO_CLASS_MASK])
    write_text_file(tmp_path / "classes.txt", class_list or "")
    assert read_pixel_classes(tmp_path) == {"a.png": to_class_names(TWO_CLASS_MASK, *expected_classes)}


def test_directory_with_many_empty_masks_is_not_a_class(tmp_path):
    for name, mask in zip("abc", (MASK, EMPTY_MASK, EMPTY_MASK), strict=True):
        save_image(tmp_path / f"images/etcher/{name}.png", PIXELS)
        save_image(tmp_path / f"masks/etcher/{name}.png", mask)
    assert read_pixel_classes(tmp_path) == {"a.png": to_class_names(MASK, "defect"), "b.png": None, "c.png": None}


def test_white_is_ignored_only_alongside_class_numbers(tmp_path):
    save_image(tmp_path / "a.png", PIXELS)
    save_image(tmp_path / "a_mask.png", np.where(PIXELS == 0, 255, TWO_CLASS_MASK).astype(np.uint8))
    assert read_pixel_classes(tmp_path) == {"a.png": to_class_names(TWO_CLASS_MASK, "1", "2")}
    save_image(tmp_path / "b.png", PIXELS)
    save_image(tmp_path / "b_mask.png", MASK * 255)
    assert read_pixel_classes(tmp_path)["b.png"] == to_class_names(MASK, "255")


def test_scattered_gray_values_do_not_create_classes(tmp_path):
    faint_mask = EMPTY_MASK.copy()
    faint_mask[3, 2:12:2] = 5, 41, 176, 22, 1
    for name, mask in (("a", MASK * 255), ("b", faint_mask)):
        save_image(tmp_path / f"{name}.png", PIXELS)
        save_image(tmp_path / f"{name}_mask.png", mask)
    assert read_pixel_classes(tmp_path) == {
        "a.png": to_class_names(MASK, "defect"),
        "b.png": to_class_names(faint_mask // 128, "defect"),
    }


def test_missing_and_empty_masks_are_reported(tmp_path):
    for name in ("crack/a", "crack/empty", "crack/missing", "Good/b"):
        save_image(tmp_path / f"images/{name}.png", PIXELS)
    save_image(tmp_path / "masks/crack/a.png", MASK)
    save_image(tmp_path / "masks/crack/empty.png", EMPTY_MASK)
    assert read_pixel_classes(tmp_path) == {"a.png": to_class_names(MASK, "crack"), "b.png": None}
    info = waferlens.info(tmp_path)
    assert "missing.png" in info["unlabelled"][0]
    assert "empty.png is filed as crack" in info["unclear"][0]


def test_all_invalid_masks_are_reported(tmp_path):
    for name in "ab":
        save_image(tmp_path / f"images/{name}.png", PIXELS)
    save_image(tmp_path / "masks/a.png", MASK.T)
    write_text_file(tmp_path / "masks/b.png", "no image")
    with pytest.raises(UsageError, match=r"(?s)a.png: is 20 x 30 pixels.*b.png: .*not a PNG"):
        read_pixel_classes(tmp_path)


def format_coco(segmentation):
    entry = {"image_id": 1, "category_id": 1, "bbox": [6, 4, 10, 8], "segmentation": segmentation}
    image = {"id": 1, "file_name": "a.png", "width": 30, "height": 20}
    return json.dumps({"images": [image], "categories": [{"id": 1, "name": "pit"}], "annotations": [entry]})


def format_labelme(shape_type, points):
    return json.dumps(
        {"imagePath": "..\\a.png", "shapes": [{"label": "pit", "shape_type": shape_type, "points": points}]}
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("all.json", format_coco([np.ravel(CORNERS).tolist()])),
        ("all.json", format_coco({"size": [20, 30], "counts": [124, *[8, 12] * 9, 8, 288]})),
        ("a.json", format_labelme("polygon", CORNERS)),
        ("a.json", format_labelme("rectangle", [[16, 12], [6, 4]])),
        ("a.txt", "0 " + " ".join(map(str, (np.array(CORNERS) / (30, 20)).ravel()))),
    ],
)
def test_polygons_and_run_lengths_give_equal_masks(tmp_path, name, text):
    save_image(tmp_path / "a.png", PIXELS)
    write_text_file(tmp_path / name, text)
    write_text_file(tmp_path / "classes.txt", "pit")
    assert read_pixel_classes(tmp_path) == {"a.png": to_class_names(MASK, "pit")}


@given(st.integers(0, 10**6), st.sampled_from([0.02, 0.5, 0.99]))
def test_compressed_run_lengths_match_pycocotools(tmp_path_factory, seed, foreground_fraction):
    directory = tmp_path_factory.mktemp("rle")
    mask = (np.random.default_rng(seed).random((20, 30)) < foreground_fraction).astype(np.uint8)
    save_image(directory / "a.png", PIXELS)
    counts = coco_masks.encode(np.asfortranarray(mask))["counts"].decode()
    coco_file = write_text_file(directory / "all.json", format_coco({"size": [20, 30], "counts": counts}))
    assert read_pixel_classes(coco_file) == {"a.png": to_class_names(mask, "pit")}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "0 0.5 0.5 0.2 0.2", "a.txt:1: the label is a box, but segmentation needs a polygon or a mask"),
        ("all.json", format_coco([]), "is a box, but"),
        ("all.json", format_coco([[1, 2, 3, 4]]), "three corners"),
        ("all.json", format_coco({"size": [20, 30], "counts": [5, 10**12]}), "do not add up"),
        ("a.json", format_labelme("point", [[1, 2]]), "shape 1: a point"),
        ("notes.md", "", "No masks or polygons"),
    ],
)
def test_invalid_or_missing_outlines_are_rejected(tmp_path, name, text, message):
    save_image(tmp_path / "a.png", PIXELS)
    write_text_file(tmp_path / name, text)
    with pytest.raises(UsageError, match=message):
        read_pixel_classes(tmp_path)
