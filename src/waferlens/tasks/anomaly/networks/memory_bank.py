"""The default anomaly network: each cell's distance to its nearest neighbor in a memory bank of good cells."""

import torch
from torch import nn
from torch.nn import functional

from waferlens.nn.encoders import Encoder

_EMBEDDING_SIZE = 128
_NEIGHBOR_COUNT = 8
_SPARSITY_WEIGHT = 0.7
_WHITENING_EXPONENT = 0.15  # partial whitening: axes along which good images vary count slightly less
_MAX_POOL_SIZE = 100_000  # points that the coreset sampler buffers before it subsamples
_MAX_SAMPLING_ROUNDS = 96


class MemoryBankNetwork(nn.Module):
    """Searches for neighbors along the leading principal axes. A cell's residual off those axes counts in full."""

    mean: torch.Tensor
    axes: torch.Tensor  # one weighted principal axis per row, by decreasing variance
    memory: torch.Tensor  # entries x embedding size
    memory_offsets: torch.Tensor  # each entry's squared norm, minus its sparsity correction

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.register_buffer("mean", torch.zeros(encoder.feature_count))
        self.register_buffer("axes", torch.eye(encoder.feature_count))
        self.register_buffer("memory", torch.zeros(0, min(_EMBEDDING_SIZE, encoder.feature_count)))
        self.register_buffer("memory_offsets", torch.zeros(0))
        self.eval()

    def fit_principal_axes(self, features: torch.Tensor) -> None:
        features = self._normalize_features(features)
        self.mean = features.mean(dim=0)
        features -= self.mean
        variances, axes = torch.linalg.eigh(features.T @ features)
        relative_variances = variances.clamp(min=0) / (variances.mean() + 1e-12)
        axis_weights = (relative_variances + 0.01) ** -_WHITENING_EXPONENT
        self.axes = (axes * axis_weights).T.flip(0).contiguous()

    def add_embeddings(self, embeddings: torch.Tensor) -> None:
        """Append `embeddings` to the memory bank.

        Good cells vary more around an isolated entry, such as a speck of dust, so distances to it are reduced by its
        sparsity: the mean squared distance to its nearest neighbors, relative to the median.
        """
        existing_count = len(self.memory_offsets)
        self.memory = torch.cat([self.memory, embeddings])
        neighbor_count = min(_NEIGHBOR_COUNT + 1, len(self.memory))  # includes the entry itself
        squared_sums = []
        for chunk in torch.split(self.memory, 512):
            neighbor_distances = torch.cdist(chunk, self.memory).topk(neighbor_count, largest=False).values
            squared_sums.append(neighbor_distances.square().sum(dim=1))
        sparsity = torch.cat(squared_sums) / max(1, neighbor_count - 1)
        corrections = _SPARSITY_WEIGHT * (sparsity - sparsity.median())[existing_count:]
        self.memory_offsets = torch.cat([self.memory_offsets, embeddings.square().sum(dim=1) - corrections])

    def project_features(self, features: torch.Tensor) -> torch.Tensor:
        """cells x features -> cells x embedding size."""
        return (self._normalize_features(features) - self.mean) @ self.axes[:_EMBEDDING_SIZE].T

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """1 x channels x height x width -> the distances, 1 x 1 x rows x columns, and the mean features."""
        feature_map = self.encoder(images)
        features = self._normalize_features(feature_map[0].flatten(1).T)  # cells x features
        # With a bias, these products export as Gemm, which is never quantized.
        projections = functional.linear(features - self.mean, self.axes, torch.zeros_like(self.mean))
        # |x - m|^2 = |x|^2 + (|m|^2 - 2 x.m), and only the second term depends on the memory entry m.
        nearest_terms = functional.linear(-2 * projections[:, :_EMBEDDING_SIZE], self.memory, self.memory_offsets)
        squared_distances = nearest_terms.amin(dim=1) + projections.square().sum(dim=1)
        return squared_distances.clamp(min=0).sqrt().reshape(1, 1, *feature_map.shape[2:]), feature_map.mean(dim=(2, 3))

    def _normalize_features(self, features: torch.Tensor) -> torch.Tensor:
        """Scale each encoder layer's features to unit length, so that all layers have equal weight."""
        features_by_layer = torch.split(features, self.encoder.feature_widths, dim=1)
        return torch.cat([functional.normalize(layer_features, dim=1) for layer_features in features_by_layer], dim=1)


class CoresetSampler:
    """Selects up to `max_size` points from a stream, in bounded memory. `existing_points` count as already selected."""

    def __init__(self, max_size: int, seed: int, existing_points: torch.Tensor) -> None:
        self._max_size = max_size
        self._existing_points = existing_points
        self._generator = torch.Generator().manual_seed(seed)
        self._pool: list[torch.Tensor] = []
        self._pool_size = 0

    def add_points(self, points: torch.Tensor) -> None:
        self._pool.append(points)
        self._pool_size += len(points)
        if self._pool_size > _MAX_POOL_SIZE:
            self._pool = [self._subsample_pool(2 * self._max_size)]
            self._pool_size = len(self._pool[0])

    def select_points(self) -> torch.Tensor:
        return self._subsample_pool(self._max_size)

    def _subsample_pool(self, max_size: int) -> torch.Tensor:
        """Approximate greedy farthest-point sampling, drawing many points in each round."""
        points = torch.cat(self._pool)
        if len(points) <= max_size:
            return points
        squared_norms = points.square().sum(dim=1)
        distances = torch.full_like(squared_norms, 1e3)
        distances = _update_nearest_distances(distances, points, squared_norms, self._existing_points)
        selected_indices = []
        for round_slots in torch.arange(max_size).tensor_split(min(_MAX_SAMPLING_ROUNDS, max_size)):
            indices = torch.multinomial(distances.square() + 1e-20, len(round_slots), generator=self._generator)
            selected_indices.append(indices)
            distances = _update_nearest_distances(distances, points, squared_norms, points[indices])
        return points[torch.unique(torch.cat(selected_indices))]


def _update_nearest_distances(
    distances: torch.Tensor, points: torch.Tensor, squared_norms: torch.Tensor, selected_points: torch.Tensor
) -> torch.Tensor:
    """Return the minimum of `distances` and each point's squared distance to the nearest of `selected_points`."""
    if not len(selected_points):
        return distances
    for chunk in torch.split(selected_points, 256):
        nearest_terms = torch.addmm(chunk.square().sum(dim=1), points, chunk.T, alpha=-2).amin(dim=1)
        distances = torch.minimum(distances, (nearest_terms + squared_norms).clamp(min=0))
    return distances
