"""Selection of the ONNX nodes that may run at reduced precision."""

from collections.abc import Container

import onnx


def is_quantizable_layer(node: onnx.NodeProto, constants: Container[str]) -> bool:
    """Select convolutions and a transformer's linear layers.

    Matrix products in a head are excluded: they are cheap, and their rounding errors affect the output directly.
    Node names follow the TorchScript exporter.
    """
    is_transformer_linear = node.op_type == "MatMul" and "blocks." in node.name
    return (node.op_type == "Conv" or is_transformer_linear) and node.input[1] in constants
