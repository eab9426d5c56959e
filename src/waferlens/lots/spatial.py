"""Point grouping and matching for the detection of clusters, repeaters and adders."""

import math

import numpy as np

from waferlens.core.arrays import Bools, Floats, Ints
from waferlens.core.graphs import label_components
from waferlens.datasets.dies import find_unique_rows

_FALSE_GROUPS_PER_WAFER = 0.01  # expected count if the defects are uniformly random
_MAX_NEIGHBORS_PER_POINT = 0.1  # expected count within the link distance of a random point
_FALSE_MATCH_RATE = 0.01  # fraction of the adders that match a previous defect by chance
_CELLS_PER_LINK_DISTANCE = 8


def compute_link_distance(point_count: int, area: float, min_group_size: int, max_distance: float) -> float:
    """Return a distance at which `point_count` random points rarely form a group of `min_group_size`."""
    # k points can be linked by k^(k-2) spanning trees, so about n * k^(k-2) / k! * neighbors^(k-1) groups are expected.
    tree_factor = math.inf
    if min_group_size < 50:
        tree_factor = min_group_size ** (min_group_size - 2) / math.factorial(min_group_size)
    neighbor_count = (_FALSE_GROUPS_PER_WAFER / max(point_count * tree_factor, 1e-9)) ** (1 / (min_group_size - 1))
    if neighbor_count == 0 or neighbor_count > _MAX_NEIGHBORS_PER_POINT:  # 0 if `tree_factor` is infinite
        neighbor_count = _MAX_NEIGHBORS_PER_POINT
    return min(max_distance, _compute_radius(neighbor_count, point_count, area))


def compute_match_distance(point_count: int, area: float, max_distance: float) -> float:
    """Return a distance within which a new point rarely has one of `point_count` random points."""
    return min(max_distance, _compute_radius(_FALSE_MATCH_RATE, point_count, area))


def group_nearby_points(points: Floats, link_distance: float) -> Ints:
    """Return a group id for each point, by approximate single-linkage clustering at `link_distance`."""
    from scipy.spatial import KDTree

    # Merging the points into small cells first avoids a quadratic number of pairs in a dense cluster.
    grid_points = np.rint(points * (_CELLS_PER_LINK_DISTANCE / link_distance))
    cells, cell_indices = np.unique(grid_points @ (1, 1j), return_inverse=True)
    tree = KDTree(np.column_stack([cells.real, cells.imag]), balanced_tree=False)
    pairs = tree.query_pairs(_CELLS_PER_LINK_DISTANCE, output_type="ndarray")
    return np.asarray(label_components(len(cells), pairs)[cell_indices])


def count_dies_per_group(group_ids: Ints, dies: Ints) -> Ints:
    """Return, for each group, the number of distinct dies in which it has a defect."""
    _, die_ids = np.unique(dies @ (1, 1j), return_inverse=True)
    group_die_pairs = find_unique_rows(np.column_stack([group_ids, die_ids]))
    return np.bincount(group_die_pairs[:, 0])


def find_unmatched_points(points: Floats, previous_points: Floats, match_distance: float) -> Bools:
    """Return a mask of the `points` that have none of `previous_points` within `match_distance`."""
    from scipy.spatial import KDTree

    distances, _ = KDTree(previous_points, balanced_tree=False).query(points, distance_upper_bound=match_distance)
    return np.asarray(np.isinf(distances))


def _compute_radius(expected_count: float, point_count: int, area: float) -> float:
    """Return the radius of a circle that contains `expected_count` of `point_count` uniformly distributed points."""
    return math.sqrt(expected_count * area / (math.pi * max(point_count, 1)))
