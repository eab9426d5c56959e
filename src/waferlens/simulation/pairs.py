"""Simulated die-to-die pairs: an image with defects of a few pixels, and a reference die of the same 2-D layout."""

from dataclasses import dataclass
from itertools import pairwise

import cv2
import numpy as np

from waferlens.core.arrays import Array, Floats
from waferlens.core.boxes import Boxes
from waferlens.simulation.die_patterns import generate_smooth_noise
from waferlens.simulation.microscope import render_sem_image
from waferlens.simulation.scenes import Scene

CLASSES = ("extra", "missing", "particle")

_MAX_SHIFT = 30
_MARGIN = 12  # rendered and then cropped, because features outside the frame affect the image
_LAYOUT_PITCH = 32  # pixels per cell of the layout, before scaling
_DEFECT_RADIUS_RANGE = (1.5, 4.5)
_CLEAN_PROBABILITY = 0.25
_PARTICLE_HEIGHT = 0.8


@dataclass(frozen=True)
class DiePair:
    scene: Scene
    reference: Array
    shift: Floats  # x and y of the image's first pixel in the reference


def generate_die_pair(size: int, rng: np.random.Generator) -> DiePair:
    pitch = rng.uniform(12, 32)
    roughness = rng.uniform(0.1, 0.5)
    cells_per_side = int((size + 2 * (_MAX_SHIFT + _MARGIN)) / pitch) + 2
    layout = _generate_layout(cells_per_side, rng)
    shift = rng.uniform(-1, 1, 2) * min(_MAX_SHIFT, size / 11)
    height_map = _render_height_map(layout, size + 2 * _MARGIN, shift, pitch, roughness, rng)
    reference_height_map = _render_height_map(layout, size + 2 * _MARGIN, np.zeros(2), pitch, roughness, rng)

    mask = np.zeros((size, size), np.uint8)
    corners = []
    class_indices = []
    # Defects lie in the overlap of the two dies.
    min_position = np.maximum(0, -shift) + 8
    max_position = size + np.minimum(0, -shift) - 8
    attempt_count = 0 if rng.random() < _CLEAN_PROBABILITY else rng.integers(1, 5)
    for _ in range(attempt_count):
        x, y = rng.uniform(min_position, max_position).astype(int)
        has_nearby_defect = mask[max(0, y - 20) : y + 21, max(0, x - 20) : x + 21].any()
        if has_nearby_defect:
            continue
        window = np.s_[y - 7 : y + 8, x - 7 : x + 8]
        class_index, is_changed = _add_defect(height_map[_MARGIN:, _MARGIN:][window], rng)
        mask[window][is_changed] = class_index + 1
        left, top, width, height = cv2.boundingRect(is_changed.view(np.uint8))
        box_in_window = (left - 2, top - 2, left + width + 2, top + height + 2)
        corners.append(np.add(box_in_window, (x - 7, y - 7, x - 7, y - 7)))
        class_indices.append(class_index)
    boxes = Boxes.from_labels(corners, class_indices).clip_to_image(size, size)

    optics_seed = int(rng.integers(2**32))
    frame = np.s_[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN]
    pixels = render_sem_image(height_map, pitch, np.random.default_rng(optics_seed), rng)[frame]
    reference = render_sem_image(reference_height_map, pitch, np.random.default_rng(optics_seed), rng)[frame]
    reference = np.clip(reference * rng.uniform(0.85, 1.1) + rng.uniform(-10, 10), 0, 255).astype(np.uint8)
    return DiePair(Scene(pixels.copy(), boxes, mask), reference, shift)


def _generate_layout(cells_per_side: int, rng: np.random.Generator) -> Floats:
    """Return the signed distance field, positive inside features, of blocks of wires with jogs, contacts and pads."""
    pitch = _LAYOUT_PITCH
    features = np.zeros((cells_per_side * pitch, cells_per_side * pitch), np.uint8)
    boundary_count = rng.integers(3)
    block_boundaries = [0, *sorted(rng.integers(cells_per_side, size=boundary_count)), cells_per_side]
    width = round(pitch * rng.uniform(0.35, 0.55))
    for start_row, stop_row in pairwise(block_boundaries):
        block_type = rng.choice(["wires", "wires", "contacts", "pads"])
        for y in range(start_row * pitch, stop_row * pitch, pitch):
            for x in range(0, cells_per_side * pitch, pitch):
                first_draw, second_draw = rng.random(2)
                if block_type == "contacts":
                    cv2.circle(features, (x + width, y + width), width * 2 // 3, 1, cv2.FILLED)
                elif block_type == "pads":
                    if first_draw < 0.15:
                        features[y : y + pitch + width, x : x + pitch * int(3 * second_draw) + width] = 1
                else:
                    if first_draw < 0.7:  # a horizontal wire segment
                        features[y : y + width, x : x + pitch + width] = 1
                    if second_draw < 0.2:  # a jog to the next row
                        features[y : y + pitch + width, x : x + width] = 1
    if rng.random() < 0.5:
        features = np.ascontiguousarray(features.T)
    distances = cv2.distanceTransform(features, cv2.DIST_L2, 3) - cv2.distanceTransform(1 - features, cv2.DIST_L2, 3)
    distances = np.clip(distances - np.sign(distances) / 2, -9, 9)
    return np.asarray(cv2.GaussianBlur(distances, (0, 0), 2))


def _render_height_map(
    layout: Floats, size: int, shift: Floats, pitch: float, roughness: float, rng: np.random.Generator
) -> Floats:
    """Return one die of `layout`, with a slight random rotation and its own edge roughness."""
    matrix: Array = cv2.getRotationMatrix2D((size / 2, size / 2), rng.normal(0, 0.03), 1)
    matrix[:, 2] += shift + _MAX_SHIFT
    zoom = _LAYOUT_PITCH / pitch
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    distances = cv2.warpAffine(layout, matrix * zoom, (size, size), flags=flags) / zoom
    edge_noise = roughness * generate_smooth_noise(size, pitch / 3, rng)
    return np.asarray(np.clip((distances + edge_noise) / 1.5 + 0.5, 0, 1), np.float32)


def _add_defect(window: Floats, rng: np.random.Generator) -> tuple[int, Array]:
    """Add a defect in place at the center of a height map `window`. Return its class index and the changed pixels."""
    y, x = np.indices(window.shape) - len(window) // 2
    radius = rng.uniform(*_DEFECT_RADIUS_RANGE)
    stretch = np.exp(rng.uniform(-0.3, 0.3))
    blob = np.clip(radius - np.hypot(x * stretch, y / stretch) + 0.5, 0, 1)
    if rng.random() < 1 / 3:
        class_name = "particle"
        height_change = blob * _PARTICLE_HEIGHT
    elif window[blob > 0.5].mean() > 0.5:
        class_name = "missing"
        height_change = blob * -window
    else:
        class_name = "extra"
        height_change = blob * (1 - window)
    window += height_change
    return CLASSES.index(class_name), np.abs(height_change) > 0.3
