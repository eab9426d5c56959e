"""Listing and decoding the pages of TIFF files."""

import logging
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any, BinaryIO

import cv2
import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from waferlens.core.arrays import Array
from waferlens.core.concurrency import get_core_count
from waferlens.core.errors import InputError
from waferlens.core.image import check_image_size, normalize_pixel_format, to_gray
from waferlens.formats.pages import OpenPage, Page
from waferlens.formats.sem_metadata import SemCalibration, read_calibration

_CALIBRATION_TAGS = (
    "CZ_SEM", "FEI_HELIOS", "FEI_SFEG", "XPComment", "XResolution", "ResolutionUnit", "ImageDescription",
)  # fmt: skip
_MAX_THUMBNAIL_WIDTH = 512
_THUMBNAIL_COMPARISON_SIZE = (16, 16)
_THUMBNAIL_CORRELATION_THRESHOLD = 0.95
_MAX_SINGLE_THREAD_BYTES = 1 << 24
_READ_BUFFER_BYTES = 1 << 25
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
# The axes to flip after any transposition.
_FLIP_AXES_BY_ORIENTATION = {1: (), 2: (1,), 3: (0, 1), 4: (0,), 5: (), 6: (1,), 7: (0, 1), 8: (0,)}

# Each image's result already reports corrupt data, so tifffile's log messages are kept off the terminal.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def list_tiff_pages(file: BinaryIO, path: str, include_thumbnails: bool) -> Iterator[Page]:
    """Yield each image page, followed by a page with a `problem` if the file is truncated."""
    tiff = tifffile.TiffFile(file)
    offset = tiff.pages.first.offset
    visited_offsets: set[int] = set()
    previous_page = None
    while offset:
        index = len(visited_offsets)
        try:
            if offset in visited_offsets or offset >= tiff.filehandle.size:
                raise InputError(f"invalid page offset {offset}")
            # With `include_thumbnails`, no page's tags are needed, so parsing them is skipped.
            page = tiff.pages.first if include_thumbnails else _parse_page(tiff, offset, index)
            visited_offsets.add(offset)
            next_offset = _read_next_page_offset(tiff, offset)
        except Exception:
            yield Page(path, index, problem="the file is corrupt or truncated from this page on")
            return
        is_only_page = index == 0 and not next_offset
        if is_only_page or include_thumbnails or not _is_auxiliary_page(page, previous_page):
            yield Page(path, index, offset)
            previous_page = page
        offset = next_offset
    page_count = len(visited_offsets)
    if previous_page is None:
        yield Page(path, problem="the file contains only thumbnails")
    elif (tiff.imagej_metadata or {}).get("images", 0) > page_count:
        yield Page(path, page_count, problem="this ImageJ stack has no TIFF headers for its remaining pages")


def open_tiff(file: BinaryIO, location: Page, exit_stack: ExitStack) -> OpenPage:
    if location.index:
        file_status = os.fstat(file.fileno())
        file_version = (file_status.st_ino, file_status.st_size, file_status.st_ctime_ns)
        tiff = _load_cached_tiff(location.path, file_version, threading.get_ident())
        if tiff.filehandle.closed:  # it is already open when a page's reference is read from the same file
            tiff.filehandle.open()
            exit_stack.enter_context(tiff.filehandle)
    else:
        tiff = tifffile.TiffFile(file)
    first_page = tiff.pages.first
    if location.offset is None or location.offset == first_page.offset:
        page = first_page
    else:
        page = _parse_page(tiff, location.offset, location.index)
    width = page.imagewidth
    height = page.imagelength
    if _get_orientation(page) in _TRANSPOSED_ORIENTATIONS:
        width, height = height, width

    def read_page_calibration() -> SemCalibration:
        tags = _get_calibration_tags(page)
        # Stacks often have the microscope's tags on their first page only.
        if first_page.shape == page.shape:
            tags = _get_calibration_tags(first_page) | tags
        return read_calibration(location.path, width, height, tags)

    bit_depth = int(np.max(page.bitspersample))
    return OpenPage(width, height, bit_depth, read_page_calibration, partial(_decode_pixels, page))


@lru_cache(maxsize=64)
def _load_cached_tiff(path: str, file_version: tuple[int, int, int], thread_id: int) -> tifffile.TiffFile:
    """Return a closed `TiffFile`. It is cached because parsing the first page takes longer than decoding a patch.

    `file_version` and `thread_id` serve only as cache keys.
    """
    with tifffile.TiffFile(path) as tiff:
        return tiff


def _parse_page(tiff: tifffile.TiffFile, offset: int, index: int) -> tifffile.TiffPage:
    tiff.filehandle.seek(offset)
    return tifffile.TiffPage(tiff, index)


def _read_next_page_offset(tiff: tifffile.TiffFile, offset: int) -> int:
    """Read the offset directly, because tifffile stops at an invalid offset without raising an exception."""
    tiff_format = tiff.tiff
    file = tiff.filehandle
    file.seek(offset)
    (tag_count,) = struct.unpack(tiff_format.tagnoformat, file.read(tiff_format.tagnosize))
    file.seek(offset + tiff_format.tagnosize + tag_count * tiff_format.tagsize)
    (next_offset,) = struct.unpack(tiff_format.offsetformat, file.read(tiff_format.offsetsize))
    return int(next_offset)


def _get_tag_value(page: tifffile.TiffPage, name: str) -> Any:
    try:
        return page.tags.valueof(tifffile.TIFF.TAGS[name])  # a lookup by name instead of code would scan all tags
    except Exception:  # a malformed vendor tag must not make the image unreadable
        return None


def _get_calibration_tags(page: tifffile.TiffPage) -> dict[str, Any]:
    return {name: value for name in _CALIBRATION_TAGS if (value := _get_tag_value(page, name))}


def _get_orientation(page: tifffile.TiffPage) -> int:
    orientation = _get_tag_value(page, "Orientation")
    return int(orientation) if orientation in range(1, 9) else 1


def _is_auxiliary_page(page: tifffile.TiffPage, previous_page: tifffile.TiffPage | None) -> bool:
    """Return whether `page` is a thumbnail or a transparency mask."""
    if page.is_reduced or page.is_mask:
        return True
    return previous_page is not None and _is_thumbnail_of(page, previous_page)


def _is_thumbnail_of(page: tifffile.TiffPage, full_size_page: tifffile.TiffPage) -> bool:
    """Distinguish an unflagged thumbnail from a small image by its correlation with `full_size_page`."""
    if page.imagewidth > min(_MAX_THUMBNAIL_WIDTH, full_size_page.imagewidth / 2):
        return False
    try:
        pixels = _decode_for_comparison(page)
        reference_pixels = _decode_for_comparison(full_size_page)
    except Exception:  # the page is listed, so that reading it reports the error
        return False
    has_contrast = pixels.std() > 0 and reference_pixels.std() > 0
    return bool(has_contrast and np.corrcoef(pixels, reference_pixels)[0, 1] > _THUMBNAIL_CORRELATION_THRESHOLD)


def _decode_for_comparison(page: tifffile.TiffPage) -> Array:
    pixels = _decode_pixels(page, color=False)
    return cv2.resize(pixels, _THUMBNAIL_COMPARISON_SIZE, interpolation=cv2.INTER_AREA).ravel()


def _decode_pixels(page: tifffile.TiffPage, color: bool) -> Array:
    check_image_size(page.imagewidth, page.imagelength)
    if page.imagedepth > 1 or page.samplesperpixel > 4:
        raise InputError("TIFF volumes and images with more than four channels are not supported")
    data_end = max(offset + size for offset, size in zip(page.dataoffsets, page.databytecounts, strict=True))
    if data_end > page.parent.filehandle.size or 0 in page.databytecounts:
        raise InputError("the image data is corrupt or truncated")
    thread_count = get_core_count() if page.nbytes > _MAX_SINGLE_THREAD_BYTES else 1
    # planes x depth x height x width x samples
    pixels: Array = page.asarray(squeeze=False, buffersize=_READ_BUFFER_BYTES, maxworkers=thread_count)
    # height x width x channels
    pixels = np.moveaxis(pixels[:, 0, ..., 0], 0, -1) if len(pixels) > 1 else pixels[0, 0]
    pixels = normalize_pixel_format(_apply_photometric_interpretation(pixels, page))
    if not color:
        pixels = to_gray(pixels)
    orientation = _get_orientation(page)
    if orientation in _TRANSPOSED_ORIENTATIONS:
        pixels = pixels.swapaxes(0, 1)
    return np.flip(pixels, _FLIP_AXES_BY_ORIENTATION[orientation])


def _apply_photometric_interpretation(pixels: Array, page: tifffile.TiffPage) -> Array:
    """Convert stored sample values to brightness or RGB."""
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        return _apply_palette(pixels[..., 0], page.colormap.T)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        if pixels.dtype.kind == "u":
            return np.asarray(np.subtract(2**page.bitspersample - 1, pixels, out=pixels))
        if pixels.dtype == np.bool_:
            return ~pixels
        return np.asarray(pixels.max() - pixels.astype(np.float32))
    is_jpeg = page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
    is_decoded_to_rgb = is_jpeg and page.photometric == PHOTOMETRIC.YCBCR
    if page.photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) and not is_decoded_to_rgb:
        raise InputError("this TIFF color model is not supported; save the image as grayscale or RGB")
    return pixels


def _apply_palette(indices: Array, palette: Array) -> Array:
    """`palette` is colors x 3. A gray palette gives a single-channel image."""
    if palette.max() > 255 and len(palette) <= 256:
        palette = palette >> 8
    palette = palette.astype(np.uint8 if palette.max() <= 255 else np.uint16)
    if (palette == palette[:, :1]).all():
        palette = palette[:, 0]
    if indices.dtype == np.bool_:
        indices = indices.view(np.uint8)
    return np.asarray(palette[indices])
