"""Rendering of a height map as a scanning electron microscope (SEM) image."""

import cv2
import numpy as np

from waferlens.core.arrays import Array, Floats

_INVERTED_PROBABILITY = 0.12
_EDGE_GLOW_PROBABILITY = 0.55


def render_sem_image(
    height_map: Floats, feature_size: float, rng: np.random.Generator, noise_rng: np.random.Generator | None = None
) -> Array:
    """Return an 8-bit image with random edge glow, beam blur, shading and shot noise.

    `rng` draws the imaging parameters and `noise_rng` (default: `rng`) the noise. Two calls with a separate
    `noise_rng` and equally seeded `rng` therefore share their optics.
    """
    noise_rng = noise_rng or rng
    if rng.random() < _INVERTED_PROBABILITY:
        # If the lines are darker than the spaces, only their edge glow identifies them.
        edge_glow = rng.uniform(0.7, 2)
        material_contrast = -rng.uniform(0.3, 0.8)
    else:
        edge_glow = rng.uniform(0.1, 2)
        if rng.random() >= _EDGE_GLOW_PROBABILITY:
            edge_glow = 0.0
        material_contrast = rng.uniform(0.25 if edge_glow > 1 else 0.7, 1)
    # The secondary electron yield is highest just inside an edge, and lowest at its foot.
    relief = height_map - _blur_image(height_map, feature_size * rng.uniform(0.04, 0.1))
    edge_signal = 2.5 * np.maximum(relief, 0) + rng.uniform(0, 0.8) * np.minimum(relief, 0)
    signal = material_contrast * height_map + edge_glow * edge_signal
    beam_sigma = max(0.5, feature_size * rng.uniform(0.015, 0.075))
    signal = _blur_image(signal, beam_sigma)
    low, high = np.quantile(signal[::5, ::5], (0.02, 0.98))
    signal = (signal - float(low)) / float(high - low)

    pedestal = rng.uniform(0.15, 1.2)
    shading_knots = noise_rng.standard_normal((3, 3), np.float32)
    shading = cv2.resize(shading_knots, height_map.shape[::-1], interpolation=cv2.INTER_CUBIC)
    signal = np.maximum(signal + pedestal, 0.02) * (1 + shading * rng.uniform(0, 0.05))
    # Shot noise grows with the square root of the signal. Finer sampling spreads the dose, so it can be noisier.
    noise_level = rng.uniform(0.02, 0.1 + 0.004 * feature_size)
    noise = noise_rng.standard_normal(height_map.shape, np.float32)
    detector_lag = rng.uniform(0, 0.6)  # along the scan line
    noise[:, 1:] += detector_lag * noise[:, :-1]
    signal += noise * np.sqrt(signal / (pedestal + 0.5)) * (noise_level / float(np.hypot(1, detector_lag)))
    scan_line_offsets = noise_rng.standard_normal((len(height_map), 1), np.float32) * rng.uniform(0, 0.025)
    signal += scan_line_offsets
    gain = rng.uniform(80, 225) / (pedestal + 1)
    return np.asarray(np.clip(signal * gain, 0, 255), np.uint8)


def _blur_image(values: Floats, sigma: float) -> Floats:
    return np.asarray(cv2.GaussianBlur(values, (0, 0), sigma))
