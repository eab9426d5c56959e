"""Add the novelty and scene outputs to a trained detector or segmenter, from the features that it computes anyway."""

import math
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from waferlens.core.arrays import Bools
from waferlens.training.data import Example

_STRIDES = (8, 16)
_MAX_FEATURE_COUNT = 512  # the cost grows with its square; a wider backbone contributes only the first stride
_WINDOW_SIDE = 256
_SIDE_MULTIPLE = 32
_MIN_WINDOWS = 8
_MAX_WINDOWS = 96
_MAX_CELLS_PER_WINDOW = 256
_DEFECT_MARGIN = 24  # in working pixels
_RIDGE = 0.1  # relative to the mean variance


class NoveltyNetwork(nn.Module):
    """Outputs the result of `network`, then the novelty map and the scene features (see `inference.features`)."""

    def __init__(self, network: nn.Module, feature_layer: str, channel_count: int) -> None:
        super().__init__()
        self.network = network
        self._feature_layer = feature_layer
        with torch.inference_mode():
            _, maps = self._run_network(torch.zeros(1, channel_count, 2 * _SIDE_MULTIPLE, 2 * _SIDE_MULTIPLE))
        strides = [2 * _SIDE_MULTIPLE // feature_map.shape[2] for feature_map in maps]
        self._map_indices = [strides.index(stride) for stride in _STRIDES if stride in strides]
        if sum(maps[index].shape[1] for index in self._map_indices) > _MAX_FEATURE_COUNT:
            del self._map_indices[1:]
        self.stride = strides[self._map_indices[-1]]
        feature_count = sum(maps[index].shape[1] for index in self._map_indices)
        self.whitening = nn.Conv2d(feature_count, feature_count, 1)
        self.eval()

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs, features = self.extract_features(images)
        whitened = self.whitening(features)
        return outputs, (whitened * whitened).mean(dim=1, keepdim=True), features.mean(dim=(2, 3))

    def extract_features(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        outputs, maps = self._run_network(images)
        *fine_maps, coarse_map = (maps[index] for index in self._map_indices)
        if not fine_maps:
            return outputs, coarse_map
        return outputs, torch.cat([functional.avg_pool2d(fine_maps[0], 2), coarse_map], dim=1)

    @torch.no_grad()
    def fit_whitening(self, cells: torch.Tensor) -> None:
        """`cells` is cells x features. Afterwards their mean novelty is 1."""
        mean = cells.mean(dim=0)
        centered = cells - mean
        variances, axes = torch.linalg.eigh((centered.T @ centered).double() / len(cells))
        variances = variances.clamp(min=0)
        padded_variances = variances + _RIDGE * variances.mean() + 1e-6
        mean_novelty = (variances / padded_variances).mean().clamp(min=0.05)
        weight = (axes / (padded_variances * mean_novelty).sqrt()).T.float()
        self.whitening.weight.copy_(weight[..., None, None])
        self.whitening.get_parameter("bias").copy_(-weight @ mean)

    def _run_network(self, images: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        maps: list[torch.Tensor] = []
        layer = self.network.get_submodule(self._feature_layer)
        with layer.register_forward_hook(
            lambda _, __, result: maps.extend(result if isinstance(result, list) else [result])
        ):
            return self.network(images), maps


def add_novelty_outputs(
    network: nn.Module, feature_layer: str, examples: list[Example], rng: np.random.Generator, deadline: float
) -> NoveltyNetwork:
    """Fit the distribution of the clean cells in random windows of `examples`, clean images first."""
    novelty_network = NoveltyNetwork(network, feature_layer, len(examples[0].frame.extract_window(0, 0, 1, 1)))
    shuffled = [examples[index] for index in rng.permutation(len(examples))]
    shuffled.sort(key=lambda example: len(example.boxes) > 0)
    # Few large images get several windows each.
    window_counts = [math.ceil(example.frame.width * example.frame.height / _WINDOW_SIDE**2) for example in shuffled]
    sources = [
        example
        for round_index in range(_MAX_WINDOWS)
        for example, count in zip(shuffled[:_MAX_WINDOWS], window_counts, strict=False)
        if round_index < count
    ]
    clean_cells = []
    for index, example in enumerate(sources[:_MAX_WINDOWS]):
        if index >= _MIN_WINDOWS and time.monotonic() > deadline:
            break
        clean_cells.append(_sample_clean_cells(novelty_network, example, rng))
    novelty_network.fit_whitening(torch.cat(clean_cells))
    return novelty_network


def _sample_clean_cells(network: NoveltyNetwork, example: Example, rng: np.random.Generator) -> torch.Tensor:
    frame = example.frame
    frame_size = np.array([frame.width, frame.height])
    size = np.minimum(frame_size, _WINDOW_SIDE)
    # Windows often touch an edge, because the edges of an image look different and are a part of every image.
    x, y = ((frame_size - size) * rng.uniform(-0.5, 1.5, 2).clip(0, 1)).astype(int).tolist()
    width, height = (-(-size // _SIDE_MULTIPLE) * _SIDE_MULTIPLE).tolist()
    with torch.inference_mode():
        _, features = network.extract_features(torch.from_numpy(frame.extract_window(x, y, width, height)[None]))
    column_count, row_count = (-(-size // network.stride)).tolist()
    cells = features[0, :, :row_count, :column_count].flatten(1).T
    is_clean = _compute_clean_mask(example, x, y, (row_count, column_count), network.stride).ravel()
    # If labels cover the whole window, one cell is kept, so that the fit always has samples.
    indices = rng.permutation(np.flatnonzero(is_clean))[:_MAX_CELLS_PER_WINDOW] if is_clean.any() else [0]
    return cells[indices]


def _compute_clean_mask(example: Example, x: int, y: int, shape: tuple[int, int], stride: int) -> Bools:
    corners = example.boxes.corners - (x, y, x, y) + _DEFECT_MARGIN * np.array([-1, -1, 1, 1])
    is_clean = np.ones(shape, bool)
    for left, top, right, bottom in np.rint(corners / stride).clip(min=0).astype(int).tolist():
        is_clean[top:bottom, left:right] = False
    return is_clean
