"""Reader for `.npz` archives of die maps."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from waferlens.core.arrays import Array
from waferlens.core.errors import InputError

ARCHIVE_SUFFIX = ".npz"


@dataclass(frozen=True)
class ArchivedDieMap:
    pixels: Array
    label: str
    split: str


def read_map_archive(path: str | Path) -> list[ArchivedDieMap]:
    """Map i is `pixels[offset[i]:offset[i + 1]].reshape(shape[i])`, or `pixels[i]` if all maps have the same size."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            die_maps = archive["pixels"]
            if die_maps.ndim != 3:
                flat_maps = np.split(die_maps, archive["offset"][1:-1])
                shapes = archive["shape"].tolist()
                die_maps = [flat_map.reshape(shape) for flat_map, shape in zip(flat_maps, shapes, strict=True)]
            empty_strings = [""] * len(die_maps)
            labels = archive["label"].astype(str).tolist() if "label" in archive else empty_strings
            splits = archive["split"].astype(str).tolist() if "split" in archive else empty_strings
            return [ArchivedDieMap(*values) for values in zip(die_maps, labels, splits, strict=True)]
    except Exception as error:  # NumPy and zipfile raise many exception types for an invalid archive
        raise InputError(
            f"{path}: not a valid die map archive; expected the arrays `pixels`, `offset` and `shape` ({error})"
        ) from None
