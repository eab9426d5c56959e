"""End-to-end training of the default detector."""

import json

import cv2
import numpy as np
import pytest

import waferlens
from tests.builders.scenes import create_background, create_detection_scene, save_image, write_yolo_dataset
from waferlens import UsageError
from waferlens.core.boxes import Boxes, compute_iou
from waferlens.formats.storage import lock_directory
from waferlens.training.state import TrainState


def read_weights(model):
    return (model.model_directory.path / "weights.safetensors").read_bytes()


def test_model_is_accurate_and_its_directory_is_complete(model, data):
    metrics = waferlens.evaluate(model, data)
    assert (metrics["split"], metrics["images"]) == ("test", 16)
    assert metrics["mAP50"] > 0.95
    directory = model.model_directory.path
    file_names = {path.name for path in directory.iterdir()} - {"network.int8.onnx"}
    assert file_names == {"model.json", "weights.safetensors", "network.onnx", "seen.json", "gate.safetensors"}
    assert json.loads((directory / "model.json").read_text())["format_version"] == 6


def test_interrupted_training_resumes_to_identical_weights(train_briefly, killed_at, monkeypatch, tmp_path):
    uninterrupted = train_briefly("uninterrupted", epochs=4)
    with killed_at(35):
        train_briefly(epochs=4)
    with pytest.raises(UsageError, match="unfinished"):
        waferlens.load(tmp_path / "model")
    with pytest.raises(UsageError, match="--resume"):
        train_briefly(epochs=4)
    with pytest.raises(UsageError, match="other seed"):
        train_briefly(epochs=4, seed=1, resume=True)

    steps = []
    run_training_step = TrainState.run_training_step

    def record_step(self, batch, step, learning_rate_factor):
        steps.append(step)
        return run_training_step(self, batch, step, learning_rate_factor)

    monkeypatch.setattr(TrainState, "run_training_step", record_step)
    resumed = train_briefly(epochs=4, resume=True)
    assert read_weights(resumed) == read_weights(uninterrupted)
    assert steps[0] >= 20


def test_training_is_deterministic_and_depends_on_settings(train_briefly):
    baseline = train_briefly()
    assert read_weights(train_briefly("repeated")) == read_weights(baseline)
    for name, value in {"seed": 1, "learning_rate": 0.002, "augment": {"noise": 0.5}}.items():
        assert read_weights(train_briefly(name, **{name: value})) != read_weights(baseline)
    card = baseline.card
    changed_card = train_briefly("changed", batch_size=64, validation_share=0.5, scale=0.25).card
    assert (card.training.steps, card.preprocessing.scale, card.precisions) == (22, 0.33, ["f32"])
    assert (changed_card.training.steps, changed_card.preprocessing.scale) == (8, 0.25)
    assert changed_card.trained_on.validation_images > card.trained_on.validation_images


def test_review_settings_change_review_threshold(train_briefly, model, data):
    settings = {"data": data, "backbone": None, "from_model": model, "scale": 0.5}
    high_capture = train_briefly("high_capture", capture_rate=1, max_clean_review=1, **settings)
    low_capture = train_briefly("low_capture", capture_rate=0.05, max_clean_review=0, **settings)
    assert high_capture.card.thresholds.review < low_capture.card.thresholds.review


def test_replacing_model_requires_overwrite_and_keeps_other_files(train_briefly, tmp_path):
    original_weights = read_weights(train_briefly())
    (tmp_path / "model/notes.txt").write_text("user notes")
    with pytest.raises(UsageError, match="--overwrite"):
        train_briefly(seed=1)
    with lock_directory(tmp_path / "model"), pytest.raises(UsageError, match="Another WaferLens command"):
        train_briefly(overwrite=True)
    assert read_weights(train_briefly(resume=True)) == original_weights
    assert read_weights(train_briefly(seed=1, overwrite=True)) != original_weights
    assert (tmp_path / "model/notes.txt").read_text() == "user notes"


def test_warm_start_maps_class_weights_by_name(train_briefly, model, tmp_path):
    def create_scene_with_swapped_classes(seed):
        pixels, boxes = create_detection_scene(seed)
        return pixels, Boxes.from_labels(boxes.corners, 1 - boxes.classes)

    splits = {"": range(300, 320)}
    data = write_yolo_dataset(tmp_path / "data", splits, create_scene_with_swapped_classes, ["Pit", "spot"])
    fine_tuned = train_briefly(
        data=data, from_model=model, backbone=None, scale=None, batch_size=64, learning_rate=1e-4
    )
    assert fine_tuned.classes == ["Pit", "spot"]
    assert fine_tuned.card.metrics["mAP50"] > 0.9


def test_validation_on_parent_training_images_adds_note(train_briefly, model):
    notes = train_briefly(from_model=model, backbone=None).card.notes
    assert "starting model learned from" in " ".join(notes)


def test_low_capture_rate_adds_note(train_briefly, model):
    assert "Label more images" in " ".join(train_briefly(learning_rate=1e-6).card.notes)
    assert "Label more images" not in " ".join(model.card.notes)


def test_evaluation_without_test_split_excludes_training_images(train_briefly, tiny_data):
    model = train_briefly()
    metrics = waferlens.evaluate(model, tiny_data)
    assert metrics["images"] == model.card.trained_on.validation_images < 12
    assert "chose the model's thresholds" in metrics["notes"][0]


@pytest.mark.parametrize(("tint", "expected_channels"), [((1, 1, 1), 1), ((0.5, 1, 0.8), 3)])
def test_model_has_three_channels_only_for_color_images(train_briefly, tmp_path, tint, expected_channels):
    def create_tinted_scene(seed):
        pixels, boxes = create_detection_scene(seed)
        return (pixels[..., None] * tint).astype(np.uint8), boxes

    model = train_briefly(data=write_yolo_dataset(tmp_path / "data", {"": range(8)}, create_tinted_scene))
    assert model.card.preprocessing.channels == expected_channels
    assert model.inspect(create_detection_scene(0)[0]).verdict != "error"


def test_exceeding_memory_limit_adds_note(train_briefly, data, monkeypatch):
    monkeypatch.setattr("waferlens.training.data.MAX_TRAINING_DATA_BYTES", 20 * 32 * 32)
    card = train_briefly(data=data).card
    assert "59 of 80 images did not fit" in card.notes[0]
    assert all(card.trained_on.defects.values())


def test_long_scratches_are_detected_as_single_boxes(train_briefly, tmp_path):
    def create_scratch_scene(seed, width=160):
        rng = np.random.default_rng(seed)
        pixels = create_background(rng, width, 64)
        y = int(rng.integers(12, 52))
        left = int(rng.integers(4, 40))
        right = width - int(rng.integers(4, 40))
        cv2.line(pixels, (left, y), (right, y), 240, 3)
        return pixels.astype(np.uint8), Boxes.from_labels([left - 3, y - 6, right + 3, y + 6], [0])

    data = write_yolo_dataset(tmp_path / "data", {"": range(30)}, create_scratch_scene, ["scratch"])
    model = train_briefly(data=data, epochs=8, scale=None)
    pixels, labels = create_scratch_scene(99, width=2500)
    (defect,) = model.inspect(save_image(tmp_path / "long.png", pixels)).defects
    assert compute_iou(np.array(defect.box), labels.corners[0]) > 0.6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"arch": "heatmp"}, "Did you mean 'heatmap'"),
        ({"backbone": "resnet18.a1_in1"}, "Did you mean"),
        ({"backbone": "."}, "config.json"),
    ],
)
def test_unknown_architecture_or_backbone_is_rejected(train_briefly, settings, message):
    with pytest.raises(UsageError, match=message):
        train_briefly(**settings)


def test_label_reading_respects_time_budget(train_briefly):
    with pytest.raises(UsageError, match="Increase --minutes"):
        train_briefly(epochs=None, minutes=1e-6)


def test_single_labelled_image_is_rejected(train_briefly, tmp_path):
    with pytest.raises(UsageError, match="at least two"):
        train_briefly(data=write_yolo_dataset(tmp_path / "data", {"": [0, 1, 4, 8]}))


def test_training_further_keeps_the_held_out_defects_of_the_starting_model(train_briefly, model, tmp_path):
    # The images of the starting model without its splits, and some new ones.
    data = write_yolo_dataset(tmp_path / "all", {"": [*range(48), *range(100, 132), *range(300, 312)]})
    card = train_briefly(data=data, from_model=model, backbone=None, seed=1).card
    assert card.pass_rule.held_out_defects >= 0.8 * model.card.pass_rule.held_out_defects
    assert "starting model learned from" not in " ".join(card.notes)
