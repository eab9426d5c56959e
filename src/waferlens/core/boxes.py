"""Geometry of axis-aligned boxes, stored as rows of x1, y1, x2, y2."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from waferlens.core.arrays import Array, Floats, Ints

_MAX_BRUTE_FORCE_BOXES = 100  # up to this count, comparing all pairs is faster than a sweep


@dataclass(frozen=True, eq=False)
class Boxes:
    """Boxes with a class index and a score each. Ground-truth boxes have a score of 1."""

    corners: Floats
    classes: Ints
    scores: Floats

    def __len__(self) -> int:
        return len(self.classes)

    def __getitem__(self, index: Array | slice) -> Boxes:
        return Boxes(self.corners[index], self.classes[index], self.scores[index])

    @classmethod
    def from_labels(cls, corners: object, classes: object) -> Boxes:
        class_indices = np.asarray(classes, np.int64)
        return cls(np.asarray(corners, np.float64).reshape(-1, 4), class_indices, np.ones(len(class_indices)))

    @classmethod
    def concatenate(cls, parts: list[Boxes]) -> Boxes:
        if not parts:
            return cls.from_labels([], [])
        if len(parts) == 1:
            return parts[0]
        return cls(
            np.concatenate([part.corners for part in parts]),
            np.concatenate([part.classes for part in parts]),
            np.concatenate([part.scores for part in parts]),
        )

    def sort_by_score(self) -> Boxes:
        """Return the boxes in descending order of score. Ties keep their order."""
        return self[np.argsort(-self.scores, kind="stable")]

    def scale_corners(self, x_scale: float, y_scale: float) -> Boxes:
        return Boxes(self.corners * (x_scale, y_scale, x_scale, y_scale), self.classes, self.scores)

    def flip_corners(self, flips: Sequence[bool], size: Sequence[float] | Array) -> Boxes:
        """Mirror the boxes in an image of `size` (width, height). `flips` is (horizontal, vertical)."""
        mirrored_corners = np.tile(size, 2) - self.corners[:, [2, 3, 0, 1]]
        return Boxes(np.where(np.tile(flips, 2), mirrored_corners, self.corners), self.classes, self.scores)

    def clip_to_image(self, width: float, height: float) -> Boxes:
        """Clip the boxes to the image bounds, and drop those that lie outside."""
        corners = np.minimum(np.maximum(self.corners, 0), (width, height, width, height))
        return Boxes(corners, self.classes, self.scores)[compute_box_area(corners) > 0]


def get_box_sides(corners: Floats) -> Floats:
    """Return width and height: (..., 4) -> (..., 2)."""
    return corners[..., 2:] - corners[..., :2]


def compute_box_area(corners: Floats) -> Floats:
    sides = np.maximum(get_box_sides(corners), 0)
    return sides[..., 0] * sides[..., 1]


def compute_intersection_area(first: Floats, second: Floats) -> Floats:
    top_left = np.maximum(first[..., :2], second[..., :2])
    bottom_right = np.minimum(first[..., 2:], second[..., 2:])
    sides: Floats = np.maximum(bottom_right - top_left, 0)
    return sides[..., 0] * sides[..., 1]


def compute_iou(first: Floats, second: Floats) -> Floats:
    """Intersection over union. It broadcasts, so `compute_iou(first[:, None], second)` is the pairwise matrix."""
    intersection = compute_intersection_area(first, second)
    union = compute_box_area(first) + compute_box_area(second) - intersection
    return np.asarray(intersection / np.maximum(union, 1e-12))


def find_overlapping_pairs(corners: Floats) -> tuple[Ints, Ints]:
    """Return the indices i < j of all overlapping boxes, in sub-quadratic time."""
    if len(corners) < 2:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    if len(corners) <= _MAX_BRUTE_FORCE_BOXES:
        return _find_pairs_by_brute_force(corners)
    return _find_pairs_by_sweep(corners)


def _find_pairs_by_brute_force(corners: Floats) -> tuple[Ints, Ints]:
    x1, y1, x2, y2 = corners.T
    starts_before_end = (x1[:, None] < x2) & (y1[:, None] < y2)
    first, second = np.nonzero(starts_before_end & starts_before_end.T)
    keep = first < second
    return first[keep], second[keep]


def _find_pairs_by_sweep(corners: Floats) -> tuple[Ints, Ints]:
    """Enter each box in every horizontal band that it touches, then sweep along each band."""
    x1, y1, x2, y2 = (corners - corners.min()).astype(np.float64).T
    band_height = 2 * float((y2 - y1).mean()) + 1e-3 * float(y2.max()) + 1e-9
    top_bands = (y1 // band_height).astype(np.int64)
    bottom_bands = (y2 // band_height).astype(np.int64)
    box_indices, bands = _expand_ranges(top_bands, bottom_bands + 1)

    # The offsets put the bands end to end on one axis, so that a single sort covers all of them.
    band_offsets = bands * (x2.max() + 1)
    order = np.argsort(band_offsets + x1[box_indices])
    box_indices = box_indices[order]
    bands = bands[order]
    band_offsets = band_offsets[order]
    sweep_stops = np.searchsorted(band_offsets + x1[box_indices], band_offsets + x2[box_indices])
    left_entries, right_entries = _expand_ranges(np.arange(1, len(box_indices) + 1), sweep_stops)

    first = box_indices[left_entries]
    second = box_indices[right_entries]
    # A pair that shares several bands is reported only from the topmost of them.
    is_top_shared_band = bands[left_entries] == np.maximum(top_bands[first], top_bands[second])
    keep = is_top_shared_band & (y1[first] < y2[second]) & (y1[second] < y2[first])
    return np.minimum(first, second)[keep], np.maximum(first, second)[keep]


def _expand_ranges(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """Return every (i, k) with starts[i] <= k < stops[i], as two arrays."""
    lengths = np.maximum(stops - starts, 0)
    range_indices = np.repeat(np.arange(len(lengths)), lengths)
    offsets = starts - np.cumsum(lengths) + lengths
    return range_indices, np.arange(len(range_indices)) + offsets[range_indices]
