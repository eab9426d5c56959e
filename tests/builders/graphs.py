"""Assertions on exported ONNX graphs."""

import numpy as np
import torch

from waferlens.inference.cuda.graph import TorchGraph
from waferlens.inference.engine import CpuEngine


def assert_runs_in_torch(model, check_float16=True):
    """Assert that `TorchGraph` reproduces the outputs of `CpuEngine` for the network of `model`."""
    graph = model.model_directory.read_file("network.onnx")
    preprocessing = model.card.preprocessing
    side = preprocessing.fit.side if preprocessing.fit else 224
    shape = (2, preprocessing.input_channel_count, side, side)
    tiles = torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32))
    expected_outputs = CpuEngine(graph, "f32", 1)(tiles[1].numpy())

    tolerances = {torch.float32: 1e-3}
    if check_float16:
        tolerances[torch.float16] = 0.03
    for dtype, tolerance in tolerances.items():
        outputs = TorchGraph(graph, torch.device("cpu"), dtype)(tiles)
        for output, expected in zip(outputs, expected_outputs, strict=True):
            assert np.abs(output[1].numpy() - expected).max() <= tolerance * max(1, np.abs(expected).max())

    # The meta device holds no data but, like a GPU, rejects tensors from another device.
    meta_outputs = TorchGraph(graph, torch.device("meta"), torch.float16)(tiles)
    assert [output.shape[1:] for output in meta_outputs] == [expected.shape for expected in expected_outputs]
