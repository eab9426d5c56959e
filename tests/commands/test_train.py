"""Training of each task on untidy data sets and with wrong arguments."""

import numpy as np
import pytest
import tifffile

import waferlens
from tests.builders.scenes import (
    append_data_bar,
    create_classified_scene,
    create_detection_scene,
    create_masked_scene,
    save_image,
    write_text_file,
)
from waferlens import UsageError
from waferlens.formats.yolo import format_yolo_labels
from waferlens.nn import backbones

CLASS_NAMES = {"spot": "이물", "pit": "划痕 2", "good": "good"}
FAST_SETTINGS_BY_TASK = {
    "detect": {"scale": 0.25},
    "classify": {"arch": "fast", "size": 32},
    "segment": {"scale": 0.5, "batch_size": 32},
    "anomaly": {"scale": 0.5, "memory_size": 64},
}
parametrize_task = pytest.mark.parametrize("task", FAST_SETTINGS_BY_TASK)


def write_untidy_dataset(root, data_bar_text):
    """Write class directories, boxes and masks for wide 12-bit images with a data bar, among junk files."""
    for seed in range(15):
        _, class_name, (x, y) = create_classified_scene(seed)
        defects = [] if class_name == "good" else [(x + 200, y, seed % 3)]
        name = f"{CLASS_NAMES[class_name]}/웨이퍼 {seed // 3}"
        pixels, mask = create_masked_scene(seed, 320, 128, defects)
        _, boxes = create_detection_scene(seed, 320, 128, defects)
        image_path = root / f"images/{name}.TIF"
        image_path.parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(image_path, append_data_bar(pixels, text=data_bar_text) * np.uint16(16))
        save_image(root / f"masks/{name}.png", np.pad(mask, ((0, 40), (0, 0))))
        write_text_file(root / f"labels/{name}.txt", format_yolo_labels(boxes, 320, 168))
    for junk_file in ("Thumbs.db", "._웨이퍼 0.TIF"):
        write_text_file(root / "images/good" / junk_file, "x")
    truncated_path = root / "images/good/웨이퍼 4.TIF"
    truncated_path.write_bytes(truncated_path.read_bytes()[:9000])
    write_text_file(root / "classes.txt", f"\ufeff{CLASS_NAMES['spot']}\r\n{CLASS_NAMES['pit']}\r\n\r\n")
    return root


def train_model(task, root, **overrides):
    data_path = root / "images" if task == "classify" else root
    settings = {"epochs": 1, "precision": "f32", "progress": False} | FAST_SETTINGS_BY_TASK[task] | overrides
    return waferlens.train(task, data_path, root.with_suffix(".model"), **settings)


def read_modification_times(root):
    return {path: path.stat().st_mtime_ns for path in [root, *root.rglob("*")]}


@parametrize_task
def test_untidy_data_is_not_modified_and_its_data_bar_does_not_affect_the_weights(task, backbone, tmp_path):
    root = write_untidy_dataset(tmp_path / "a", "WD 4.2 mm  Mag 50 K")
    other_root = write_untidy_dataset(tmp_path / "b", "Signal A = SE2  EHT 3 kV")
    modification_times = read_modification_times(root)

    model = train_model(task, root, backbone=backbone, device="cpu")
    (failure,) = model.card.trained_on.failed_inputs
    assert "웨이퍼 4.TIF" in failure
    assert read_modification_times(root) == modification_times
    if task != "anomaly":
        assert set(model.classes) - {"good"} == {CLASS_NAMES["spot"], CLASS_NAMES["pit"]}

    other_model = train_model(task, other_root, backbone=backbone, device="cpu")
    assert other_model.card.checksums["weights.safetensors"] == model.card.checksums["weights.safetensors"]


@parametrize_task
def test_offline_error_explains_how_to_provide_the_backbone(task, tmp_path, monkeypatch):
    def raise_network_error(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr(backbones, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(backbones, "get_hf_file_metadata", raise_network_error)
    with pytest.raises(UsageError, match="--backbone DIRECTORY"):
        train_model(task, write_untidy_dataset(tmp_path / "a", "WD 4.2 mm"))


@parametrize_task
def test_misspelled_setting_gets_a_suggestion(task, tmp_path):
    with pytest.raises(UsageError, match="Did you mean 'validation_share'"):
        train_model(task, tmp_path / "a", validation_shar=0.3)
