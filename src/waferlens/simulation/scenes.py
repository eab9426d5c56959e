"""Simulated line/space images with their boxes and masks."""

from dataclasses import dataclass

import cv2
import numpy as np

from waferlens.core.arrays import Array, Floats
from waferlens.core.boxes import Boxes
from waferlens.simulation.lines import CLASSES, LinePattern
from waferlens.simulation.microscope import render_sem_image

_PITCH_RANGE = (15, 80)
_CLEAN_PROBABILITY = 0.15
_SLANTED_PROBABILITY = 0.15
_CLASS_PROBABILITIES = (0.14, 0.2, 0.2, 0.18, 0.28)
_MIN_HEIGHT_CHANGE = 0.25  # for a pixel to be labelled as part of a defect
_BOX_MARGIN = 0.25  # in pitches; a manually drawn box includes the neighboring edges


@dataclass(frozen=True)
class Scene:
    pixels: Array
    boxes: Boxes
    mask: Array  # 0, or the class index + 1


def generate_line_space_scene(size: int, rng: np.random.Generator, defect_classes: list[str] | None = None) -> Scene:
    """Generate a scene with one defect for each item of `defect_classes`, or with random defects if it is None."""
    log_pitch_range = np.log(np.minimum(_PITCH_RANGE, size / 4.5))
    pitch = float(np.exp(rng.uniform(*log_pitch_range)))
    angle: float = rng.integers(2) * np.pi / 2 + rng.normal(0, np.radians(1.5))
    if rng.random() < _SLANTED_PROBABILITY:
        angle = rng.uniform(0, np.pi)
    duty_cycle = rng.uniform(0.35, 0.68)
    pattern = LinePattern(size, pitch, duty_cycle, angle, rng)
    clean_height_map = pattern.compute_height_map()

    if defect_classes is not None:
        for class_name in defect_classes:
            pattern.add_defect(class_name)
    elif rng.random() >= _CLEAN_PROBABILITY:
        for _ in range(rng.integers(2, 8)):
            pattern.add_defect(str(rng.choice(CLASSES, p=_CLASS_PROBABILITIES)))
    height_map = pattern.compute_height_map()
    boxes, mask = _create_labels(pattern, height_map - clean_height_map)
    return Scene(render_sem_image(height_map, pitch, rng), boxes, mask)


def _create_labels(pattern: LinePattern, height_change: Floats) -> tuple[Boxes, Array]:
    """Return the boxes and the mask of the defects that visibly changed the height map."""
    rows, columns = np.nonzero(np.abs(height_change) > _MIN_HEIGHT_CHANGE)
    transverse = pattern.transverse_coordinates[rows, columns]
    longitudinal = pattern.longitudinal_coordinates[rows, columns]
    box_margins = np.array([-1, -1, 1, 1]) * _BOX_MARGIN * pattern.pitch
    mask = np.zeros(height_change.shape, np.uint8)
    corners = []
    class_indices = []
    for defect in pattern.defects:
        is_inside = np.abs(transverse - defect.transverse_center) <= defect.half_width + 1
        is_inside &= np.abs(longitudinal - defect.longitudinal_center) <= defect.half_length + 1
        if not is_inside.any():
            continue
        class_index = CLASSES.index(defect.class_name)
        mask[rows[is_inside], columns[is_inside]] = class_index + 1
        points = np.column_stack([columns[is_inside], rows[is_inside]]).astype(np.int32)
        x, y, width, height = cv2.boundingRect(points)
        corners.append(np.array([x, y, x + width, y + height]) + box_margins)
        class_indices.append(class_index)
    image_height, image_width = mask.shape
    return Boxes.from_labels(corners, class_indices).clip_to_image(image_width, image_height), mask
