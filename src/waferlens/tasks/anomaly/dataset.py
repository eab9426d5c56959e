"""Split good images into a training set and a held-out set. All defective images are held out."""

from dataclasses import replace

import numpy as np

from waferlens.core.errors import UsageError
from waferlens.datasets.duplicates import find_duplicate_groups
from waferlens.datasets.splits import choose_validation_split
from waferlens.metrics.thresholds import count_conformal_samples
from waferlens.tasks.anomaly.settings import AnomalySettings
from waferlens.training.data import TrainingData, apply_predefined_split
from waferlens.training.defect_split import assign_defect_groups, find_defect_groups, interleave_defects
from waferlens.training.job import TrainingJob

MAX_TOTAL_FRAME_BYTES = 2**30

_MIN_TRAINING_FRACTION = 0.4  # applies when more than validation_share is held out to support the false-call rate


def split_held_out(
    training_data: TrainingData, job: TrainingJob[AnomalySettings], hold_out_good: bool = True
) -> TrainingData:
    """The validation images are ordered by importance, since a short time budget validates only the first ones."""
    examples = training_data.training_examples
    defective_examples = [example for example in examples if len(example.boxes)]
    split_data = replace(training_data, training_examples=[example for example in examples if not len(example.boxes)])
    if not split_data.training_examples:
        raise UsageError("\n".join(["No good image could be read.", *training_data.failed_inputs[:10]]))
    if hold_out_good:
        split_data = _hold_out_good_images(split_data, job.settings)
    if not defective_examples:
        return split_data

    good_examples = split_data.validation_examples
    groups = find_defect_groups(defective_examples, np.ones(len(defective_examples), bool))
    groups_by_example = dict(zip(defective_examples, groups.tolist(), strict=True))
    split_data = replace(split_data, validation_examples=defective_examples)
    split_data = interleave_defects(assign_defect_groups(split_data, groups_by_example, job))
    required_count = count_conformal_samples(job.settings.false_call_rate)
    validation_examples = (
        good_examples[:required_count] + split_data.validation_examples + good_examples[required_count:]
    )
    return replace(split_data, validation_examples=validation_examples)


def _hold_out_good_images(training_data: TrainingData, settings: AnomalySettings) -> TrainingData:
    """Hold out enough images to support `false_call_rate`, provided that enough remain for training."""
    examples = training_data.training_examples
    required_count = count_conformal_samples(settings.false_call_rate)
    predefined_mask = np.array([example.sample.split == "val" for example in examples])
    if predefined_mask.sum() >= required_count and not predefined_mask.all():
        return apply_predefined_split(training_data, predefined_mask)

    held_out_fraction = settings.validation_share
    required_fraction = required_count / len(examples)
    if required_fraction <= 1 - _MIN_TRAINING_FRACTION:
        held_out_fraction = max(required_fraction, held_out_fraction)
    target_count = max(1, min(required_count, round(held_out_fraction * len(examples))))
    fingerprints = [example.fingerprint for example in examples]
    classes = [example.boxes.classes for example in examples]
    # Good dies of one layout may be identical to the pixel, and then look like duplicates. So the grouping is relaxed
    # until a split exists: near duplicates, exact duplicates, no grouping.
    for groups, min_count in (
        (find_duplicate_groups(fingerprints, True), target_count),
        (find_duplicate_groups(fingerprints), 1),
        (np.arange(len(examples)), 1),
    ):
        held_out_mask = choose_validation_split(classes, groups, held_out_fraction, settings.seed)
        if held_out_mask.sum() >= min_count:
            return training_data.split_examples(~held_out_mask, held_out_mask, [])
    raise UsageError("An anomaly model needs at least two good images: one to train on and one to set the threshold.")
