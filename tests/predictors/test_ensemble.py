import json
import shutil

import cv2
import numpy as np
import pytest

import waferlens
from tests.builders.scenes import create_detection_scene, write_yolo_dataset
from waferlens import UsageError
from waferlens.inference.engine import CpuEngine


def test_ensemble_supports_the_model_interface(model, data, tmp_path):
    model_copy = shutil.copytree(model.path, tmp_path / "other")
    options = {"weights": [2, 1, 0], "flips": ["horizontal", "vertical"]}
    ensemble = waferlens.ensemble([model, model_copy, tmp_path / "unused"], data, tmp_path / "both", **options)
    shutil.rmtree(model_copy)
    assert ensemble.card.network.weights == [2, 1]
    assert ensemble.card.metrics["images"] == 32
    metrics = waferlens.evaluate(tmp_path / "both", data, tmp_path / "metrics")
    assert metrics["mAP50"] > 0.95
    assert not waferlens.info(tmp_path / "both")["problems"]
    image = create_detection_scene(0, 150, 101, [(30, 20, 1)])[0]
    (defect,) = ensemble.inspect(image).defects
    assert defect.label == "pit"
    assert ensemble.inspect(image, min_score=0).accepted_defects == [defect]
    assert defect.box == pytest.approx((23, 13, 38, 28), abs=2)
    assert ensemble.inspect(np.zeros((96, 96), np.uint8)).verdict == "review"

    single_member = waferlens.ensemble(model, data, tmp_path / "both", method="nms", overwrite=True)
    assert single_member.inspect(image).defects[0].box == model.inspect(image).defects[0].box
    assert not (tmp_path / "both/members/1/model.json").exists()
    for call, message in (
        (lambda: waferlens.ensemble(single_member, data, tmp_path / "x"), "give its members"),
        (lambda: waferlens.export(single_member, tmp_path / "x.onnx"), "ensemble.*members"),
        (lambda: waferlens.train("detect", data, tmp_path / "x", from_model=single_member), "cannot be trained"),
        (lambda: waferlens.ensemble(model, data, tmp_path / "x", weights=[1, 2]), "a weight"),
        (lambda: waferlens.ensemble(model, data, tmp_path / "both"), "--overwrite"),
        (
            lambda: waferlens.ensemble(model, write_yolo_dataset(tmp_path / "d", {"": range(9)}), tmp_path / "x"),
            "new to all",
        ),
    ):
        with pytest.raises(UsageError, match=message):
            call()


def test_exported_graph_is_usable_with_its_json_description(model, tmp_path):
    path = waferlens.export(model, tmp_path / "out/spots.onnx")
    description = json.loads(path.with_suffix(".json").read_text())
    scale = description["preprocessing"]["scale"]
    image = create_detection_scene(0, 128, 128, [(84, 36, 1)])[0]
    pixels = cv2.resize(image, None, fx=scale, fy=scale).astype(np.float32)
    low, high = np.percentile(pixels, (5, 95))
    intensity_range = max(high - low, min(np.ptp(pixels) / 2, high))
    network_input = np.float32((pixels - (low + high) / 2) * 2 / intensity_range)[None]
    engine = CpuEngine(path.read_bytes(), "f32", 1)
    (cells,) = engine(network_input)
    class_index, row, column = np.unravel_index(cells[:2].argmax(), cells[:2].shape)
    box = ((np.array([column, row] * 2) + 0.5) * 8 + cells[2:6, row, column] * (-1, -1, 1, 1)) / scale
    (defect,) = model.inspect(image).defects
    assert description["classes"][class_index] == defect.label
    assert box == pytest.approx(defect.box, abs=1.5)
    with pytest.raises(UsageError, match="--overwrite"):
        waferlens.export(model, path)


def test_preview_draws_a_contact_sheet(tiny_data, tmp_path):
    sheet = cv2.imread(str(waferlens.preview(tiny_data, tmp_path / "a.png", augment={"mosaic": 1})))
    assert sheet.shape[0] > sheet.shape[1] > 1000
    assert sheet.std() > 30
