"""The outputs that a detector's or segmenter's graph derives from its backbone features, collected over a frame."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from waferlens.core.arrays import Bools, Floats
from waferlens.inference.engine import check_finite
from waferlens.inference.pass_rule import Suspicion
from waferlens.inference.tiling import TileSpan
from waferlens.inference.verdict import Findings

# A map of each cell's squared Mahalanobis distance from the clean training cells, per feature.
NOVELTY_OUTPUT = "novelty"
SCENE_OUTPUT = "scene"  # the mean of the features

_TOP_CELL_COUNT = 3
_NOVELTY_WEIGHT = 1.5  # of the logarithm of the novelty, relative to the logit of the best candidate
_SCORE_LIMITS = (0.05, 0.9999)
_DEFECT_MARGIN = 32  # in working pixels; a defect changes the features of the cells this close to it


class _NoveltyTile(NamedTuple):
    values: Floats  # rows x columns, of the tile's core
    x: int
    y: int
    cell_size: int


class FeatureRecorder:
    """Collects the outputs of each tile of a frame. A model before format 6 has none of them."""

    def __init__(self, frame_size: tuple[int, int]) -> None:
        self._frame_size = frame_size
        self._tiles: list[_NoveltyTile] = []
        self._scenes: list[Floats] = []

    @property
    def scene_features(self) -> Floats | None:
        return np.add.reduce(self._scenes) / len(self._scenes) if self._scenes else None

    def add_tile(self, outputs: list[Floats], columns: TileSpan, rows: TileSpan) -> None:
        if len(outputs) == 1:
            return
        _, (novelty,), scene = outputs
        cell_size = rows.length // len(novelty)
        core = check_finite(novelty)[rows.get_core_in_tile(cell_size), columns.get_core_in_tile(cell_size)]
        self._tiles.append(_NoveltyTile(core, columns.core_start, rows.core_start, cell_size))
        self._scenes.append(check_finite(scene))

    def add_evidence(
        self, findings: Findings, best_score: float, image_size: tuple[int, int] | None = None
    ) -> Findings:
        """`best_score` is that of the best candidate, accepted or not."""
        suspicion = self.compute_suspicion(best_score, image_size)
        return replace(findings, suspicion=suspicion, scene_features=self.scene_features)

    def compute_suspicion(
        self, best_score: float, image_size: tuple[int, int] | None = None, excluded_boxes: Floats | None = None
    ) -> Suspicion:
        """Combine the score of the best candidate with the novelty of the most unusual cells.

        The cells in and around `excluded_boxes` do not count. Coordinates are those of a picture of `image_size`,
        which defaults to the frame's size.
        """
        width, height = self._frame_size
        image_width, image_height = image_size or self._frame_size
        if excluded_boxes is not None:
            excluded_boxes = excluded_boxes * np.tile((width / image_width, height / image_height), 2)
        area = width * height
        top_values = []
        peak = (0.0, width / 2, height / 2)  # value, x, y
        for tile in self._tiles:
            values = tile.values
            if excluded_boxes is not None:
                is_excluded = _compute_box_mask(tile, excluded_boxes)
                values = np.where(is_excluded, 1, values)  # the mean of the clean cells
                area -= int(is_excluded.sum()) * tile.cell_size**2
            flat_values = values.ravel()
            count = min(_TOP_CELL_COUNT, len(flat_values))
            top_values += np.partition(flat_values, -count)[-count:].tolist()
            row, column = divmod(int(flat_values.argmax()), values.shape[1])
            x = min(tile.x + (column + 0.5) * tile.cell_size, width)
            y = min(tile.y + (row + 0.5) * tile.cell_size, height)
            peak = max(peak, (float(values[row, column]), x, y))
        top_values = sorted(top_values)[-_TOP_CELL_COUNT:] or [1]
        novelty = max(sum(top_values) / len(top_values), 1e-3)
        best_score = min(max(best_score, _SCORE_LIMITS[0]), _SCORE_LIMITS[1])
        score = math.log(best_score / (1 - best_score)) + _NOVELTY_WEIGHT * math.log(novelty)
        point = (peak[1] * image_width / width, peak[2] * image_height / height)
        return Suspicion(round(score, 4), point, max(area, 1))


def _compute_box_mask(tile: _NoveltyTile, boxes: Floats) -> Bools:
    """Return which cells of the tile are in or near a box."""
    mask = np.zeros(tile.values.shape, bool)
    starts = ((boxes[:, :2] - _DEFECT_MARGIN - (tile.x, tile.y)) / tile.cell_size).clip(min=0).astype(int)
    stops = np.ceil((boxes[:, 2:] + _DEFECT_MARGIN - (tile.x, tile.y)) / tile.cell_size).clip(min=0).astype(int)
    for (left, top), (right, bottom) in zip(starts.tolist(), stops.tolist(), strict=True):
        mask[top:bottom, left:right] = True
    return mask
