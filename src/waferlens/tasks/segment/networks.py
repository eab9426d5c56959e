"""The two U-Nets. For each 4 x 4 block of pixels, both output 16 defect logits and one logit per class."""

from itertools import pairwise
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from waferlens.nn.backbones import create_backbone_network
from waferlens.nn.layers import create_convolution_block, freeze_stem
from waferlens.nn.pruning import can_prune_stage_channels, prune_block_channels, slim_backbone
from waferlens.tasks.segment.postprocess import BLOCK_SIZE

_CHANNEL_KEEP_RATIO = 0.5
_FINE_CHANNELS = 48  # of the decoder at stride 4
_MIDDLE_CHANNELS = 64  # of the decoder at stride 8
_DETAIL_CHANNELS = 16
_PRIOR_LOGIT = -3.0  # most pixels are background


class LightUNet(nn.Module):
    """A U-Net on a truncated pretrained backbone.

    The decoder stops at stride 4, because a CPU runs many channels more efficiently than a high resolution.
    """

    def __init__(
        self, backbone: str, channels: int, class_count: int, slim: bool, weights_path: Path | None = None
    ) -> None:
        super().__init__()
        self.trunk, stage_channels = create_backbone_network(backbone, channels, [4, 8, 16], weights_path)
        if slim and can_prune_stage_channels(self.trunk):
            stage_channels = slim_backbone(self.trunk, stage_channels, _CHANNEL_KEEP_RATIO, shorten=True)
        else:
            prune_block_channels(self.trunk, _CHANNEL_KEEP_RATIO)
        freeze_stem(self.trunk)
        stride4_channels, stride8_channels, stride16_channels = stage_channels
        self.context = nn.Sequential(
            create_convolution_block(stride16_channels, _MIDDLE_CHANNELS, 1),
            create_convolution_block(_MIDDLE_CHANNELS, _MIDDLE_CHANNELS, 3, dilation=2),
        )
        self.skips = nn.ModuleList(
            [
                create_convolution_block(stride8_channels, _MIDDLE_CHANNELS, 1),
                create_convolution_block(stride4_channels, _FINE_CHANNELS - _DETAIL_CHANNELS, 1),
            ]
        )
        self.middle = create_convolution_block(_MIDDLE_CHANNELS, _FINE_CHANNELS, 3)
        # The backbone's pooling discards the position of an edge within a block. This branch reads it from the input.
        self.detail = nn.Sequential(
            nn.Conv2d(channels * BLOCK_SIZE**2, _DETAIL_CHANNELS, 3, padding=1, bias=False),
            nn.BatchNorm2d(_DETAIL_CHANNELS),
            nn.ReLU(inplace=True),
        )
        self.fine = _create_double_convolution(_FINE_CHANNELS, _FINE_CHANNELS)
        self.output = nn.Conv2d(_FINE_CHANNELS, BLOCK_SIZE**2 + class_count, 1)
        with torch.no_grad():  # all pixels of a block start with the same weights
            self.output.weight[: BLOCK_SIZE**2] = self.output.weight[0].clone()
            self.output.get_parameter("bias")[: BLOCK_SIZE**2] = _PRIOR_LOGIT

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """batch x channels x H x W  ->  batch x (16 + classes) x H/4 x W/4."""
        stride4_features, stride8_features, stride16_features = self.trunk(images)
        middle_skip = self.skips[0](stride8_features)
        context = self.context(stride16_features)
        middle_features = self.middle(middle_skip + functional.interpolate(context, scale_factor=2.0))
        fine_skip = self.skips[1](stride4_features)
        detail = self.detail(functional.pixel_unshuffle(images, BLOCK_SIZE))
        merged = torch.cat([fine_skip, detail], dim=1) + functional.interpolate(middle_features, scale_factor=2.0)
        outputs: torch.Tensor = self.output(self.fine(merged))
        return outputs


class UNet(nn.Module):
    """The plain U-Net, trained from random weights: four downsampling steps, from `width` to 16 * `width` channels."""

    def __init__(self, width: int, channels: int, class_count: int) -> None:
        super().__init__()
        level_channels = [width * 2**level for level in range(5)]
        encoder_channels = list(pairwise([channels, *level_channels]))
        decoder_channels = list(pairwise(reversed(level_channels)))
        self.down = nn.ModuleList(_create_double_convolution(*channel_pair) for channel_pair in encoder_channels)
        self.enlarge = nn.ModuleList(
            nn.ConvTranspose2d(in_channels, out_channels, 2, 2) for in_channels, out_channels in decoder_channels
        )
        self.up = nn.ModuleList(_create_double_convolution(*channel_pair) for channel_pair in decoder_channels)
        self.output = nn.Conv2d(width, 1 + class_count, 1)
        nn.init.constant_(self.output.get_parameter("bias")[:1], _PRIOR_LOGIT)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """batch x channels x H x W  ->  batch x (16 + classes) x H/4 x W/4."""
        first_block, *encoder_blocks = self.down
        skips = [first_block(images)]
        for block in encoder_blocks:
            skips.append(block(functional.max_pool2d(skips[-1], 2)))
        features = skips.pop()
        for upsample, block in zip(self.enlarge, self.up, strict=True):
            features = block(torch.cat([upsample(features), skips.pop()], dim=1))
        logits = self.output(features)
        defect_logits = functional.pixel_unshuffle(logits[:, :1], BLOCK_SIZE)
        class_logits = functional.avg_pool2d(logits[:, 1:], BLOCK_SIZE)
        return torch.cat([defect_logits, class_logits], dim=1)


def _create_double_convolution(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(
        create_convolution_block(in_channels, out_channels, 3), create_convolution_block(out_channels, out_channels, 3)
    )
