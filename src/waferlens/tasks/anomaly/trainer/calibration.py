"""Calibrate an anomaly model's thresholds on held-out images."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from waferlens.core.result import Verdict
from waferlens.inference.card import AnomalyThresholds, InputSize
from waferlens.metrics.thresholds import compute_false_call_rank, count_conformal_samples
from waferlens.tasks.anomaly.postprocess import AnomalyDistances, create_findings, normalize_distance
from waferlens.tasks.anomaly.settings import AnomalySettings
from waferlens.training.data import TrainingData
from waferlens.training.task import ValidationResult
from waferlens.training.validation import ValidationView, calibrate_views

_MAX_STORED_DISTANCES = 2000
_BORDERLINE_MARGIN = 0.1  # a change of precision may move a normalized distance this close to 1 across the threshold


def fit_thresholds(
    image_distances: Sequence[float], median_distance: float, false_call_rate: float
) -> tuple[AnomalyThresholds, list[str]]:
    """Return the threshold that a new good image exceeds with a probability of at most `false_call_rate`, and notes.

    If there are too few `image_distances` for that rate, the thresholds and a note state the rate that they support.
    """
    image_count = len(image_distances)
    rank = compute_false_call_rank(image_count, false_call_rate)
    threshold = max(sorted(image_distances)[-rank] * 1.001, median_distance * 1.01, 1e-6)
    thresholds = AnomalyThresholds(usual=median_distance, threshold=threshold, false_call_rate=rank / (image_count + 1))
    notes = []
    required_count = count_conformal_samples(false_call_rate)
    if image_count < required_count:
        notes.append(
            f"A false-call rate of {false_call_rate:.1%} needs {required_count} held-out good images, and there are "
            f"{image_count}. Expect about {thresholds.false_call_rate:.0%} of good images to be flagged."
        )
    return thresholds, notes


def calibrate_distances(
    training_data: TrainingData,
    held_out_distances: Sequence[AnomalyDistances],
    settings: AnomalySettings,
    median_distance: float | None = None,
    reference_thresholds: AnomalyThresholds | None = None,
    parent_distances: Sequence[float] = (),
) -> ValidationResult:
    """Fit the `defect` threshold to the good images and a parent's `parent_distances`, and the pass rule to the others.

    At a reduced precision, `reference_thresholds` are those of f32, under which the two precisions are compared.
    """
    views = [
        ValidationView(example, example.frame, len(example.boxes) > 0) for example in training_data.validation_examples
    ]
    good_distances = list(compress(held_out_distances, (not view.is_defective for view in views)))
    if median_distance is None:
        median_distance = float(np.median([np.median(distances.distance_map) for distances in good_distances]))
    image_distances = [*parent_distances, *(distances.image_distance for distances in good_distances)]
    image_distances = [float(f"{distance:.6g}") for distance in image_distances[-_MAX_STORED_DISTANCES:]]
    thresholds, notes = fit_thresholds(image_distances, median_distance, settings.false_call_rate)

    input_size = InputSize.model_validate(training_data.preprocessing.fit)
    findings = [
        replace(
            create_findings(distances, thresholds, input_size, (view.frame.width, view.frame.height)), evidence=None
        )
        for view, distances in zip(views, held_out_distances, strict=True)
    ]
    pass_rule = None
    if any(view.is_defective for view in views):
        pass_rule = calibrate_views(views, findings, [], training_data.defect_groups, settings.escape_rate)
        # This model passes images without any defective example, so a few of them must not prevent that.
        pass_rule = pass_rule.model_copy(update={"missing_defects": 0})
    comparable_verdicts = [
        _decide_comparable_verdict(distance, reference_thresholds or thresholds) for distance in image_distances
    ]
    return ValidationResult(
        score=1 - comparable_verdicts.count("defect") / len(comparable_verdicts),
        metrics={"images": len(image_distances) + len(views) - len(good_distances), "distances": image_distances},
        thresholds=thresholds,
        views=views,
        findings=findings,
        pass_rule=pass_rule,
        comparable_verdicts=comparable_verdicts,
        notes=notes,
    )


def _decide_comparable_verdict(image_distance: float, thresholds: AnomalyThresholds) -> Verdict:
    """Return `review` for a borderline distance, so that it does not count as a difference between precisions."""
    normalized_distance = normalize_distance(image_distance, thresholds)
    if abs(normalized_distance - 1) < _BORDERLINE_MARGIN:
        return "review"
    return "defect" if normalized_distance > 1 else "pass"
