import math

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path
from scipy import ndimage

from waferlens.core.image import Image
from waferlens.imaging import regions
from waferlens.imaging.measurement import measure_defect
from waferlens.imaging.polygons import fill_polygon
from waferlens.imaging.regions import find_regions, upsample_region

Y, X = np.indices((240, 300)) + 0.5  # pixel centers


def measure_mask(mask, pixel_size_nm=None):
    (region,) = find_regions(mask.view(np.uint8), 1)
    return measure_defect(region.cells, Image(np.where(mask, 150, 50).astype(np.uint8), pixel_size_nm))


def rotate_coordinates(degrees):
    """Return the pixel coordinates relative to the image center, rotated by `degrees`."""
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    return (X - 150) * cos - (Y - 120) * sin, (X - 150) * sin + (Y - 120) * cos


def test_axis_aligned_rectangle_is_measured_exactly():
    measurements = measure_mask((abs(X - 100) < 10) & (abs(Y - 80) < 30), pixel_size_nm=2.5)
    assert measurements.centroid == (100, 80)
    assert (measurements.area_px, measurements.length_px, measurements.width_px) == (1200, 60, 20)
    assert (measurements.aspect_ratio, measurements.orientation_deg, measurements.contrast) == (3, 90, 0.5)
    assert (measurements.area_nm2, measurements.length_nm, measurements.width_nm) == (7500, 150, 50)
    assert (measurements.perimeter_px, measurements.perimeter_nm) == pytest.approx((160, 400), rel=0.01)


@given(st.integers(0, 179), st.integers(60, 180), st.integers(6, 40))
def test_rotated_rectangle_is_measured_along_its_axes(degrees, length, width):
    longitudinal, transverse = rotate_coordinates(degrees)
    measurements = measure_mask((abs(longitudinal) < length / 2) & (abs(transverse) < width / 2))
    assert (measurements.length_px, measurements.width_px) == pytest.approx((length, width), abs=1.6)
    assert measurements.perimeter_px == pytest.approx(2 * (length + width), rel=0.03)
    assert abs((measurements.orientation_deg - degrees + 90) % 180 - 90) < 1
    assert 0 <= measurements.orientation_deg < 180


@pytest.mark.parametrize("radius", [6, 20, 100])
def test_disc_measurements_match_circle_formulas(radius):
    measurements = measure_mask(np.hypot(*rotate_coordinates(0)) < radius)
    assert measurements.area_px == pytest.approx(math.pi * radius**2, rel=0.04)
    assert measurements.perimeter_px == pytest.approx(2 * math.pi * radius, rel=0.04)
    assert (measurements.length_px, measurements.width_px) == pytest.approx((2 * radius, 2 * radius), abs=1)
    assert measurements.area_nm2 is None


def test_rotated_square_is_measured_along_its_sides():
    measurements = measure_mask(np.abs(rotate_coordinates(30)).max(axis=0) < 25)
    assert (measurements.length_px, measurements.width_px) == pytest.approx((50, 50), abs=1.5)


def test_ring_perimeter_includes_hole():
    measurements = measure_mask(abs(np.hypot(*rotate_coordinates(0)) - 50) < 10)
    assert measurements.perimeter_px == pytest.approx(2 * math.pi * 100, rel=0.02)


def test_single_pixel_single_row_and_full_image_are_measured():
    assert measure_mask((X == 0.5) & (Y == 0.5)).length_px == 1
    assert measure_mask(Y == 7.5).aspect_ratio == 300
    assert measure_mask(X > 0).contrast is None


@given(st.integers(0, 10**6), st.integers(3, 9))
def test_fill_polygon_selects_pixels_with_center_inside(seed, vertex_count):
    points = np.random.default_rng(seed).uniform(-10, 50, (vertex_count, 2))
    patch = fill_polygon(points, 40, 30)
    mask = np.zeros((30, 40), bool)
    mask[patch.slices] = patch.pixels
    centers = np.column_stack([X[:30, :40].ravel(), Y[:30, :40].ravel()])
    assert (mask.ravel() == Path(points).contains_points(centers)).all()


@given(st.integers(0, 10**6), st.sampled_from([(40, 30), (67, 51), (160, 120)]), st.sampled_from([7, 16_384]))
def test_upsampled_regions_match_thresholded_resized_heat_map(seed, size, max_block_side):
    noise = np.random.default_rng(seed).normal(size=(30, 40)).astype(np.float32)
    heat_map = cv2.GaussianBlur(noise, (0, 0), 2.5) + 1
    detected_regions = list(find_regions(heat_map, 1.1))
    mask = np.zeros(size[::-1], bool)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(regions, "_MAX_BLOCK_SIDE", max_block_side)
        for region in detected_regions:
            patch = upsample_region(region, heat_map, 1.1, size)
            mask[patch.slices] |= patch.pixels
    _, expected_count = ndimage.label(heat_map >= 1.1, np.ones((3, 3)))
    assert len(detected_regions) == expected_count
    assert (mask != (cv2.resize(heat_map, size) >= 1.1)).mean() < 0.005
