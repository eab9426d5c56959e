"""Writing, listing and reading the mask and heat map PNG files of a run."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath

import cv2
import numpy as np

from waferlens.core.arrays import Array
from waferlens.core.result import Result
from waferlens.core.settings import ReadSettings
from waferlens.formats.images import read_image
from waferlens.formats.pages import Page
from waferlens.formats.storage import rollback_on_write_error

MASKS_DIRECTORY = "masks"
HEAT_MAPS_DIRECTORY = "heat_maps"

_STAGING_FILE = ".partial"
_MAX_STEM_BYTES = 200  # file systems allow 255 bytes per file name
# A mask consists of long runs of equal values, so run-length encoding needs no PNG filter.
_MASK_PNG_OPTIONS = [
    cv2.IMWRITE_PNG_FILTER,
    cv2.IMWRITE_PNG_FILTER_NONE,
    cv2.IMWRITE_PNG_STRATEGY,
    cv2.IMWRITE_PNG_STRATEGY_RLE,
]


def encode_maps(result: Result, with_heat_map: bool) -> dict[str, bytes]:
    """Return the PNG contents by directory name."""
    mask = result.mask_pixels()
    if mask is None:
        return {}
    _, mask_png = cv2.imencode(".png", mask, _MASK_PNG_OPTIONS)
    files = {MASKS_DIRECTORY: mask_png.tobytes()}
    heat_map = result.heat_map() if with_heat_map else None
    if heat_map is not None:
        _, heat_map_png = cv2.imencode(".png", np.rint(heat_map * 255).astype(np.uint8))
        files[HEAT_MAPS_DIRECTORY] = heat_map_png.tobytes()
    return files


@contextmanager
def stage_map_files(
    run_directory: Path, result: Result, line_number: int, files: dict[str, bytes]
) -> Iterator[str | None]:
    """Write `files` under a temporary name, and yield the mask's final path relative to `run_directory`.

    The files are renamed after the block, so no map file ever exists without its line in the results file. They are
    named after the image; `line_number` is appended if that name already exists.
    """
    if not files:
        yield None
        return
    encoded_stem = PurePath(result.image).stem.encode(errors="replace")
    stem = encoded_stem[:_MAX_STEM_BYTES].decode(errors="ignore")
    if result.page:
        stem += f"_page{result.page}"
    while os.path.exists(f"{run_directory}/{MASKS_DIRECTORY}/{stem}.png"):
        stem += f"~{line_number}"
    file_name = f"{stem}.png"
    # Sorting puts the mask last.
    staging_paths = {directory: run_directory / directory / _STAGING_FILE for directory in sorted(files)}
    for directory, staging_path in staging_paths.items():
        with rollback_on_write_error(run_directory / directory / file_name, staging_path.unlink):
            staging_path.parent.mkdir(exist_ok=True)
            staging_path.write_bytes(files[directory])
    yield f"{MASKS_DIRECTORY}/{file_name}"
    for directory, staging_path in staging_paths.items():
        os.replace(staging_path, f"{run_directory}/{directory}/{file_name}")


def read_map_file(path: Path) -> Array:
    return read_image(Page(str(path)), ReadSettings(data_bar_height=0), color=False).pixels


def list_map_files(results_path: Path, start_offset: int = 0) -> list[str]:
    """Return the masks and heat maps that a results file lists, relative to its directory."""
    if not results_path.exists():
        return []
    return [
        f"{directory}/{PurePath(mask_path).name}"
        for mask_path in _read_mask_paths(results_path, start_offset)
        for directory in (MASKS_DIRECTORY, HEAT_MAPS_DIRECTORY)
    ]


def _read_mask_paths(results_path: Path, start_offset: int) -> Iterator[str]:
    with results_path.open("rb") as file:
        file.seek(start_offset)
        for line in file:
            with suppress(ValueError, KeyError, TypeError):  # the last line of a killed run may be truncated
                mask_path = json.loads(line)["mask"]
                if isinstance(mask_path, str) and mask_path.endswith(".png"):
                    yield mask_path
