from pathlib import Path

import numpy as np
import pytest
import tifffile

import waferlens
from tests.builders.scenes import save_image, write_text_file
from waferlens import UsageError
from waferlens.datasets.class_layouts import read_class_dataset

PIXELS = np.arange(64, dtype=np.uint8).reshape(8, 8)


def read_samples(data, with_test=True):
    dataset = read_class_dataset(data, with_test)
    dataset.require_valid_labels()
    return sorted(
        (Path(sample.page.path).name, dataset.classes[sample.boxes.classes[0]], sample.split)
        for sample in dataset.samples
    )


@pytest.fixture
def data_directory(tmp_path):
    for name in ("a.png", "b.png"):
        save_image(tmp_path / "images" / name, PIXELS)
    return tmp_path


@pytest.mark.parametrize(
    "layout", ["{split}/{label}", "{label}/{split}", "export/images/{split}/{label}", "{split}/{label}/lot 1"]
)
def test_directories_determine_class_and_split(tmp_path, layout):
    expected = [("0.png", "good", "train"), ("1.png", "긁힘", "train"), ("2.png", "긁힘", "test")]
    for name, label, split in expected:
        save_image(tmp_path / layout.format(split=split, label=label) / name, PIXELS)
    save_image(tmp_path / "masks/train/good/0.png", PIXELS)
    write_text_file(tmp_path / "train/Thumbs.db", "")
    assert read_samples(tmp_path) == expected
    assert read_samples(tmp_path, with_test=False) == expected[:2]


def test_directory_case_is_ignored_and_image_without_class_is_unlabelled(tmp_path):
    for name in ("train/Pit/a.png", "val/pit/b.png", "train/ok/c.png", "train/stray.png"):
        save_image(tmp_path / name, PIXELS)
    info = waferlens.info(tmp_path)
    assert info["classes"] == ["ok", "Pit"]
    assert info["unlabelled"] == [str(tmp_path / "train/stray.png")]


@pytest.mark.parametrize(
    "text",
    [
        "file,class\nimages/a.png,pit\nimages/b.png,good\n",
        "\ufeffLot 42;;\r\n\r\nLabel;Notes;File Name\r\npit;x, y;images\\a.png\r\n;;\r\n good ;;B.PNG\r\n",
        'image\tdefect type\n"a"\t"pit"\nb\tgood',
        "a.png,pit\nb.png,good\na.png,PIT\n",
        "id,path,class_id,class\n1,C:\\old\\images\\a.png,7,pit\n2,C:\\old\\images\\b.png,0,good\n",
    ],
)
def test_class_table_accepts_common_dialects(data_directory, text):
    table = write_text_file(data_directory / "labels.csv", text)
    assert read_samples(table) == read_samples(data_directory) == [("a.png", "pit", None), ("b.png", "good", None)]


def test_invisible_characters_do_not_create_classes(tmp_path):
    names = ["thin\xa0film", "thin film\0", "\u200bThin  film"]
    rows = []
    for index, name in enumerate(names):
        image = save_image(tmp_path / f"{index}.png", np.zeros((8, 8), np.uint8))
        rows.append(f"{image.name},{name}")
    table = write_text_file(tmp_path / "t.csv", "\n".join(rows))
    assert read_class_dataset(table, True).classes == ["thin film"]


def test_class_table_selects_splits_and_pages(data_directory):
    tifffile.imwrite(data_directory / "stack.tif", np.stack([PIXELS, PIXELS.T]), photometric="minisblack")
    table = write_text_file(
        data_directory / "l.csv", "file,page,class,split\nstack.tif,0,pit,Train\nstack.tif,1,ok,test\na.png,,,\n"
    )
    assert read_samples(table) == [("stack.tif", "ok", "test"), ("stack.tif", "pit", "train")]
    assert read_class_dataset(table, True).unlabelled_images == [str(data_directory / "images/a.png")]


def test_all_invalid_rows_are_reported_with_line_numbers(data_directory):
    rows = ["file,class,split", "a.png,pit", "a.png,good", "c.png,pit", ",pit", "b.png,pit,tset", "b.png,a,train,c"]
    with pytest.raises(UsageError) as error:
        read_samples(write_text_file(data_directory / "labels.csv", "\n".join(rows)))
    for line_number in range(3, 8):
        assert f"labels.csv:{line_number}:" in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [("file,class,label\na.png,pit,ok\n", "mean the same"), ("file,split\na.png,train\n", "no columns named")],
)
def test_ambiguous_table_is_rejected(data_directory, text, message):
    with pytest.raises(UsageError, match=message):
        read_samples(write_text_file(data_directory / "labels.csv", text))
