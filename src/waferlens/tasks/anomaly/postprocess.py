"""Convert an anomaly network's distances into an image score, a heat map and defects."""

import math
from dataclasses import dataclass, replace

import cv2
import numpy as np

from waferlens.core.arrays import Floats
from waferlens.core.result import Patch
from waferlens.imaging.regions import Region, recenter_heat_map, upsample_region
from waferlens.inference.card import AnomalyThresholds, InputSize
from waferlens.inference.engine import Network, check_finite
from waferlens.inference.frames import Frame
from waferlens.inference.heat_maps import find_heat_map_defects
from waferlens.inference.model_directory import ModelDirectory
from waferlens.inference.pass_rule import Suspicion
from waferlens.inference.settings import InspectSettings
from waferlens.inference.tiling import TileSpan, iterate_tiles
from waferlens.inference.verdict import Findings

ANOMALY_LABEL = "anomaly"

_TILE_SIDE_CELLS = 32  # the cost of attention grows with the square of a tile's area
_TILE_MARGIN_CELLS = 2
_TOP_CELL_COUNT = 4
_ANOMALOUS_CELL_LEVEL = 0.7  # in the heat map, which is 1 at the threshold
_ANOMALOUS_PEAK_FRACTION = 0.35
_MAX_LOCAL_AREA_FRACTION = 0.4
_OUTLINE_PEAK_FRACTION = 0.5  # a strong region is outlined at this fraction of its peak


@dataclass(frozen=True)
class AnomalyDistances:
    """The distance from the good images: for each cell of a frame, and for the frame as a whole."""

    distance_map: Floats
    image_distance: float
    scene_features: Floats | None  # None before model format 6
    reconstruction: Floats | None = None


class AnomalyPostprocessor:
    def __init__(self, model_directory: ModelDirectory) -> None:
        card = model_directory.card
        self._thresholds = AnomalyThresholds.model_validate(card.thresholds)
        self._input_size = InputSize.model_validate(card.preprocessing.fit)
        self._compute_distances = DISTANCE_FUNCTIONS[card.arch]

    def get_thresholds(self, settings: InspectSettings) -> AnomalyThresholds:
        return self._thresholds

    def find_defects(
        self, frame: Frame, network: Network, size: tuple[int, int], settings: InspectSettings
    ) -> Findings:
        distances = self._compute_distances(frame, network, self._input_size)
        return create_findings(distances, self._thresholds, self._input_size, size, settings.min_score)


def compute_tile_spans(frame: Frame, input_size: InputSize) -> list[tuple[TileSpan, TileSpan]]:
    """Return the column span and the row span of each tile."""
    stride = input_size.step
    tile_side = input_size.side if input_size.square else _TILE_SIDE_CELLS * stride
    margin = _TILE_MARGIN_CELLS * stride
    if tile_side <= 2 * margin:  # the margins would cover the whole tile
        margin = 0
    return list(iterate_tiles(frame.width, frame.height, margin, stride, tile_side))


def crop_tile(frame: Frame, column_span: TileSpan, row_span: TileSpan) -> Floats:
    return frame.extract_window(column_span.start, row_span.start, column_span.length, row_span.length)


def compute_memory_bank_distances(frame: Frame, network: Network, input_size: InputSize) -> AnomalyDistances:
    """The image distance is the mean of the largest few smoothed cells, which is less noisy than the maximum."""
    stride = input_size.step
    distance_map = np.zeros((frame.height // stride, frame.width // stride), np.float32)
    scenes = []
    for columns, rows in compute_tile_spans(frame, input_size):
        tile_maps, *scene = network(crop_tile(frame, columns, rows))
        scenes += scene
        (tile_map,) = check_finite(tile_maps)
        tile_core = tile_map[rows.get_core_in_tile(stride), columns.get_core_in_tile(stride)]
        distance_map[rows.get_core_in_frame(stride), columns.get_core_in_frame(stride)] = tile_core
    distance_map = (distance_map + cv2.blur(distance_map, (3, 3), borderType=cv2.BORDER_REPLICATE)) / 2
    top_distances = np.sort(distance_map, axis=None)[-_TOP_CELL_COUNT:]
    return AnomalyDistances(distance_map, float(top_distances.mean()), np.mean(scenes, axis=0) if scenes else None)


def compute_reconstruction_distances(frame: Frame, network: Network, _: InputSize) -> AnomalyDistances:
    """The image distance is the mean squared reconstruction error."""
    errors, reconstruction, *scene = network(frame.to_network_input())
    return AnomalyDistances(check_finite(errors)[0], float(errors.mean()), scene[0] if scene else None, reconstruction)


DISTANCE_FUNCTIONS = {"memory": compute_memory_bank_distances, "autoencoder": compute_reconstruction_distances}


def normalize_distance(distance: float, thresholds: AnomalyThresholds) -> float:
    """Scale `distance` so that a typical cell of a good image is 0 and the threshold is 1."""
    return max(0, (distance - thresholds.usual) / (thresholds.threshold - thresholds.usual))


def create_findings(
    distances: AnomalyDistances,
    thresholds: AnomalyThresholds,
    input_size: InputSize,
    image_size: tuple[int, int],
    min_score: float | None = None,
) -> Findings:
    excess = np.maximum(recenter_heat_map(distances.distance_map, input_size.offset) - thresholds.usual, 0)
    # The image distance decides the verdict and the map only locates defects, so the map's peak is scaled to match it.
    peak_value = np.float32(normalize_distance(distances.image_distance, thresholds))
    heat_map = excess / max(float(excess.max()), 1e-12) * peak_value

    def create_patch(region: Region, threshold: float) -> Patch:
        outline_threshold = max(threshold, _OUTLINE_PEAK_FRACTION * region.peak_value)
        return upsample_region(region, heat_map, outline_threshold, image_size)

    findings = find_heat_map_defects(heat_map, image_size, ANOMALY_LABEL, create_patch, min_score)
    row, column = divmod(int(excess.argmax()), excess.shape[1])
    peak = ((column + 0.5) * image_size[0] / excess.shape[1], (row + 0.5) * image_size[1] / excess.shape[0])
    suspicion = Suspicion(math.log(max(distances.image_distance, 1e-12)), peak, excess.size)
    # A strong defect also raises the cells far from it, so they are compared with its peak too.
    anomalous_level = max(_ANOMALOUS_CELL_LEVEL, _ANOMALOUS_PEAK_FRACTION * peak_value)
    is_local = np.count_nonzero(heat_map >= anomalous_level) < _MAX_LOCAL_AREA_FRACTION * heat_map.size
    findings = replace(
        findings,
        suspicion=suspicion,
        scene_features=distances.scene_features,
        has_local_anomaly=bool(is_local and findings.accepted_defects),
    )
    if findings.evidence is None:
        return findings
    return replace(findings, evidence=replace(findings.evidence, reconstruction=distances.reconstruction))
