"""Loading an `Image` from an image file or an array."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import BinaryIO

from waferlens.core.arrays import Array
from waferlens.core.errors import InputError
from waferlens.core.image import Image, check_image_size, normalize_pixel_format
from waferlens.core.settings import ReadSettings, parse_length_nm
from waferlens.formats.pages import OpenPage, Page
from waferlens.formats.raster import open_raster
from waferlens.formats.sem_metadata import SemCalibration
from waferlens.imaging.data_bar import find_data_bar

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def list_pages(path: str, include_thumbnails: bool = False) -> Iterator[Page]:
    """Yield the pages of an image file. An unreadable file yields a page with a `problem`, which `open_page` raises."""
    try:
        with _open_file(path) as file, _convert_read_errors():
            if _is_tiff(file):
                from waferlens.formats.tiff import list_tiff_pages

                yield from list_tiff_pages(file, path, include_thumbnails)
            else:
                yield Page(path)
    except InputError as error:
        yield Page(path, problem=str(error))


@contextmanager
def open_page(page: Page) -> Iterator[OpenPage]:
    """Read the header of `page`, and reject an oversized image before any pixels are decoded."""
    if page.problem:
        raise InputError(page.problem)
    pixels = page.pixels
    if pixels is not None:
        height, width = pixels.shape[:2]
        yield OpenPage(
            width,
            height,
            bit_depth=8,
            read_calibration=lambda: SemCalibration(picture_height=height),
            decode=lambda _color: pixels,
        )
        return
    with _open_file(page.path) as file, ExitStack() as exit_stack:
        with _convert_read_errors():
            if _is_tiff(file):
                from waferlens.formats.tiff import open_tiff

                opened_page = open_tiff(file, page, exit_stack)
            else:
                opened_page = open_raster(file, page.path)
        check_image_size(opened_page.width, opened_page.height)
        yield opened_page


def decode_page(opened_page: OpenPage, settings: ReadSettings, color: bool = True) -> Image:
    with _convert_read_errors():
        pixels = opened_page.decode(color)
        calibration = opened_page.read_calibration()
    return create_image_from_array(pixels, settings, calibration)


def read_image(page: Page, settings: ReadSettings, color: bool = True) -> Image:
    with open_page(page) as opened_page:
        return decode_page(opened_page, settings, color)


def create_image_from_array(array: Array, settings: ReadSettings, calibration: SemCalibration | None = None) -> Image:
    """`settings` take precedence over `calibration`, which takes precedence over data bar detection."""
    pixels = normalize_pixel_format(array)
    calibration = calibration or SemCalibration()
    height = len(pixels)
    if settings.data_bar_height is not None:
        data_bar_height = settings.data_bar_height
    elif calibration.picture_height is not None:
        data_bar_height = height - calibration.picture_height
    else:
        data_bar_height = find_data_bar(pixels)
    if data_bar_height >= height:
        raise InputError(f"the data bar height ({data_bar_height} rows) must be less than the image height ({height})")
    pixel_size_nm = parse_length_nm(settings.pixel_size) if settings.pixel_size else calibration.pixel_size_nm
    return Image(pixels, pixel_size_nm, data_bar_height)


def _is_tiff(file: BinaryIO) -> bool:
    signature = file.read(4)
    file.seek(0)
    return signature in _TIFF_SIGNATURES


def _open_file(path: str) -> BinaryIO:
    if not os.path.isfile(path) and os.path.exists(path):  # opening a named pipe would block indefinitely
        raise InputError("cannot be read: not a regular file, or a directory that cannot be listed")
    with _convert_read_errors():
        return open(path, "rb")


@contextmanager
def _convert_read_errors() -> Iterator[None]:
    """Re-raise every exception as an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # decoders raise many exception types for corrupt data
        detail = str(error) or type(error).__name__
        cause = getattr(error, "strerror", None) or f"the file is corrupt ({detail})"
        raise InputError(f"cannot be read: {cause}") from error
