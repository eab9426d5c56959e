"""Builders for small labelled images that a model learns in seconds: bright spots and dark pits on a texture."""

import json
from pathlib import Path

import cv2
import numpy as np

from waferlens.core.boxes import Boxes
from waferlens.formats.yolo import format_yolo_labels

CLASSES = ["spot", "pit"]
_CLASS_GRAY_VALUES = (235, 15)


def create_background(rng, width, height):
    texture = 120 + 25 * np.sin(np.arange(width) / 3 + rng.uniform(0, 6))
    return texture + rng.normal(0, 5, (height, width))


def draw_defect(pixels, x, y, class_index, radius=5):
    """Draw a disc in place, and return its box."""
    cv2.circle(pixels, (int(x), int(y)), radius, _CLASS_GRAY_VALUES[class_index], cv2.FILLED)
    return [x - radius - 2, y - radius - 2, x + radius + 3, y + radius + 3]


def _draw_defects(pixels, defects):
    corners = [draw_defect(pixels, *defect) for defect in defects]
    return Boxes.from_labels(corners, [defect[2] for defect in defects])


def create_detection_scene(seed, width=96, height=96, defects=None):
    """Return pixels and boxes. `defects` lists (x, y, class_index); the default is `seed % 4` random defects."""
    rng = np.random.default_rng(seed)
    pixels = create_background(rng, width, height)
    if defects is None:
        defects = []
        for quadrant in rng.permutation(4)[: seed % 4]:
            x = quadrant % 2 * 48 + rng.integers(12, 36)
            y = quadrant // 2 * 48 + rng.integers(12, 36)
            defects.append((x, y, rng.integers(2)))
    boxes = _draw_defects(pixels, defects)
    return np.clip(pixels, 0, 255).astype(np.uint8), boxes


def save_image(path, pixels):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix.lower(), pixels)[1].tobytes())
    return path


def write_text_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def write_yolo_dataset(root, splits, scene_factory=create_detection_scene, classes=CLASSES):
    """`splits` maps a directory name, or '' for no split, to the seeds of its scenes."""
    for split, seeds in splits.items():
        for seed in seeds:
            pixels, boxes = scene_factory(seed)
            save_image(root / "images" / split / f"{seed}.png", pixels)
            height, width = pixels.shape[:2]
            write_text_file(root / "labels" / split / f"{seed}.txt", format_yolo_labels(boxes, width, height))
    write_text_file(root / "classes.txt", "\n".join(classes))
    return root


def create_classified_scene(seed):
    """Return pixels, class name and defect position. `seed % 3` selects `spot`, `pit` or `good`."""
    x, y = np.random.default_rng([seed, 1]).integers(14, 82, 2)
    class_index = seed % 3
    class_name = [*CLASSES, "good"][class_index]
    defects = [] if class_name == "good" else [(x, y, class_index)]
    pixels, _ = create_detection_scene(seed, defects=defects)
    return pixels, class_name, (x, y)


def write_class_dataset(root, splits, scene_factory=create_classified_scene):
    for split, seeds in splits.items():
        for seed in seeds:
            pixels, class_name, _ = scene_factory(seed)
            save_image(root / split / class_name / f"{seed}.png", pixels)
    return root


def create_coco_document(scenes, classes=CLASSES):
    """`scenes` maps a file name to (pixels, boxes)."""
    images = []
    annotations = []
    for image_id, (file_name, (pixels, boxes)) in enumerate(scenes.items()):
        images.append({"id": image_id, "file_name": file_name, "width": pixels.shape[1], "height": pixels.shape[0]})
        for (x1, y1, x2, y2), class_index in zip(boxes.corners, boxes.classes, strict=True):
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": 10 + int(class_index),
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "area": (x2 - x1) * (y2 - y1),
                    "iscrowd": 0,
                }
            )
    categories = [{"id": 10 + class_index, "name": name} for class_index, name in enumerate(classes)]
    return {"images": images, "categories": categories, "annotations": annotations}


def create_voc_document(file_name, pixels, boxes):
    objects = "".join(
        f"<object><name>{CLASSES[class_index]}</name><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
        for (x1, y1, x2, y2), class_index in zip(boxes.corners, boxes.classes, strict=True)
    )
    size = f"<size><width>{pixels.shape[1]}</width><height>{pixels.shape[0]}</height></size>"
    return f"<annotation><filename>{file_name}</filename>{size}{objects}</annotation>"


def create_random_boxes(rng, count, extent=200, class_count=3):
    top_left = rng.uniform(0, extent, (count, 2))
    sides = np.exp(rng.uniform(1, 4.5, (count, 2)))
    corners = np.hstack([top_left, top_left + sides])
    return Boxes(corners, rng.integers(class_count, size=count), rng.random(count))


def append_data_bar(pixels, bar_height=40, background=0, text="EHT 5.00 kV  WD 4.2 mm  Mag 50 K"):
    bar = np.full((bar_height, pixels.shape[1]), background, np.uint8)
    cv2.putText(bar, text, (8, bar_height * 2 // 3), cv2.FONT_HERSHEY_SIMPLEX, 0.5, 255 - background)
    return np.vstack([pixels, bar])


def read_results(run_directory):
    lines = (run_directory / "results.jsonl").read_text(encoding="utf-8").split("\n")
    return [json.loads(line) for line in lines if line]


def create_masked_scene(seed, width=96, height=96, defects=None):
    """Return pixels, and a mask of 0 for the background, 1 for `spot` and 2 for `pit`."""
    pixels, boxes = create_detection_scene(seed, width, height, defects)
    mask = np.zeros_like(pixels)
    for (x1, y1, _, _), class_index in zip(boxes.corners.astype(int), boxes.classes, strict=True):
        cv2.circle(mask, (x1 + 7, y1 + 7), 5, int(class_index) + 1, cv2.FILLED)
    return pixels, mask


def write_mask_dataset(root, splits, scene_factory=create_masked_scene, classes=CLASSES):
    for split, seeds in splits.items():
        for seed in seeds:
            pixels, mask = scene_factory(seed)
            save_image(root / "images" / split / f"{seed}.png", pixels)
            save_image(root / "masks" / split / f"{seed}.png", mask)
    write_text_file(root / "classes.txt", "\n".join(classes))
    return root


def create_die_image(seed, shift=(0, 0), defects=(), side=96, noise=5):
    """Return the pixels of a fixed aperiodic pad layout, translated by `shift`, and the boxes of `defects`."""
    cells_per_side = side // 8 + 10
    cells = np.random.default_rng(0).random((cells_per_side, cells_per_side))
    layout = cv2.resize(cells, None, fx=8, fy=8, interpolation=cv2.INTER_NEAREST)
    layout = cv2.GaussianBlur(90.0 + 60 * (layout > 0.5), (0, 0), 1)
    matrix = np.array([[1, 0, 40 + shift[0]], [0, 1, 40 + shift[1]]], float)
    pixels = cv2.warpAffine(layout, matrix, (side, side), flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP)
    boxes = _draw_defects(pixels, defects)
    pixels += np.random.default_rng(seed).normal(0, noise, pixels.shape)
    return np.clip(pixels, 0, 255).astype(np.uint8), boxes


def create_striped_scene(seed, width=96, height=96, spot_center=None):
    """Return pixels and mask. The spot is distinct enough for a backbone with random weights."""
    pixels = 120 + 25 * np.sin(np.arange(width) * np.pi / 8) + np.random.default_rng(seed).normal(0, 3, (height, width))
    mask = np.zeros((height, width), np.uint8)
    if spot_center:
        cv2.circle(mask, spot_center, 8, 1, cv2.FILLED)
    return np.where(mask, 250, pixels).astype(np.uint8), mask


def create_surface_shot(site, shot, has_defect=True):
    """Return pixels and boxes of one exposure of a textured surface. Shots differ in lighting, offset and noise."""
    site_rng = np.random.default_rng([site, 2])
    surface = cv2.GaussianBlur(site_rng.normal(120, 80, (104, 104)), (0, 0), 2)
    x, y = site_rng.integers(24, 80, 2)
    rng = np.random.default_rng([site, shot, 3])
    left, top = rng.integers(0, 8, 2)
    pixels = surface[top : top + 96, left : left + 96].copy()
    boxes = _draw_defects(pixels, [(x - left, y - top, 0)] if has_defect else [])
    lighting = cv2.resize(rng.uniform(0.5, 1, (3, 3)), (96, 96), interpolation=cv2.INTER_CUBIC)
    return np.clip(pixels * lighting + rng.normal(0, 2, pixels.shape), 0, 255).astype(np.uint8), boxes
