"""The quality gate for out-of-distribution images, shared by all tasks.

A network's output for a blank, blurred or unrelated image is arbitrary, so such an image must go to review. The gate
compares pixel statistics with their ranges in the training data, and then the network's features with theirs.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import cv2
import numpy as np

from waferlens.core.arrays import Floats
from waferlens.core.image import to_gray
from waferlens.core.reasons import Reason, ReasonCode
from waferlens.inference.card import Preprocessing
from waferlens.inference.feature_gate import FeatureGate
from waferlens.inference.frames import Frame, check_pixel_size
from waferlens.inference.model_directory import FEATURE_GATE_FILE, ModelDirectory
from waferlens.inference.verdict import Findings, QualityCheck

type StatisticRanges = Mapping[str, tuple[float, float]]

EDGE_ORIENTATION_KEY = "uprightness"  # stored in model cards

_TRAINING_BASELINE = "the training images"
_MIN_UNIFORM_ORIENTATION = 0.1
_PATCH_SIDE = 48
_PATCHES_PER_SIDE = 4
_MIN_IMAGE_SIDE = 12


class _StatisticSpec(NamedTuple):
    tolerance: float  # the minimum margin added to each end of the training range
    too_low_message: str
    too_high_message: str


class _GradientStatistics(NamedTuple):
    energy: float
    coherence: float  # 1 if all edges are parallel, 0 if no direction dominates
    edge_orientation: float  # 1 if all edges are vertical, -1 if all are horizontal


_STATISTICS = {
    "sharpness": _StatisticSpec(0.2, "out of focus", "sharper or noisier"),
    "coarse_sharpness": _StatisticSpec(
        0.2,
        "a coarser pattern (wider pitch, higher magnification or blur)",
        "a finer pattern (narrower pitch, lower magnification or pure noise)",
    ),
    "grain": _StatisticSpec(0.45, "less noise, as if out of focus", "more noise"),
    "saturation": _StatisticSpec(0.15, "fewer saturated pixels", "saturated"),
    "blank_share": _StatisticSpec(0.15, "fewer blank areas", "partly blank"),
    "contrast": _StatisticSpec(0.9, "much lower in contrast", "much higher in contrast"),
    "mid_tones": _StatisticSpec(0.15, "fewer mid-tones", "more mid-tones"),
    "direction": _StatisticSpec(0.25, "fewer parallel lines", "more parallel lines"),
    EDGE_ORIENTATION_KEY: _StatisticSpec(0.3, "more horizontal edges", "more vertical edges"),
}


@dataclass(frozen=True)
class QualityGate:
    """The pixel size range, image statistic ranges and feature distribution of a model's training images."""

    preprocessing: Preprocessing
    ranges: StatisticRanges
    feature_gate: FeatureGate | None = None  # since model format 6, except for die maps

    @classmethod
    def from_model(cls, model_directory: ModelDirectory) -> QualityGate:
        card = model_directory.card
        if FEATURE_GATE_FILE not in card.checksums:
            return cls(card.preprocessing, card.gate)
        return cls(card.preprocessing, card.gate, FeatureGate.from_bytes(model_directory.read_file(FEATURE_GATE_FILE)))

    def check_frame(
        self, frame: Frame, pixel_size_nm: float | None, scene_features: Floats | None, has_local_anomaly: bool = False
    ) -> Reason | None:
        """Return the reason why `frame` must not get an automated verdict, or None.

        A gate that was fitted to good images takes a strong defect for an unfamiliar image. With `has_local_anomaly`,
        only the signs of an acquisition fault count.
        """
        if reason := check_pixel_size(pixel_size_nm, self.preprocessing):
            return reason
        statistics = compute_image_statistics(frame)
        if reason := check_image_statistics(frame, statistics, {} if has_local_anomaly else self.ranges):
            return reason
        if not statistics or self.feature_gate is None or scene_features is None:
            return None
        vector = np.concatenate([scene_features, list(statistics.values())])
        difference = self.feature_gate.describe_difference(vector, frame.width * frame.height, has_local_anomaly)
        if difference is None:
            return None
        return Reason(ReasonCode.UNFAMILIAR_IMAGE, baseline=_TRAINING_BASELINE, differences=difference)

    def create_check(self, frame: Frame, pixel_size_nm: float | None, findings: Findings) -> QualityCheck:
        """The result is cached, because a recipe decides the verdict of each step and then that of the image."""
        features = findings.scene_features
        return cache(partial(self.check_frame, frame, pixel_size_nm, features, findings.has_local_anomaly))


def list_statistic_tolerances() -> list[float]:
    """Return the change that is harmless in each value of `compute_image_statistics`."""
    return [spec.tolerance for spec in _STATISTICS.values()]


def compute_image_statistics(frame: Frame) -> dict[str, float] | None:
    """Return the gate's statistics, or None if the frame is blank or too small.

    They are computed on a fixed grid of small patches, so that the cost is independent of the image size.
    """
    height, width = frame.pixels.shape[:2]
    if frame.intensity_range == 0 or min(width, height) < _MIN_IMAGE_SIDE:
        return None
    side = min(_PATCH_SIDE, width, height) // 4 * 4
    stack = _stack_patches(frame, side)
    # Pooling removes shot noise, which would otherwise hide a loss of focus.
    full, half, quarter = (_compute_gradient_statistics(stack, side, pooling) for pooling in (1, 2, 4))
    patches = stack.reshape(-1, side, side)
    flat_patches = stack.reshape(len(patches), -1)
    minima = flat_patches.min(axis=1)
    maxima = flat_patches.max(axis=1)
    is_saturated = (stack == minima.min()) | (stack == maxima.max())
    grain = np.diff(np.diff(patches, axis=1), axis=2)  # the mixed derivative is zero along straight lines
    max_magnitude = max(abs(frame.black_level), abs(frame.black_level + frame.intensity_range))
    return {
        "sharpness": math.log(full.energy / half.energy) / 2,
        "coarse_sharpness": math.log(half.energy / quarter.energy) / 2,
        "grain": math.log(float(grain.std()) + 1e-3),
        "saturation": np.count_nonzero(is_saturated) / stack.size,
        "blank_share": np.count_nonzero(minima == maxima) / len(patches),
        "contrast": math.log(frame.intensity_range / max_magnitude),
        "mid_tones": np.count_nonzero((stack > 0.25) & (stack < 0.75)) / stack.size,
        "direction": max(half.coherence, quarter.coherence),
        EDGE_ORIENTATION_KEY: half.edge_orientation,
    }


def compute_statistic_ranges(frames: Sequence[Frame]) -> dict[str, tuple[float, float]]:
    frame_statistics = _collect_statistics(frames)
    if not frame_statistics:
        return {}
    ranges = {}
    for name, spec in _STATISTICS.items():
        # Quantiles keep outliers from widening the range. The margin grows for small samples, which understate it.
        low, high = np.quantile([statistics[name] for statistics in frame_statistics], (0.005, 0.995))
        margin = max(spec.tolerance, (high - low) * (0.1 + 3 / len(frame_statistics)))
        ranges[name] = (round(float(low - margin), 4), round(float(high + margin), 4))
    return ranges


def has_uniform_orientation(frames: Sequence[Frame]) -> bool:
    """Return whether the patterns of nearly all frames are vertical, or nearly all horizontal."""
    orientations = [statistics[EDGE_ORIENTATION_KEY] for statistics in _collect_statistics(frames[:200])]
    low, high = np.quantile(orientations or [0], (0.15, 0.85))
    return bool(low > _MIN_UNIFORM_ORIENTATION or high < -_MIN_UNIFORM_ORIENTATION)


def check_image_statistics(
    frame: Frame, statistics: Mapping[str, float] | None, ranges: StatisticRanges, baseline: str = _TRAINING_BASELINE
) -> Reason | None:
    """Return why the frame's `statistics` are out of range, or None. `baseline` names the source of `ranges`."""
    if statistics is None:
        return Reason(ReasonCode.BLANK_IMAGE if frame.intensity_range == 0 else ReasonCode.IMAGE_TOO_SMALL)
    differences = []
    for name, (low, high) in ranges.items():
        if not low <= statistics[name] <= high:
            spec = _STATISTICS[name]
            differences.append(spec.too_low_message if statistics[name] < low else spec.too_high_message)
    if not differences:
        return None
    return Reason(ReasonCode.UNFAMILIAR_IMAGE, baseline=baseline, differences="; ".join(differences))


def _collect_statistics(frames: Sequence[Frame]) -> list[dict[str, float]]:
    """Return the statistics of each frame that is neither blank nor too small."""
    return [statistics for statistics in map(compute_image_statistics, frames) if statistics]


def _stack_patches(frame: Frame, side: int) -> Floats:
    """Return a grid of gray patches as [patch count * side, side], with the intensity range mapped to [0, 1]."""
    pixels = frame.pixels_without_reference
    height, width = pixels.shape[:2]
    x_starts = [(width - side) * index // (_PATCHES_PER_SIDE - 1) for index in range(_PATCHES_PER_SIDE)]
    y_starts = [(height - side) * index // (_PATCHES_PER_SIDE - 1) for index in range(_PATCHES_PER_SIDE)]
    patches = [pixels[y : y + side, x : x + side] for y in y_starts for x in x_starts]
    stack = to_gray(np.concatenate(patches))
    return (stack.astype(np.float32) - frame.black_level) / frame.intensity_range


def _compute_gradient_statistics(stack: Floats, side: int, pooling: int) -> _GradientStatistics:
    """Measure the gradients within each patch of `stack`, after downscaling by the factor `pooling`."""
    if pooling > 1:
        stack = np.asarray(cv2.resize(stack, None, fx=1 / pooling, fy=1 / pooling, interpolation=cv2.INTER_AREA))
    patches = stack.reshape(-1, side // pooling, side // pooling)
    diagonal = patches[:, 1:, 1:] - patches[:, :-1, :-1]
    antidiagonal = patches[:, :-1, 1:] - patches[:, 1:, :-1]
    dx = (diagonal + antidiagonal).ravel()
    dy = (diagonal - antidiagonal).ravel()
    # The entries of the structure tensor.
    xx = float(np.einsum("i,i", dx, dx)) / len(dx)
    yy = float(np.einsum("i,i", dy, dy)) / len(dx)
    xy = float(np.einsum("i,i", dx, dy)) / len(dx)
    energy = xx + yy + 1e-9
    coherence = math.hypot(xx - yy, 2 * xy) / energy
    return _GradientStatistics(energy, coherence, edge_orientation=(xx - yy) / energy)
