"""Choose between grayscale and color input for a model."""

import time
from contextlib import closing

import numpy as np

from waferlens.core.image import Image
from waferlens.datasets.samples import Sample
from waferlens.inference.card import Preprocessing
from waferlens.inference.inputs import Source
from waferlens.inference.pipeline import Pipeline
from waferlens.training.job import AnyTrainingJob

_MAX_PROBE_IMAGES = 24
_PROBE_BUDGET_FRACTION = 0.175


def choose_input_channels(samples: list[Sample], job: AnyTrainingJob) -> Preprocessing:
    """Return preprocessing with the network's input channels, at scale 1. The task chooses the scale."""
    if job.parent_model:
        channels = job.parent_model.card.preprocessing.channels
    elif _is_color_dataset(samples, job):
        channels = 3
    else:
        channels = 1
    return Preprocessing(channels=channels, scale=1, references=job.references is not None)


def _is_color_dataset(samples: list[Sample], job: AnyTrainingJob) -> bool:
    pages = [sample.page for sample in samples[:: 1 + len(samples) // _MAX_PROBE_IMAGES]]
    pipeline = Pipeline(_is_color_image, lambda *_: False, job.settings, color=True)
    votes: list[bool] = []
    with closing(pipeline.stream(pages)) as stream:
        for is_color in stream:
            votes.append(is_color)
            if time.monotonic() > job.get_deadline(_PROBE_BUDGET_FRACTION):
                break
    return sum(votes) > len(votes) / 4


def _is_color_image(_: Source, image: Image) -> bool:
    """Distinguish true color from grayscale saved as RGB, which may have a compression tint or a colored marker."""
    if image.pixels.ndim == 2:
        return False
    pixels = image.picture[:: 1 + image.height // 256, :: 1 + image.width // 256].astype(np.float32)
    is_colored = np.ptp(pixels, axis=2) > 0.04 * np.ptp(pixels)
    return bool(is_colored.mean() > 0.002)
