"""A convolutional autoencoder. Trained on good images only, it reconstructs defects poorly."""

from itertools import pairwise
from math import prod

import torch
from torch import nn
from torch.nn import functional

from waferlens.tasks.anomaly.loss import convert_to_reconstruction_target

NETWORK_STRIDE = 16

_STAGE_CHANNELS = (32, 64, 128, 256)
_CONVOLUTIONAL_LAYER_COUNT = 3 * len(_STAGE_CHANNELS)
_ERROR_POOL_SIZE = 4  # errors are averaged over square blocks of this side length


class Autoencoder(nn.Module):
    def __init__(self, channels: int, side_length: int, latent_size: int) -> None:
        super().__init__()
        grid_size = side_length // NETWORK_STRIDE
        feature_shape = (_STAGE_CHANNELS[-1], grid_size, grid_size)
        feature_count = prod(feature_shape)

        self.encoder = nn.Sequential()
        for in_channels, out_channels in pairwise((channels, *_STAGE_CHANNELS)):
            convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1)
            self.encoder.extend([convolution, nn.ReLU(inplace=True), nn.MaxPool2d(2)])
        self.encoder.extend([nn.Flatten(), nn.Linear(feature_count, latent_size), nn.ReLU(inplace=True)])

        self.decoder = nn.Sequential(
            nn.Linear(latent_size, feature_count), nn.ReLU(inplace=True), nn.Unflatten(1, feature_shape)
        )
        for in_channels, out_channels in pairwise((_STAGE_CHANNELS[-1], *reversed(_STAGE_CHANNELS))):
            convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1)
            self.decoder.extend([convolution, nn.ReLU(inplace=True), nn.Upsample(scale_factor=2)])
        self.decoder.extend([nn.Conv2d(_STAGE_CHANNELS[0], channels, 3, padding=1), nn.Sigmoid()])

        # With PyTorch's default initialization, the signal vanishes over ten layers without normalization.
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.get_parameter("bias"))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        reconstructions: torch.Tensor = self.decoder(self.encoder(images))
        return reconstructions


class ReconstructionErrorNetwork(nn.Module):
    """The exported network. It outputs a map of squared errors, the reconstructions and the mean features."""

    def __init__(self, autoencoder: Autoencoder) -> None:
        super().__init__()
        self.autoencoder = autoencoder
        self.eval()

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        encoder = self.autoencoder.encoder
        features = encoder[:_CONVOLUTIONAL_LAYER_COUNT](images)
        reconstructions = self.autoencoder.decoder(encoder[_CONVOLUTIONAL_LAYER_COUNT:](features))
        errors = (reconstructions - convert_to_reconstruction_target(images)).square().mean(dim=1, keepdim=True)
        return functional.avg_pool2d(errors, _ERROR_POOL_SIZE), reconstructions, features.mean(dim=(2, 3))
