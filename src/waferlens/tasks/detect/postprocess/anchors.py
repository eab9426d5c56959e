"""The anchor layout of YOLOv7 and RetinaNet, and the decoding of their outputs to boxes.

The output has one row per anchor, ordered by level, row, column and shape: four box values, then the logits.
"""

import math
from functools import lru_cache

import numpy as np

from waferlens.core.arrays import Floats
from waferlens.core.boxes import Boxes
from waferlens.imaging.fusion import BOX_COMBINERS
from waferlens.inference.engine import Network, check_finite
from waferlens.inference.features import FeatureRecorder
from waferlens.inference.frames import Frame
from waferlens.inference.network_configs import ANCHOR_STRIDES, AnchorConfig, AnchorShapes
from waferlens.inference.tiling import DEFAULT_TILE_SIDE, iterate_tiles

_DUPLICATE_IOU = 0.45
_MIN_FUSION_SCORE = 0.02
_MAX_CANDIDATES_PER_TILE = 3000


@lru_cache(16)
def create_anchor_table(anchor_shapes: AnchorShapes, height: int, width: int) -> Floats:
    """Return anchors x (center x, center y, width, height, stride) for an input of this size."""
    level_tables = []
    for stride, level_shapes in zip(ANCHOR_STRIDES, anchor_shapes, strict=True):
        rows, columns, shape_indices = np.indices((height // stride, width // stride, len(level_shapes))).reshape(3, -1)
        centers = (np.column_stack([columns, rows]) + 0.5) * stride
        sides = np.array(level_shapes)[shape_indices]
        level_tables.append(np.column_stack([centers, sides, np.full(len(centers), stride)]))
    return np.concatenate(level_tables).astype(np.float32)


def find_anchor_based_boxes(
    frame: Frame,
    network: Network,
    network_config: AnchorConfig,
    min_score: float,
    features: FeatureRecorder | None = None,
) -> Boxes:
    if network_config.combine == "fusion":
        # Every candidate contributes to a fused box, so the candidates must not depend on `min_score`.
        min_score = _MIN_FUSION_SCORE
    tile_side = max(DEFAULT_TILE_SIDE, 2 * network_config.crop)
    tiles = iterate_tiles(frame.width, frame.height, network_config.crop // 2, network_config.side_multiple, tile_side)
    tile_boxes = []
    for column_span, row_span in tiles:
        tile = frame.extract_window(column_span.start, row_span.start, column_span.length, row_span.length)
        tile_outputs = network(tile)
        if features:
            features.add_tile(tile_outputs, column_span, row_span)
        outputs = check_finite(tile_outputs[0])
        anchors = create_anchor_table(network_config.shapes, row_span.length, column_span.length)
        boxes = _decode_outputs(outputs, anchors, network_config, min_score)
        boxes.corners[:] += (column_span.start, row_span.start) * 2
        # A tile keeps the boxes centered in its core. Near a seam both tiles may keep a box; they are combined below.
        centers = (boxes.corners[:, :2] + boxes.corners[:, 2:]) / 2
        core_start = (column_span.core_start, row_span.core_start)
        core_stop = (column_span.core_stop, row_span.core_stop)
        is_in_core = (centers + ANCHOR_STRIDES[0] >= core_start) & (centers - ANCHOR_STRIDES[0] < core_stop)
        tile_boxes.append(boxes[is_in_core[:, 0] & is_in_core[:, 1]])
    boxes = Boxes.concatenate(tile_boxes).clip_to_image(frame.width, frame.height)
    combine_boxes = BOX_COMBINERS[network_config.combine]
    return combine_boxes([boxes], [1], _DUPLICATE_IOU)


def _decode_outputs(outputs: Floats, anchors: Floats, network_config: AnchorConfig, min_score: float) -> Boxes:
    is_yolo = network_config.coding == "yolo"
    anchor_logits = outputs[:, 4] if is_yolo else outputs[:, 4:].max(axis=1)
    anchor_indices = np.flatnonzero(anchor_logits > math.log(min_score / (1 - min_score)))
    outputs = outputs[anchor_indices].astype(float)
    activations = 1 / (1 + np.exp(-outputs.clip(-30, 30)))
    if not is_yolo:
        scores = activations[:, 4:]
    elif activations.shape[1] > 6:
        scores = activations[:, 4:5] * activations[:, 5:]  # objectness times class probability
    else:
        scores = activations[:, 4:5]  # the logit of a single class is not trained

    rows, classes = np.nonzero(scores >= min_score)
    order = np.argsort(-scores[rows, classes], kind="stable")[:_MAX_CANDIDATES_PER_TILE]
    rows = rows[order]
    classes = classes[order]
    anchors = anchors[anchor_indices[rows]]
    if is_yolo:
        centers = anchors[:, :2] + (2 * activations[rows, :2] - 1) * anchors[:, 4:]
        half_sizes = 2 * activations[rows, 2:4] ** 2 * anchors[:, 2:4]
    else:
        centers = anchors[:, :2] + outputs[rows, :2] * anchors[:, 2:4]
        half_sizes = np.exp(np.minimum(outputs[rows, 2:4], 4)) * anchors[:, 2:4] / 2
    return Boxes(np.hstack([centers - half_sizes, centers + half_sizes]), classes, scores[rows, classes])
