"""Robust estimation of an image's brightness range, for normalization and display."""

import numpy as np

from waferlens.core.arrays import Array, generate_golden_ratio_sequence

_SAMPLE_POSITIONS = np.sort(generate_golden_ratio_sequence(4096))
# Each tail is large enough to contain the defects, so that a small crop and a large scan of a scene scale equally.
_TAIL_SAMPLE_COUNT = len(_SAMPLE_POSITIONS) // 20


def estimate_brightness_range(pixels: Array) -> tuple[float, float]:
    """Return the start and length of the range in use, at any bit depth. Some pixel values may lie outside it."""
    values = pixels.reshape(-1)
    sample_indices = (_SAMPLE_POSITIONS * len(values)).astype(np.int64)
    sample = np.sort(values[sample_indices].astype(np.float32))
    low = float(sample[_TAIL_SAMPLE_COUNT])
    high = float(sample[-1 - _TAIL_SAMPLE_COUNT])
    min_value = float(values.min())
    max_value = float(values.max())
    if high in (low, max_value):  # a noiseless background, or an image that already fills its range
        return min_value, max_value - min_value
    # On a flat background the sample contains only noise. The defect then sets the range, but a hot pixel must not.
    min_span = min((max_value - min_value) / 2, max(abs(low), abs(high)))
    span = max(high - low, min_span)
    return (low + high - span) / 2, span
