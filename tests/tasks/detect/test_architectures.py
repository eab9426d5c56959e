"""Training of each detector architecture, and the settings that each accepts."""

import pytest
import torch

import waferlens
from tests.builders.graphs import assert_runs_in_torch
from tests.builders.scenes import write_yolo_dataset
from waferlens import UsageError
from waferlens.nn.backbones import create_backbone_network
from waferlens.nn.pruning import prune_stage_channels
from waferlens.tasks.detect import trainer
from waferlens.tasks.detect.networks import heatmap
from waferlens.tasks.detect.settings import ARCHITECTURES


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


@pytest.mark.parametrize(
    "arch",
    [pytest.param(name, marks=pytest.mark.slow if name in ("yolov7", "yolov7-x") else ()) for name in ARCHITECTURES],
)
def test_architecture_trains_exports_and_warm_starts(train_briefly, backbone, arch, monkeypatch):
    monkeypatch.setattr(trainer, "_MIN_CROPS_PER_EPOCH", 8)
    settings = {
        "arch": arch,
        "backbone": backbone if ARCHITECTURES[arch].default_backbone else None,
        "batch_size": 4,
        "scale": 0.3,
    }
    if arch == "yolov7-tiny":
        settings["frozen_layers"] = 9
    model = train_briefly(**settings)
    assert_runs_in_torch(model, check_float16=False)
    fine_tuned = train_briefly("fine_tuned", from_model=model, learning_rate=1e-9, **settings | {"backbone": None})
    assert fine_tuned.card.network == model.card.network
    assert fine_tuned.card.arch == arch


def test_many_labels_select_slim_backbone_and_warm_start_keeps_it(train_briefly, monkeypatch):
    monkeypatch.setattr(trainer, "_MIN_CROPS_PER_EPOCH", 8)
    monkeypatch.setattr(heatmap, "_MIN_BOXES_FOR_SLIM", 5)
    assert not train_briefly("explicit", slim=False).card.network.slim
    model = train_briefly()
    assert model.card.network.slim
    monkeypatch.setattr(heatmap, "_MIN_BOXES_FOR_SLIM", 5000)
    assert train_briefly("fine_tuned", from_model=model, backbone=None).card.network.slim


def test_pruning_removes_unused_channels():
    network, _ = create_backbone_network("resnet18", 1, [4, 8], None)
    for name, weight in network.eval().named_parameters():
        if weight.dim() == 4 and name != "conv1.weight":
            weight.data[:, ::2] = 0
        elif name.endswith("bn2.weight"):
            weight.data[:] = 1
    image = torch.randn(1, 1, 32, 32)
    original_features = network(image)[-1]
    original_parameter_count = count_parameters(network)
    prune_stage_channels(network, 0.5)
    assert torch.allclose(network(image)[-1], original_features[:, 1::2], atol=1e-5)
    assert count_parameters(network) < 0.52 * original_parameter_count


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["yolov7-tiny", "yolov7", "yolov7-x", "retinanet"])
def test_architecture_overfits_small_dataset(tmp_path, backbone, arch):
    data = write_yolo_dataset(tmp_path / "data", dict.fromkeys(("train", "val", "test"), (1, 2, 3, 7)))
    no_augmentation = dict.fromkeys(("flip_horizontal", "flip_vertical", "transpose", "zoom", "brightness", "noise"), 0)
    model = waferlens.train(
        "detect",
        data,
        tmp_path / "model",
        arch=arch,
        backbone=backbone if ARCHITECTURES[arch].default_backbone else None,
        augment=no_augmentation,
        scale=0.66,
        precision="f32",
        learning_rate=0.004,
        epochs=2,
        batch_size=8,
        patience=12,
    )
    assert waferlens.evaluate(model, data)["mAP50"] > 0.9


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"anchors": 9}, "heatmap takes no anchors"),
        ({"arch": "yolov7"}, "takes no backbone"),
        ({"arch": "yolo7"}, "yolov7"),
    ],
)
def test_settings_of_other_architectures_are_rejected(train_briefly, settings, message):
    with pytest.raises(UsageError, match=message):
        train_briefly(**settings)
