"""Page types shared by the readers of all image formats."""

from collections.abc import Callable
from dataclasses import dataclass, field

from waferlens.core.arrays import Array
from waferlens.core.result import Site
from waferlens.core.text import format_page_name
from waferlens.formats.sem_metadata import SemCalibration


@dataclass(frozen=True, slots=True)
class Page:
    """The location of one image. With `offset`, a TIFF page opens without traversing the preceding pages."""

    path: str
    index: int = 0
    offset: int | None = None
    problem: str | None = None
    site: Site | None = None
    reference: Page | None = None  # the reference image listed in the KLARF file
    pixels: Array | None = field(default=None, repr=False, compare=False)  # set for a die map, which has no image file

    @property
    def display_name(self) -> str:
        return format_page_name(self.path, self.index)


@dataclass(frozen=True)
class OpenPage:
    """An image whose header has been read. `width` and `height` are those after applying the orientation tag."""

    width: int
    height: int
    bit_depth: int
    read_calibration: Callable[[], SemCalibration]
    decode: Callable[[bool], Array]  # True keeps color; False converts to grayscale
