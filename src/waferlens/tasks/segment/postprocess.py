"""Inference of a segmenter: from a frame to per-pixel maps, and from those to outlined defects."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from waferlens.core.arrays import Array, Floats
from waferlens.core.result import Defect, Evidence
from waferlens.imaging.regions import Region, downsample_by_max_pooling, find_regions, upsample_region
from waferlens.inference.card import MaskThresholds
from waferlens.inference.engine import Network, check_finite
from waferlens.inference.features import FeatureRecorder
from waferlens.inference.frames import Frame
from waferlens.inference.model_directory import ModelDirectory
from waferlens.inference.network_configs import SegmenterConfig
from waferlens.inference.settings import InspectSettings
from waferlens.inference.tiling import iterate_tiles
from waferlens.inference.verdict import Findings

BLOCK_SIZE = 4  # an output cell covers BLOCK_SIZE x BLOCK_SIZE pixels, which share one class
NETWORK_STRIDE = 16  # input sides are multiples of this

_TILE_SIDE = 1536
_TILE_MARGIN = 112  # the radius of the networks' receptive field
# A logit is quantized to one byte per pixel: level = _ZERO_LOGIT_LEVEL + _LEVELS_PER_LOGIT * logit.
_ZERO_LOGIT_LEVEL = 128
_LEVELS_PER_LOGIT = 8
_PROBABILITY_BY_LEVEL = (1 / (1 + np.exp((_ZERO_LOGIT_LEVEL - np.arange(256)) / _LEVELS_PER_LOGIT))).astype(np.float32)
_TYPICAL_DEFECT_AREA = 50
_LOW_PIXEL_THRESHOLD = 0.004  # finds additional candidates when `min_score` is set

type ScoredRegion = tuple[Region, float]


@dataclass(frozen=True)
class SegmentationMaps:
    quantized_logits: Array  # height x width
    block_classes: Array  # one class index per block
    features: FeatureRecorder


class SegmentPostprocessor:
    def __init__(self, model_directory: ModelDirectory) -> None:
        card = model_directory.card
        self._classes = card.classes
        self._thresholds = MaskThresholds.model_validate(card.thresholds)
        self._uses_flip_averaging = SegmenterConfig.model_validate(card.network).both_ways

    def get_thresholds(self, settings: InspectSettings) -> MaskThresholds:
        return self._thresholds

    def find_defects(
        self, frame: Frame, network: Network, size: tuple[int, int], settings: InspectSettings
    ) -> Findings:
        if self._uses_flip_averaging:
            network = wrap_with_flip_averaging(network)
        maps = compute_segmentation_maps(frame, network)
        return create_findings(maps, self._classes, self._thresholds, size, settings.min_score)


def quantize_probability(probability: float) -> float:
    """Return the level in `SegmentationMaps.quantized_logits` that corresponds to `probability`."""
    return _ZERO_LOGIT_LEVEL + _LEVELS_PER_LOGIT * math.log(probability / (1 - probability))


def wrap_with_flip_averaging(network: Network) -> Network:
    """Average the outputs for a tile and for the tile flipped on both axes. The errors differ; the defects do not."""

    def run_with_flip_averaging(tile: Floats) -> list[Floats]:
        outputs, *feature_outputs = network(tile)
        flipped_outputs = network(np.ascontiguousarray(tile[:, ::-1, ::-1]))[0]
        # The flip also reverses the order of the pixels within a block, but not that of the classes.
        outputs[: BLOCK_SIZE**2] += flipped_outputs[BLOCK_SIZE**2 - 1 :: -1, ::-1, ::-1]
        outputs[BLOCK_SIZE**2 :] += flipped_outputs[BLOCK_SIZE**2 :, ::-1, ::-1]
        return [outputs / 2, *feature_outputs]

    return run_with_flip_averaging


def compute_segmentation_maps(frame: Frame, network: Network) -> SegmentationMaps:
    row_count = math.ceil(frame.height / BLOCK_SIZE)
    column_count = math.ceil(frame.width / BLOCK_SIZE)
    block_classes = np.zeros((row_count, column_count), np.uint8)
    features = FeatureRecorder((frame.width, frame.height))
    if frame.intensity_range == 0:  # any detection in a blank image would be an artifact of the network's padding
        return SegmentationMaps(np.zeros((frame.height, frame.width), np.uint8), block_classes, features)

    levels = np.zeros((row_count, BLOCK_SIZE, column_count, BLOCK_SIZE), np.uint8)
    for column_span, row_span in iterate_tiles(frame.width, frame.height, _TILE_MARGIN, NETWORK_STRIDE, _TILE_SIDE):
        tile = frame.extract_window(column_span.start, row_span.start, column_span.length, row_span.length)
        tile_outputs = network(tile)
        features.add_tile(tile_outputs, column_span, row_span)
        outputs = check_finite(tile_outputs[0])
        core_outputs = outputs[:, row_span.get_core_in_tile(BLOCK_SIZE), column_span.get_core_in_tile(BLOCK_SIZE)]
        defect_logits = core_outputs[: BLOCK_SIZE**2]
        # Adding 0.5 makes the conversion to uint8 round to the nearest level.
        core_levels = (defect_logits * _LEVELS_PER_LOGIT + (_ZERO_LOGIT_LEVEL + 0.5)).clip(0, 255).astype(np.uint8)
        core_blocks = core_levels.reshape(BLOCK_SIZE, BLOCK_SIZE, *core_levels.shape[1:])
        rows = row_span.get_core_in_frame(BLOCK_SIZE)
        columns = column_span.get_core_in_frame(BLOCK_SIZE)
        levels[rows, :, columns] = core_blocks.transpose(2, 0, 3, 1)
        block_classes[rows, columns] = core_outputs[BLOCK_SIZE**2 :].argmax(axis=0)
    quantized_logits = levels.reshape(row_count * BLOCK_SIZE, -1)[: frame.height, : frame.width]
    return SegmentationMaps(np.ascontiguousarray(quantized_logits), block_classes, features)


def find_candidate_regions(maps: SegmentationMaps, min_probability: float) -> list[ScoredRegion]:
    """Return the connected regions that reach `min_probability`, sorted by descending score, then area."""
    regions = find_regions(maps.quantized_logits, quantize_probability(min_probability))
    candidates = [(region, _compute_score(region.peak_value, region.area)) for region in regions]
    return sorted(candidates, key=lambda candidate: (-candidate[1], -candidate[0].area))


def create_findings(
    maps: SegmentationMaps,
    classes: list[str],
    thresholds: MaskThresholds,
    image_size: tuple[int, int],
    min_score: float | None = None,
) -> Findings:
    """Convert the accepted regions to defects. With `min_score`, also list the other candidates that reach it."""
    # Each candidate is a region, its score and the pixel threshold at which it was found.
    candidates = [(region, score, thresholds.pixel) for region, score in find_candidate_regions(maps, thresholds.pixel)]
    image_score = candidates[0][1] if candidates else _compute_score(int(maps.quantized_logits.max()), 1)
    if min_score is not None:
        for region, score in find_candidate_regions(maps, _LOW_PIXEL_THRESHOLD):
            if region.peak_value < quantize_probability(thresholds.pixel):
                candidates.append((region, score, _LOW_PIXEL_THRESHOLD))
        candidates.sort(key=lambda candidate: -candidate[1])

    image_width, image_height = image_size
    map_height, map_width = maps.quantized_logits.shape
    defects = []
    for region, score, pixel_threshold in candidates:
        is_accepted = pixel_threshold == thresholds.pixel and thresholds.accepts_region(score, region.area)
        reaches_min_score = min_score is not None and score >= min_score
        if not is_accepted and not reaches_min_score:
            continue
        class_index = _find_majority_class(region, maps)
        mask_value = class_index + 1 if len(classes) > 1 else 255
        min_level = quantize_probability(pixel_threshold)
        patch = upsample_region(region, maps.quantized_logits, min_level, image_size, mask_value)
        peak_x = round(region.peak[0] * image_width / map_width, 2)
        peak_y = round(region.peak[1] * image_height / map_height, 2)
        is_unsure = is_accepted and score < thresholds.defect
        defects.append(
            Defect(classes[class_index], score, patch.box, is_accepted, is_unsure, (peak_x, peak_y), patch=patch)
        )
    heat_map: Array = cv2.LUT(downsample_by_max_pooling(maps.quantized_logits), _PROBABILITY_BY_LEVEL)
    findings = Findings.from_defects(defects, image_score, Evidence(heat_map, image_size))
    return maps.features.add_evidence(findings, image_score, image_size)


def _compute_score(peak_level: float, area: int) -> float:
    """The Dice loss drives every peak probability to near 1, so the score adds the area and uses a temperature of 3."""
    peak_logit = (peak_level - _ZERO_LOGIT_LEVEL) / _LEVELS_PER_LOGIT
    logit = peak_logit + math.log(area / _TYPICAL_DEFECT_AREA)
    return round(1 / (1 + math.exp(-logit / 3)), 5)


def _find_majority_class(region: Region, maps: SegmentationMaps) -> int:
    rows, columns = np.nonzero(region.cells.pixels)
    block_rows = (rows + region.cells.y) // BLOCK_SIZE
    block_columns = (columns + region.cells.x) // BLOCK_SIZE
    return int(np.bincount(maps.block_classes[block_rows, block_columns]).argmax())
