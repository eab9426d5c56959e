"""An ONNX graph interpreter for any PyTorch device. It is the GPU backend of all tasks and all stored models."""

from typing import Any, NamedTuple

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from waferlens.inference.cuda.operators import DATA_OPERATORS, SHAPE_OPERATORS
from waferlens.inference.onnx_layers import is_quantizable_layer

_MAX_SHAPE_CONSTANT_SIZE = 8  # a constant with more elements is data, not a shape, and is moved to the device


class _Step(NamedTuple):
    op_type: str
    input_names: list[str]
    output_names: list[str]
    attributes: dict[str, Any]
    uses_reduced_precision: bool
    released_names: set[str]  # inputs that no later step reads


class TorchGraph:
    """Quantizable layers run in `dtype`; additions, normalization layers and the heads stay in f32."""

    def __init__(self, content: bytes, device: torch.device, dtype: torch.dtype) -> None:
        graph = onnx.load_from_string(content).graph
        self._device = device
        self._dtype = dtype
        self._input_name = graph.input[0].name
        self._output_names = [output.name for output in graph.output]

        constants = {tensor.name: _convert_onnx_value(tensor) for tensor in graph.initializer}
        nodes = []
        for node in graph.node:
            if node.op_type == "Constant":
                constants[node.output[0]] = _convert_onnx_value(node.attribute[0].t)
            else:
                nodes.append(node)
        unsupported = {node.op_type for node in nodes} - DATA_OPERATORS.keys() - SHAPE_OPERATORS.keys()
        if unsupported:
            raise NotImplementedError(f"its graph uses unsupported operators: {', '.join(sorted(unsupported))}")
        self._steps = _create_steps(nodes, constants, self._output_names)

        weight_names = {step.input_names[1] for step in self._steps if step.uses_reduced_precision}
        self._constants = {}
        for name, value in constants.items():
            if value.numel() > _MAX_SHAPE_CONSTANT_SIZE and value.is_floating_point():
                value = value.to(device, dtype if name in weight_names else None)
            self._constants[name] = value

    @torch.no_grad()
    def __call__(self, tiles: Tensor) -> list[Tensor]:
        """Run a batch. The graph has a batch size of 1, so it is vectorized with `vmap`."""
        outputs: list[Tensor] = torch.vmap(self._run_tile)(tiles.to(self._device))
        return outputs

    def _run_tile(self, tile: Tensor) -> list[Tensor]:
        # ONNX marks an omitted optional input with an empty name.
        values: dict[str, Any] = {**self._constants, "": None, self._input_name: tile[None]}
        for step in self._steps:
            outputs = self._run_step(step, [values[name] for name in step.input_names])
            if not isinstance(outputs, tuple):
                outputs = (outputs,)
            values.update(zip(step.output_names, outputs, strict=True))
            for name in step.released_names:
                del values[name]
        return [values[name][0] for name in self._output_names]

    def _run_step(self, step: _Step, inputs: list[Any]) -> Any:
        if step.op_type in SHAPE_OPERATORS:
            return SHAPE_OPERATORS[step.op_type](*inputs, **step.attributes)
        operator = DATA_OPERATORS[step.op_type]
        if any(tensor is not None and tensor.device.type != "cpu" for tensor in inputs):
            inputs = [None if tensor is None else tensor.to(self._device) for tensor in inputs]
        if step.uses_reduced_precision:
            inputs = [tensor.to(self._dtype) for tensor in inputs]
            return operator(*inputs, **step.attributes).float()
        return operator(*inputs, **step.attributes)


def _create_steps(nodes: list[onnx.NodeProto], constants: dict[str, Any], output_names: list[str]) -> list[_Step]:
    last_use = {name: index for index, node in enumerate(nodes) for name in node.input if name not in output_names}
    steps = []
    for index, node in enumerate(nodes):
        attributes = {
            attribute.name: _convert_onnx_value(helper.get_attribute_value(attribute)) for attribute in node.attribute
        }
        uses_reduced_precision = is_quantizable_layer(node, constants) and node.output[0] not in output_names
        released_names = {name for name in node.input if name and last_use.get(name) == index}
        steps.append(
            _Step(node.op_type, list(node.input), list(node.output), attributes, uses_reduced_precision, released_names)
        )
    return steps


def _convert_onnx_value(value: Any) -> Any:
    return torch.tensor(numpy_helper.to_array(value)) if isinstance(value, onnx.TensorProto) else value
