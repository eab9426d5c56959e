"""Inference of a detector: from a frame to candidate boxes, and from those to defects."""

import math

import numpy as np

from waferlens.core.arrays import Bools
from waferlens.core.boxes import Boxes
from waferlens.core.result import Defect
from waferlens.imaging.nms import compute_class_agnostic_keep_mask, suppress_duplicates
from waferlens.inference.card import BoxThresholds
from waferlens.inference.engine import BranchedNetwork, Network, check_finite
from waferlens.inference.features import FeatureRecorder
from waferlens.inference.frames import Frame
from waferlens.inference.model_directory import ModelDirectory
from waferlens.inference.network_configs import PYRAMID_SCALE_FACTOR, AnchorConfig, HeatmapConfig
from waferlens.inference.settings import InspectSettings
from waferlens.inference.tiling import iterate_tiles
from waferlens.inference.verdict import Findings
from waferlens.tasks.detect.postprocess.anchors import find_anchor_based_boxes
from waferlens.tasks.detect.postprocess.context import MIN_FUSED_SCORE, find_context_boxes, fuse_branches
from waferlens.tasks.detect.postprocess.heatmap import (
    MIN_MERGE_SCORE_RATIO,
    average_with_rotated,
    decode_cells,
    merge_open_boxes,
)

MIN_SCORE_THRESHOLD = 0.1
MIN_EVIDENCE_SCORE = MIN_MERGE_SCORE_RATIO * MIN_SCORE_THRESHOLD  # cells below it contribute to no call

_MIN_CANDIDATE_SCORE = 1e-3


class DetectPostprocessor:
    def __init__(self, model_directory: ModelDirectory) -> None:
        card = model_directory.card
        self._classes = card.classes
        self._thresholds = BoxThresholds.model_validate(card.thresholds)
        assert isinstance(card.network, HeatmapConfig | AnchorConfig)
        self._network_config = card.network

    def get_thresholds(self, settings: InspectSettings) -> BoxThresholds:
        return self._thresholds

    def find_defects(
        self, frame: Frame, network: Network, size: tuple[int, int], settings: InspectSettings
    ) -> Findings:
        min_score = _compute_min_candidate_score(self._thresholds)
        if settings.min_score is not None:
            min_score = max(min(min_score, settings.min_score), _MIN_CANDIDATE_SCORE)
        features = FeatureRecorder((frame.width, frame.height))
        boxes = find_boxes(frame, network, self._network_config, min_score, features)
        image_width, image_height = size
        boxes = boxes.scale_corners(image_width / frame.width, image_height / frame.height)
        findings = create_findings(boxes, self._classes, self._thresholds, settings.min_score)
        return features.add_evidence(findings, float(boxes.scores.max(initial=0)), size)


def find_boxes(
    frame: Frame,
    network: Network,
    network_config: HeatmapConfig | AnchorConfig,
    min_score: float,
    features: FeatureRecorder | None = None,
) -> Boxes:
    """Return the candidate boxes in the frame's pixels, sorted by descending score.

    The best box is evidence for the pass rule, so it is returned even below `min_score`, from `MIN_EVIDENCE_SCORE`.
    """
    if frame.intensity_range == 0:  # any detection in a blank image would be an artifact of the network's padding
        return Boxes.from_labels([], [])
    if isinstance(network_config, AnchorConfig):
        return find_anchor_based_boxes(frame, network, network_config, min(min_score, MIN_EVIDENCE_SCORE), features)
    context = network_config.context
    if context:
        min_score = MIN_FUSED_SCORE
    level_boxes = [
        _find_level_boxes(frame, network, network_config, level, min_score, features if level == 0 else None)
        for level in range(network_config.levels)
    ]
    boxes = suppress_duplicates(Boxes.concatenate(level_boxes).clip_to_image(frame.width, frame.height))
    if context is None:
        return boxes
    assert isinstance(network, BranchedNetwork)
    return fuse_branches(boxes, find_context_boxes(frame, network.context, context), context.weights)


def apply_thresholds(boxes: Boxes, classes: list[str], thresholds: BoxThresholds) -> tuple[Bools, Bools]:
    """Return two masks of `boxes`: the calls, and the confident calls, which reach their class's defect threshold."""
    defect_thresholds = np.array([thresholds.defect[name] for name in classes])[boxes.classes]
    call_thresholds = np.minimum(defect_thresholds, thresholds.review)
    is_call = compute_class_agnostic_keep_mask(boxes) & (boxes.scores >= call_thresholds)
    is_confident = is_call & (boxes.scores >= defect_thresholds)
    return is_call, is_confident


def create_findings(boxes: Boxes, classes: list[str], thresholds: BoxThresholds, min_score: float | None) -> Findings:
    """Convert the calls to defects. With `min_score`, also list the other candidates that reach it."""
    is_call, is_confident = apply_thresholds(boxes, classes, thresholds)
    is_reported = is_call if min_score is None else is_call | (boxes.scores >= min_score)
    columns = (boxes.classes, boxes.scores.round(5), boxes.corners.round(2), is_call, is_call & ~is_confident)
    rows = zip(*(column[is_reported].tolist() for column in columns), strict=True)
    defects = [
        Defect(classes[class_index], score, tuple(corners), accepted, unsure)
        for class_index, score, corners, accepted, unsure in rows
    ]
    relevant_scores = boxes.scores[boxes.scores >= _compute_min_candidate_score(thresholds)]
    return Findings.from_defects(defects, float(relevant_scores.max(initial=0)))


def _compute_min_candidate_score(thresholds: BoxThresholds) -> float:
    """Cells below this score contribute to no call, so a lower `min_score` cannot change the calls."""
    return MIN_MERGE_SCORE_RATIO * min(thresholds.review, *thresholds.defect.values())


def _find_level_boxes(
    frame: Frame,
    network: Network,
    config: HeatmapConfig,
    level: int,
    min_score: float,
    features: FeatureRecorder | None,
) -> Boxes:
    """Run the heatmap detector on one level of the image pyramid. The boxes are in the pixels of `frame`."""
    level_frame = frame.downscale(PYRAMID_SCALE_FACTOR**level)
    tiles = iterate_tiles(level_frame.width, level_frame.height, margin=config.crop // 2, step=config.side_multiple)
    tile_boxes, tile_open_sides = [], []
    for column_span, row_span in tiles:
        tile = level_frame.extract_window(column_span.start, row_span.start, column_span.length, row_span.length)
        tile_outputs = network(tile)
        if features:
            features.add_tile(tile_outputs, column_span, row_span)
        outputs = check_finite(tile_outputs[0])
        level_outputs = np.split(outputs, config.levels)[level]
        if config.both_ways:
            rotated_outputs = check_finite(network(np.ascontiguousarray(tile[:, ::-1, ::-1]))[0])
            level_outputs = average_with_rotated(level_outputs, np.split(rotated_outputs, config.levels)[level])
        best_score = 0.5 + 0.5 * math.tanh(float(level_outputs[:-4].max()) / 2)  # a sigmoid that cannot overflow
        tile_min_score = min(min_score, max(0.99 * best_score, MIN_EVIDENCE_SCORE))
        boxes, open_sides = decode_cells(level_outputs, column_span, row_span, config.max_edge_distance, tile_min_score)
        tile_boxes.append(boxes)
        tile_open_sides.append(open_sides)
    merged_boxes = merge_open_boxes(Boxes.concatenate(tile_boxes), np.concatenate(tile_open_sides))
    return merged_boxes.scale_corners(frame.width / level_frame.width, frame.height / level_frame.height)
