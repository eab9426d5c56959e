"""Reader for PNG, JPEG and BMP. Pillow parses the header; OpenCV decodes, because it preserves 16-bit color."""

from typing import BinaryIO

import cv2
import numpy as np
from PIL import BmpImagePlugin, ExifTags, ImageFile, JpegImagePlugin, PngImagePlugin

from waferlens.core.arrays import Array
from waferlens.core.errors import InputError
from waferlens.formats.pages import OpenPage
from waferlens.formats.sem_metadata import read_calibration

# The plugins are called directly, because `Image.open` has a process-wide size limit that large scans exceed.
_PLUGINS_BY_SIGNATURE: dict[bytes, type[ImageFile.ImageFile]] = {
    b"\x89P": PngImagePlugin.PngImageFile,
    b"\xff\xd8": JpegImagePlugin.JpegImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
}
_PNG_BIT_DEPTH_OFFSET = 24
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)


def open_raster(file: BinaryIO, path: str) -> OpenPage:
    leading_bytes = file.read(32)
    if not leading_bytes:
        raise InputError("the file is empty")
    plugin = _PLUGINS_BY_SIGNATURE.get(leading_bytes[:2])
    if plugin is None:
        raise InputError("not a PNG, JPEG, BMP or TIFF image")
    file.seek(0)
    header = plugin(file)
    width, height = header.size
    if "exif" in header.info and header.getexif().get(ExifTags.Base.Orientation, 1) in _TRANSPOSED_ORIENTATIONS:
        width, height = height, width
    if header.format == "PNG":
        bit_depth = leading_bytes[_PNG_BIT_DEPTH_OFFSET]
    elif header.mode == "1":
        bit_depth = 1
    else:
        bit_depth = 8

    def decode_pixels(color: bool) -> Array:
        file.seek(0)
        flags = cv2.IMREAD_ANYDEPTH | (cv2.IMREAD_ANYCOLOR if color else 0)
        pixels = cv2.imdecode(np.frombuffer(file.read(), np.uint8), flags)
        if pixels is None:
            raise InputError("the image data is corrupt or truncated")
        return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, dst=pixels) if pixels.ndim == 3 else pixels

    return OpenPage(width, height, bit_depth, lambda: read_calibration(path, width, height, {}), decode_pixels)
