"""Simulated images of a die pattern with one defect of a specified class, or none."""

from collections.abc import Callable

import numpy as np

from waferlens.core.arrays import Array, Floats
from waferlens.simulation.die_patterns import DiePattern, generate_smooth_noise
from waferlens.simulation.microscope import render_sem_image

# The height map with the defect, and the defect's coverage of each pixel, from 0 to 1.
type _HeightMapAndCoverage = tuple[Floats, Floats]

_MIN_HEIGHT_CHANGE = 0.25  # for a pixel to be labelled as part of a pattern defect


class _DefectSite:
    """A random die pattern and the position of its defect. `x` and `y` are relative to that position."""

    def __init__(self, size: int, rng: np.random.Generator) -> None:
        self.size = size
        self.rng = rng
        self.pattern = DiePattern.create_random(size, rng)
        self.clean_height_map = self.pattern.compute_height_map()
        self.row, self.column = (int(fraction * size) for fraction in rng.uniform(0.2, 0.8, 2))
        y, x = np.indices((size, size), np.float32)
        self.x = x - self.column
        self.y = y - self.row

    def project_onto_direction(self, angle: float) -> Floats:
        return self.x * float(np.cos(angle)) + self.y * float(np.sin(angle))

    def generate_blob(self, radius: float, roughness: float) -> Floats:
        """Return the normalized distance from the center of an irregular blob: 0 at the center, 1 on its outline."""
        angle = self.rng.uniform(0, np.pi)
        stretch = self.rng.uniform(1, 1.35)
        longitudinal = self.project_onto_direction(angle) / stretch
        transverse = self.project_onto_direction(angle + np.pi / 2) * stretch
        distance = np.hypot(longitudinal, transverse) / radius
        return np.asarray(distance * np.exp(roughness * generate_smooth_noise(self.size, 0.8 * radius, self.rng)))

    def blend_height(self, defect_height: Floats | float, opacity: Floats) -> Floats:
        """Return the clean height map, interpolated towards `defect_height` by `opacity`."""
        return self.clean_height_map + opacity * (defect_height - self.clean_height_map)


def _generate_particle(site: _DefectSite) -> _HeightMapAndCoverage:
    rng = site.rng
    radius = site.size * rng.uniform(0.05, 0.12)
    distance = site.generate_blob(radius, roughness=0.18)
    coverage = np.clip((1 - distance) * radius + 0.5, 0, 1)
    texture = 0.15 * generate_smooth_noise(site.size, radius / 3, rng)
    particle_height = rng.uniform(1.3, 1.7) + 0.6 * np.sqrt(np.maximum(1 - distance**2, 0)) + texture
    return site.blend_height(particle_height, coverage), coverage


def _generate_scratch(site: _DefectSite) -> _HeightMapAndCoverage:
    """A curved groove with a raised burr on both sides."""
    rng = site.rng
    angle = rng.uniform(0, np.pi)
    half_length = site.size * rng.uniform(0.25, 0.55)
    longitudinal = site.project_onto_direction(angle) / half_length
    bend = longitudinal**2 * site.size * rng.uniform(-0.08, 0.08)
    distance = np.abs(site.project_onto_direction(angle + np.pi / 2) - bend)
    width_variation = np.exp(0.2 * generate_smooth_noise(site.size, site.size / 16, rng))
    taper = np.sqrt(np.maximum(1 - longitudinal**4, 0)) * width_variation
    half_width = site.size * rng.uniform(0.008, 0.02) * taper
    antialiasing_offset = np.where(taper > 0, 0.5, 0.0)
    groove_coverage = np.clip(half_width - distance + antialiasing_offset, 0, 1)
    burr_coverage = np.clip(1.9 * half_width - distance + antialiasing_offset, 0, 1)
    height_map = site.blend_height(rng.uniform(0.9, 1.3), burr_coverage)
    groove_height = rng.uniform(-0.7, -0.3)
    return height_map + groove_coverage * (groove_height - height_map), burr_coverage


def _generate_pattern_defect(site: _DefectSite) -> _HeightMapAndCoverage:
    rng = site.rng
    pattern = site.pattern
    # The pattern cell of each pixel, relative to the cell of the defect.
    cell_x = np.floor(pattern.transverse_coordinates)
    cell_x -= cell_x[site.row, site.column]
    cell_y = np.floor(pattern.longitudinal_coordinates)
    cell_y -= cell_y[site.row, site.column]
    failure_mode = rng.choice(("etch failure", "misalignment", "line width"))
    min_cell_count = 1 if failure_mode == "line width" else 2
    is_affected = (cell_x >= 0) & (cell_x < rng.integers(min_cell_count, 4)) & (np.abs(cell_y) < 2)
    if failure_mode == "etch failure":
        distance = site.generate_blob(pattern.pitch * rng.uniform(1, 1.7), roughness=0.12)
        unetched_height = np.clip((1 - distance) * pattern.pitch / 2, 0, 1)
        height_map = np.maximum(site.clean_height_map, unetched_height)
    elif failure_mode == "misalignment":
        shift = np.float32(rng.choice((-1, 1)) * rng.uniform(0.3, 0.5))
        height_map = pattern.compute_height_map(shift=is_affected * shift)
    else:
        growth = np.float32(rng.choice((-1, 1)) * rng.uniform(0.24, 0.34))
        height_map = pattern.compute_height_map(growth=is_affected * growth)
    return height_map, np.asarray(np.abs(height_map - site.clean_height_map) > _MIN_HEIGHT_CHANGE, np.float32)


def _generate_crystal_defect(site: _DefectSite) -> _HeightMapAndCoverage:
    """An etch pit or hillock, bounded by crystal planes."""
    rng = site.rng
    radius = site.size * rng.uniform(0.06, 0.12)
    facet_count = rng.choice((3, 4))
    first_angle = rng.uniform(0, np.pi)
    facet_angles = [first_angle + 2 * np.pi * index / facet_count for index in range(facet_count)]
    projections = np.stack([site.project_onto_direction(angle) for angle in facet_angles])
    coverage = np.clip(radius - projections.max(axis=0) + 0.5, 0, 1)
    facet_heights = rng.permutation(np.linspace(-0.5, 1.5, facet_count, dtype=np.float32))
    return site.blend_height(facet_heights[projections.argmax(axis=0)], coverage), coverage


def _generate_thin_film_defect(site: _DefectSite) -> _HeightMapAndCoverage:
    """A patch of uneven film, whose interference fringes partly obscure the pattern."""
    rng = site.rng
    distance = site.generate_blob(site.size * rng.uniform(0.2, 0.36), roughness=0.1)
    coverage = np.clip((1 - distance) * 4 + 0.5, 0, 1)
    fringe_count = rng.uniform(1.5, 3)
    phase = rng.uniform(0, 2 * np.pi)
    fringes = 0.5 + 0.6 * np.cos(distance * 2 * np.pi * fringe_count + phase)
    opacity = coverage * rng.uniform(0.5, 0.75)
    return site.blend_height(fringes, opacity), coverage


_GENERATORS: dict[str, Callable[[_DefectSite], _HeightMapAndCoverage]] = {
    "particle": _generate_particle,
    "scratch": _generate_scratch,
    "pattern": _generate_pattern_defect,
    "crystal": _generate_crystal_defect,
    "thin_film": _generate_thin_film_defect,
    "normal": lambda site: (site.clean_height_map, np.zeros_like(site.clean_height_map)),
}
CLASSES = tuple(_GENERATORS)


def generate_wafer_defect_image(class_name: str, size: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return the image, and its mask of 0 and 255."""
    site = _DefectSite(size, rng)
    height_map, coverage = _GENERATORS[class_name](site)
    pixels = render_sem_image(height_map.astype(np.float32), site.pattern.pitch, rng)
    return pixels, (coverage > 0.5) * np.uint8(255)
