"""Training of classifiers: architectures, settings, data layouts, resuming and warm starts."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import waferlens
from tests.builders.graphs import assert_runs_in_torch
from tests.builders.scenes import create_classified_scene, save_image, write_class_dataset, write_text_file
from waferlens import UsageError
from waferlens.nn import backbones
from waferlens.tasks.classify.settings import ARCHITECTURES


def read_weights(model):
    return (model.path / "weights.safetensors").read_bytes()


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_architecture_gives_a_class_a_heat_map_and_a_mask(classify_briefly, backbone, transformer, arch):
    backbone_directory = {"patches": transformer, "cnn": None}.get(arch, backbone)
    model = classify_briefly(arch=arch, backbone=backbone_directory, size=64, precision="int8")
    assert model.card.arch == arch
    assert model.classes == ["good", "pit", "spot"]
    assert_runs_in_torch(model, check_float16=False)
    for shape in ((96, 96), (61, 143), (5, 3), (400, 300)):
        result = model.inspect(np.random.default_rng(0).integers(0, 255, shape, np.uint8))
        heat_map = result.heat_map()
        assert result.probabilities[result.label] == max(result.probabilities.values())
        assert result.verdict != "pass"
        assert sum(result.probabilities.values()) == pytest.approx(1, abs=1e-3)
        assert heat_map.shape == result.mask_pixels().shape == shape
        assert 0 <= heat_map.min() <= heat_map.max() <= 1


def test_the_plain_network_learns_to_classify_and_localize_from_few_defects(classify_briefly, tmp_path):
    data_path = write_class_dataset(tmp_path / "data", {"": [*range(0, 24, 3), *range(2, 180, 3)]})
    model = classify_briefly(data=data_path, arch="cnn", backbone=None, size=48, epochs=12)
    for seed in (300, 303, 306, 302, 305):
        pixels, class_name, position = create_classified_scene(seed)
        result = model.inspect(pixels)
        assert result.label == class_name
        if class_name != "good":
            assert np.hypot(*np.subtract(result.defects[0].peak, position)) < 16


def test_transfer_freezes_early_layers_and_fine_tunes_later_layers(classify_briefly, backbone):
    model = classify_briefly(arch=backbone, backbone=None, epochs=3, size=64)
    pretrained_weights = load_file(f"{backbone}/model.safetensors")
    trained_weights = load_file(model.path / "weights.safetensors")

    def is_unchanged(name):
        return np.allclose(pretrained_weights[name], trained_weights[f"classifier.encoder.network.{name}"], atol=1e-7)

    assert model.card.arch == "transfer"
    assert is_unchanged("layer1.0.conv1.weight")
    assert is_unchanged("layer1.0.bn1.running_mean")
    is_from_head_stage = model.card.training.kept_step <= 0.4 * model.card.training.steps
    assert not is_unchanged("layer4.0.conv2.weight") or is_from_head_stage


def test_failed_backbone_download_raises_usage_error(classify_briefly, monkeypatch):
    def raise_network_error(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr(backbones, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(backbones, "get_hf_file_metadata", raise_network_error)
    for arch, checkpoint in (("resnet50v2", "resnetv2_50.a1h_in1k"), ("efficientnet_b0.ra_in1k", "efficientnet_b0")):
        with pytest.raises(UsageError, match=f"{checkpoint}.* could not be downloaded"):
            classify_briefly(arch=arch, backbone=None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"arch": "pathes", "backbone": None}, "Did you mean 'patches'"),
        ({"arch": "cnn"}, "takes no backbone"),
        ({"clean": "god"}, "Did you mean 'good'"),
        ({"clean": ["good", "pit", "spot"]}, "All classes"),
        ({"error_rate": 5}, "error_rate"),
        ({"scale": 2}, "scale"),
    ],
)
def test_invalid_settings_are_rejected(classify_briefly, settings, message):
    with pytest.raises(UsageError, match=message):
        classify_briefly(**settings)


def test_settings_change_the_model(classify_briefly):
    baseline = classify_briefly()
    assert read_weights(classify_briefly("repeated")) == read_weights(baseline)
    overrides = [{"seed": 1}, {"augment": {"rotation": 30}}, {"augment": {"shift": 0.2}}, {"batch_size": 8}]
    for index, settings in enumerate(overrides):
        assert read_weights(classify_briefly(str(index), **settings)) != read_weights(baseline)

    assert baseline.card.preprocessing.fit.side == 32
    assert baseline.card.network.members == 5
    assert baseline.thresholds.clean == ["good"]
    changed = classify_briefly("changed", size=64, clean="PIT", validation_share=0.5, error_rate=0.3, escape_rate=0.2)
    assert changed.card.preprocessing.fit.side == 64
    assert changed.card.network.members == 2
    assert changed.thresholds.clean == ["pit"]
    assert (changed.thresholds.error_rate, changed.thresholds.escape_rate) == (0.3, 0.2)
    assert classify_briefly("high_unknown_rate", unknown_rate=0.5).thresholds.unknown < baseline.thresholds.unknown


def test_error_rate_is_an_estimate_with_few_images(classify_briefly, classifier):
    card = classify_briefly().card
    assert card.thresholds.error_rate_is_estimate
    assert "5% is an estimate" in " ".join(card.notes)
    assert not classifier.thresholds.error_rate_is_estimate


def test_no_image_passes_without_a_clean_class(classify_briefly):
    model = classify_briefly(clean=[], epochs=5)
    assert "no image can pass" in " ".join(model.card.notes)
    assert "pass" not in {model.inspect(create_classified_scene(seed)[0]).verdict for seed in range(2, 30, 3)}


def test_class_table_trains_the_same_weights_as_class_directories(classify_briefly, tiny_classes, tmp_path):
    rows = [f"{path};{path.parent.name}" for path in tiny_classes.rglob("*.png")]
    table_path = write_text_file(tmp_path / "labels.csv", "\r\n".join(["Lot 42", "File;Class", *rows]))
    assert read_weights(classify_briefly("table", table_path)) == read_weights(classify_briefly())


def test_training_ignores_the_test_split_and_keeps_a_predefined_validation_split(classify_briefly, tmp_path):
    data_path = write_class_dataset(tmp_path / "data", {"train": range(12), "val": range(12, 18)})
    write_text_file(data_path / "test/other/broken.png", "no image")
    card = classify_briefly(data=data_path).card
    assert (card.trained_on.training_images, card.trained_on.validation_images) == (12, 6)
    assert "other" not in card.classes
    assert not card.trained_on.failed_inputs


def test_single_class_or_single_image_per_class_is_rejected(classify_briefly, tmp_path):
    with pytest.raises(UsageError, match="only one class, spot"):
        classify_briefly(data=write_class_dataset(tmp_path / "one_class", {"": [0, 3, 6]}))
    with pytest.raises(UsageError, match="Too few images"):
        classify_briefly(data=write_class_dataset(tmp_path / "two_images", {"": [0, 1]}), arch="cnn", backbone=None)


def test_classes_that_differ_only_in_color_are_distinguished(classify_briefly, tmp_path):
    class_names = ["파랑", "빨강"]
    tints = [(1, 0.8, 0.5), (0.5, 0.8, 1)]  # BGR

    def create_tinted_scene(seed):
        gray_pixels = create_classified_scene(3 * seed + 2)[0]
        pixels = (gray_pixels[..., None] * tints[seed % 2]).astype(np.uint8)
        return pixels, class_names[seed % 2], None

    data_path = write_class_dataset(tmp_path / "data", {"": range(16)}, create_tinted_scene)
    model = classify_briefly(data=data_path, epochs=4)
    rgb_images = [create_tinted_scene(seed)[0][..., ::-1] for seed in (20, 21)]
    assert [model.inspect(image).label for image in rgb_images] == class_names


def test_an_interrupted_run_resumes_to_the_same_weights(classify_briefly, killed_at):
    for arch in ("fast", "transfer"):
        settings = {"epochs": 4, "arch": arch}
        uninterrupted_model = classify_briefly(f"uninterrupted {arch}", **settings)
        with killed_at(65):
            classify_briefly(arch, **settings)
        resumed_model = classify_briefly(arch, resume=True, **settings)
        assert read_weights(resumed_model) == read_weights(uninterrupted_model)


def test_warm_start_keeps_class_weights_when_class_indices_change(classify_briefly, classifier, tmp_path):
    data_path = write_class_dataset(tmp_path / "data", {"": [seed for seed in range(500, 530) if seed % 3 != 1]})
    model = classify_briefly(
        data=data_path, from_model=classifier, arch=None, backbone=None, size=None, learning_rate=1e-6
    )
    assert model.classes == ["good", "spot"]
    assert model.card.metrics["accuracy"] == 1


def test_parent_training_images_are_not_used_for_validation(classify_briefly):
    parent_model = classify_briefly("parent")
    with pytest.raises(UsageError, match="starting model was not trained on"):
        classify_briefly(from_model=parent_model, backbone=None)


def test_conflicting_and_wrong_labels_are_reported(classify_briefly, class_data, tmp_path):
    data_path = shutil.copytree(class_data / "train", tmp_path / "data")
    (data_path / "spot/3.png").rename(data_path / "pit/3.png")
    save_image(data_path / "good/copy.png", create_classified_scene(6)[0])
    model = classify_briefly(data=data_path, size=96, epochs=10)
    assert "Labelled with more than one class" in " ".join(model.card.notes)
    metrics = waferlens.evaluate(model, data_path)
    likely_label_errors = {(case["image"], case["guess"]) for case in metrics["likely_wrong_labels"]}
    assert metrics["split"] == "out of fold"
    assert (str(data_path / "pit/3.png"), "spot") in likely_label_errors
    json.dumps(metrics, allow_nan=False)


def test_clean_name_variant_is_recognized_below_lot_directories(classify_briefly, tmp_path):
    for seed in range(12):
        pixels, class_name, _ = create_classified_scene(seed)
        class_directory = tmp_path / "data" / f"lot_{seed % 2}" / class_name.replace("good", "No Defect")
        save_image(class_directory / f"{seed}.png", pixels)
    model = classify_briefly(data=tmp_path / "data")
    assert model.classes == ["No Defect", "pit", "spot"]
    assert model.card.thresholds.clean == ["No Defect"]
