"""The peers that run in this process: standard PyTorch networks, from files to predictions in batches of 16."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.datasets import list_files, read_mask
from waferlens.core.arrays import Array

_BATCH_SIZE = 16
_CLASSIFIER_SIDE = 224
_SEGMENTER_SIDE = 256


class ResNetClassifier:
    """ResNet-18 at 224 pixels."""

    def __init__(self, classes: Sequence[str], pretrained: bool) -> None:
        self.classes = classes
        self.network = timm.create_model("resnet18.a1_in1k", pretrained=pretrained, num_classes=len(classes)).eval()

    def fit(self, files: Sequence[Path], minutes: float) -> None:
        images = torch.cat([batch for _, batch in _read_batches(files, _CLASSIFIER_SIDE)])
        targets = torch.tensor([self.classes.index(file.parent.name) for file in files])
        _train_network(self.network, images, targets, functional.cross_entropy, minutes)

    @torch.no_grad()
    def predict(self, files: Sequence[Path]) -> list[str]:
        logits = torch.cat([self.network(batch) for _, batch in _read_batches(files, _CLASSIFIER_SIDE)])
        return [self.classes[index] for index in logits.argmax(1).tolist()]


class UNetSegmenter:
    """The ResNet-18 U-Net of segmentation-models-pytorch at 256 pixels. It writes no files."""

    def __init__(self, pretrained: bool) -> None:
        from segmentation_models_pytorch import Unet

        self.network = Unet("tu-resnet18", encoder_weights=pretrained or None).eval()

    def fit(self, dataset: Path, minutes: float) -> None:
        from segmentation_models_pytorch.losses import DiceLoss

        def compute_loss(logits: Tensor, targets: Tensor) -> Tensor:
            return functional.binary_cross_entropy_with_logits(logits, targets) + DiceLoss("binary")(logits, targets)

        files = list_files(dataset / "images" / "train")
        images = torch.cat([batch for _, batch in _read_batches(files, _SEGMENTER_SIDE)])
        masks = [torch.from_numpy(read_mask(dataset, file)).float()[None, None] for file in files]
        targets = torch.cat([functional.interpolate(mask, _SEGMENTER_SIDE, mode="area") for mask in masks])
        _train_network(self.network, images, targets, compute_loss, minutes)

    @torch.no_grad()
    def predict(self, files: Sequence[Path]) -> list[Array]:
        masks = []
        for images, batch in _read_batches(files, _SEGMENTER_SIDE):
            for image, logits in zip(images, self.network(batch), strict=True):
                resized_logits = functional.interpolate(logits[None], (image.height, image.width), mode="bilinear")
                masks.append((resized_logits[0, 0] > 0).numpy())
        return masks


@torch.no_grad()
def predict_with_linear_probe(training_files: Sequence[Path], test_files: Sequence[Path]) -> list[str]:
    """Classify `test_files` by logistic regression on DINOv2-small features."""
    backbone = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=_CLASSIFIER_SIDE).eval()

    def extract_features(files: Sequence[Path]) -> Array:
        return torch.cat([backbone(batch) for _, batch in _read_batches(files, _CLASSIFIER_SIDE)]).numpy()

    probe = LogisticRegression(max_iter=1000)
    probe.fit(extract_features(training_files), [file.parent.name for file in training_files])
    return list(probe.predict(extract_features(test_files)))


def _read_batches(files: Sequence[Path], side: int) -> Iterator[tuple[list[Image.Image], Tensor]]:
    for batch_files in batched(files, _BATCH_SIZE, strict=False):
        images = [Image.open(file).convert("RGB") for file in batch_files]
        pixels = np.stack([np.asarray(image.resize((side, side), Image.Resampling.BILINEAR)) for image in images])
        yield images, (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.45) / 0.225


def _train_network(
    network: nn.Module,
    images: Tensor,
    targets: Tensor,
    compute_loss: Callable[[Tensor, Tensor], Tensor],
    minutes: float,
) -> None:
    """Train with AdamW and random flips, while the learning rate decays linearly over `minutes`."""
    optimizer = torch.optim.AdamW(network.parameters())
    network.train()
    start_time = time.perf_counter()
    while (progress := (time.perf_counter() - start_time) / (60 * minutes)) < 1:
        optimizer.param_groups[0]["lr"] = 0.001 * (1 - progress)
        indices = torch.randperm(len(images))[:_BATCH_SIZE]
        flip_axes = [axis for axis in (2, 3) if random.random() < 0.5]
        batch_targets = targets[indices].flip(flip_axes) if targets.ndim == 4 else targets[indices]
        optimizer.zero_grad()
        compute_loss(network(images[indices].flip(flip_axes)), batch_targets).backward()
        optimizer.step()
    network.eval()
