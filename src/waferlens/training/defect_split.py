"""Hold out enough distinct defects to calibrate the verdict `pass`, with all shots of a defect on one side."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from waferlens.core.arrays import Bools, Ints
from waferlens.core.errors import UsageError
from waferlens.core.text import format_count
from waferlens.datasets.duplicates import find_duplicate_groups
from waferlens.datasets.repeated_shots import DefectShot, extract_defect_shot, group_repeated_shots, merge_groups
from waferlens.datasets.splits import choose_validation_split
from waferlens.inference.pass_rule import count_min_defects
from waferlens.metrics.thresholds import count_conformal_samples
from waferlens.training.data import DefectGroups, Example, TrainingData, apply_predefined_split
from waferlens.training.job import AnyTrainingJob

_MAX_DEFECT_SHARE = 0.4  # of the distinct defects that are held out by default
_SHARE_STEP = 0.02


def split_by_boxes(training_data: TrainingData, job: AnyTrainingJob) -> TrainingData:
    """Use the dataset's own split if both parts contain defects; otherwise choose a split stratified by class."""
    examples = training_data.training_examples
    predefined_mask = np.array([example.sample.split == "val" for example in examples])
    is_defective = np.array([len(example.boxes) > 0 for example in examples])
    defect_groups = find_defect_groups(examples, is_defective)
    groups_by_example = dict(compress(zip(examples, defect_groups.tolist(), strict=True), is_defective))
    if (predefined_mask & is_defective).any() and (~predefined_mask & is_defective).any():
        split_data = apply_predefined_split(training_data, predefined_mask)
        return interleave_defects(assign_defect_groups(split_data, groups_by_example, job))
    notes = []
    if predefined_mask.any():
        notes.append("The dataset's train and val splits do not both contain defects, so a new split was chosen.")

    settings = job.settings
    # A share that the user gives is not exceeded.
    max_share = settings.validation_share if "validation_share" in settings.model_fields_set else _MAX_DEFECT_SHARE
    fingerprints = [example.fingerprint for example in examples]
    classes = [example.boxes.classes for example in examples]
    similar_groups = merge_groups(defect_groups, find_duplicate_groups(fingerprints, include_near_duplicates=True))
    for groups in (similar_groups, defect_groups, find_duplicate_groups(fingerprints)):
        validation_mask = choose_validation_split(classes, groups, settings.validation_share, settings.seed)
        if (validation_mask & is_defective).any():
            validation_mask = _hold_out_more_defects(validation_mask, classes, groups, defect_groups, max_share, job)
            validation_mask = _continue_parent_split(validation_mask, examples, defect_groups, is_defective, job)
            split_data = training_data.split_examples(~validation_mask, validation_mask, notes)
            return interleave_defects(assign_defect_groups(split_data, groups_by_example, job, max_share))
    raise UsageError("Too few labels for a validation split. Label at least two different images of one class.")


def find_defect_groups(examples: Sequence[Example], is_defective: Bools) -> Ints:
    """Return a group id for each image. Copies have the same id, and so have repeated shots of one defect."""
    defective_examples = list(compress(examples, is_defective))
    shot_groups = np.arange(len(examples)) + len(examples)
    shot_groups[is_defective] = group_repeated_shots(
        [_extract_shot(example) for example in defective_examples],
        [example.sample.page.display_name for example in defective_examples],
    )
    return merge_groups(shot_groups, find_duplicate_groups([example.fingerprint for example in examples]))


def assign_defect_groups(
    split_data: TrainingData, groups_by_example: dict[Example, int], job: AnyTrainingJob, max_share: float | None = None
) -> TrainingData:
    """Record the held-out defects. Without `max_share`, the split is fixed and new labels go to validation."""
    parent_digests = job.read_parent_digests("training")
    validation_examples = set(split_data.validation_examples)
    learned_groups = {
        group
        for example, group in groups_by_example.items()
        if example not in validation_examples or example.fingerprint.digest in parent_digests
    }
    defective_examples = [example for example in split_data.validation_examples if example in groups_by_example]
    held_out_groups = {
        example: groups_by_example[example]
        for example in defective_examples
        if groups_by_example[example] not in learned_groups
    }
    notes = []
    if repeated_count := len(defective_examples) - len(held_out_groups):
        notes.append(
            f"Not used for the pass threshold: {format_count(repeated_count, 'validation image')} "
            "with a defect that seems to be in the training images too."
        )
    labelled_groups = groups_by_example if max_share else held_out_groups
    defect_groups = DefectGroups(held_out_groups, len(set(labelled_groups.values())), max_share or 1)
    return replace(split_data, defect_groups=defect_groups, notes=split_data.notes + notes)


def interleave_defects(split_data: TrainingData) -> TrainingData:
    """Order the validation images round-robin by defect, so that a short validation covers the most defects."""
    groups = split_data.defect_groups.by_example
    shot_counts: Counter[int] = Counter()

    def rank_example(example: Example) -> float:
        if example not in groups:
            return np.inf if len(example.boxes) else 0
        shot_counts[groups[example]] += 1
        return shot_counts[groups[example]]

    return replace(split_data, validation_examples=sorted(split_data.validation_examples, key=rank_example))


def _extract_shot(example: Example) -> DefectShot:
    pixels = example.frame.pixels_without_reference
    height, width = pixels.shape[:2]
    boxes = example.boxes.scale_corners(width / example.frame.width, height / example.frame.height)
    return extract_defect_shot(pixels, boxes, width / example.sample.width)


def _hold_out_more_defects(
    validation_mask: Bools,
    classes: list[Ints],
    groups: Ints,
    defect_groups: Ints,
    max_share: float,
    job: AnyTrainingJob,
) -> Bools:
    """Raise the share of the defective images up to `max_share`, if that gives a conformal bound or allows `pass`."""
    settings = job.settings
    is_defective = np.array([len(image_classes) > 0 for image_classes in classes])
    is_affected = np.isin(groups, groups[is_defective])  # includes the clean images that look like defective ones
    affected_classes = list(compress(classes, is_affected))
    labelled_count = len(set(defect_groups[is_defective]))

    def count_defects(mask: Bools) -> int:
        return len(set(defect_groups[mask & is_defective]))

    for target_count in (count_conformal_samples(settings.escape_rate), count_min_defects(settings.escape_rate)):
        if count_defects(validation_mask) >= target_count:
            break
        if target_count > max_share * labelled_count:
            continue
        # Each class is rounded separately, so the share that reaches the count may be above `max_share`.
        for share in np.arange(0.75 * target_count / labelled_count, 1.25 * max_share, _SHARE_STEP):
            mask = validation_mask.copy()
            mask[is_affected] = choose_validation_split(affected_classes, groups[is_affected], share, settings.seed)
            if count_defects(mask) >= target_count:
                return mask
    return validation_mask


def _continue_parent_split(
    validation_mask: Bools, examples: list[Example], groups: Ints, is_defective: Bools, job: AnyTrainingJob
) -> Bools:
    """Keep the starting model's images on their sides, since those that it learned cannot calibrate `pass`."""
    digests = [example.fingerprint.digest for example in examples]
    is_learned = np.isin(groups, groups[np.isin(digests, list(job.read_parent_digests("training")))])
    was_held_out = np.isin(groups, groups[np.isin(digests, list(job.read_parent_digests("validation")))])
    continued_mask = (validation_mask | was_held_out) & ~is_learned
    if (is_learned & is_defective).any() and (continued_mask & is_defective).any():
        return np.asarray(continued_mask)
    return validation_mask
