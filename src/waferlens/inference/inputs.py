"""Expansion of paths and arrays into the images to inspect."""

import os
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL.Image import Image as PillowImage

from waferlens.core.arrays import Array
from waferlens.core.errors import InputError, UsageError
from waferlens.core.settings import KlarfSettings
from waferlens.datasets.die_map_layouts import is_die_map_file, iterate_die_map_pages
from waferlens.datasets.lot_images import LotImages, find_lot_images
from waferlens.datasets.references import ReferenceFiles
from waferlens.formats.files import expand_path, is_image
from waferlens.formats.images import list_pages
from waferlens.formats.klarf.lot import Lot
from waferlens.formats.klarf.reading import is_klarf, read_klarf
from waferlens.formats.pages import Page

type Input = str | Path | Page | Array | PillowImage
type Paths = str | Path | Iterable[str | Path]
type Source = Page | Array


@dataclass(frozen=True)
class LotInput:
    lot: Lot
    images: LotImages


@dataclass
class InputList:
    files: list[str]
    reads_die_maps: bool = False
    lots: dict[str, LotInput] = field(default_factory=dict)
    lot_errors: dict[str, str] = field(default_factory=dict)  # error message for each unusable KLARF file

    @property
    def has_klarf(self) -> bool:
        return bool(self.lots or self.lot_errors)

    @property
    def progress_steps(self) -> int:
        """The progress bar total: one step per file regardless of its page count, but one per image for a lot."""
        return len(self.files) + sum(len(lot_input.images.pages) - 1 for lot_input in self.lots.values())

    @property
    def lot_checksums(self) -> dict[str, int]:
        return {file: zlib.crc32(lot_input.lot.tokens.content) for file, lot_input in self.lots.items()}

    def reject_lot(self, file: str, error: InputError) -> None:
        self.lots.pop(file, None)
        self.lot_errors[file] = str(error).removeprefix(file).lstrip(",: ")

    def iterate_pages(self) -> Iterator[Page]:
        for file in self.files:
            if file in self.lots:
                yield from self.lots[file].images.pages
            elif file in self.lot_errors:
                yield Page(file, problem=self.lot_errors[file])
            elif self.reads_die_maps and is_die_map_file(file):
                yield from iterate_die_map_pages(file)
            else:
                yield from list_pages(file)


def list_inputs(
    paths: Iterable[str | Path],
    settings: KlarfSettings,
    reads_die_maps: bool = False,
    references: object = None,
    output_directory: Path | None = None,
) -> InputList:
    """Expand directories and read KLARF files.

    An image that a KLARF file lists belongs to its defect, and is not listed again. Reference files among
    the inputs are excluded, unless no other input would remain.
    """
    is_container = is_die_map_file if reads_die_maps else is_klarf

    def is_input(file: str) -> bool:
        return is_image(file) or is_container(file)

    files = [file for path in paths for file in expand_path(path, is_input, output_directory)]
    inputs = InputList(files, reads_die_maps)
    lot_image_files: set[str] = set()
    for file in filter(is_klarf, files):
        try:
            lot = read_klarf(file)
            images = find_lot_images(lot, settings)
            lot_image_files |= images.files
            if not reads_die_maps:
                inputs.lots[file] = LotInput(lot, images.require_matching_pages())
        except InputError as error:
            inputs.reject_lot(file, error)
    if lot_image_files:
        files = [file for file in files if os.path.realpath(file) not in lot_image_files]
    if isinstance(references, ReferenceFiles):
        non_reference_files = [file for file in files if file in inputs.lots or not references.contains_file(file)]
        files = non_reference_files or files
    inputs.files = files
    return inputs


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def convert_to_source(image: object) -> Source:
    """Return a page or an array unchanged, and convert a Pillow image to an array."""
    if isinstance(image, Page | np.ndarray):
        return image
    if isinstance(image, PillowImage):
        if image.mode in ("P", "PA", "CMYK", "YCbCr", "HSV"):
            return np.asarray(image.convert("RGB"))
        return np.asarray(image)
    raise UsageError(f"Expected a path or a NumPy array, got {type(image).__name__}.")
