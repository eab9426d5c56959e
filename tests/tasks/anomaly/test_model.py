"""Training, inspecting with and evaluating anomaly models."""

import subprocess
import sys

import cv2
import numpy as np
import pytest
from safetensors.numpy import load_file

import waferlens
from tests.builders.graphs import assert_runs_in_torch
from tests.builders.scenes import create_die_image, create_striped_scene, read_results, save_image
from waferlens import UsageError
from waferlens.core.reasons import ReasonCode
from waferlens.inference.engine import CpuEngine
from waferlens.nn.backbones import find_backbone
from waferlens.nn.encoders import create_encoder
from waferlens.training.export import convert_to_onnx
from waferlens.training.quantize import quantize_graph
from waferlens.training.task import ExportSpec


def create_good_image(seed):
    return create_striped_scene(seed)[0]


def create_defective_image(seed):
    return create_striped_scene(seed, spot_center=(20 + seed % 50, 40))[0]


def create_good_die(seed):
    return create_die_image(seed)[0]


def create_defective_die(seed):
    return create_die_image(seed, defects=[(seed, 30, seed % 2)])[0]


def write_images(directory, seeds, create_image):
    for seed in seeds:
        save_image(directory / f"{seed}.png", create_image(seed))
    return directory


def test_model_trained_on_good_images_finds_defects(screen, good_data, tmp_path):
    assert screen.card.metrics["escapes"]["of"] == 1
    assert 16 <= screen.card.metrics["images"] < 30
    metrics = waferlens.evaluate(screen, good_data, tmp_path)
    assert metrics["by_image"]["AUROC"] == 1
    assert metrics["by_pixel"]["AUROC"] > 0.8
    assert metrics["escapes"]["count"] == 0
    assert metrics["overkill"]["count"] <= 1
    assert metrics["defects_found"]["count"] > 1
    assert (tmp_path / "scores.png").exists()
    assert "image AUROC" in (tmp_path / "evaluation.html").read_text()


def test_inspect_writes_scores_heat_maps_and_measurements_without_importing_torch(screen, tmp_path):
    save_image(tmp_path / "in/a.png", create_striped_scene(1, 704, 131, (530, 40))[0])
    save_image(tmp_path / "in/b.png", np.zeros((96, 96), np.uint8))
    call = f"waferlens.inspect({str(screen.path)!r}, 'in', 'run', heat_maps=True)"
    script = f"import sys, waferlens; {call}; exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    defective_result, blank_result = read_results(tmp_path / "run")
    assert defective_result["verdict"] == "defect"
    assert defective_result["label"] == "anomaly"
    assert defective_result["score"] > 0.5
    assert defective_result["defects"][0]["measurements"]["centroid"] == pytest.approx([530, 40], abs=10)
    assert blank_result["verdict"] != "pass"
    heat_map = cv2.imread(str(tmp_path / "run/heat_maps/a.png"), cv2.IMREAD_GRAYSCALE)
    assert heat_map.shape == (131, 704)
    assert heat_map[40, 530] > 128
    assert np.median(heat_map) < 128


@pytest.mark.parametrize("shape", [(1, 1), (3, 200), (45, 43)])
def test_mask_has_the_shape_of_the_input(screen, shape):
    result = screen.inspect(np.random.default_rng(0).integers(0, 255, shape, np.uint8))
    assert result.mask_pixels().shape == shape
    assert result.verdict != "pass"


def test_min_score_does_not_change_the_verdict(screen):
    for image in (create_good_image(900), create_defective_image(203)):
        expected = screen.inspect(image, min_score=None)
        actual = screen.inspect(image, min_score=0)
        assert actual.verdict == expected.verdict
        assert actual.score == expected.score
        assert actual.accepted_defects == expected.defects


def test_extended_memory_bank_passes_new_and_old_good_images(screen, tmp_path):
    new_data = write_images(tmp_path / "new", range(2), create_good_die)
    original_card = (screen.path / "model.json").read_bytes()
    extended = waferlens.train("anomaly", new_data, tmp_path / "extended", from_model=screen, progress=False)
    assert screen.inspect(create_good_die(5)).reason_code is ReasonCode.UNFAMILIAR_IMAGE
    assert extended.inspect(create_good_die(5)).verdict == "pass"
    original_score = screen.inspect(create_good_image(900)).score
    assert original_score < 0.5
    assert extended.inspect(create_good_image(900)).score - 1e-4 <= original_score
    assert extended.inspect(create_defective_image(203)).verdict == "defect"
    assert extended.thresholds == screen.thresholds
    assert extended.card.pass_rule.threshold == screen.card.pass_rule.threshold
    assert waferlens.info(extended.path)["escape_rate"].startswith("unknown")
    assert len(load_file(extended.path / "weights.safetensors")["memory"]) > screen.card.network.cells
    assert (screen.path / "model.json").read_bytes() == original_card


def test_transformer_backbone_trains_on_few_images_and_notes_the_unsupported_rate(transformer, tmp_path):
    data = write_images(tmp_path / "data", range(6), create_good_image)
    settings = {"memory_size": 16, "false_call_rate": 0.1, "precision": "f32", "progress": False}
    model = waferlens.train("anomaly", data, tmp_path / "model", backbone=transformer, **settings)
    assert model.card.network.cells == 16
    assert "needs 9 held-out good images, and there are 1" in model.card.notes[0]
    assert model.inspect(create_defective_image(203)).verdict == "defect"


def test_int8_preserves_transformer_features_with_an_outlier_channel(transformer):
    backbone = find_backbone(transformer)
    encoder = create_encoder(backbone.architecture, 1, backbone.weights_path, use_intermediate_layers=True).eval()
    for block in encoder.network.blocks:
        block.norm2.weight.data[0] *= 300
        block.mlp.fc1.weight.data[:, 0] /= 300
    tiles = [create_good_image(seed)[None] / np.float32(64) - 2 for seed in range(4)]
    graph = convert_to_onnx(ExportSpec(encoder, {"features": True}, tiles, None))
    quantized_graph = quantize_graph(graph, tiles[:3])
    expected = CpuEngine(graph, "f32", 1)(tiles[3])[0]
    actual = CpuEngine(quantized_graph, "f32", 1)(tiles[3])[0]
    assert len(quantized_graph) < len(graph) / 2
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


def test_autoencoder_flags_reconstruction_errors_and_supports_warm_start(tmp_path):
    data = tmp_path / "data"
    write_images(data / "train/good", range(40), create_good_die)
    write_images(data / "test/good", range(50, 54), create_good_die)
    write_images(data / "test/spot", range(60, 64), create_defective_die)
    settings = {"size": 32, "latent_size": 8, "batch_size": 4, "epochs": 2, "precision": "f32", "progress": False}
    model = waferlens.train("anomaly", data, tmp_path / "model", arch="autoencoder", **settings)
    assert waferlens.evaluate(model, data, tmp_path / "evaluation")["by_image"]["AUROC"] == 1
    result = model.inspect(create_die_image(0, defects=[(70, 20, 0)])[0])
    assert result.mask_pixels()[20, 70]
    assert result.evidence.reconstruction.shape == (1, 32, 32)
    weights = load_file(model.path / "weights.safetensors")
    assert weights["autoencoder.encoder.13.weight"].shape == (8, 1024)
    assert len(list(model.path.glob("previews/*.png"))) == len(model.card.training.history)

    settings |= {"epochs": 1, "batch_size": 64, "learning_rate": 1e-7}
    fine_tuned = waferlens.train("anomaly", data, tmp_path / "fine_tuned", from_model=model, **settings)
    assert fine_tuned.thresholds.threshold == pytest.approx(model.thresholds.threshold, rel=0.05)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"arch": "autoencodr"}, "Did you mean 'autoencoder'"),
        ({"latent_size": 8}, "takes no latent_size"),
        ({"arch": "autoencoder", "backbone": "resnet18"}, "takes no backbone"),
        ({"augment": {"zoom": 0.1}}, "takes no augment"),
    ],
)
def test_train_rejects_unsupported_settings(good_data, tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        waferlens.train("anomaly", good_data, tmp_path / "model", **settings)


def test_exported_graph_runs_in_the_torch_engine(screen):
    assert_runs_in_torch(screen, check_float16=False)


def test_defective_images_lower_the_pass_threshold_and_are_not_learned(backbone, tmp_path):
    def create_faint_defect(seed):
        pixels = create_good_image(seed).astype(float)
        x, y = np.random.default_rng(seed).integers(12, 80, 2)
        pixels[y : y + 4, x : x + 4] += 9
        return pixels.astype(np.uint8)

    settings = {"backbone": backbone, "scale": 1, "memory_size": 64, "precision": "f32", "progress": False}
    write_images(tmp_path / "data/good", range(40), create_good_image)
    uncalibrated = waferlens.train("anomaly", tmp_path / "data", tmp_path / "uncalibrated", **settings)
    write_images(tmp_path / "data/defect", range(100, 124), create_faint_defect)
    calibrated = waferlens.train("anomaly", tmp_path / "data", tmp_path / "calibrated", **settings)

    def count_escapes(model):
        return sum(result.verdict == "pass" for result in model.inspect_many(map(create_faint_defect, range(200, 240))))

    assert waferlens.info(uncalibrated.path)["escape_rate"].startswith("unknown")
    assert calibrated.card.trained_on.training_images == uncalibrated.card.trained_on.training_images
    assert calibrated.card.metrics["escapes"]["count"] == 0
    assert count_escapes(calibrated) <= 4 < 10 <= count_escapes(uncalibrated)
