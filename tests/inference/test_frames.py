import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.builders.scenes import create_detection_scene
from waferlens.core.image import Image
from waferlens.inference.card import Preprocessing
from waferlens.inference.frames import create_frame
from waferlens.inference.quality_gate import check_image_statistics, compute_image_statistics, compute_statistic_ranges
from waferlens.inference.tiling import iterate_tiles

PIXELS = create_detection_scene(3)[0]


def create_gray_frame(pixels, scale=1):
    return create_frame(Image(pixels), Preprocessing(channels=1, scale=scale))


@given(st.integers(1, 5000), st.sampled_from([(0, 8), (40, 8), (64, 16), (112, 32)]), st.sampled_from([384, 1024]))
def test_tile_cores_cover_each_pixel_once_with_margin(width, margin_and_step, side):
    margin, step = margin_and_step
    spans = [columns for columns, _ in iterate_tiles(width, 1, margin, step, side)]
    assert [span.core_start for span in spans] + [width] == [0] + [span.core_stop for span in spans]
    assert len({span.length for span in spans}) == 1
    for span in spans:
        assert span.core_start < span.core_stop
        assert span.length <= side
        assert span.start % step == 0
        assert span.length % step == 0
        assert 0 <= span.start <= max(0, span.core_start - margin)
        assert span.start + span.length >= min(width, span.core_stop + margin)


@pytest.mark.parametrize("factor", [np.uint16(16), np.uint16(257), np.float32(1e-3)])
def test_network_input_is_independent_of_bit_depth(factor):
    actual = create_gray_frame(PIXELS * factor).extract_window(0, 0, 96, 96)
    expected = create_gray_frame(PIXELS).extract_window(0, 0, 96, 96)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_defect_is_normalized_equally_in_small_and_large_images():
    defects = [(20, 20, 0), (44, 44, 1)]
    small_frame = create_gray_frame(create_detection_scene(1, 96, 96, defects)[0])
    large_frame = create_gray_frame(create_detection_scene(1, 1500, 1500, defects)[0])
    assert small_frame.extract_window(20, 20, 1, 1) == pytest.approx(large_frame.extract_window(20, 20, 1, 1), rel=0.05)


def test_hot_pixel_does_not_reduce_contrast():
    pixels_12_bit = PIXELS * np.uint16(16)
    pixels_12_bit[0, 0] = 65535
    window = create_gray_frame(pixels_12_bit).extract_window(8, 8, 80, 80)
    baseline = create_gray_frame(PIXELS).extract_window(8, 8, 80, 80)
    assert window.std() > 0.7 * baseline.std()


def test_upscaled_window_matches_crop_of_upscaled_image():
    frame = create_gray_frame(PIXELS, 2)
    expected = (cv2.resize(PIXELS, (192, 192))[40:104, 16:80] - frame.black_level) / frame.intensity_range * 2 - 1
    np.testing.assert_allclose(frame.extract_window(16, 40, 64, 64)[0], expected, atol=0.02)


RANGES = compute_statistic_ranges([create_gray_frame(create_detection_scene(seed)[0]) for seed in range(30)])
NOISE = np.random.default_rng(0).normal(0, 5, (96, 96))


def test_quality_gate_accepts_images_like_the_training_data():
    for seed in range(50, 70):
        frame = create_gray_frame(create_detection_scene(seed, 96 + seed, 200, [])[0])
        assert check_image_statistics(frame, compute_image_statistics(frame), RANGES) is None


@pytest.mark.parametrize(
    ("pixels", "expected_phrase"),
    [
        (np.full((96, 96), 77), "blank"),
        (120 + NOISE, "noise"),
        (PIXELS * 2.0, "saturated"),
        (cv2.GaussianBlur(PIXELS, (0, 0), 3), "out of focus"),
        (cv2.GaussianBlur(create_detection_scene(0)[0], (0, 0), 6) + NOISE, "noisier"),
        (np.vstack([PIXELS[:40], np.full((56, 96), 128)]), "partly blank"),
        (cv2.resize(120 + 10 * NOISE[:20, :20], (96, 96)) + NOISE, "fewer parallel lines"),
        (PIXELS[:5, :5], "too small"),
    ],
)
def test_quality_gate_rejects_degraded_images(pixels, expected_phrase):
    frame = create_gray_frame(np.clip(pixels, 0, 255).astype(np.uint8))
    assert expected_phrase in str(check_image_statistics(frame, compute_image_statistics(frame), RANGES))
