import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.builders.scenes import create_die_image
from waferlens.core.errors import InputError
from waferlens.core.image import Image
from waferlens.core.reasons import ReasonCode
from waferlens.imaging.alignment import align_reference, register_images

SHIFTS = st.tuples(st.floats(-30, 30), st.floats(-30, 30))


def create_lattice_image(seed, shift, side=256, pitch=16):
    x = np.arange(side) + shift[0]
    y = np.arange(side)[:, None] + shift[1]
    pixels = 120 + 30 * np.sin(2 * np.pi * x / pitch) + 30 * np.sin(2 * np.pi * y / pitch)
    return (pixels + np.random.default_rng(seed).normal(0, 4, (side, side))).astype(np.uint8)


def create_homogeneous_corners(side):
    return np.array([[0, side, 0, side], [0, 0, side, side], [1, 1, 1, 1]])


@settings(max_examples=25)
@given(SHIFTS, st.sampled_from([160, 256, 700]))
def test_registration_recovers_shift_within_tenth_of_pixel(shift, side):
    picture, _ = create_die_image(1, shift, side=side)
    reference, _ = create_die_image(2, side=side)
    registration = register_images(picture, reference)
    center = np.array([side / 2, side / 2])
    assert registration.matrix @ (*center, 1) - center == pytest.approx(shift, abs=0.1)
    assert registration.correlation > 0.95


def test_registration_recovers_small_rotation_and_scale():
    die, _ = create_die_image(1, side=600)
    reference, _ = create_die_image(2, side=600)
    expected_matrix = cv2.getRotationMatrix2D((280, 320), 0.4, 1.005)
    flags = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
    picture = cv2.warpAffine(die, expected_matrix, (600, 600), None, flags, cv2.BORDER_REFLECT)
    corners = create_homogeneous_corners(600)
    assert register_images(picture, reference).matrix @ corners == pytest.approx(expected_matrix @ corners, abs=0.25)


def test_periodic_pattern_gets_smallest_shift_even_if_larger_shift_hides_defect():
    picture = create_lattice_image(1, (19, -3))
    picture[100:160, :24] = 255
    registration = register_images(picture, create_lattice_image(2, (0, 0)))
    assert registration.matrix @ (128, 128, 1) == pytest.approx((131, 125), abs=0.2)


def test_registration_aligns_fine_pattern_in_large_image():
    picture = create_lattice_image(1, (2.3, 1), side=2000, pitch=7)
    reference = create_lattice_image(2, (0, 0), side=2000, pitch=7)
    registration = register_images(picture, reference)
    assert registration.correlation > 0.9
    assert (registration.matrix @ (1000, 1000, 1) - 1000) % 7 == pytest.approx((2.3, 1), abs=0.15)


def test_alignment_matches_brightness_and_dtype_and_reports_overlap():
    picture, _ = create_die_image(1, (10, -6), side=200, noise=0)
    reference, _ = create_die_image(2, side=200, noise=0)
    aligned = align_reference(Image(picture), Image(reference.astype(np.uint16) * 9 + 500)).reference
    assert aligned.overlap_box == (0, 6, 190, 200)
    assert aligned.alignment_failure is None
    assert aligned.pixels.dtype == np.uint8
    assert np.abs(aligned.pixels.astype(int) - picture).max() <= 1


@pytest.mark.parametrize("shape", [(1, 1), (5, 300), (96, 96), (40, 700)])
def test_alignment_fails_without_common_pattern(shape):
    rng = np.random.default_rng(0)
    for reference in (rng.integers(0, 255, shape, np.uint8), np.zeros(shape, np.uint8), create_die_image(0)[0]):
        aligned = align_reference(Image(rng.integers(0, 255, shape, np.uint8)), Image(reference)).reference
        assert aligned.alignment_failure.code is ReasonCode.ALIGNMENT_FAILED
        assert "aligned" in str(aligned.alignment_failure)
        assert aligned.pixels.shape == shape


def test_alignment_rejects_pair_over_size_limit():
    image = Image(np.zeros((20, 33_000), np.uint8))
    with pytest.raises(InputError, match="32,000"):
        align_reference(image, image)


@pytest.mark.parametrize("edge_x", [520, 533, 547, 560])
def test_large_defects_do_not_shift_sparse_pattern(edge_x):
    reference = np.full((640, 640), 255, np.uint8)
    reference[:, edge_x:] = 0
    cv2.circle(reference, (0, 600), 60, 0, cv2.FILLED)
    picture = reference.copy()
    cv2.circle(picture, (400, 170), 12, 0, cv2.FILLED)
    cv2.circle(picture, (600, 140), 12, 255, cv2.FILLED)
    registration = register_images(picture, reference)
    corners = create_homogeneous_corners(640)
    assert registration.correlation > 0.5
    assert registration.matrix @ corners == pytest.approx(corners[:2], abs=1)
