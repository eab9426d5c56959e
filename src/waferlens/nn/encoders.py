"""Wrap a timm network as an encoder that maps images to one feature map."""

from pathlib import Path
from typing import Any

import timm
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.nn import functional

from waferlens.core.settings import Precision
from waferlens.nn.backbones import create_timm_model

_INPUT_GAIN = 1.3  # scales a frame's contrast to that of the photographs used in pretraining
_INTERMEDIATE_STRIDES = [8, 16]


class Encoder(nn.Module):
    feature_widths: list[int]  # channel count of each layer whose output is concatenated
    stride: int  # side length of a feature cell in pixels; image sides are multiples of it
    fixed_side_length: int | None = None  # for networks that accept only one input size
    cell_offset = 0.0  # shift of a cell's receptive field up and left from the cell's center, in cells
    is_convolutional = True
    is_pretrained = True

    @property
    def feature_count(self) -> int:
        return sum(self.feature_widths)

    @property
    def lowest_precision(self) -> Precision:
        """For a classifier. int8 shifts a transformer's features by several percent, which its heads do not expect."""
        return "int8" if self.is_convolutional else "bf16"


def create_encoder(
    architecture: str,
    channels: int,
    weights_path: Path | None,
    use_intermediate_layers: bool,
    depth_fractions: tuple[float, ...] = (2 / 3, 1),
) -> Encoder:
    """Create an encoder that outputs the features of the network's last layer.

    With `use_intermediate_layers`, it concatenates several layers instead, to capture both texture and shape: strides 8
    and 16 of a convolutional network, or the blocks at `depth_fractions` of a transformer's depth.
    """
    with torch.device("meta"):
        meta_network = create_timm_model(architecture, channels, None)
    encoder: Encoder
    if type(meta_network) is VisionTransformer:
        network = create_timm_model(architecture, channels, weights_path)
        encoder = _TransformerEncoder(network, depth_fractions if use_intermediate_layers else (1,))
    else:
        encoder = _StageEncoder(architecture, channels, weights_path, use_intermediate_layers)
    stem = next((module for module in encoder.modules() if isinstance(module, nn.Conv2d)), None)
    if weights_path and stem is not None:
        stem.weight.data *= _INPUT_GAIN
    return encoder


class _TransformerEncoder(Encoder):
    """Reimplements the token embedding, because timm's resizing of the position embedding does not export to ONNX."""

    is_convolutional = False

    def __init__(self, network: Any, depth_fractions: tuple[float, ...]) -> None:
        super().__init__()
        self.network = network
        network.reset_classifier(0)
        self._output_depths = {max(1, int(len(network.blocks) * fraction + 1e-6)) for fraction in depth_fractions}
        del network.blocks[max(self._output_depths) :]
        self.feature_widths = [network.embed_dim] * len(self._output_depths)
        self.stride = network.patch_embed.patch_size[0]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        network = self.network
        patches = network.patch_embed.proj(images)  # batch x features x rows x columns
        prefix_length = 0 if network.no_embed_class else network.num_prefix_tokens  # within the position embedding
        positions = network.pos_embed[:, prefix_length:].transpose(1, 2).reshape(1, -1, *network.patch_embed.grid_size)
        positions = functional.interpolate(positions.float(), patches.shape[2:], mode="bicubic").to(patches.dtype)
        tokens = network.patch_embed.norm(patches.flatten(2).transpose(1, 2))  # batch x tokens x features
        tokens = tokens + positions.flatten(2).transpose(1, 2)
        if prefix_tokens := [token for token in (network.cls_token, network.reg_token) if token is not None]:
            prefix = torch.cat(prefix_tokens, dim=1) + (network.pos_embed[:, :prefix_length] if prefix_length else 0)
            tokens = torch.cat([prefix.expand(images.shape[0], -1, -1), tokens], dim=1)
        tokens = network.norm_pre(tokens)
        outputs = []
        for depth, block in enumerate(network.blocks, 1):
            tokens = block(tokens)
            if depth in self._output_depths:
                outputs.append(network.norm(tokens[:, network.num_prefix_tokens :]))
        features = torch.cat(outputs, dim=2).transpose(1, 2)
        return features.reshape(images.shape[0], self.feature_count, *patches.shape[2:])


class _StageEncoder(Encoder):
    """For hierarchical networks, whose stages output feature maps at increasing strides."""

    def __init__(
        self, architecture: str, channels: int, weights_path: Path | None, use_intermediate_layers: bool
    ) -> None:
        super().__init__()
        with torch.device("meta"):
            meta_network: Any = create_timm_model(architecture, channels, None, features_only=True)
        feature_info = meta_network.feature_info
        strides = feature_info.reduction()
        if use_intermediate_layers and set(_INTERMEDIATE_STRIDES) <= set(strides):
            stages = [strides.index(stride) for stride in _INTERMEDIATE_STRIDES]
        else:
            stages = [-1]
        indices = [feature_info.out_indices[stage] for stage in stages]
        self.network = create_timm_model(architecture, channels, weights_path, features_only=True, out_indices=indices)
        self.feature_widths = [feature_info.channels()[stage] for stage in stages]
        self.stride = strides[stages[-1]]
        stem = next(module for module in self.network.modules() if isinstance(module, nn.Conv2d))
        if any(stem.padding):  # a padded, strided convolution is centered on the first pixel of each cell
            self.cell_offset = 0.5 - 0.5 / self.stride
        self._is_channels_last = "NHWC" in str(getattr(self.network, "output_fmt", ""))
        pretrained_config: Any = timm.get_pretrained_cfg(architecture)
        if getattr(pretrained_config, "fixed_input_size", False):
            self.fixed_side_length = pretrained_config.input_size[-1]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        feature_maps = self.network(images)
        if self._is_channels_last:
            feature_maps = [feature_map.permute(0, 3, 1, 2) for feature_map in feature_maps]
        *fine_maps, coarse_map = feature_maps
        pooled_maps = [functional.avg_pool2d(feature_map, 2) for feature_map in fine_maps]
        return torch.cat([*pooled_maps, coarse_map], dim=1)
