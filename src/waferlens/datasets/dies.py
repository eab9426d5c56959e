"""Compute the die grid of a wafer and its pass/fail die map. Lengths are in micrometres."""

import numpy as np

from waferlens.core.arrays import Array, Floats, Ints
from waferlens.formats.klarf.lot import Wafer
from waferlens.imaging.die_maps import DIE_FAIL, DIE_PASS

# Outside this range, a die map uses a grid of square cells instead of the dies.
_MIN_DIES_PER_AXIS = 12
_MAX_DIES_PER_AXIS = 400
_FALLBACK_CELLS_PER_AXIS = 40
_STANDARD_DIAMETERS = (100e3, 150e3, 200e3, 300e3, 450e3)


def get_wafer_radius(wafer: Wafer) -> float:
    """Return the radius from SampleSize, or else that of the smallest standard wafer that contains the defects."""
    if wafer.layout.diameter:
        return wafer.layout.diameter / 2
    center_distances = np.nan_to_num(np.hypot(*wafer.positions.T))
    min_diameter = 2 * float(center_distances.max(initial=0))
    return next((diameter for diameter in _STANDARD_DIAMETERS if diameter >= min_diameter), min_diameter) / 2


def find_defective_dies(wafer: Wafer) -> Ints:
    has_die_index = ~np.isnan(wafer.die_indices).any(axis=1)
    return find_unique_rows(wafer.die_indices[has_die_index].astype(np.int64))


def list_all_dies(wafer: Wafer) -> Ints:
    """Return the defective dies plus those of the test plan or, without a plan, all complete dies of the wafer."""
    dies = wafer.inspected_dies
    pitch = wafer.layout.pitch
    radius = get_wafer_radius(wafer)
    if not len(dies) and pitch and 2 * radius / min(pitch) <= 5 * _MAX_DIES_PER_AXIS:
        dies = _list_cells_on_wafer(radius, np.array(pitch), wafer.layout.origin_die_corner, margin=0.5)
    return find_unique_rows(np.concatenate([dies, find_defective_dies(wafer)]))


def create_die_map(wafer: Wafer) -> Array | None:
    """Return a map in which each die with a defect fails, or None if the defects have no positions."""
    positions = wafer.positions[~np.isnan(wafer.positions).any(axis=1)]
    if len(wafer) and not len(positions):
        return None
    radius = get_wafer_radius(wafer)
    dies = list_all_dies(wafer)
    defective_dies = find_defective_dies(wafer)
    extent = np.ptp(dies, axis=0) + 1 if len(dies) else np.zeros(2)
    is_sparse = len(dies) < extent.prod() / 2
    if extent.min() < _MIN_DIES_PER_AXIS or extent.max() > _MAX_DIES_PER_AXIS or is_sparse:
        cell_size = 2 * radius / _FALLBACK_CELLS_PER_AXIS
        dies = _list_cells_on_wafer(radius, np.full(2, cell_size), np.zeros(2), margin=0)
        is_on_wafer = np.hypot(*positions.T) < radius
        defective_dies = np.floor(positions[is_on_wafer] / cell_size).astype(np.int64)
    all_indices = np.concatenate([dies, defective_dies])
    min_index = all_indices.min(axis=0)
    states = np.zeros(all_indices.max(axis=0) - min_index + 1, np.uint8)  # indexed [x, y]
    states[*(dies - min_index).T] = DIE_PASS
    states[*(defective_dies - min_index).T] = DIE_FAIL
    return np.ascontiguousarray(states.T[::-1])


def find_unique_rows(pairs: Ints) -> Ints:
    """Return the unique rows of an (n, 2) array, sorted."""
    # NumPy sorts complex numbers much faster than rows.
    unique_values = np.unique(pairs[:, 0] + 1j * pairs[:, 1])
    return np.column_stack([unique_values.real, unique_values.imag]).astype(np.int64)


def _list_cells_on_wafer(radius: float, pitch: Floats, origin_corner: Floats, margin: float) -> Ints:
    """Return the indices of the grid cells whose center is at least `margin` cells inside the wafer's edge."""
    min_x, min_y = np.floor((-radius - origin_corner) / pitch).astype(int)
    max_x, max_y = np.floor((radius - origin_corner) / pitch).astype(int)
    cells = np.mgrid[min_x : max_x + 1, min_y : max_y + 1].reshape(2, -1).T
    centers = (cells + 0.5) * pitch + origin_corner
    outer_points = np.abs(centers) + margin * pitch
    return np.asarray(cells[np.hypot(*outer_points.T) <= radius])
