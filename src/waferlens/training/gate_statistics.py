"""Estimate the distributions, discriminants and limits of a `FeatureGate` from image vectors."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from waferlens.core.arrays import Floats, Ints
from waferlens.inference.feature_gate import FeatureGate, FeatureSpace
from waferlens.inference.quality_gate import list_statistic_tolerances

_FOLD_COUNT = 4
_MAX_AXES = 96
_RIDGE = 0.1  # relative to the variance of one standardized feature
_STATISTIC_WEIGHT = 8  # keeps the ridge from drowning the few pixel statistics among the many features
_DISTANCE_QUANTILE = 0.975
_DISTANCE_MARGIN = 1.15
_DISTANCE_RATIO_RANGE = (2, 3.1)  # of the limit to the median distance
# A typical training image has a probe score of 0, and its copy with the fault has 1.
_MIN_PROBE_LIMIT = 0.4
_PROBE_MARGIN = 0.05
_MAX_SIZE_PROBE_LIMIT = 0.5
_CROP_DEVIATIONS = 3


def fit_gate(vectors: Floats, groups: Ints, shifts: Floats) -> FeatureGate:
    """`shifts` has the mean change of a vector under each fault. Similar images share a value in `groups`.

    Each image is scored under a gate that was fitted without its group, as a new image would be scored.
    """
    folds = groups % _FOLD_COUNT
    scores = np.empty((len(vectors), len(shifts) + 1))
    for fold in np.unique(folds):
        gate = _create_centered_gate(vectors[folds != fold], shifts)
        scores[folds == fold] = [gate.compute_scores(vector) - gate.limits for vector in vectors[folds == fold]]
    probe_scores, distances = np.hsplit(scores, [-1])
    small_sample_factor = 1 + 6 / len(vectors)
    spreads = probe_scores.std(axis=0) * small_sample_factor
    probe_limits = np.maximum(np.quantile(probe_scores, 0.995, axis=0) + spreads / 2, 3.5 * spreads)
    median_distance, high_distance = np.quantile(distances, (0.5, _DISTANCE_QUANTILE))
    # Uniform training images must leave room for the next lot, and a few unusual ones must not admit everything.
    distance_range = median_distance * np.array(_DISTANCE_RATIO_RANGE)
    distance_limit = np.clip(_DISTANCE_MARGIN * high_distance, *distance_range) * small_sample_factor
    gate = _create_centered_gate(vectors, shifts)
    limits = gate.limits + np.append(probe_limits.clip(min=_MIN_PROBE_LIMIT), distance_limit)
    return replace(gate, limits=limits, small_limits=limits)


def accept_vectors(gate: FeatureGate, vectors: Iterable[Floats]) -> FeatureGate:
    """Raise the limits of `gate` until it accepts `vectors`."""
    limits = gate.limits
    for vector in vectors:
        scores = gate.compute_scores(vector)
        margins = np.append(np.full(len(scores) - 1, _PROBE_MARGIN), (_DISTANCE_MARGIN - 1) * scores[-1])
        limits = np.maximum(limits, scores + margins)
    return replace(gate, limits=limits, small_limits=np.maximum(gate.small_limits, limits))


def fit_small_images(gate: FeatureGate, shrunken: Floats, crops: Floats, max_areas: Floats) -> FeatureGate:
    """`shrunken` is images x vector, and `crops` is images x crops x vector, from the same images."""
    crop_scores = np.array([gate.compute_scores(vector) for vector in np.vstack(list(crops))])
    small_limits = np.maximum(gate.limits, crop_scores.mean(axis=0) + _CROP_DEVIATIONS * crop_scores.std(axis=0))

    folds = np.arange(len(shrunken)) % _FOLD_COUNT
    held_out_scores = []
    for fold in np.unique(folds):
        probe = _fit_size_probe(shrunken[folds != fold], crops[folds != fold])
        held_out_scores += (shrunken[folds == fold] @ probe[:-1] + probe[-1]).tolist()
    # Where a crop and a low magnification look alike, the image cannot be judged, so the limit rejects both.
    size_probe = _fit_size_probe(shrunken, crops)
    size_probe[-1] -= min(min(held_out_scores) - 2 * _PROBE_MARGIN, _MAX_SIZE_PROBE_LIMIT)
    return replace(gate, small_limits=small_limits, size_probe=size_probe, max_areas=max_areas)


def _fit_size_probe(shrunken: Floats, crops: Floats) -> Floats:
    """Return weights and a bias under which the mean crop scores 0 and the mean shrunken image 1."""
    crops = np.vstack(list(crops))
    crop_mean = crops.mean(axis=0)
    shift = shrunken.mean(axis=0) - crop_mean
    (weights,) = _compute_discriminants(_fit_space(np.vstack([crops, shrunken - shift])), shift[None])
    return np.append(weights, -weights @ crop_mean)


def _create_centered_gate(vectors: Floats, shifts: Floats) -> FeatureGate:
    """Return a gate whose limits are the scores of the mean image, and which has no size probe."""
    space = _fit_space(vectors)
    weights = _compute_discriminants(space, shifts)
    limits = np.append(weights @ space.mean, 0)
    size_probe = np.zeros(len(space.mean) + 1)
    return FeatureGate(space.mean, space.gains, space.axes, weights, limits, limits, size_probe, np.zeros(2))


def _compute_discriminants(space: FeatureSpace, shifts: Floats) -> Floats:
    """Return Fisher's discriminant for each row of `shifts`, scaled so that the shift scores 1."""
    scaled_shifts = shifts * space.gains
    weights = (scaled_shifts - scaled_shifts @ space.axes.T @ space.axes) * space.gains
    # A shift that is smaller than the spread of the images scores less.
    return np.asarray(weights / np.maximum((weights * shifts).sum(axis=1, keepdims=True), 1))


def _fit_space(vectors: Floats) -> FeatureSpace:
    tolerances = np.array(list_statistic_tolerances())
    features, statistics = np.hsplit(vectors, [-len(tolerances)])
    feature_scales = features.std(axis=0)
    # A value that barely varies in training must not turn a tiny change into a large distance.
    min_scale = max(0.3 * np.median(feature_scales), 0.05 * np.sqrt(np.square(features).mean()), 1e-6)
    statistic_scales = np.maximum(statistics.std(axis=0), tolerances / 2) / _STATISTIC_WEIGHT
    scales = np.concatenate([feature_scales.clip(min=min_scale), statistic_scales])

    mean = vectors.mean(axis=0)
    _, singular_values, axes = np.linalg.svd((vectors - mean) / scales, full_matrices=False)
    variances = singular_values[:_MAX_AXES] ** 2 / len(vectors)
    weighted_axes = axes[:_MAX_AXES] * np.sqrt(variances / (variances + _RIDGE))[:, None]
    return FeatureSpace(mean, 1 / (scales * _RIDGE**0.5), weighted_axes)
