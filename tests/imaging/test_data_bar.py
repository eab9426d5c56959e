import cv2
import numpy as np
import pytest

from tests.builders.scenes import append_data_bar, create_detection_scene
from waferlens.imaging.data_bar import find_data_bar
from waferlens.simulation.scenes import generate_line_space_scene

PICTURE = create_detection_scene(0, 400, 300)[0]


@pytest.mark.parametrize("background", [0, 40, 255])
@pytest.mark.parametrize("bar_height", [24, 40, 64])
@pytest.mark.parametrize("seed", range(4))
def test_bar_with_text_is_detected(background, bar_height, seed):
    picture = generate_line_space_scene(384, np.random.default_rng(seed)).pixels
    assert find_data_bar(append_data_bar(picture, bar_height, background)) == bar_height


@pytest.mark.parametrize(
    "convert_pixels",
    [
        lambda pixels: pixels.astype(np.uint16) * 16,
        lambda pixels: pixels.astype(np.float32) / 255,
        lambda pixels: np.dstack([pixels] * 3),
        lambda pixels: cv2.imdecode(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 85])[1], 0),
    ],
)
def test_bar_is_detected_in_any_pixel_format(convert_pixels):
    assert find_data_bar(convert_pixels(append_data_bar(PICTURE))) == pytest.approx(40, abs=1)


def test_bar_includes_two_text_lines_and_frame():
    framed = np.vstack([PICTURE, np.full((2, 400), 255, np.uint8)])
    pixels = append_data_bar(framed, 24)
    pixels = append_data_bar(pixels, 24, text="Det ETD  HFW 41.4 um  Spot 3")
    assert find_data_bar(pixels) == 50


def test_bar_with_only_scale_label_is_detected():
    pixels = append_data_bar(PICTURE, text="500 nm")
    pixels[318:323, 200:330] = 255
    assert find_data_bar(pixels) == 40


def create_image_with_margin(draw_shape):
    margin = np.zeros((50, 400), np.uint8)
    for x in range(20, 390, 18):
        draw_shape(margin, x)
    return np.vstack([PICTURE, margin])


@pytest.mark.parametrize(
    "pixels",
    [
        create_image_with_margin(lambda margin, x: None),
        create_image_with_margin(lambda margin, x: cv2.circle(margin, (x, 25), 4 + x % 4, 255, -1)),
        create_image_with_margin(lambda margin, x: cv2.circle(margin, (x, 25), 7, 255, 2)),
        create_image_with_margin(lambda margin, x: cv2.line(margin, (x, 0), (x + x % 13, 50), 255, 3)),
        np.repeat((np.arange(300) // 12 % 2 * 255).astype(np.uint8)[:, None], 400, axis=1),
        np.zeros((300, 400), np.uint8),
    ],
    ids=["flat margin", "contacts", "rings", "tracks", "horizontal lines", "blank"],
)
def test_margin_without_text_is_not_data_bar(pixels):
    assert find_data_bar(pixels) == 0
