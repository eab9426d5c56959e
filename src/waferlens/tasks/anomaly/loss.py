"""The autoencoder's reconstruction loss."""

import torch
from torch.nn import functional


def convert_to_reconstruction_target(images: torch.Tensor) -> torch.Tensor:
    """Map normalized pixels to [0, 1], with headroom for values outside an image's typical range."""
    return (images / 3 + 0.5).clamp(0, 1)


def compute_loss(reconstructions: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
    return functional.mse_loss(reconstructions, convert_to_reconstruction_target(images))
