"""The building blocks of YOLOv7 (Wang, Bochkovskiy and Liao, 2022)."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval


class ConvBlock(nn.Sequential):
    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1) -> None:
        convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
        super().__init__(convolution, nn.BatchNorm2d(out_channels), nn.SiLU(inplace=True))

    def compute_pre_activation(self, features: torch.Tensor) -> torch.Tensor:
        convolution, batch_norm, _ = self
        normalized: torch.Tensor = batch_norm(convolution(features))
        return normalized

    def fold_batch_norm(self) -> nn.Conv2d:
        convolution, batch_norm, _ = self
        assert isinstance(convolution, nn.Conv2d)
        assert isinstance(batch_norm, nn.BatchNorm2d)
        return fuse_conv_bn_eval(convolution, batch_norm)

    def to_fused_module(self) -> nn.Module:
        return nn.Sequential(self.fold_batch_norm(), nn.SiLU())


class RepConv(nn.Module):
    """Parallel 3 x 3 and 1 x 1 convolutions, reparameterized as a single convolution for inference."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.wide = ConvBlock(in_channels, out_channels, 3)
        self.point = ConvBlock(in_channels, out_channels)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return functional.silu(self.wide.compute_pre_activation(features) + self.point.compute_pre_activation(features))

    def to_fused_module(self) -> nn.Module:
        convolution = self.wide.fold_batch_norm()
        pointwise = self.point.fold_batch_norm()
        convolution.weight.data += functional.pad(pointwise.weight.data, (1, 1, 1, 1))
        convolution.get_parameter("bias").data += pointwise.get_parameter("bias").data
        return nn.Sequential(convolution, nn.SiLU())


class ElanBlock(nn.Module):
    """Two 1 x 1 branches, the second of which feeds a chain of 3 x 3 convolutions.

    The outputs of both branches and of every `tap_interval`-th convolution of the chain are concatenated and merged.
    """

    def __init__(
        self,
        in_channels: int,
        branch_channels: int,
        chain_channels: int,
        out_channels: int,
        chain_length: int,
        tap_interval: int,
    ) -> None:
        super().__init__()
        self._tap_interval = tap_interval
        self.branches = nn.ModuleList(ConvBlock(in_channels, branch_channels) for _ in range(2))
        channel_counts = [branch_channels] + [chain_channels] * chain_length
        self.chain = nn.ModuleList(ConvBlock(*channel_pair, 3) for channel_pair in pairwise(channel_counts))
        tap_count = chain_length // tap_interval
        self.merge = ConvBlock(2 * branch_channels + tap_count * chain_channels, out_channels)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        taps = [branch(features) for branch in self.branches]
        features = taps[-1]
        for depth, block in enumerate(self.chain, 1):
            features = block(features)
            if depth % self._tap_interval == 0:
                taps.append(features)
        merged: torch.Tensor = self.merge(torch.cat(taps, dim=1))
        return merged

    def get_layers(self) -> list[nn.Module]:
        """The published layer list counts the concatenation as a layer; `nn.Identity` is its placeholder."""
        return [*self.branches, *self.chain, nn.Identity(), self.merge]


class DownsampleBlock(nn.Module):
    """Halves the resolution in two parallel branches: max pooling and a strided convolution."""

    def __init__(self, in_channels: int, branch_channels: int) -> None:
        super().__init__()
        self.pooled = nn.Sequential(nn.MaxPool2d(2), ConvBlock(in_channels, branch_channels))
        self.strided = nn.Sequential(
            ConvBlock(in_channels, branch_channels), ConvBlock(branch_channels, branch_channels, 3, 2)
        )

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.pooled(features), self.strided(features)], dim=1)

    def get_layers(self) -> list[nn.Module]:
        return [*self.pooled, *self.strided, nn.Identity()]


class SpatialPyramidPooling(nn.Module):
    """The SPPCSPC block. With `pointwise_only` it has no 3 x 3 convolutions."""

    def __init__(self, in_channels: int, out_channels: int, pointwise_only: bool) -> None:
        super().__init__()
        self.bypass = ConvBlock(in_channels, out_channels)
        self.merge = ConvBlock(2 * out_channels, out_channels)
        self.before = nn.Sequential(ConvBlock(in_channels, out_channels))
        self.after = nn.Sequential(ConvBlock(4 * out_channels, out_channels))
        if not pointwise_only:
            self.before.extend([ConvBlock(out_channels, out_channels, 3), ConvBlock(out_channels, out_channels)])
            self.after.append(ConvBlock(out_channels, out_channels, 3))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        pooled = [self.before(features)]
        for _ in range(3):  # repeated pooling with kernel size 5 equals kernel sizes 5, 9 and 13
            pooled.append(functional.max_pool2d(pooled[-1], 5, 1, 2))
        pyramid_features = self.after(torch.cat(pooled, dim=1))
        merged: torch.Tensor = self.merge(torch.cat([pyramid_features, self.bypass(features)], dim=1))
        return merged


class ImplicitHead(nn.Module):
    """A 1 x 1 convolution between a learned offset and a learned factor."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.offset = nn.Parameter(0.02 * torch.randn(in_channels))
        self.factor = nn.Parameter(1 + 0.02 * torch.randn(out_channels))
        self.convolution = nn.Conv2d(in_channels, out_channels, 1)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = self.convolution(features + self.offset[:, None, None].to(features.dtype))
        return outputs.float() * self.factor[:, None, None]

    def to_fused_module(self) -> nn.Module:
        weight = self.convolution.weight.data
        bias = self.convolution.get_parameter("bias").data
        bias.copy_((bias + weight.flatten(1) @ self.offset.data) * self.factor.data)
        weight *= self.factor.data[:, None, None, None]
        return self.convolution


def fuse_modules_in_place(module: nn.Module) -> None:
    for name, child in module.named_children():
        if isinstance(child, ConvBlock | RepConv | ImplicitHead):
            setattr(module, name, child.to_fused_module())
        else:
            fuse_modules_in_place(child)
