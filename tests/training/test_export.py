"""ONNX export, int8 quantization and the choice of the deployed precision."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

from waferlens.inference.engine import CpuEngine
from waferlens.inference.network_configs import HeatmapConfig
from waferlens.inference.onnx_layers import is_quantizable_layer
from waferlens.nn.encoders import create_encoder
from waferlens.tasks.detect.networks.heatmap import HeatmapDetector
from waferlens.training import export
from waferlens.training.quantize import quantize_graph
from waferlens.training.task import ExportSpec, ValidationResult


@pytest.mark.parametrize(
    ("architecture", "stages", "channels"), [("resnet18", 2, 1), ("resnet10t", 3, 3), ("mobilenetv3_large_100", 3, 1)]
)
def test_exported_graphs_match_the_network_at_another_input_size(architecture, stages, channels):
    torch.manual_seed(0)
    network = HeatmapDetector(HeatmapConfig(backbone=architecture, stages=stages, levels=2), channels, 3)
    batch = np.random.default_rng(0).normal(size=(8, channels, 64, 96)).astype(np.float32)
    with torch.no_grad():
        for _ in range(30):  # lets the batch norm statistics converge
            network(torch.from_numpy(batch))
        expected = network.eval()(torch.from_numpy(batch[:1]))[0].numpy()
    graph = export.convert_to_onnx(ExportSpec(network, {"output": True}, batch[:1, :, :32, :32], batch[0]))
    np.testing.assert_allclose(CpuEngine(graph, "f32", 1)(batch[0])[0], expected, atol=2e-3)

    int8_output = CpuEngine(quantize_graph(graph, batch), "int8", 1)(batch[0])[0]
    int8_error = np.abs(int8_output - expected).mean()
    mean_deviation = np.abs(expected - expected.mean(axis=(1, 2), keepdims=True)).mean()
    assert 0 < int8_error < 0.3 * mean_deviation


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"score": 0.895}, True),
        ({"score": 0.85}, False),
        ({"comparable_verdicts": ["review", "defect"] * 10}, True),
        ({"comparable_verdicts": ["pass"] * 20}, False),
    ],
)
def test_precision_tolerance_checks_score_and_verdicts(changes, expected):
    reference = ValidationResult(0.9, {}, None, [], [], None, ["pass", "defect"] * 10)
    assert export.is_within_tolerance(replace(reference, **changes), reference, 0.01) == expected


def test_int8_graph_outside_tolerance_is_not_deployed(train_briefly, monkeypatch):
    monkeypatch.setattr(export, "is_precision_native", lambda precision: precision == "int8")
    monkeypatch.setattr(export, "is_within_tolerance", lambda *_: False)
    model = train_briefly(precision="int8")
    assert model.card.precisions == ["f32"]
    assert not (model.path / "network.int8.onnx").exists()
    assert any("int8 changed the validation results" in note for note in model.card.notes)


def test_every_linear_layer_of_a_transformer_is_quantizable():
    """`is_quantizable_layer` relies on node names that only the TorchScript exporter keeps."""
    encoder = create_encoder("test_vit", 1, None, use_intermediate_layers=False).eval()
    tile = np.zeros((1, 32, 32), np.float32)
    graph = onnx.load_from_string(export.convert_to_onnx(ExportSpec(encoder, {"features": True}, [tile], tile))).graph
    initializer_names = {tensor.name for tensor in graph.initializer}
    expected_count = sum(isinstance(module, torch.nn.Linear | torch.nn.Conv2d) for module in encoder.modules())
    assert expected_count > 20
    assert sum(is_quantizable_layer(node, initializer_names) for node in graph.node) == expected_count
