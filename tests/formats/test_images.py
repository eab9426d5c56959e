import io
import os
import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, ImageOps
from PIL import Image as Pillow

from tests.builders.scenes import append_data_bar, create_detection_scene, save_image
from waferlens import InputError
from waferlens.core.settings import ReadSettings
from waferlens.formats.files import expand_paths, is_image
from waferlens.formats.images import create_image_from_array, list_pages, open_page, read_image

GRAY_PIXELS = create_detection_scene(3, 90, 70)[0]
RGB16_PIXELS = np.random.default_rng(0).integers(0, 65536, (70, 90, 3)).astype(np.uint16)


def read_first_page(path, color=False, **settings):
    return read_image(next(list_pages(str(path))), ReadSettings(**settings), color)


def encode_gray_image(image_format):
    """A TIFF file gets three pages."""
    image = Pillow.fromarray(GRAY_PIXELS)
    options = {"save_all": True, "append_images": [image.copy()] * 2} if image_format == "TIFF" else {}
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("mode", "file_name"),
    [(mode, file_name) for mode in ("L", "LA", "RGB", "RGBA", "P") for file_name in ("a.png", "a.TIF")]
    + [("L", "a.BMP"), ("RGB", "a.bmp")],
)
def test_every_color_mode_decodes_to_the_same_gray_pixels(tmp_path, mode, file_name):
    path = tmp_path / file_name
    Pillow.fromarray(GRAY_PIXELS).convert(mode).save(path)
    np.testing.assert_array_equal(read_first_page(path).pixels, GRAY_PIXELS)


@pytest.mark.parametrize("file_name", ["a.png", "a.tif", "a.bmp"])
def test_one_bit_image_decodes_to_0_and_255(tmp_path, file_name):
    path = tmp_path / file_name
    binary_pixels = GRAY_PIXELS > 120
    Pillow.fromarray(binary_pixels).save(path)
    np.testing.assert_array_equal(read_first_page(path).pixels, binary_pixels * 255)


@pytest.mark.parametrize(
    ("stored_pixels", "tiff_options"),
    [
        (GRAY_PIXELS, {"compression": "lzw"}),
        (GRAY_PIXELS, {"tile": (32, 32), "bigtiff": True, "byteorder": ">"}),
        (255 - GRAY_PIXELS, {"photometric": "miniswhite"}),
        (np.stack([GRAY_PIXELS] * 3), {"photometric": "rgb", "planarconfig": "separate"}),
        (GRAY_PIXELS.astype(np.float64), {}),
        (GRAY_PIXELS.astype(np.uint16), {"byteorder": ">"}),
        (GRAY_PIXELS.astype(np.int32), {}),
    ],
)
def test_every_tiff_variant_decodes_to_the_same_gray_pixels(tmp_path, stored_pixels, tiff_options):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, stored_pixels, **tiff_options)
    np.testing.assert_array_equal(read_first_page(path).pixels, GRAY_PIXELS)


def test_16_bit_color_is_preserved(tmp_path):
    tiff_path = tmp_path / "a.tif"
    tifffile.imwrite(tiff_path, RGB16_PIXELS, photometric="rgb")
    png_path = save_image(tmp_path / "a.png", RGB16_PIXELS[..., ::-1])
    for path in (tiff_path, png_path):
        np.testing.assert_array_equal(read_first_page(path, color=True).pixels, RGB16_PIXELS)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("file_name", ["a.jpg", "a.png", "a.tif"])
def test_orientation_tag_is_applied(tmp_path, file_name, orientation):
    path = tmp_path / file_name
    image = Pillow.fromarray(GRAY_PIXELS)
    image.getexif()[ExifTags.Base.Orientation] = orientation
    if file_name == "a.tif":
        tifffile.imwrite(path, GRAY_PIXELS, extratags=[(ExifTags.Base.Orientation, "H", 1, orientation)])
    else:
        image.save(path, exif=image.getexif(), quality=100)
    expected_pixels = np.array(ImageOps.exif_transpose(image), int)
    np.testing.assert_allclose(read_first_page(path).pixels, expected_pixels, atol=2)


def test_list_pages_skips_thumbnails_but_not_small_pages(tmp_path):
    path = tmp_path / "a.tif"
    small_pixels = create_detection_scene(8, 40, 30, [(20, 15, 1)])[0]
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(GRAY_PIXELS)
        tiff.write(GRAY_PIXELS[::4, ::4], subfiletype=1)  # flagged thumbnail
        tiff.write(RGB16_PIXELS[..., 0])
        tiff.write(GRAY_PIXELS)
        tiff.write(cv2.resize(GRAY_PIXELS, (45, 35), interpolation=cv2.INTER_AREA))  # unflagged thumbnail
        tiff.write(small_pixels)
    pages = list(list_pages(str(path)))
    assert [page.index for page in pages] == [0, 2, 3, 5]
    expected_pages = (GRAY_PIXELS, RGB16_PIXELS[..., 0], GRAY_PIXELS, small_pixels)
    for page, expected_pixels in zip(pages, expected_pages, strict=True):
        np.testing.assert_array_equal(read_image(page, ReadSettings()).pixels, expected_pixels)


@given(st.sampled_from(["PNG", "JPEG", "BMP", "TIFF"]), st.floats(0, 0.98))
def test_truncated_file_raises_input_error(tmp_path_factory, image_format, length_fraction):
    path = tmp_path_factory.getbasetemp() / "truncated.png"
    content = encode_gray_image(image_format)
    path.write_bytes(content[: int(len(content) * length_fraction)])
    with pytest.raises(InputError):
        for page in list_pages(str(path)):
            read_image(page, ReadSettings())


def test_oversized_image_is_rejected_before_decoding(tmp_path, monkeypatch):
    content = bytearray(encode_gray_image("PNG"))
    content[16:24] = struct.pack(">II", 30000, 30000)  # width and height in the IHDR chunk
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path = tmp_path / "a.png"
    path.write_bytes(content)
    monkeypatch.delattr(cv2, "imdecode")
    with pytest.raises(InputError, match="30000 x 30000 pixels is over the size limit"):
        read_first_page(path)


@pytest.mark.parametrize("array", [np.full((9, 9), np.nan), np.zeros(9), np.zeros((3, 9, 9)), np.zeros((0, 9))])
def test_invalid_array_raises_input_error(array):
    with pytest.raises(InputError):
        create_image_from_array(array, ReadSettings())


def test_settings_override_data_bar_height_and_pixel_size(tmp_path):
    path = save_image(tmp_path / "a.png", append_data_bar(create_detection_scene(0, 400, 300)[0]))
    assert read_first_page(path, data_bar_height=None).data_bar_height == 40
    assert read_first_page(path, data_bar_height=0).data_bar_height == 0
    assert read_first_page(path, data_bar_height=55).data_bar_height == 55
    assert read_first_page(path, pixel_size="0.5um").pixel_size_nm == 500
    with pytest.raises(InputError, match="must be less than the image height"):
        read_first_page(path, data_bar_height=340)


def test_expand_paths_removes_duplicates_and_skips_system_files(tmp_path):
    for name in ("웨이퍼 1/a.PNG", "b/a.PNG", "b/._a.png", "b/Thumbs.db", ".DS_Store", "__MACOSX/a.png", "c.webp"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b" / "cycle").symlink_to(tmp_path)
    image_paths = expand_paths([tmp_path, tmp_path / "b" / "a.PNG"], is_image)
    assert [os.path.relpath(path, tmp_path) for path in image_paths] == ["b/a.PNG", "c.webp", "웨이퍼 1/a.PNG"]


def test_tiff_cache_detects_an_overwritten_file_and_leaks_no_descriptors(tmp_path):
    path = tmp_path / "a.tif"
    initial_descriptor_count = len(os.listdir("/dev/fd"))
    stacks_by_byte_order = {
        "<": np.stack([GRAY_PIXELS, GRAY_PIXELS[::-1]]),
        ">": np.stack([RGB16_PIXELS[..., 0], RGB16_PIXELS[..., 1], RGB16_PIXELS[..., 2]]),
    }
    for byte_order, stack in stacks_by_byte_order.items():
        tifffile.imwrite(path, stack, byteorder=byte_order, photometric="minisblack")
        *_, last_page = list_pages(str(path))
        with open_page(last_page) as opened_page:
            assert np.array_equal(read_image(last_page, ReadSettings()).pixels, stack[-1])
            assert np.array_equal(opened_page.decode(False), stack[-1])
    assert len(os.listdir("/dev/fd")) <= initial_descriptor_count
