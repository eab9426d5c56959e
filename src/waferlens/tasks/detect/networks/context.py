"""The context branch: a frozen transformer that sees the whole image, and a small head that predicts boxes."""

from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from waferlens.nn.encoders import create_encoder
from waferlens.nn.layers import create_convolution_block

_DEPTH_FRACTIONS = (1 / 3, 2 / 3)  # texture and shape; later blocks describe objects, and cost time
_MAX_PROJECTED_FEATURES = 256
_HEAD_CHANNELS = 96
_DROPOUT = 0.2
_PRIOR_LOGIT = -5.0


class ContextHead(nn.Module):
    """Dilated convolutions at half the resolution reach across 35 cells, as far as the sides of a large box."""

    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__()
        channels = _HEAD_CHANNELS
        self.stem = nn.Sequential(
            nn.Dropout2d(_DROPOUT),
            create_convolution_block(feature_count, channels, 1),
            create_convolution_block(channels, channels, 3),
        )
        self.down = create_convolution_block(channels, channels, 3, stride=2)
        self.dilated = nn.ModuleList(create_convolution_block(channels, channels, 3, rate) for rate in (1, 2, 4))
        self.merge = create_convolution_block(channels, channels, 3)
        self.output = nn.Conv2d(channels, class_count + 4, 1)
        with torch.no_grad():
            self.output.weight *= 0.1
            self.output.get_parameter("bias").copy_(torch.tensor([_PRIOR_LOGIT] * class_count + [1.0] * 4))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """batch x features x rows x columns  ->  batch x (class logits + left, top, right, bottom) x rows x columns."""
        fine = self.stem(features)
        coarse = self.down(fine)
        for block in self.dilated:
            coarse = coarse + block(coarse)
        upsampled = functional.interpolate(coarse, scale_factor=2.0)[:, :, : fine.shape[2], : fine.shape[3]]
        outputs: torch.Tensor = self.output(self.merge(fine + upsampled))
        return outputs


class ContextBranch(nn.Module):
    def __init__(self, backbone: str, channels: int, class_count: int, weights_path: Path | None) -> None:
        super().__init__()
        self.encoder = create_encoder(backbone, channels, weights_path, True, _DEPTH_FRACTIONS)
        feature_count = self.encoder.feature_count
        self.projection = nn.Conv2d(feature_count, min(feature_count, _MAX_PROJECTED_FEATURES), 1)
        self.head = ContextHead(self.projection.out_channels, class_count)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = self.head(self.projection(self.encoder(images)))
        return outputs

    @torch.no_grad()
    def fit_projection(self, cells: torch.Tensor) -> None:
        """Project onto the principal axes of `cells` (cells x features), and whiten them halfway."""
        mean = cells.mean(dim=0)
        deviations = cells.std(dim=0) + 1e-4
        variances, axes = torch.linalg.eigh(torch.cov(((cells - mean) / deviations).T).double())
        count = self.projection.out_channels
        weight = (axes[:, -count:] / variances[-count:].clamp(min=1e-2) ** 0.25).T.float() / deviations
        self.projection.weight.copy_(weight[..., None, None])
        self.projection.get_parameter("bias").copy_(-weight @ mean)
