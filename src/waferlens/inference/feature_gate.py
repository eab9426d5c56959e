"""The part of the quality gate that judges an image by the network's mean features. Field names are stored.

It works on an image's *vector*: those features, followed by the pixel statistics.
"""

from dataclasses import dataclass, fields

import numpy as np
from safetensors.numpy import load, save

from waferlens.core.arrays import Floats

_ANOMALY_ALLOWANCE = 0.2  # a strong defect moves the probe scores a little too; a fault moves one by about 1
_LOW_MAGNIFICATION = "as if lower in magnification"
_DISTANCE_MESSAGE = "another pattern or surface"
# What each probe detects, in the order of the stored rows.
_PROBE_MESSAGES = (
    "as if out of focus",
    "as if out of focus",  # with the noise of a sharp image
    _LOW_MAGNIFICATION,  # a wider field in an image of the same size
    "as if higher in magnification",
    "as if partly blank",  # gray
    "as if partly blank",  # dark
)


@dataclass(frozen=True, eq=False)
class FeatureSpace:
    """The Mahalanobis distance under a covariance that is a low-rank matrix plus a multiple of the identity."""

    mean: Floats
    gains: Floats  # scale each component so that the identity term has unit variance
    axes: Floats  # one principal axis per row, scaled by the square root of the variance share that it explains

    def compute_distance(self, vector: Floats) -> float:
        scaled = (vector - self.mean) * self.gains
        # einsum instead of a matrix product, because BLAS would start threads that compete with the engine's.
        projections = np.einsum("ad,d->a", self.axes, scaled)
        return float(max(np.einsum("d,d", scaled, scaled) - np.einsum("a,a", projections, projections), 0) ** 0.5)


@dataclass(frozen=True, eq=False)
class FeatureGate(FeatureSpace):
    """A probe is a linear discriminant between the training images and copies of them with one acquisition fault."""

    probe_weights: Floats  # one row per probe
    limits: Floats  # for each probe, then for the distance
    # The features of a small image are dominated by its border and vary more, so it has limits of its own.
    small_limits: Floats
    # Tells a whole field at a low magnification from a crop. The last value is the bias; a positive score rejects.
    size_probe: Floats
    max_areas: Floats  # in working pixels: up to which `small_limits` apply, and up to which `size_probe` does

    @classmethod
    def from_bytes(cls, content: bytes) -> FeatureGate:
        return cls(**load(content))

    def to_bytes(self) -> bytes:
        return bytes(save({field.name: np.ascontiguousarray(getattr(self, field.name)) for field in fields(self)}))

    def compute_scores(self, vector: Floats) -> Floats:
        """Return the values that are compared with the limits."""
        return np.append(np.einsum("pd,d->p", self.probe_weights, vector), self.compute_distance(vector))

    def describe_difference(self, vector: Floats, area: int, has_local_anomaly: bool) -> str | None:
        """Return how an image of `area` working pixels differs from the training images, or None if it is familiar."""
        max_small_area, max_probed_area = self.max_areas.tolist()
        if area < max_probed_area and np.einsum("d,d", self.size_probe[:-1], vector) + self.size_probe[-1] > 0:
            return _LOW_MAGNIFICATION
        limits = self.small_limits if area < max_small_area else self.limits
        *probe_excesses, distance_excess = (self.compute_scores(vector) - limits).tolist()
        probe_excess, message = max(zip(probe_excesses, _PROBE_MESSAGES, strict=True))
        if probe_excess > (_ANOMALY_ALLOWANCE if has_local_anomaly else 0):
            return message
        return _DISTANCE_MESSAGE if distance_excess > 0 and not has_local_anomaly else None
