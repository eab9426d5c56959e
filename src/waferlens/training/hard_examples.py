"""Hard example mining: a buffer of image locations with recent large errors, which are sampled again."""

import numpy as np

from waferlens.core.arrays import Floats
from waferlens.training.augmentation import Crop

REPLAY_FLAG_INDEX = 2  # in the result of `encode_crop_source`

_MAX_REPLAY_PROBABILITY = 0.2
_MAX_LOCATIONS = 256
_MIN_SCORE_ERROR = 0.25


class HardExampleBuffer:
    def __init__(self, stride: int) -> None:
        self._stride = stride
        self.locations: list[list[float]] = []  # image index, pyramid level, x, y

    @property
    def replay_probability(self) -> float:
        """Grows as the buffer fills, so that each location is replayed only a few times even when there are few."""
        return _MAX_REPLAY_PROBABILITY * min(1, len(self.locations) / _MAX_LOCATIONS)

    def sample_location(self, rng: np.random.Generator, crop_size: int) -> tuple[int, int, Floats]:
        """Return an image index, a pyramid level and a crop center."""
        image_index, pyramid_level, *point = self.locations[rng.integers(len(self.locations))]
        center = point + (rng.random(2) - 0.5) * crop_size / 2
        return int(image_index), int(pyramid_level), center

    def add_errors(self, errors: Floats, crop_sources: Floats) -> None:
        """Store the locations of a batch's largest errors. `errors` is crops x rows x columns."""
        # A replayed crop is not stored again, because its label may be wrong.
        max_errors = errors.max(axis=(1, 2)) * (crop_sources[:, REPLAY_FLAG_INDEX] == 0)
        max_count = 1 + len(max_errors) // 12
        for crop_index in np.argsort(-max_errors, kind="stable")[:max_count]:
            if max_errors[crop_index] > _MIN_SCORE_ERROR:
                crop_source = crop_sources[crop_index]
                origin = crop_source[3:5]
                axes = crop_source[5:].reshape(2, 2)
                row, column = np.unravel_index(errors[crop_index].argmax(), errors.shape[1:])
                point = origin + axes @ (np.array([column, row]) + 0.5) * self._stride
                self.locations.append([*crop_source[:2].tolist(), *point.tolist()])
        del self.locations[:-_MAX_LOCATIONS]


def encode_crop_source(crop: Crop, image_index: int, pyramid_level: int, is_replay: bool) -> Floats:
    """Pack a crop's source image and transform into one row, so that they can be stacked into a batch."""
    return np.array([image_index, pyramid_level, is_replay, *crop.origin, *crop.axes.ravel()])
