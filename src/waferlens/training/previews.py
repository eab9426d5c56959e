"""Write preview images of a network's outputs during training."""

from collections.abc import Sequence

import cv2
import numpy as np

from waferlens.core.arrays import Array
from waferlens.inference.model_directory import CHECKPOINT_FILE
from waferlens.training.job import AnyTrainingJob

MAX_PREVIEW_IMAGES = 6

_PANEL_SIZE = 256
_FILE_PREFIX = "validation_"
_FILE_PATTERN = f"{_FILE_PREFIX}*.png"


class PreviewWriter:
    def __init__(self, job: AnyTrainingJob) -> None:
        self._directory = job.output_directory / "previews"
        is_resuming = job.resume and (job.output_directory / CHECKPOINT_FILE).exists()
        if not is_resuming:
            for path in self._directory.glob(_FILE_PATTERN):
                path.unlink()

    def write_preview(self, columns: Sequence[Sequence[Array]]) -> None:
        """Write a grid of panels. Each of `columns` is one example's 2D arrays, with values from 0 to 1."""
        grid = np.hstack([np.vstack([_render_panel(values) for values in column]) for column in columns])
        self._directory.mkdir(exist_ok=True)
        number = 1 + len(list(self._directory.glob(_FILE_PATTERN)))
        _, encoded = cv2.imencode(".png", grid)
        (self._directory / f"{_FILE_PREFIX}{number:03}.png").write_bytes(encoded.tobytes())


def _render_panel(values: Array) -> Array:
    height, width = (max(1, round(length * _PANEL_SIZE / max(values.shape))) for length in values.shape)
    pixels = (values.clip(0, 1) * 255).astype(np.uint8)
    resized = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
    return np.pad(resized, ((2, _PANEL_SIZE + 2 - height), (2, 2)), constant_values=90)
