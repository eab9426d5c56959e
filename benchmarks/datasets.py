"""Inputs that are derived from the datasets, or simulated."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np

import waferlens
from benchmarks.context import Context
from waferlens.core.arrays import Array
from waferlens.core.boxes import Boxes
from waferlens.formats.yolo import format_yolo_labels

_CRACK_WIDTH, _CRACK_HEIGHT = 500, 1260
_CRACK_COUNTS = (("train", "crack", 33), ("train", "good", 230), ("test", "crack", 30), ("test", "good", 90))


def list_files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob("*") if path.is_file())


def read_gray_image(path: Path) -> Array:
    pixels = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
    if pixels is None:
        raise SystemExit(f"{path} is missing or is not an image.")
    return pixels


def read_mask(dataset: Path, image_path: Path) -> Array:
    """Return the boolean mask of an image in `dataset/images`."""
    relative_path = image_path.relative_to(dataset / "images")
    return read_gray_image(dataset / "masks" / relative_path.with_suffix(".png")) > 127


def link_repeatedly(files: Sequence[Path], link_count: int, directory: Path) -> Path:
    """Fill `directory` with `link_count` symbolic links that cycle through `files`."""
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(link_count):
        file = files[index % len(files)]
        (directory / f"{index:06}{file.suffix}").symlink_to(file.resolve())
    return directory


def link_by_class(files: Iterable[Path], directory: Path) -> None:
    """Link each file into the subdirectory of `directory` that has the name of its parent directory."""
    for file in files:
        class_directory = directory / file.parent.name
        class_directory.mkdir(parents=True, exist_ok=True)
        (class_directory / file.name).symlink_to(file.resolve())


def get_tile_boxes(context: Context) -> Path:
    """Return the magnetic tiles in the YOLO layout, with a box for each connected component of a mask."""
    dataset = context.get_data("magnetic_tile")
    return context.cache_dataset("tile_boxes", lambda directory: _convert_masks_to_boxes(dataset, directory))


def get_simulated_classes(context: Context) -> Path:
    image_count = context.scale_count(1200, minimum=60)
    return context.cache_dataset(
        "simulated_classes",
        lambda directory: waferlens.simulate(directory, kind="classes", images=image_count, progress=False),
    )


def get_simulated_cracks(context: Context) -> Path:
    """Return simulated cracks of 1 to 3 pixels in width on a grainy surface, with masks."""

    def write_dataset(directory: Path) -> None:
        rng = np.random.default_rng(0)
        for split, class_name, image_count in _CRACK_COUNTS:
            for index in range(context.scale_count(image_count, minimum=6)):
                image, mask = _generate_surface(rng, has_crack=class_name == "crack")
                for subdirectory, pixels in (("images", image), ("masks", mask)):
                    path = directory / subdirectory / split / class_name / f"simulated_{index:03}.png"
                    path.parent.mkdir(parents=True, exist_ok=True)
                    cv2.imwrite(str(path), pixels)

    return context.cache_dataset("simulated_cracks", write_dataset)


def get_few_label_miic(context: Context) -> Path:
    """Return MIIC with 10 of its defective training images, evenly spaced in name order."""
    dataset = context.get_data("miic")

    def write_dataset(directory: Path) -> None:
        defective_files = list_files(dataset / "images" / "train" / "defect")
        omitted_stems = {
            file.stem for file in set(defective_files) - set(defective_files[:: len(defective_files) // 10])
        }
        for file in list_files(dataset):
            if file.parts[-3:-1] != ("train", "defect") or file.stem not in omitted_stems:
                link = directory / file.relative_to(dataset)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file)

    return context.cache_dataset("few_label_miic", write_dataset)


def _convert_masks_to_boxes(dataset: Path, output_directory: Path) -> None:
    classes = sorted({path.name for path in dataset.glob("images/*/*")} - {"good"})
    for image_path in list_files(dataset / "images"):
        labels = ""
        if image_path.parent.name != "good":
            mask = cv2.dilate(read_mask(dataset, image_path).astype(np.uint8), np.ones((5, 5)))
            components = cv2.connectedComponentsWithStats(mask)[2][1:]  # [x, y, width, height, area] each
            if not len(components):
                continue
            corners = np.hstack([components[:, :2], components[:, :2] + components[:, 2:4]])
            boxes = Boxes.from_labels(corners, [classes.index(image_path.parent.name)] * len(components))
            labels = format_yolo_labels(boxes, mask.shape[1], mask.shape[0])
        relative_path = image_path.relative_to(dataset / "images")
        for subdirectory in ("images", "labels"):
            (output_directory / subdirectory / relative_path.parent).mkdir(parents=True, exist_ok=True)
        (output_directory / "images" / relative_path).symlink_to(image_path)
        (output_directory / "labels" / relative_path).with_suffix(".txt").write_text(labels)
    (output_directory / "classes.txt").write_text("\n".join(classes))


def _generate_noise(rng: np.random.Generator, grain_size: float) -> Array:
    shape = (int(_CRACK_HEIGHT / grain_size) + 2, int(_CRACK_WIDTH / grain_size) + 2)
    samples = rng.standard_normal(shape, np.float32)
    return cv2.resize(samples, (_CRACK_WIDTH, _CRACK_HEIGHT), interpolation=cv2.INTER_CUBIC)


def _draw_polyline(points: Array, thickness: int) -> Array:
    canvas = np.zeros((_CRACK_HEIGHT, _CRACK_WIDTH), np.uint8)
    return cv2.polylines(canvas, [points.astype(np.int32)], False, 255, thickness, cv2.LINE_AA)


def _generate_surface(rng: np.random.Generator, has_crack: bool) -> tuple[Array, Array]:
    """Return an image and its mask. The mask is wider than the crack, like a label that is drawn with a brush."""
    pixels: Array = np.ones((_CRACK_HEIGHT, _CRACK_WIDTH), np.float32)
    for amplitude, grain_size in ((0.1, 2.5), (0.07, 8), (0.05, 40), (0.08, 400)):
        pixels += amplitude * _generate_noise(rng, grain_size)
    pixels -= 0.3 * (_generate_noise(rng, 6) > 2.6)  # pits
    for y in rng.uniform(0, _CRACK_HEIGHT, rng.integers(4)):  # straight tool marks, which are not defects
        end_points = np.array([[0, y], [_CRACK_WIDTH, y + rng.normal(0, 8)]])
        pixels -= cv2.GaussianBlur(_draw_polyline(end_points, 3), (0, 0), 2) / 255 * 0.15
    mask = np.zeros(pixels.shape, np.uint8)
    if has_crack:
        angles = rng.normal(0, 0.3) + rng.normal(0, 0.5, rng.integers(12, 50))
        points = np.cumsum(8 * np.column_stack([np.cos(angles), np.sin(angles)]), axis=0)
        points += rng.uniform((0, 100), (200, 1160))
        depth = rng.uniform(0.25, 0.55) * (1 + 0.3 * _generate_noise(rng, 30))
        pixels -= cv2.GaussianBlur(_draw_polyline(points, int(rng.integers(1, 4))), (0, 0), 0.8) / 255 * depth
        mask[_draw_polyline(points, 9) > 127] = 255
    return np.clip(pixels * rng.uniform(110, 170), 0, 255).astype(np.uint8), mask
