import numpy as np
import pytest
import tifffile

import waferlens
from tests.builders.scenes import save_image

PIXELS = np.random.default_rng(0).integers(0, 255, (400, 512)).astype(np.uint8)
JEOL_SIDECAR = "$CM_FORMAT JEOL-SEM\r\n$$SM_MICRON_BAR 50\r\n$$SM_MICRON_MARKER 1um\r\n$CM_FULL_SIZE 512 384\r\n"
ZEISS_TAG_CODE = 34118
FEI_TAG_CODE = 34682


def create_tag_options(tag_code, text):
    """Return `tifffile.imwrite` options for a text tag. Each `|` in `text` becomes a line break."""
    content = f"{text}|".replace("|", "\r\n").encode("cp1252")
    return {"extratags": [(tag_code, "B", len(content), content)]}


def create_zeiss_options(text):
    return create_tag_options(ZEISS_TAG_CODE, f"0|0|{text}")


def create_fei_options(text):
    return create_tag_options(FEI_TAG_CODE, text)


@pytest.mark.parametrize(
    ("tiff_options", "expected_pixel_size_nm", "expected_data_bar_height"),
    [
        (
            create_zeiss_options("AP_IMAGE_PIXEL_SIZE|Image Pixel Size = 900.9 pm|AP_PIXEL_SIZE|Pixel Size = 450.4 pm"),
            0.9009,
            0,
        ),
        (create_zeiss_options("AP_IMAGE_PIXEL_SIZE|Image Pixel Size = 1.5 µm"), 1500, 0),
        (create_zeiss_options("AP_PIXEL_SIZE|Pixel Size = 2.5 nm"), 5, 0),
        (create_zeiss_options("AP_IMAGE_PIXEL_SIZE|Image Pixel Size = ???"), None, 0),
        (create_fei_options("[Scan]|PixelWidth=3.5e-009|[Image]|ResolutionX=512|ResolutionY=370"), 3.5, 30),
        (create_fei_options("[Scan]|PixelWidth=3.5e-009|[PrivateFei]|DatabarHeight=59"), 3.5, 59),
        (create_fei_options("[Scan]|PixelWidth=|[Image]|ResolutionX=512|ResolutionY=9000"), None, 0),
        ({"imagej": True, "resolution": (50, 50), "metadata": {"unit": "um"}}, 20, 0),
        ({"resolution": (1e6, 1e6), "resolutionunit": "CENTIMETER"}, 10, 0),
        ({"resolution": (72, 72), "resolutionunit": "INCH"}, None, 0),
        ({"resolution": (96, 96), "resolutionunit": "INCH"}, None, 0),
    ],
)
def test_calibration_is_read_from_tiff_tags(tmp_path, tiff_options, expected_pixel_size_nm, expected_data_bar_height):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, PIXELS, **tiff_options)
    description = waferlens.info(path)
    assert description["pixel_size_nm"] == expected_pixel_size_nm
    assert description["data_bar_height"] == expected_data_bar_height
    assert description["problems"] == []


@pytest.mark.parametrize(
    ("text", "expected_pixel_size_nm", "expected_data_bar_height"),
    [
        (JEOL_SIDECAR, 20, 16),
        ("\ufeff" + JEOL_SIDECAR.replace("1um", "1 µm").replace("\r\n", "\n\n"), 20, 16),
        (JEOL_SIDECAR.replace("512 384", "1024 768"), 40, 16),
        (JEOL_SIDECAR.replace("BAR 50", "BAR 0"), None, 16),
        ("[SemImageFile]\r\nDataSize=512x400\r\nPixelSize=2.48\r\n", 2.48, 0),
        ("0 0.5 0.5 0.1 0.1\n", None, 0),
    ],
)
def test_calibration_is_read_from_sidecar_file(tmp_path, text, expected_pixel_size_nm, expected_data_bar_height):
    (tmp_path / "a.txt").write_bytes(text.encode())
    description = waferlens.info(save_image(tmp_path / "a.bmp", PIXELS))
    assert description["pixel_size_nm"] == expected_pixel_size_nm
    assert description["data_bar_height"] == expected_data_bar_height
