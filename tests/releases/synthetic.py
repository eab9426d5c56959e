"""Synthetic datasets for the stored models: bright spots and dark pits on stripes, and die maps."""

from pathlib import Path

import cv2
import numpy as np
import tifffile

CLASSES = ["spot", "pit"]
IMAGE_SIZE = 64
DEFECT_RADIUS = 5


def write_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    assert cv2.imwrite(str(path), pixels)


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def draw_background(rng, width=IMAGE_SIZE, height=IMAGE_SIZE):
    stripes = 120 + 25 * np.sin(np.arange(width) * np.pi / 8)
    return (stripes + rng.normal(0, 3, (height, width))).astype(np.uint8)


def draw_sample(seed, width=IMAGE_SIZE, height=IMAGE_SIZE):
    """Return pixels, mask and YOLO labels. `seed % 3` selects a spot, a pit or no defect."""
    rng = np.random.default_rng(seed)
    pixels = draw_background(rng, width, height)
    mask = np.zeros_like(pixels)
    class_index = seed % 3
    if class_index == len(CLASSES):
        return pixels, mask, ""
    x, y = int(rng.integers(12, width - 12)), int(rng.integers(12, height - 12))
    cv2.circle(pixels, (x, y), DEFECT_RADIUS, (235, 15)[class_index], -1)
    cv2.circle(mask, (x, y), DEFECT_RADIUS, class_index + 1, -1)
    box_size = 2 * DEFECT_RADIUS + 5
    return pixels, mask, f"{class_index} {x / width} {y / height} {box_size / width} {box_size / height}\n"


def draw_reference(seed, width=IMAGE_SIZE, height=IMAGE_SIZE):
    return draw_background(np.random.default_rng([seed, 1]), width, height)


def draw_die_map(seed):
    """Return a die map and its pattern. `seed % 3` selects a centre cluster, an edge ring or no pattern."""
    radius = np.hypot(*(np.indices((26, 26)) - 12.5))
    pattern = ("centre", "edge_ring", "none")[seed % 3]
    failure_rate = 0.04 + 0.9 * {"centre": radius < 5, "edge_ring": radius > 10.5, "none": 0}[pattern]
    failed = np.random.default_rng(seed).random(radius.shape) < failure_rate
    return np.where(radius < 13, 1 + failed, 0).astype(np.uint8), pattern


def get_class_name(seed):
    return [*CLASSES, "good"][seed % 3]


def write_dataset(directory: Path, task, image_count, first_seed=0):
    """Write training data for `task`. Detection data also has reference images in `references/`."""
    for seed in range(first_seed, first_seed + image_count):
        pixels, mask, labels = draw_sample(seed)
        split = "val" if seed % 2 else "train"
        name = f"{seed}.png"
        if task == "detect":
            write_image(directory / "images" / split / name, pixels)
            write_image(directory / "references" / split / name, draw_reference(seed))
            write_text(directory / "labels" / split / f"{seed}.txt", labels)
        elif task == "segment":
            write_image(directory / "images" / split / name, pixels)
            write_image(directory / "masks" / split / name, mask)
        elif task == "classify":
            write_image(directory / get_class_name(seed) / name, pixels)
        elif task == "anomaly":
            write_image(directory / name, draw_reference(seed))
        else:
            die_map, pattern = draw_die_map(seed)
            write_image(directory / pattern / name, die_map)
    if task in ("detect", "segment"):
        write_text(directory / "classes.txt", "\n".join(CLASSES))
    return directory


def write_inspection_inputs(directory: Path):
    """Write `images/`, `references/` and `die_maps/` with seeds that no training dataset has."""
    for seed in range(900, 906):
        width = 96 if seed == 903 else IMAGE_SIZE
        write_image(directory / "images" / f"{seed}.png", draw_sample(seed, width)[0])
        write_image(directory / "references" / f"{seed}.png", draw_reference(seed, width))
        write_image(directory / "die_maps" / f"{seed}.png", draw_die_map(seed)[0])
    # A blurred image fails the quality gate, and a truncated file gets the verdict `error`.
    write_image(directory / "images" / "blurred.png", cv2.GaussianBlur(draw_reference(0), (0, 0), 3))
    write_image(directory / "references" / "blurred.png", draw_reference(1))
    (directory / "images" / "truncated.png").write_bytes((directory / "images" / "900.png").read_bytes()[:200])
    write_image(directory / "references" / "truncated.png", draw_reference(2))


def write_lot(directory: Path, defect_count):
    """Write a KLARF 1.2 file of one wafer, in which the defect at `index` shows the sample of seed `1200 + index`."""
    directory.mkdir(parents=True)
    with tifffile.TiffWriter(directory / "01.tif") as stack:
        for index in range(defect_count):
            stack.write(draw_sample(1200 + index)[0], metadata=None)
    rows = [
        f" {index + 1} {100 * index} {150 * index} {index % 5 - 2} {index // 5 - 2} 0 1 1 {index + 1} 0"
        for index in range(defect_count)
    ]
    lines = [
        "FileVersion 1 2;",
        'LotID "A1";',
        "SampleSize 1 300;",
        'StepID "etch";',
        "DiePitch 5000 4000;",
        'ClassLookup 2\n 0 "Unclassified"\n 7 "Spot";',
        'WaferID "01";',
        "SampleCenterLocation 2500 1000;",
        "TiffFileName 01.tif;",
        "DefectRecordSpec 8 DEFECTID XREL YREL XINDEX YINDEX CLASSNUMBER IMAGECOUNT IMAGELIST;",
        "DefectList\n" + "\n".join(rows) + ";",
        "EndOfFile;\n",
    ]
    write_text(directory / "lot.001", "\n".join(lines))
