"""Decoding of the heatmap detector's output cells to boxes.

Each cell has a score per class and its distances to the four sides of its box. A distance near `max_edge_distance`
means that the side is outside the receptive field. Such a side is called open: the box continues in other cells.
"""

import math
from collections import defaultdict

import numpy as np

from waferlens.core.arrays import Bools, Floats, Ints
from waferlens.core.boxes import Boxes, compute_iou, get_box_sides
from waferlens.imaging.fusion import find_same_class_pairs
from waferlens.inference.network_configs import HEATMAP_STRIDE
from waferlens.inference.tiling import TileSpan

MIN_MERGE_SCORE_RATIO = 0.5  # a cell below this fraction of a box's score does not contribute to the box

_OUTWARD_SIGNS = np.array([-1, -1, 1, 1], np.float32)  # left, top, right, bottom
_ROW_OFFSETS, _COLUMN_OFFSETS = np.indices((3, 3)).reshape(2, 9) - 1
_CENTER_INDEX = 4  # of the cell itself in its 3 x 3 neighborhood
# A side is open if its distance reaches either limit.
_OPEN_DISTANCE_RATIO = 0.8  # relative to `max_edge_distance`
_OPEN_ASPECT_RATIO = 1.2  # relative to the box's extent along the other axis
_MIN_VOTE_IOU = 0.5
_MIN_MERGE_IOU = 0.3
_MAX_CELLS_PER_TILE = 2048  # bounds the time for an image in which nearly every cell has a high score


def average_with_rotated(outputs: Floats, rotated_outputs: Floats) -> Floats:
    """Average the outputs for a tile with those for the tile rotated by 180 degrees, in which opposite sides swap."""
    channels = [*range(len(outputs) - 4), -2, -1, -4, -3]
    return np.asarray((outputs + rotated_outputs[channels, ::-1, ::-1]) / 2)


def decode_cells(
    outputs: Floats, column_span: TileSpan, row_span: TileSpan, max_distance: int, min_score: float
) -> tuple[Boxes, Bools]:
    """Return the boxes of a tile's core, and which of their sides are open.

    `outputs` is (classes + 4) x rows x columns.
    """
    logits = outputs[:-4]
    distances = outputs[-4:]
    core_rows = row_span.get_core_in_tile(HEATMAP_STRIDE)
    core_columns = column_span.get_core_in_tile(HEATMAP_STRIDE)
    core_logits = logits[:, core_rows, core_columns]
    flat_indices = np.flatnonzero(core_logits >= math.log(min_score / (1 - min_score)))
    if len(flat_indices) > _MAX_CELLS_PER_TILE:
        order = np.argpartition(core_logits.ravel()[flat_indices], -_MAX_CELLS_PER_TILE)
        flat_indices = flat_indices[order[-_MAX_CELLS_PER_TILE:]]
    if len(flat_indices) == 0:
        return Boxes.from_labels([], []), np.empty((0, 4), bool)
    classes, rows, columns = np.unravel_index(flat_indices, core_logits.shape)

    # The 3 x 3 neighborhood of each cell: cells x 9.
    neighbor_rows = rows[:, None] + (core_rows.start + _ROW_OFFSETS)
    neighbor_rows = np.minimum(np.maximum(neighbor_rows, 0), logits.shape[1] - 1)
    neighbor_columns = columns[:, None] + (core_columns.start + _COLUMN_OFFSETS)
    neighbor_columns = np.minimum(np.maximum(neighbor_columns, 0), logits.shape[2] - 1)
    neighbor_logits = logits[classes[:, None], neighbor_rows, neighbor_columns].astype(np.float64)
    scores = 1 / (1 + np.exp(-neighbor_logits))
    neighbor_distances = np.minimum(distances.transpose(1, 2, 0)[neighbor_rows, neighbor_columns], max_distance)
    x = column_span.start + (neighbor_columns + 0.5) * HEATMAP_STRIDE
    y = row_span.start + (neighbor_rows + 0.5) * HEATMAP_STRIDE
    corners = np.stack([x, y, x, y], axis=-1) + neighbor_distances * _OUTWARD_SIGNS  # cells x 9 x 4
    votes = scores * (compute_iou(corners[:, _CENTER_INDEX, None], corners) > _MIN_VOTE_IOU)

    # Along a crack the network often predicts the end too early, and the ridge of scores is more reliable.
    # The ends of an elongated box therefore count as open too.
    cell_distances = neighbor_distances[:, _CENTER_INDEX]
    box_sides = cell_distances[:, :2] + cell_distances[:, 2:]
    perpendicular_sides = box_sides[:, [1, 0, 1, 0]]
    open_distances = np.minimum(_OPEN_DISTANCE_RATIO * max_distance, _OPEN_ASPECT_RATIO * perpendicular_sides)
    open_sides = cell_distances >= open_distances

    # A closed box keeps only its local maximum. An open box needs cells along its whole ridge.
    cell_votes = votes[:, _CENTER_INDEX]
    min_votes = votes.max(axis=1) * np.where(open_sides.any(axis=1), 0.6, 1)
    keep_mask = (cell_votes > 0) & (cell_votes >= min_votes)
    weights = votes[keep_mask, :, None] ** 2
    mean_corners = (corners[keep_mask] * weights).sum(axis=1) / weights.sum(axis=1)
    return Boxes(mean_corners, classes[keep_mask], scores[keep_mask, _CENTER_INDEX]), open_sides[keep_mask]


def merge_open_boxes(boxes: Boxes, open_sides: Bools, min_iou: float = _MIN_MERGE_IOU) -> Boxes:
    """Merge each chain of overlapping open boxes into one box, regardless of its length and of tile boundaries."""
    if not open_sides.any():
        return boxes
    distinct_indices = _find_distinct_boxes(boxes)
    boxes = boxes[distinct_indices]
    open_sides = open_sides[distinct_indices]
    is_open = np.asarray(open_sides.any(axis=1))
    first_indices, second_indices = find_same_class_pairs(boxes, min_iou)
    is_linked = is_open[first_indices] | is_open[second_indices]

    corners = boxes.corners.copy()
    keep_mask = np.ones(len(boxes), bool)
    for chain in _find_chains(first_indices[is_linked], second_indices[is_linked], boxes.scores.tolist()):
        corners[chain[0]] = _compute_chain_corners(boxes[chain], open_sides[chain])
        keep_mask[chain[1:]] = False
    return Boxes(corners, boxes.classes, boxes.scores)[keep_mask]


def _find_distinct_boxes(boxes: Boxes) -> Ints:
    """Return indices by descending score, without the many near-duplicate boxes that a large defect produces."""
    order = np.argsort(-boxes.scores, kind="stable")
    corners = boxes.corners[order]
    # Near-duplicates have the same class, size bin and center bin. The center bins grow with the size.
    size_bins = np.floor(np.log2(np.maximum(get_box_sides(corners) / 4, 1)))
    center_bins = (corners[:, :2] + corners[:, 2:]) / 2 // 2**size_bins
    keys = np.column_stack([boxes.classes[order], size_bins, center_bins])
    # In reverse order, the first occurrence of a key overwrites the later ones.
    reversed_keys = map(tuple, keys[::-1].tolist())
    first_index_by_key = dict(zip(reversed_keys, reversed(range(len(keys))), strict=True))
    return order[sorted(first_index_by_key.values())]


def _find_chains(first_indices: Ints, second_indices: Ints, scores: list[float]) -> list[Ints]:
    """Group linked boxes by breadth-first search from the best unvisited box. `scores` must be descending.

    A box with a much lower score than the root does not join its chain, so it cannot connect two defects.
    """
    neighbors = defaultdict(list)
    for first, second in zip(first_indices.tolist(), second_indices.tolist(), strict=True):
        neighbors[first].append(second)
        neighbors[second].append(first)
    chains = []
    visited = set()
    for root in sorted(neighbors):
        if root in visited:
            continue
        visited.add(root)
        min_score = MIN_MERGE_SCORE_RATIO * scores[root]
        chain = [root]
        for member in chain:  # grows during the loop
            new_members = [index for index in neighbors[member] if index not in visited and scores[index] >= min_score]
            visited.update(new_members)
            chain.extend(new_members)
        chains.append(np.array(chain))
    return chains


def _compute_chain_corners(chain: Boxes, open_sides: Bools) -> Floats:
    """Average each side over the outermost boxes, weighted by score. A box that is open on that side counts less."""
    outward_coordinates = chain.corners * _OUTWARD_SIGNS
    tolerances = np.maximum(HEATMAP_STRIDE, get_box_sides(chain.corners[0])[[0, 1, 0, 1]] / 5)
    is_outermost = outward_coordinates >= outward_coordinates.max(axis=0) - tolerances
    weights = chain.scores[:, None] ** 2 * is_outermost * np.where(open_sides, 0.1, 1)
    return np.asarray((chain.corners * weights).sum(axis=0) / weights.sum(axis=0))
