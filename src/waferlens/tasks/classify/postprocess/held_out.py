"""A classifier's predictions on held-out images, stored with the model for recalibration and novelty detection."""

import base64
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
from safetensors.numpy import load, save

from waferlens.core.arrays import Array, Floats, Ints

_NEIGHBOR_COUNT = 3
_MAX_INDEXED_POINTS = 1000
_APPEARANCE_BYTES = 96


@dataclass(frozen=True, eq=False)
class HeldOutPredictions:
    truth: Ints  # the class index of each image's label
    logits: Floats  # images x heads x classes
    embeddings: Floats  # images x (defect, scene) x features
    groups: Ints  # duplicates and near duplicates share a group index
    digests: Array  # pixel digests, as uint64
    defect_groups: Ints  # the id of each image's physical defect; -1 if it is clean or training saw the defect

    @classmethod
    def from_bytes(cls, content: bytes) -> HeldOutPredictions:
        arrays = load(content)
        arrays.setdefault("defect_groups", np.arange(len(arrays["truth"])))  # before model format 6
        return cls(**arrays)

    def to_bytes(self) -> bytes:
        arrays = {field.name: np.ascontiguousarray(getattr(self, field.name)) for field in fields(self)}
        return bytes(save(arrays))

    def compute_neighbor_distances(
        self, embeddings: Floats, predicted_class: int, excluded_group: int = -1
    ) -> tuple[float, float]:
        """Return the defect's distance to its neighbors in `predicted_class`, and the scene's to those in any class."""
        defect_index = self._defect_indexes[predicted_class]
        if (defect_index.groups == excluded_group).all():  # the class has no other image, so use all classes
            defect_index = self._defect_indexes[-1]
        defect_distance = defect_index.compute_distance(self._normalize_embedding(embeddings[0]), excluded_group)
        scene_distance = self._scene_index.compute_distance(embeddings[1].astype(np.float32), excluded_group)
        return defect_distance, scene_distance

    def compute_leave_group_out_distances(self, predicted_classes: Ints) -> Floats:
        """Return each image's (defect, scene) distances to the images of the other groups."""
        distances = map(self.compute_neighbor_distances, self.embeddings, predicted_classes, self.groups, strict=True)
        return np.array(list(distances))

    def encode_appearance(self, embedding: Floats) -> str:
        """Compress the embedding's direction by signed feature hashing, which approximately preserves angles."""
        signed_features = self._normalize_embedding(embedding) * self._hash_signs
        bin_indices = np.arange(len(signed_features)) % _APPEARANCE_BYTES
        bin_sums = np.bincount(bin_indices, signed_features, _APPEARANCE_BYTES)
        scale = 127 / max(np.abs(bin_sums).max(), 1e-9)
        quantized = np.rint(bin_sums * scale).astype(np.int8)
        return base64.b64encode(quantized.tobytes()).decode()

    @cached_property
    def _hash_signs(self) -> Floats:
        """A fixed pseudo-random sign for each feature."""
        return np.asarray(np.sign(np.sin(np.arange(1, self.embeddings.shape[2] + 1) ** 2)))

    @cached_property
    def _mean_defect_embedding(self) -> Floats:
        return np.asarray(self.embeddings[:, 0].mean(axis=0, dtype=np.float32))

    @cached_property
    def _defect_indexes(self) -> list[_NeighborIndex]:
        """One index for each class, followed by one for all classes."""
        directions = self._normalize_embedding(self.embeddings[:, 0])
        class_masks = [self.truth == class_index for class_index in range(self.logits.shape[2])]
        class_indexes = [_NeighborIndex(directions[mask], self.groups[mask]) for mask in class_masks]
        return [*class_indexes, _NeighborIndex(directions, self.groups)]

    @cached_property
    def _scene_index(self) -> _NeighborIndex:
        return _NeighborIndex(self.embeddings[:, 1], self.groups)

    def _normalize_embedding(self, embedding: Floats) -> Floats:
        # Without centering, the component that all defects share would make any two of them similar.
        centered = embedding.astype(np.float32) - self._mean_defect_embedding
        return np.asarray(centered / np.maximum(np.linalg.norm(centered, axis=-1, keepdims=True), 1e-6))


class _NeighborIndex:
    """Brute-force nearest-neighbor search by Euclidean distance."""

    def __init__(self, points: Floats, groups: Ints) -> None:
        self.groups = groups[:_MAX_INDEXED_POINTS]
        self._points = points[:_MAX_INDEXED_POINTS].astype(np.float32)
        self._squared_norms = np.square(self._points).sum(axis=1)

    def compute_distance(self, point: Floats, excluded_group: int) -> float:
        """Return the mean distance to the nearest points outside `excluded_group`, or 0 if there are none."""
        dot_products = np.einsum("nd,d->n", self._points, point)
        squared_distances = self._squared_norms - 2 * dot_products + np.square(point).sum()
        nearest = np.sort(squared_distances[self.groups != excluded_group])[:_NEIGHBOR_COUNT]
        return float(np.sqrt(nearest.clip(min=0)).mean()) if len(nearest) else 0.0
