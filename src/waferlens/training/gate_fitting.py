"""Run an exported network on training images and on faulty copies of them, and fit a `FeatureGate` to the results."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from waferlens.core.arrays import Floats
from waferlens.datasets.duplicates import find_duplicate_groups
from waferlens.inference.feature_gate import FeatureGate
from waferlens.inference.frames import Frame
from waferlens.inference.quality_gate import compute_image_statistics, list_statistic_tolerances
from waferlens.training.acquisition_faults import simulate_faults, simulate_harmless_changes, simulate_small_images
from waferlens.training.data import Example, TrainingData
from waferlens.training.gate_statistics import accept_vectors, fit_gate, fit_small_images

type SceneFunction = Callable[[Frame], Floats | None]

_MIN_SAMPLES = 4
_MAX_KNOWN_SAMPLES = 600
# The fewest images of each step, which are processed even past its deadline, and the most.
_SAMPLE_COUNTS = (16, 160)
_FAULT_IMAGE_COUNTS = (3, 16)
_SMALL_IMAGE_COUNTS = (4, 64)
_HARMLESS_IMAGE_COUNT = 4
_MAX_FRAME_SIDE = 768
_SMALL_AREA_RATIO = 0.7  # relative to the smaller training images
_PROBED_AREA_RATIO = 2.5  # relative to the larger shrunken images


class GateSample(NamedTuple):
    example: Example
    frame: Frame
    features: Floats | None


def fit_feature_gate(
    known_samples: Sequence[GateSample],
    training_data: TrainingData,
    compute_features: SceneFunction,
    rng: np.random.Generator,
    deadline: float,
) -> FeatureGate | None:
    """`known_samples` have their features from validation. Return None if there are too few usable images."""
    sampler = _VectorSampler(training_data, compute_features, rng)
    start_time = time.monotonic()
    # The three steps run in this order, and each may use what the earlier ones left of their third of the time.
    deadlines = [start_time + (deadline - start_time) * step / 3 for step in (1, 2, 3)]
    shrunken, crops, shrunken_areas = sampler.measure_small_images(deadlines[0])
    shifts, harmless_vectors = sampler.measure_faults(deadlines[1])
    samples = sampler.add_samples(known_samples, deadlines[2])

    vectors = []
    examples = []
    for sample in samples:
        vector = _create_vector(sample.frame, sample.features)
        if vector is not None:
            vectors.append(vector)
            examples.append(sample.example)
    if len(vectors) < _MIN_SAMPLES or not shifts:
        return None
    groups = find_duplicate_groups([example.fingerprint for example in examples], include_near_duplicates=True)
    if groups.max() + 1 < _MIN_SAMPLES:
        groups = np.arange(len(vectors))
    gate = accept_vectors(fit_gate(np.array(vectors), groups, np.mean(shifts, axis=0)), harmless_vectors)
    if len(shrunken) < _MIN_SAMPLES:  # a smaller image than these is too small to judge
        return gate
    min_area, low_area = np.quantile([sample.frame.width * sample.frame.height for sample in samples], (0.01, 0.1))
    max_probed_area = min(_PROBED_AREA_RATIO * np.quantile(shrunken_areas, 0.9), 0.9 * min_area)
    max_areas = np.array([_SMALL_AREA_RATIO * low_area, max_probed_area])
    return fit_small_images(gate, np.array(shrunken), np.array(crops), max_areas)


def widen_feature_gate(gate: FeatureGate, frames: Iterable[Frame], compute_features: SceneFunction) -> FeatureGate:
    """Raise the limits of `gate` until it accepts `frames`."""
    vectors = (_create_vector(frame, compute_features(frame)) for frame in frames)
    return accept_vectors(gate, [vector for vector in vectors if vector is not None])


class _VectorSampler:
    def __init__(self, training_data: TrainingData, compute_features: SceneFunction, rng: np.random.Generator) -> None:
        self._examples = training_data.training_examples
        self._preprocessing = training_data.preprocessing
        self._compute_features = compute_features
        self._rng = rng

    def measure_small_images(self, deadline: float) -> tuple[list[Floats], list[list[Floats]], list[int]]:
        """For each image, return the vector of its shrunken copy, those of its crops, and their area."""
        shrunken_vectors = []
        crop_vectors = []
        areas = []
        for _, frame in self._iterate_frames(self._examples, *_SMALL_IMAGE_COUNTS, deadline):
            shrunken, crops = simulate_small_images(frame, self._preprocessing, self._rng)
            vectors = self._compute_vectors([shrunken, *crops])
            if len(vectors) == 1 + len(crops):
                shrunken_vectors.append(vectors[0])
                crop_vectors.append(vectors[1:])
                areas.append(shrunken.width * shrunken.height)
        return shrunken_vectors, crop_vectors, areas

    def measure_faults(self, deadline: float) -> tuple[list[Floats], list[Floats]]:
        """Return the change of each image's vector under each fault, and the vectors of harmlessly changed images."""
        shifts = []
        harmless_vectors = []
        examples = [example for example in self._examples if len(example.boxes) == 0]
        if len(examples) < _FAULT_IMAGE_COUNTS[1]:
            examples = self._examples
        for _, frame in self._iterate_frames(examples, *_FAULT_IMAGE_COUNTS, deadline):
            original = _create_vector(frame, self._compute_features(frame))
            if original is None:
                continue
            # A copy that is blank needs no probe, since the gate rejects it before.
            vectors = [self._compute_vectors([copy]) or [original] for copy in simulate_faults(frame, self._rng)]
            shifts.append(np.vstack(vectors) - original)
            if len(shifts) <= _HARMLESS_IMAGE_COUNT:
                copies = simulate_harmless_changes(frame, self._preprocessing, self._rng)
                harmless_vectors += [
                    vector for vector in self._compute_vectors(copies) if _is_similar(vector, original)
                ]
        return shifts, harmless_vectors

    def add_samples(self, known_samples: Sequence[GateSample], deadline: float) -> list[GateSample]:
        """Return `known_samples`, with training images added if they are few."""
        samples = [known_samples[index] for index in self._rng.permutation(len(known_samples))[:_MAX_KNOWN_SAMPLES]]
        known_examples = {sample.example for sample in samples}
        other_examples = [example for example in self._examples if example not in known_examples]
        min_count, max_count = (max(0, count - len(samples)) for count in _SAMPLE_COUNTS)
        for example, frame in self._iterate_frames(other_examples, min_count, max_count, deadline):
            samples.append(GateSample(example, frame, self._compute_features(frame)))
        return samples

    def _iterate_frames(
        self, examples: list[Example], min_count: int, max_count: int, deadline: float
    ) -> Iterator[tuple[Example, Frame]]:
        """Yield random examples, each with its frame or, if that is large, a part of it."""
        max_side = _MAX_FRAME_SIDE
        if input_size := self._preprocessing.fit:
            max_side = max(max_side, 2 * input_size.side) // input_size.step * input_size.step
        for count, index in enumerate(self._rng.permutation(len(examples))[:max_count]):
            if count >= min_count and time.monotonic() > deadline:
                return
            frame = examples[index].frame
            yield examples[index], frame.crop(0, 0, min(frame.width, max_side), min(frame.height, max_side))

    def _compute_vectors(self, frames: list[Frame]) -> list[Floats]:
        vectors = (_create_vector(frame, self._compute_features(frame)) for frame in frames)
        return [vector for vector in vectors if vector is not None]


def _create_vector(frame: Frame, features: Floats | None) -> Floats | None:
    """Return the features followed by the pixel statistics, or None for a frame that is blank or too small."""
    statistics = compute_image_statistics(frame)
    if statistics is None or features is None:
        return None
    return np.concatenate([features, list(statistics.values())])


def _is_similar(vector: Floats, original: Floats) -> bool:
    """Compare the pixel statistics. A little noise is no harmless change to a noiseless, binary image."""
    tolerances = list_statistic_tolerances()
    return bool((np.abs(vector - original)[-len(tolerances) :] <= tolerances).all())
