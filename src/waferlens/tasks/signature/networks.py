"""The encoder of the die map classifier."""

import torch
from torch import nn

from waferlens.nn.encoders import Encoder
from waferlens.nn.layers import create_convolution_block


class DieMapEncoder(Encoder):
    """The last layer's receptive field covers the whole wafer, so the features encode where a pattern lies."""

    stride = 8
    is_pretrained = False
    cell_offset = 7 / 16

    def __init__(self) -> None:
        super().__init__()
        self.feature_widths = [128]
        self.layers = nn.Sequential(
            create_convolution_block(1, 32, 5, stride=2),
            create_convolution_block(32, 32, 3),
            create_convolution_block(32, 64, 3, stride=2),
            create_convolution_block(64, 64, 3),
            create_convolution_block(64, 96, 3, stride=2),
            create_convolution_block(96, 96, 3),
            create_convolution_block(96, 128, 3, dilation=2),
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features: torch.Tensor = self.layers(images)
        return features
