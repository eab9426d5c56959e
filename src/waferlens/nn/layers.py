"""Layers and layer operations that several networks share."""

from torch import nn


def create_convolution_block(
    in_channels: int, out_channels: int, kernel_size: int, dilation: int = 1, stride: int = 1
) -> nn.Sequential:
    padding = kernel_size // 2 * dilation
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def freeze_stem(backbone: nn.Module) -> None:
    """Freeze the first convolution and batch norm: they are generic edge detectors with the costliest gradients."""
    for layer_type in (nn.Conv2d, nn.BatchNorm2d):
        first_layer = next((module for module in backbone.modules() if isinstance(module, layer_type)), None)
        if first_layer is not None:
            first_layer.requires_grad_(False)
