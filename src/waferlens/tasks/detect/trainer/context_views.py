"""Training data of the context branch: the cached feature maps of whole images, and batches of them."""

import itertools
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from waferlens.core.arrays import Array
from waferlens.core.boxes import Boxes, compute_box_area
from waferlens.core.concurrency import map_in_threads
from waferlens.inference.network_configs import ContextConfig
from waferlens.tasks.detect.postprocess.context import resize_to_cells
from waferlens.training.data import Example
from waferlens.training.feature_extraction import FeatureExtractor
from waferlens.training.settings import Augmentation

_MAX_VIEWS_PER_IMAGE = 3
_MIN_VIEWS = 8  # extracted even past the deadline
_MAX_FEATURE_BYTES = 2**30
_CELLS_PER_BATCH = 1600
_MIN_BATCH_SIZE = 4
_MAX_BOXES_PER_VIEW = 64  # the largest; the loss compares each box with each cell


@dataclass(frozen=True)
class ContextView:
    features: Array  # rows x columns x features, float16
    boxes: Boxes  # in cells


class _ViewRequest(NamedTuple):
    example: Example
    zoom: float
    flips: tuple[bool, bool]  # horizontal, vertical
    window_position: Array  # from 0 to 1 along x and y, for an image that is larger than a tile


def extract_views(
    examples: list[Example],
    extractor: FeatureExtractor,
    config: ContextConfig,
    augmentation: Augmentation,
    rng: np.random.Generator,
    deadline: float,
) -> list[ContextView]:
    """Encode the defective images up to three times, with some clean ones, until `deadline` or the memory limit."""

    def extract_view(request: _ViewRequest) -> ContextView:
        frame = request.example.frame
        resized = resize_to_cells(frame, config, request.zoom)
        frame_cells = np.array([resized.width, resized.height]) // config.patch_size
        window_cells = np.minimum(frame_cells, config.tile_cells)
        origin = np.rint((frame_cells - window_cells) * request.window_position).astype(int)
        tile = resized.extract_window(*(config.patch_size * np.concatenate([origin, window_cells])).tolist())
        boxes = request.example.boxes.scale_corners(frame_cells[0] / frame.width, frame_cells[1] / frame.height)
        boxes = _crop_boxes(boxes, origin, window_cells).flip_corners(request.flips, window_cells)
        flip_x, flip_y = request.flips
        return ContextView(extractor(tile[:, :: -1 if flip_y else 1, :: -1 if flip_x else 1].copy()), boxes)

    views: list[ContextView] = []
    total_bytes = 0
    with closing(map_in_threads(extract_view, _generate_requests(examples, augmentation, rng))) as stream:
        for view in stream:
            views.append(view)
            total_bytes += view.features.nbytes
            if total_bytes > _MAX_FEATURE_BYTES or (len(views) >= _MIN_VIEWS and time.monotonic() > deadline):
                break
    return views


class ContextBatchSampler:
    """Samples feature maps in a common window. Flipping a map only approximates flipping its image, but is free."""

    def __init__(self, views: list[ContextView], augmentation: Augmentation) -> None:
        self._views = views
        self._augmentation = augmentation
        sizes = [view.features.shape[1::-1] for view in views]
        self._window_cells = np.ceil(np.quantile(sizes, 0.75, axis=0)).astype(int)  # columns, rows
        self._batch_size = max(_MIN_BATCH_SIZE, round(_CELLS_PER_BATCH / self._window_cells.prod()))

    def sample_batch(self, rng: np.random.Generator) -> tuple[Array, ...]:
        """Return the features, and the arguments of `loss.context.compute_loss`."""
        views = [self._sample_view(rng) for _ in range(self._batch_size)]
        column_count, row_count = self._window_cells
        box_count = max(1, *(len(view.boxes) for view in views))
        features = np.zeros((len(views), row_count, column_count, views[0].features.shape[2]), np.float16)
        is_valid = np.zeros(features.shape[:3], bool)
        corners = np.zeros((len(views), box_count, 4), np.float32)
        classes = np.zeros((len(views), box_count), np.int64)
        for index, view in enumerate(views):
            view_rows, view_columns, _ = view.features.shape
            features[index, :view_rows, :view_columns] = view.features
            is_valid[index, :view_rows, :view_columns] = True
            corners[index, : len(view.boxes)] = view.boxes.corners
            classes[index, : len(view.boxes)] = view.boxes.classes
        if self._augmentation.transpose and rng.random() < 0.5:
            features, is_valid, corners = features.swapaxes(1, 2), is_valid.swapaxes(1, 2), corners[..., [1, 0, 3, 2]]
        return features.transpose(0, 3, 1, 2), is_valid, corners, classes

    def _sample_view(self, rng: np.random.Generator) -> ContextView:
        view = self._views[rng.integers(len(self._views))]
        view_cells = np.array(view.features.shape[1::-1])
        window_cells = np.minimum(view_cells, self._window_cells)
        x, y = origin = rng.integers(view_cells - window_cells + 1)
        flip_x, flip_y = flips = _sample_flips(self._augmentation, rng)
        features = view.features[y : y + window_cells[1], x : x + window_cells[0]]
        boxes = _crop_boxes(view.boxes, origin, window_cells).flip_corners(flips, window_cells)
        return ContextView(features[:: -1 if flip_y else 1, :: -1 if flip_x else 1], boxes)


def _generate_requests(
    examples: list[Example], augmentation: Augmentation, rng: np.random.Generator
) -> Iterator[_ViewRequest]:
    """`examples` alternate between the classes, so any prefix of the requests covers them all."""
    defective = [example for example in examples if len(example.boxes)]
    clean = [example for example in examples if not len(example.boxes)]
    for round_index in range(_MAX_VIEWS_PER_IMAGE):
        # A clean image after every second defective one; each round takes other clean images.
        for index, example in enumerate(defective):
            clean_index = (round_index * len(defective) + index) // 2
            for source in itertools.chain([example], clean[clean_index : clean_index + index % 2]):
                zoom = np.exp(augmentation.zoom * rng.uniform(-1, 1)) if round_index else 1.0
                yield _ViewRequest(source, zoom, _sample_flips(augmentation, rng), rng.random(2))


def _sample_flips(augmentation: Augmentation, rng: np.random.Generator) -> tuple[bool, bool]:
    flip_x, flip_y = (rng.random(2) < augmentation.flip_probabilities).tolist()
    return flip_x, flip_y


def _crop_boxes(boxes: Boxes, origin: Array, size: Array) -> Boxes:
    boxes = replace(boxes, corners=boxes.corners - np.tile(origin, 2)).clip_to_image(*size)
    return boxes[np.argsort(-compute_box_area(boxes.corners), kind="stable")[:_MAX_BOXES_PER_VIEW]]
