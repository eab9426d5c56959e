"""Inference of the context branch, which sees a downscaled image whole, and fusion of its boxes with the fine ones.

Each cell has a logit for each class, and the logarithms of its distances to the four sides of its box.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from waferlens.core.arrays import Bools, Floats
from waferlens.core.boxes import Boxes, compute_iou
from waferlens.imaging.fusion import fuse_boxes
from waferlens.imaging.nms import suppress_duplicates
from waferlens.inference.engine import Network, check_finite
from waferlens.inference.frames import Frame
from waferlens.inference.network_configs import ContextConfig
from waferlens.inference.tiling import TileSpan, iterate_tiles
from waferlens.tasks.detect.postprocess.heatmap import merge_open_boxes

# Of both branches. It is fixed, because every candidate affects the fused box.
MIN_FUSED_SCORE = 0.02
# distance = exp(output) - DISTANCE_OFFSET, in cells, so that a box can lie beside the center of its cell.
DISTANCE_OFFSET = 0.5
MAX_LOG_DISTANCE = 5.0

_TILE_MARGIN_RATIO = 1 / 6
_MAX_CELLS_PER_TILE = 300
_MIN_VOTE_IOU = 0.5
_MIN_SEAM_IOU = 0.05  # the parts of a box on both sides of a seam share only the tiles' margins
_FUSION_IOU = 0.4


def resize_to_cells(frame: Frame, config: ContextConfig, zoom: float = 1) -> Frame:
    """Return the frame with one patch of the backbone for each cell. It is stretched slightly instead of padded."""
    width, height = (
        max(2, round(zoom * side / config.cell_size)) * config.patch_size for side in (frame.width, frame.height)
    )
    is_reduced = width * height < frame.pixels.shape[0] * frame.pixels.shape[1]
    pixels = cv2.resize(frame.pixels, (width, height), interpolation=cv2.INTER_AREA if is_reduced else cv2.INTER_LINEAR)
    return replace(frame, pixels=pixels, width=width, height=height)


def find_context_boxes(frame: Frame, network: Network, config: ContextConfig) -> Boxes:
    """Return the boxes in the pixels of `frame`."""
    if frame.intensity_range == 0:
        return Boxes.from_labels([], [])
    resized = resize_to_cells(frame, config)
    patch_size = config.patch_size
    column_count = resized.width // patch_size
    row_count = resized.height // patch_size
    margin = int(_TILE_MARGIN_RATIO * config.tile_cells)
    tile_boxes, tile_open_sides = [], []
    for columns, rows in iterate_tiles(column_count, row_count, margin, step=1, tile_side=config.tile_cells):
        window = (patch_size * cells for cells in (columns.start, rows.start, columns.length, rows.length))
        boxes = _decode_tile(check_finite(network(resized.extract_window(*window))[0]), columns, rows)
        tile_boxes.append(boxes)
        tile_open_sides.append(_find_sides_at_seams(boxes, columns, rows, (column_count, row_count)))
    boxes = Boxes.concatenate(tile_boxes).scale_corners(frame.width / column_count, frame.height / row_count)
    return suppress_duplicates(merge_open_boxes(boxes, np.concatenate(tile_open_sides), _MIN_SEAM_IOU))


def fuse_branches(fine_boxes: Boxes, context_boxes: Boxes, context_weights: Sequence[float]) -> Boxes:
    """A fused score is the mean of both branches' scores, weighted by the class's entry of `context_weights`."""
    weights = np.array(context_weights)
    weighted_boxes = []
    for boxes, class_weights in ((fine_boxes, 1 - weights), (context_boxes, weights)):
        boxes = boxes[boxes.scores >= MIN_FUSED_SCORE]
        # The factor undoes the division by the number of branches in `fuse_boxes`.
        weighted_boxes.append(replace(boxes, scores=2 * boxes.scores * class_weights[boxes.classes]))
    return suppress_duplicates(fuse_boxes(weighted_boxes, [1, 1], _FUSION_IOU))


def _decode_tile(outputs: Floats, columns: TileSpan, rows: TileSpan) -> Boxes:
    """Return the boxes that the cells of a tile's core predict, in cells of the frame."""
    core_outputs = outputs[:, rows.get_core_in_tile(), columns.get_core_in_tile()].astype(np.float64)
    logits = core_outputs[:-4]
    best_indices = np.argsort(-logits, axis=None, kind="stable")[:_MAX_CELLS_PER_TILE]
    best_indices = best_indices[logits.ravel()[best_indices] >= math.log(MIN_FUSED_SCORE / (1 - MIN_FUSED_SCORE))]
    classes, y, x = np.unravel_index(best_indices, logits.shape)
    distances = np.exp(np.minimum(core_outputs[-4:, y, x].T, MAX_LOG_DISTANCE)) - DISTANCE_OFFSET
    centers = np.column_stack([x + columns.core_start, y + rows.core_start]) + 0.5
    tile_box = _get_tile_box(columns, rows)
    corners = np.hstack([centers - distances[:, :2], centers + distances[:, 2:]])
    corners = corners.clip(np.tile(tile_box[:2], 2), np.tile(tile_box[2:], 2))
    candidates = Boxes(corners, classes, 1 / (1 + np.exp(-logits[classes, y, x])))
    candidates = candidates[(corners[:, 2:] > corners[:, :2]).all(axis=1)]

    boxes = suppress_duplicates(candidates)
    is_voter = compute_iou(boxes.corners[:, None], candidates.corners) > _MIN_VOTE_IOU
    is_voter &= boxes.classes[:, None] == candidates.classes
    votes = is_voter * candidates.scores**2
    return replace(boxes, corners=votes @ candidates.corners / votes.sum(axis=1, keepdims=True))


def _find_sides_at_seams(boxes: Boxes, columns: TileSpan, rows: TileSpan, frame_size: tuple[int, int]) -> Bools:
    """Return which sides are within a cell of a tile edge that is not an edge of the frame."""
    tile_box = _get_tile_box(columns, rows)
    return np.asarray((np.abs(boxes.corners - tile_box) < 1) & (tile_box != (0, 0, *frame_size)))


def _get_tile_box(columns: TileSpan, rows: TileSpan) -> Floats:
    return np.array([columns.start, rows.start, columns.start + columns.length, rows.start + rows.length], float)
