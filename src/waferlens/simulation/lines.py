"""Geometry of a line/space pattern with edge roughness and defects.

Lengths are in pixels. Transverse and longitudinal coordinates are rotated with the lines: across and along them.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from waferlens.core.arrays import Floats, Ints

CLASSES = ("line_collapse", "gap", "probable_gap", "bridge", "microbridge")

_MAX_PLACEMENT_ATTEMPTS = 10


@dataclass(frozen=True)
class LineDefect:
    """The class of a defect and its bounding rectangle in rotated coordinates."""

    class_name: str
    transverse_center: float
    longitudinal_center: float
    half_width: float
    half_length: float


class LinePattern:
    """Parallel lines, stored as (lines, positions) arrays of edge positions, line heights and space heights.

    Space i lies between lines i and i + 1.
    """

    def __init__(self, size: int, pitch: float, duty_cycle: float, angle: float, rng: np.random.Generator) -> None:
        self.pitch = pitch
        self.defects: list[LineDefect] = []
        self._rng = rng
        self._size = size
        self._angle = angle
        self._line_width = duty_cycle * pitch
        self._space_width = (1 - duty_cycle) * pitch
        self._half_extent = int(size / 2 * (abs(np.cos(angle)) + abs(np.sin(angle))) + 3 * pitch)
        self._positions = np.arange(2 * self._half_extent + 1, dtype=np.float32)
        line_count = int(2 * self._half_extent / pitch) + 2
        self._line_centers = (np.arange(line_count) + rng.random()) * pitch
        self._sidewall_width = pitch * rng.uniform(0.03, 0.12)
        y, x = np.indices((size, size), np.float32) + np.float32(0.5 - size / 2)
        self.transverse_coordinates, self.longitudinal_coordinates = self._rotate_coordinates(x, y)

        min_width = min(self._line_width, self._space_width)
        correlation_length = pitch * rng.uniform(0.15, 0.9)
        roughness = min_width * rng.uniform(0.015, 0.09)
        wiggle = self._generate_noise(pitch * rng.uniform(0.8, 3)) * min_width * rng.uniform(0, 0.06)
        centerlines = self._line_centers[:, None].astype(np.float32) + wiggle
        self._left_edges = centerlines - self._line_width / 2 + self._generate_noise(correlation_length) * roughness
        self._right_edges = centerlines + self._line_width / 2 + self._generate_noise(correlation_length) * roughness
        # Defect-free resist is also uneven: its height varies, and the spaces contain faint residue.
        self._line_heights = 1 + self._generate_noise(pitch * rng.uniform(0.15, 0.7)) * rng.uniform(0, 0.1)
        residue = np.abs(self._generate_noise(pitch * rng.uniform(0.1, 0.5))) * rng.uniform(0, 0.11)
        self._space_heights = np.minimum(residue, 0.3)

    def compute_height_map(self) -> Floats:
        """Return about 0 in a space and 1 on a line."""
        transverse = self.transverse_coordinates
        left_lines = np.floor((transverse - self._line_centers[0]) / self.pitch).astype(np.int32)
        # Flat indices of the two lines between which each pixel lies.
        left_indices: Ints = left_lines * len(self._positions) + self.longitudinal_coordinates.astype(np.int32)
        right_indices = left_indices + len(self._positions)
        height_map = self._space_heights.take(left_indices)
        for indices in (left_indices, right_indices):
            signed_distance = np.minimum(
                transverse - self._left_edges.take(indices), self._right_edges.take(indices) - transverse
            )
            profile = np.clip(signed_distance / self._sidewall_width + 0.5, 0, 1)
            height_map = np.maximum(height_map, profile * self._line_heights.take(indices))
        return np.asarray(height_map, np.float32)

    def add_defect(self, class_name: str) -> None:
        """Add a defect at a random position clear of all others. If no attempt finds one, nothing is added."""
        rng = self._rng
        pitch = self.pitch
        is_axis_aligned = abs(np.sin(2 * self._angle)) < 0.2
        length_ranges = {  # in pitches
            "line_collapse": (4, 14 if is_axis_aligned else 6),
            "gap": (0.25, 1.8),
            "probable_gap": (0.4, 1.2),
            "bridge": (0.7, 2.0),
            "microbridge": (0.1, 0.4),
        }
        half_length = pitch * rng.uniform(*length_ranges[class_name]) / 2
        is_on_line = class_name in ("gap", "probable_gap")
        if class_name == "line_collapse":
            half_width = pitch
        elif is_on_line:
            half_width = self._line_width / 2
        else:
            half_width = self._space_width / 2

        for _ in range(_MAX_PLACEMENT_ATTEMPTS):
            x, y = rng.uniform(-1, 1, 2) * (self._size / 2 - 0.9 * pitch)
            transverse, longitudinal = map(float, self._rotate_coordinates(x, y))
            line_position = (transverse - self._line_centers[0]) / pitch
            if is_on_line:
                line_index = int(line_position + 0.5)
                transverse_center = self._line_centers[line_index]
            else:
                line_index = int(line_position)
                transverse_center = self._line_centers[line_index] + pitch / 2
            defect = LineDefect(class_name, transverse_center, longitudinal, half_width, half_length)
            if all(self._are_separated(defect, other) for other in self.defects):
                self._apply_defect(defect, line_index)
                self.defects.append(defect)
                return

    def _apply_defect(self, defect: LineDefect, line_index: int) -> None:
        rng = self._rng
        pitch = self.pitch
        distance = np.abs(self._positions - defect.longitudinal_center) - defect.half_length  # negative inside
        core = np.clip(0.5 - distance / (pitch * rng.uniform(0.05, 0.15)), 0, 1)
        # Resist does not break or bridge abruptly: the line or the space tapers towards the defect.
        taper = np.exp(-np.maximum(distance, 0) / (pitch * rng.uniform(0.08, 0.6)))
        first_edge_fraction = rng.uniform(0.25, 0.75)  # of the displacement; the second edge gets the remainder
        if defect.class_name == "line_collapse":
            displacement = (1 - np.tanh(distance / (0.6 * pitch))) / 2 * self._space_width * rng.uniform(1, 1.15)
            for edges in (self._left_edges, self._right_edges):
                edges[line_index] += displacement * first_edge_fraction
                edges[line_index + 1] -= displacement * (1 - first_edge_fraction)
        elif defect.class_name in ("bridge", "microbridge"):
            displacement = taper * self._space_width * rng.uniform(0.1, 0.85)
            self._right_edges[line_index] += displacement * first_edge_fraction
            self._left_edges[line_index + 1] -= displacement * (1 - first_edge_fraction)
            bridge_height = rng.uniform(0.85, 1) if defect.class_name == "bridge" else rng.uniform(0.5, 1)
            self._space_heights[line_index] = np.maximum(self._space_heights[line_index], core * bridge_height)
        else:
            if defect.class_name == "gap":
                displacement = taper * self._line_width * rng.uniform(0.1, 0.7)
                height_loss = core * rng.uniform(0.85, 1)
            else:
                necking = np.exp(-(((distance + defect.half_length) / defect.half_length) ** 2) / 1.5)
                displacement = necking * self._line_width * rng.uniform(0.5, 0.75)
                height_loss = necking * rng.uniform(0.1, 0.45)
            self._left_edges[line_index] += displacement * first_edge_fraction
            self._right_edges[line_index] -= displacement * (1 - first_edge_fraction)
            self._line_heights[line_index] *= 1 - height_loss

    def _are_separated(self, first: LineDefect, second: LineDefect) -> bool:
        transverse_distance = abs(first.transverse_center - second.transverse_center)
        longitudinal_distance = abs(first.longitudinal_center - second.longitudinal_center)
        transverse_gap = transverse_distance - first.half_width - second.half_width
        longitudinal_gap = longitudinal_distance - first.half_length - second.half_length
        return transverse_gap > 0.8 * self.pitch or longitudinal_gap > 1.5 * self.pitch

    def _rotate_coordinates(self, x: Floats, y: Floats) -> tuple[Floats, Floats]:
        """Convert `x` and `y`, relative to the image center, to transverse and longitudinal coordinates."""
        cos = float(np.cos(self._angle))
        sin = float(np.sin(self._angle))
        return x * cos + y * sin + self._half_extent, y * cos - x * sin + self._half_extent

    def _generate_noise(self, correlation_length: float) -> Floats:
        """Return unit-variance noise with exponential correlation along each line, like measured edge roughness."""
        max_lag = int(3 * correlation_length)
        lags = np.arange(-max_lag, max_lag + 1)
        kernel = np.exp(-np.abs(lags) / correlation_length * 2).astype(np.float32)
        kernel = kernel[None] / np.linalg.norm(kernel)
        white_noise = self._rng.standard_normal((len(self._line_centers), len(self._positions)), np.float32)
        return np.asarray(cv2.filter2D(white_noise, -1, kernel, borderType=cv2.BORDER_REFLECT))
