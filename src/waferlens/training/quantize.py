"""Quantize an ONNX graph to int8 with standard QuantizeLinear and DequantizeLinear nodes."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from waferlens.core.arrays import Array, Floats
from waferlens.core.concurrency import get_core_count
from waferlens.inference.engine import CpuEngine
from waferlens.inference.onnx_layers import is_quantizable_layer

# Seven bits: on processors without VNNI, sums of products with eight-bit weights overflow.
_MAX_QUANTIZED_WEIGHT = 63
# These operators only select values. Quantizing their input already gives the same output, and moves a quarter of
# the bytes.
_SELECTION_OPERATORS = ("MaxPool", "SpaceToDepth")


def quantize_graph(graph: bytes, calibration_tiles: Sequence[Floats]) -> bytes:
    """Quantize convolutions and a transformer's linear layers, with activation ranges from `calibration_tiles`.

    Layers that produce the graph's outputs are not quantized.
    """
    graph = _smooth_activations(graph, calibration_tiles)
    model = onnx.load_from_string(graph)
    nodes = list(model.graph.node)
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    output_names = {output.name for output in model.graph.output}
    layers = [node for node in nodes if is_quantizable_layer(node, weights) and node.output[0] not in output_names]
    activation_names = sorted({layer.input[0] for layer in layers})
    ranges = _measure_activation_ranges(graph, activation_names, calibration_tiles)
    ranges |= {
        node.input[0]: ranges[node.output[0]]
        for node in nodes
        if node.op_type in _SELECTION_OPERATORS and node.output[0] in ranges
    }

    weight_names = {layer.input[1] for layer in layers}
    other_initializers = [tensor for tensor in model.graph.initializer if tensor.name not in weight_names]
    del model.graph.initializer[:]
    del model.graph.node[:]
    model.graph.initializer.extend(other_initializers)
    for name in sorted(weight_names):
        _add_quantized_weights(model.graph, name, weights[name])
    for graph_input in model.graph.input:
        if graph_input.name in ranges:
            _add_activation_quantizer(model.graph, graph_input.name, *ranges[graph_input.name])
    for node in nodes:
        # Shortcuts read the quantized values too, so that no float copy of a feature map is kept.
        node.input[:] = [f"{name}.rounded" if name in ranges else name for name in node.input]
        model.graph.node.append(node)
        for name in node.output:
            if name in ranges:
                _add_activation_quantizer(model.graph, name, *ranges[name])
    return bytes(model.SerializeToString())


def _add_initializer(graph: onnx.GraphProto, name: str, value: Array) -> str:
    graph.initializer.append(numpy_helper.from_array(value, name))
    return name


def _add_activation_quantizer(graph: onnx.GraphProto, name: str, low: float, high: float) -> None:
    """Append nodes that round the tensor `name` to 256 levels from `low` to `high`, as `{name}.rounded`."""
    scale = max(high - low, 1e-6) / 255
    parameters = [
        _add_initializer(graph, f"{name}.scale", np.array(scale, np.float32)),
        _add_initializer(graph, f"{name}.zero", np.array(round(-low / scale), np.uint8)),
    ]
    graph.node.append(helper.make_node("QuantizeLinear", [name, *parameters], [f"{name}.uint8"]))
    graph.node.append(helper.make_node("DequantizeLinear", [f"{name}.uint8", *parameters], [f"{name}.rounded"]))


def _add_quantized_weights(graph: onnx.GraphProto, name: str, weights: Array) -> None:
    """Append `weights` as int8 with one scale per output channel, and a node that dequantizes them as `name`."""
    output_axis = 0 if weights.ndim == 4 else 1
    other_axes = tuple(axis for axis in range(weights.ndim) if axis != output_axis)
    scales = np.maximum(np.abs(weights).max(axis=other_axes), 1e-8) / _MAX_QUANTIZED_WEIGHT
    quantized_weights = np.rint(weights / np.expand_dims(scales, other_axes)).astype(np.int8)
    inputs = [
        _add_initializer(graph, f"{name}.int8", quantized_weights),
        _add_initializer(graph, f"{name}.scale", scales.astype(np.float32)),
        _add_initializer(graph, f"{name}.zero", np.zeros(len(scales), np.int8)),
    ]
    graph.node.append(helper.make_node("DequantizeLinear", inputs, [name], axis=output_axis))


def _smooth_activations(graph: bytes, tiles: Sequence[Floats]) -> bytes:
    """Apply SmoothQuant: move half of the range of a transformer's few outlier channels into the weights."""
    model = onnx.load_from_string(graph)
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = list(model.graph.node)
    layers = [node for node in nodes if is_quantizable_layer(node, initializers) and node.op_type == "MatMul"]
    if not layers:
        return graph
    engine = _create_probe_engine(graph, [layer.input[0] for layer in layers])
    # tiles x layers x channels
    peaks = [[np.abs(values).reshape(-1, values.shape[-1]).max(axis=0) for values in engine(tile)] for tile in tiles]
    for layer, layer_peaks in zip(layers, zip(*peaks, strict=True), strict=True):
        input_name, weight_name = layer.input
        weights = numpy_helper.to_array(initializers[weight_name])
        activation_peaks = np.max(layer_peaks, axis=0)
        activation_peaks = np.maximum(activation_peaks, np.median(activation_peaks) / 2 + 1e-6)
        weight_peaks = np.maximum(np.abs(weights).max(axis=1), 1e-4)
        factors = np.sqrt(activation_peaks / weight_peaks)
        initializers[weight_name].CopyFrom(numpy_helper.from_array(weights * factors[:, None], weight_name))
        inverse_factors_name = _add_initializer(model.graph, f"{weight_name}.evening", 1 / factors)
        scaling_node = helper.make_node("Mul", [input_name, inverse_factors_name], [f"{weight_name}.input"])
        nodes.insert(nodes.index(layer), scaling_node)
        layer.input[0] = scaling_node.output[0]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return bytes(model.SerializeToString())


def _create_probe_engine(graph: bytes, tensor_names: list[str]) -> CpuEngine:
    """Create an engine whose outputs are the intermediate tensors `tensor_names`."""
    model = onnx.load_from_string(graph)
    del model.graph.output[:]
    for index, name in enumerate(tensor_names):
        model.graph.node.append(helper.make_node("Identity", [name], [f"probe.{index}"]))
        model.graph.output.append(helper.make_tensor_value_info(f"probe.{index}", onnx.TensorProto.FLOAT, None))
    return CpuEngine(model.SerializeToString(), "f32", get_core_count())


def _measure_activation_ranges(
    graph: bytes, tensor_names: list[str], tiles: Sequence[Floats]
) -> dict[str, tuple[float, float]]:
    """Return ranges that include zero. Quantiles over the tiles keep one outlier from coarsening all other values."""
    engine = _create_probe_engine(graph, tensor_names)
    extremes = np.array([[(values.min(), values.max()) for values in engine(tile)] for tile in tiles])
    lows = np.quantile(extremes[..., 0], 0.02, axis=0)
    highs = np.quantile(extremes[..., 1], 0.98, axis=0)
    return {
        name: (min(float(low), 0), max(float(high), 0))
        for name, low, high in zip(tensor_names, lows, highs, strict=True)
    }
