"""The GPU backend, run on the CPU, on PyTorch's meta device, and on a GPU if one is available."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.builders.graphs import assert_runs_in_torch
from tests.builders.scenes import create_detection_scene
from waferlens import UsageError
from waferlens.inference.cuda.engine import CudaEngine
from waferlens.inference.cuda.graph import TorchGraph
from waferlens.inference.engine import CpuEngine

MODEL_FIXTURES = ["model", "classifier", "segmenter"]


@pytest.mark.parametrize("fixture_name", MODEL_FIXTURES)
def test_torch_graph_matches_cpu_engine(fixture_name, request):
    assert_runs_in_torch(request.getfixturevalue(fixture_name))


def test_pending_tiles_are_batched_and_get_their_respective_outputs(model, monkeypatch):
    graph = model.model_directory.read_file("network.onnx")
    batch_sizes = []
    run_graph = TorchGraph.__call__

    def run_graph_with_delay(self, tiles):
        batch_sizes.append(len(tiles))
        time.sleep(0.1)
        return run_graph(self, tiles)

    monkeypatch.setattr(TorchGraph, "__call__", run_graph_with_delay)
    cpu_engine = CpuEngine(graph, "f32", 1)
    cuda_engine = CudaEngine(graph, lambda: cpu_engine, mixed_precision=False, device="cpu")
    rng = np.random.default_rng(0)
    tiles = [rng.normal(size=(1, 32, width)).astype(np.float32) for width in (32, 64) * 6]

    with ThreadPoolExecutor(12) as pool:
        tile_outputs = list(pool.map(cuda_engine, tiles))

    assert sum(batch_sizes) == 12
    assert max(batch_sizes) > 1
    for tile, outputs in zip(tiles, tile_outputs, strict=True):
        assert np.allclose(outputs[0], cpu_engine(tile)[0], atol=1e-3)


def test_device_output_that_differs_from_cpu_is_rejected(model, monkeypatch):
    graph = model.model_directory.read_file("network.onnx")
    run_graph = TorchGraph.__call__
    monkeypatch.setattr(TorchGraph, "__call__", lambda self, tiles: [output + 50 for output in run_graph(self, tiles)])
    cpu_engine = CpuEngine(graph, "f32", 1)
    cuda_engine = CudaEngine(graph, lambda: cpu_engine, mixed_precision=False, device="cpu")
    with pytest.raises(UsageError, match="differs"):
        cuda_engine(np.ones((1, 32, 32), np.float32))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU is available")
def test_cuda_device_is_rejected_without_gpu(model):
    with pytest.raises(UsageError, match="GPU"):
        model.inspect(create_detection_scene(1)[0], device="cuda")


@pytest.mark.parametrize("fixture_name", MODEL_FIXTURES)
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU is available")
def test_gpu_verdicts_match_cpu_verdicts(fixture_name, request):
    predictor = request.getfixturevalue(fixture_name)
    images = [create_detection_scene(seed)[0] for seed in range(40)]
    gpu_results = predictor.inspect_many(images, device="cuda", precision=None)
    cpu_results = predictor.inspect_many(images, device="cpu", precision="f32")
    expected = [(result.verdict, result.label) for result in cpu_results]
    assert [(result.verdict, result.label) for result in gpu_results] == expected
