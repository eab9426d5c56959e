"""Channel pruning of a pretrained ResNet. Inspection images need far fewer features than photographs do."""

from typing import Any

import torch
from timm.models.resnet import BasicBlock
from torch import Tensor, nn


@torch.no_grad()
def prune_block_channels(backbone: nn.Module, keep_fraction: float) -> None:
    """Keep the most important `keep_fraction` of each basic block's inner channels; its input and output stay whole."""
    block: Any
    for block in filter(_is_prunable_block, backbone.modules()):
        importance = _estimate_activation_std(block.bn1) * _compute_input_norms(block.conv2)
        kept_channels = _select_top_channels(importance, keep_fraction)
        _prune_outputs(block.conv1, block.bn1, kept_channels)
        _prune_inputs(block.conv2, kept_channels)


def slim_backbone(backbone: Any, stage_channels: list[int], keep_fraction: float, shorten: bool) -> list[int]:
    """Prune the channels of all blocks and stages, and return the new `stage_channels`.

    With `shorten`, the first stage also keeps only one block.
    """
    prune_block_channels(backbone, keep_fraction)
    prune_stage_channels(backbone, keep_fraction)
    if shorten:
        backbone.layer1 = backbone.layer1[:1]
    return [round(channel_count * keep_fraction) for channel_count in stage_channels]


def can_prune_stage_channels(backbone: Any) -> bool:
    blocks = _list_blocks(backbone)
    if not blocks or not all(map(_is_prunable_block, blocks)):
        return False
    shortcuts = [block.downsample for block in blocks if block.downsample is not None]
    has_plain_shortcuts = all(len(shortcut) == 2 for shortcut in shortcuts)  # a convolution and a batch norm
    return has_plain_shortcuts and isinstance(getattr(backbone, "conv1", None), nn.Conv2d)


@torch.no_grad()
def prune_stage_channels(backbone: Any, keep_fraction: float) -> None:
    """Keep the most important `keep_fraction` of the channels of each residual stream, starting at the stem."""
    # A stream lasts until the next downsampling shortcut. All layers that write or read it must keep the same channels.
    writers = [(backbone.conv1, backbone.bn1)]
    readers: list[nn.Module] = []
    streams = [(writers, readers)]
    for block in _list_blocks(backbone):
        readers.append(block.conv1)
        if block.downsample is not None:
            readers.append(block.downsample[0])
            writers = [tuple(block.downsample)]
            readers = []
            streams.append((writers, readers))
        writers.append((block.conv2, block.bn2))
    for writers, readers in streams:
        activation_std = sum(_estimate_activation_std(batch_norm) for _, batch_norm in writers)
        input_norms = sum(map(_compute_input_norms, readers))
        kept_channels = _select_top_channels(torch.as_tensor(activation_std * input_norms), keep_fraction)
        for convolution, batch_norm in writers:
            _prune_outputs(convolution, batch_norm, kept_channels)
        for convolution in readers:
            _prune_inputs(convolution, kept_channels)


def _list_blocks(backbone: Any) -> list[Any]:
    return [block for name, stage in backbone.named_children() if name.startswith("layer") for block in stage]


def _is_prunable_block(block: nn.Module) -> bool:
    return isinstance(block, BasicBlock) and isinstance(block.bn1, nn.BatchNorm2d) and isinstance(block.aa, nn.Identity)


def _estimate_activation_std(batch_norm: Any) -> Tensor:
    """Return each channel's standard deviation after `batch_norm` and a ReLU, for normally distributed inputs."""
    normal_quantiles = torch.special.ndtri(torch.linspace(0.01, 0.99, 50))[:, None]
    activations: Tensor = (batch_norm.weight * normal_quantiles + batch_norm.bias).relu()
    return activations.std(0)


def _compute_input_norms(convolution: Any) -> Tensor:
    """Return the norm of the weights that read each input channel."""
    norms: Tensor = torch.linalg.vector_norm(convolution.weight, dim=(0, 2, 3))
    return norms


def _select_top_channels(importance: Tensor, keep_fraction: float) -> Tensor:
    keep_count = round(keep_fraction * len(importance))
    return importance.topk(keep_count).indices.sort().values


def _prune_outputs(convolution: Any, batch_norm: Any, kept_channels: Tensor) -> None:
    convolution.weight = nn.Parameter(convolution.weight[kept_channels])
    convolution.out_channels = len(kept_channels)
    batch_norm.weight = nn.Parameter(batch_norm.weight[kept_channels])
    batch_norm.bias = nn.Parameter(batch_norm.bias[kept_channels])
    batch_norm.running_mean = batch_norm.running_mean[kept_channels]
    batch_norm.running_var = batch_norm.running_var[kept_channels]
    batch_norm.num_features = len(kept_channels)


def _prune_inputs(convolution: Any, kept_channels: Tensor) -> None:
    convolution.weight = nn.Parameter(convolution.weight[:, kept_channels])
    convolution.in_channels = len(kept_channels)
