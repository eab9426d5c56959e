"""Rewrite an ONNX graph's first convolution into an equivalent one that runs several times as fast."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def fold_stem(graph: bytes) -> bytes:
    """Replace a stride-2 convolution of the input image with space-to-depth and a stride-1 convolution.

    Vector instructions process at least four channels at once, and a grayscale image leaves three of them unused.
    """
    model = onnx.load_from_string(graph)
    input_name = model.graph.input[0].name
    node_index, node = next((index, node) for index, node in enumerate(model.graph.node) if input_name in node.input)
    weight_tensor = next((tensor for tensor in model.graph.initializer if tensor.name in node.input[1:2]), None)
    if node.op_type != "Conv" or weight_tensor is None:
        return graph
    weights = numpy_helper.to_array(weight_tensor)
    filter_count, channel_count, kernel_size, _ = weights.shape
    attributes = {attribute.name: list(attribute.ints) for attribute in node.attribute}
    required_attributes = {"strides": [2, 2], "pads": [kernel_size // 2] * 4, "dilations": [1, 1]}
    if any(attributes.get(name) != value for name, value in required_attributes.items()):
        return graph

    # Pad the kernel with zeros so that it starts on an even pixel and covers whole 2 x 2 blocks.
    leading_zeros = kernel_size // 2 % 2
    folded_size = (kernel_size + leading_zeros + 1) // 2
    kernel_padding = (leading_zeros, 2 * folded_size - kernel_size - leading_zeros)
    weights = np.pad(weights, ((0, 0), (0, 0), kernel_padding, kernel_padding))
    # Move the position within a block to the channel axis, in the order of SpaceToDepth.
    weights = weights.reshape(filter_count, channel_count, folded_size, 2, folded_size, 2).transpose(0, 3, 5, 1, 2, 4)
    weights = weights.reshape(filter_count, 4 * channel_count, folded_size, folded_size)
    weight_tensor.CopyFrom(numpy_helper.from_array(weights, weight_tensor.name))

    pad_before = (kernel_size // 2 + leading_zeros) // 2
    pad_after = folded_size - 1 - pad_before
    pads = [pad_before, pad_before, pad_after, pad_after]
    folded_name = f"{input_name}.folded"
    node.CopyFrom(helper.make_node("Conv", [folded_name, *node.input[1:]], list(node.output), pads=pads))
    model.graph.node.insert(node_index, helper.make_node("SpaceToDepth", [input_name], [folded_name], blocksize=2))
    return bytes(model.SerializeToString())
