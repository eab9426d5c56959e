"""Periodic die patterns, modeled as the signed distance from their feature edges. Lengths are in pixels."""

from dataclasses import dataclass

import cv2
import numpy as np

from waferlens.core.arrays import Floats

_PATTERN_TYPES = ("lines", "holes", "pads", "dashes")
_PITCHES_PER_SIDE_RANGE = (5, 10)


@dataclass(frozen=True, eq=False)
class DiePattern:
    pattern_type: str
    pitch: float
    duty_cycle: float
    transverse_coordinates: Floats  # the position of each pixel in the pattern, in pitches
    longitudinal_coordinates: Floats
    roughness: Floats

    @classmethod
    def create_random(cls, size: int, rng: np.random.Generator) -> DiePattern:
        pitch = size / rng.uniform(*_PITCHES_PER_SIDE_RANGE)
        angle = rng.integers(2) * np.pi / 2 + rng.normal(0, np.radians(1.5))
        transverse_phase, longitudinal_phase = rng.random(2).tolist()
        roughness = generate_smooth_noise(size, pitch / 4, rng) * (pitch * rng.uniform(0.004, 0.015))
        y, x = np.indices((size, size), np.float32) / np.float32(pitch)
        cos = float(np.cos(angle))
        sin = float(np.sin(angle))
        return cls(
            pattern_type=str(rng.choice(_PATTERN_TYPES)),
            pitch=pitch,
            duty_cycle=rng.uniform(0.42, 0.6),
            transverse_coordinates=x * cos + y * sin + transverse_phase,
            longitudinal_coordinates=y * cos - x * sin + longitudinal_phase,
            roughness=roughness,
        )

    def compute_height_map(self, shift: Floats | float = 0, growth: Floats | float = 0) -> Floats:
        """Return 0 where etched and 1 elsewhere. Features move sideways by `shift` and widen by `growth` pitches."""
        transverse = self.transverse_coordinates + shift
        transverse_offset = np.abs(transverse % 1 - 0.5)  # from the center of the feature
        longitudinal_offset = np.abs(self.longitudinal_coordinates % 1 - 0.5)
        half_width = self.duty_cycle / 2
        if self.pattern_type == "lines":
            signed_distance = half_width - transverse_offset
        elif self.pattern_type == "holes":
            signed_distance = half_width - np.hypot(transverse_offset, longitudinal_offset)
        elif self.pattern_type == "pads":
            signed_distance = half_width - np.maximum(transverse_offset, longitudinal_offset)
        else:
            staggered_offset = np.abs((self.longitudinal_coordinates + np.floor(transverse)) % 2 - 1)
            signed_distance = np.minimum(half_width - transverse_offset, 0.75 - staggered_offset)
        distance_px = (signed_distance + growth / 2) * self.pitch + self.roughness
        features = np.clip(distance_px / (0.08 * self.pitch) + 0.5, 0, 1)
        return np.asarray(1 - features if self.pattern_type == "holes" else features, np.float32)


def generate_smooth_noise(size: int, correlation_length: float, rng: np.random.Generator) -> Floats:
    """Return (size, size) noise of about unit variance, correlated over `correlation_length` pixels."""
    knot_count = max(2, round(size / correlation_length))
    white_noise = rng.standard_normal((knot_count, knot_count), np.float32)
    return np.asarray(cv2.resize(white_noise, (size, size), interpolation=cv2.INTER_CUBIC))
