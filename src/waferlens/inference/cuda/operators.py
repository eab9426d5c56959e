"""PyTorch implementations of the opset 17 ONNX operators in exported networks. Attributes are keyword arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_DTYPES_BY_ONNX_CODE = {1: torch.float32, 6: torch.int32, 7: torch.int64, 9: torch.bool, 11: torch.float64}


def _apply_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    pads: Any = (0,) * 4,
    strides: Any = 1,
    dilations: Any = 1,
    group: int = 1,
    **_: Any,
) -> Tensor:
    top, left, bottom, right = pads
    padding = (top, left)
    if padding != (bottom, right):  # conv2d supports only symmetric padding
        x = functional.pad(x, (left, right, top, bottom))
        padding = (0, 0)
    return functional.conv2d(x, weight, bias, strides, padding, dilations, group)


def _apply_resize(
    x: Tensor, _roi: None, scales: Tensor | None, sizes: Tensor | None = None, *, mode: bytes, **_: Any
) -> Tensor:
    torch_mode = "nearest" if mode == b"nearest" else f"bi{mode.decode()}"
    resized: Tensor
    if sizes is None and scales is not None:
        resized = functional.interpolate(x, scale_factor=scales.tolist()[2:], mode=torch_mode)
    else:
        resized = functional.interpolate(x, size=_to_list(sizes)[2:], mode=torch_mode)
    return resized


def _apply_slice(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    slices = [slice(None)] * x.dim()
    for index, axis in enumerate(_to_list(axes) or range(len(starts))):
        step = None if steps is None else int(steps[index])
        slices[axis] = slice(int(starts[index]), int(ends[index]), step)
    return x[tuple(slices)]


def _apply_space_to_depth(x: Tensor, *, blocksize: int) -> Tensor:
    """ONNX orders the output channels by position in the block first, and PyTorch by input channel first."""
    unshuffled = functional.pixel_unshuffle(x, blocksize)
    grouped = torch.unflatten(unshuffled, 1, (x.shape[1], -1))  # [batch, channel, block position, height, width]
    return grouped.transpose(1, 2).flatten(1, 2)


def _apply_gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    if indices.dim() == 0:
        return x.select(axis, int(indices))
    index: list[slice | Tensor] = [slice(None)] * x.dim()
    index[axis] = indices
    return x[tuple(index)]


def _apply_unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    output_rank = x.dim() + len(axes)
    for axis in sorted(axis % output_rank for axis in axes.tolist()):
        x = x.unsqueeze(axis)
    return x


def _apply_gemm(
    a: Tensor, b: Tensor, bias: Tensor | None = None, *, alpha: float = 1, beta: float = 1, **transpose_flags: int
) -> Tensor:
    if transpose_flags.get("transA"):
        a = a.T
    if transpose_flags.get("transB"):
        b = b.T
    product = alpha * (a @ b)
    return product if bias is None else product + beta * bias


def _create_reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply_reduction(x: Tensor, axes_input: Tensor | None = None, *, axes: Any = None, keepdims: int = 1) -> Tensor:
        # ReduceSum takes its axes as an input, the other reductions as an attribute.
        dimensions = axes or _to_list(axes_input) or list(range(x.dim()))
        return reduce(x, dim=dimensions, keepdim=bool(keepdims))

    return apply_reduction


def _to_list(values: Tensor | None) -> list[int]:
    return [] if values is None else values.tolist()


# All inputs of these operators are data, and must be on the same device.
DATA_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": torch.add,
    "AveragePool": lambda x, kernel_shape, strides, pads=(0, 0), ceil_mode=0, count_include_pad=0: (
        functional.avg_pool2d(x, kernel_shape, strides, pads[:2], bool(ceil_mode), bool(count_include_pad))
    ),
    "BatchNormalization": lambda x, weight, bias, mean, variance, epsilon, **_: functional.batch_norm(
        x, mean, variance, weight, bias, eps=epsilon
    ),
    "Clip": torch.clamp,
    "Concat": lambda *tensors, axis: torch.cat(tensors, axis),
    "Conv": _apply_convolution,
    "ConvTranspose": lambda x, weight, bias=None, *, strides, pads, **_: functional.conv_transpose2d(
        x, weight, bias, strides, pads[:2]
    ),
    "Div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Gemm": _apply_gemm,
    "GlobalAveragePool": lambda x: x.mean(dim=(2, 3), keepdim=True),
    "Greater": torch.gt,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "LayerNormalization": lambda x, weight, bias=None, *, axis, epsilon: functional.layer_norm(
        x, x.shape[axis:], weight, bias, epsilon
    ),
    "LeakyRelu": lambda x, alpha: functional.leaky_relu(x, alpha),
    "Log": torch.log,
    "MatMul": torch.matmul,
    "MaxPool": lambda x, kernel_shape, strides, pads=(0, 0), dilations=1, ceil_mode=0: functional.max_pool2d(
        x, kernel_shape, strides, pads[:2], dilations, bool(ceil_mode)
    ),
    "Mod": torch.remainder,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Pow": torch.pow,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Where": torch.where,
}
# All inputs of these operators except the first are sizes or indices, which stay on the CPU.
SHAPE_OPERATORS: dict[str, Callable[..., Any]] = {
    "Cast": lambda x, to: x.to(_DTYPES_BY_ONNX_CODE[to]),
    "ConstantOfShape": lambda shape, value: value.reshape(()).expand(shape.tolist()),
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),  # type: ignore[no-untyped-call]
    "Flatten": lambda x, axis: x.reshape(x.shape[:axis].numel(), -1),
    "Gather": _apply_gather,
    "Identity": lambda x: x,
    "ReduceL2": _create_reduction(torch.linalg.vector_norm),
    "ReduceMax": _create_reduction(torch.amax),
    "ReduceMean": _create_reduction(torch.mean),
    "ReduceMin": _create_reduction(torch.amin),
    "ReduceSum": _create_reduction(torch.sum),
    "Reshape": lambda x, shape, **_: x.reshape([side or x.shape[axis] for axis, side in enumerate(shape.tolist())]),
    "Resize": _apply_resize,
    "Shape": lambda x: torch.tensor(x.shape),
    "Slice": _apply_slice,
    "SpaceToDepth": _apply_space_to_depth,
    "Split": lambda x, sizes, axis=0: x.split(sizes.tolist(), axis),
    "Squeeze": lambda x, axes: x.squeeze(axes.tolist()),
    "Transpose": lambda x, perm: x.permute(perm),
    "Unsqueeze": _apply_unsqueeze,
}
