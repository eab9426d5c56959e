"""A classifier's training data: class selection, validation splits, input size and augmentation."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from itertools import compress

import numpy as np

from waferlens.core.arrays import Bools, Floats, Ints
from waferlens.core.errors import UsageError, format_unknown_name
from waferlens.core.text import format_count
from waferlens.datasets.class_names import is_clean_name
from waferlens.datasets.duplicates import find_duplicate_groups
from waferlens.datasets.repeated_shots import merge_groups
from waferlens.datasets.samples import Dataset, Sample
from waferlens.datasets.splits import choose_folds, choose_validation_split
from waferlens.inference.card import ClassThresholds, InputSize, Preprocessing
from waferlens.inference.frames import INPUT_SIDE_RATIO_RANGE, Frame
from waferlens.nn.encoders import Encoder
from waferlens.tasks.classify.postprocess.reject_option import create_clean_mask
from waferlens.tasks.classify.settings import BaseClassifierSettings
from waferlens.training.augmentation import apply_color_jitter, sample_rotation_and_shear
from waferlens.training.data import Example, TrainingData, apply_predefined_split
from waferlens.training.defect_split import assign_defect_groups, find_defect_groups
from waferlens.training.job import AnyTrainingJob, TrainingJob
from waferlens.training.settings import Augmentation

_MAX_CLASSES = 200
_MAX_LISTED_FAILURES = 10
_MIN_LOTS_FOR_LOT_SPLIT = 3

_MAX_UPSCALE_FACTOR = 3
_MAX_DOWNSCALE_FACTOR = 3  # beyond it the input size grows, so that small defects stay visible
_MAX_SIDE_GROWTH_FACTOR = 2  # relative to the architecture's default side length
_MIN_BUDGETED_SIDE_LENGTH = 168
_MIN_REPORTED_DOWNSCALE_FACTOR = 4


@dataclass(frozen=True)
class MemberSplits:
    """Which images each member of the classifier's ensemble trains on, and which it is validated on."""

    training_data: TrainingData
    training_mask: Bools  # training images x members
    validation_mask: Bools  # validation images x members
    validation_groups: Ints  # the group index of each validation image


def select_classes_and_samples(
    dataset: Dataset, job: TrainingJob[BaseClassifierSettings]
) -> tuple[list[str], list[Sample]]:
    dataset.require_valid_labels()
    classes, samples = dataset.filter_used_classes()
    if 2 <= len(classes) <= _MAX_CLASSES:
        return classes, samples
    if not classes:
        problem = "has no image with a class"
    elif len(classes) == 1:
        problem = f"has only one class, {classes[0]}"
    else:
        problem = f"has {len(classes)} classes"
    message = f"{job.data_path} {problem}. A classifier needs 2 to {_MAX_CLASSES} classes."
    raise UsageError("\n".join([message, *dataset.unreadable_images[:_MAX_LISTED_FAILURES]]))


def resolve_clean_mask(classes: list[str], job: TrainingJob[BaseClassifierSettings]) -> Bools:
    """Mark the classes in the setting `clean`, or else the default clean classes."""
    clean_classes = job.settings.clean
    if clean_classes is None:
        clean_mask = create_clean_mask(classes, _list_default_clean_classes(classes, job))
    else:
        for name in clean_classes:
            if not create_clean_mask(classes, [name]).any():
                raise UsageError(f"clean: {format_unknown_name('class', name, classes)}")
        clean_mask = create_clean_mask(classes, clean_classes)
    if clean_mask.all():
        raise UsageError(
            f"All classes ({', '.join(classes)}) count as clean, so there is no defect class. "
            "List only the defect-free classes with --clean."
        )
    return clean_mask


def get_class_labels(examples: list[Example]) -> Ints:
    return np.array([example.sample.boxes.classes[0] for example in examples], np.int64)


def split_by_member(
    training_data: TrainingData,
    clean_mask: Bools,
    job: AnyTrainingJob,
    member_count: int,
    group_duplicates: bool = True,
) -> MemberSplits:
    """Use the data set's own validation split if it is usable, and otherwise create one.

    With `member_count` > 1 the members cross-validate, so that every image serves both training and calibration.
    """
    examples = training_data.training_examples
    labels = get_class_labels(examples)
    if len(set(labels)) < 2:
        message = "Training needs readable images of at least two classes."
        failures = training_data.failed_inputs[:_MAX_LISTED_FAILURES]
        raise UsageError("\n".join([message, *training_data.notes, *failures]))
    is_defective = ~clean_mask[labels]
    defect_groups = _find_defect_groups(examples, is_defective, group_duplicates)
    groups, notes = _assign_groups(examples, labels, defect_groups, group_duplicates)
    notes += _describe_label_conflicts(examples, labels)

    # A group that the parent model was trained on cannot be used for validation.
    parent_digests = job.read_parent_digests("training")
    is_parent_image = [example.fingerprint.digest in parent_digests for example in examples]
    is_eligible = ~np.isin(groups, groups[is_parent_image])
    is_in_val_split = np.array([example.sample.split == "val" for example in examples])
    is_predefined = is_in_val_split & is_eligible

    # held_out_mask is images x members.
    max_share = None
    if is_predefined.any() and set(labels[~is_in_val_split]) == set(labels):
        held_out_mask = np.asarray(np.tile(is_predefined[:, None], member_count), bool)
        split_data = apply_predefined_split(training_data, is_predefined, None if group_duplicates else groups)
        split_data.notes.extend(notes)
    else:
        if is_in_val_split.any():
            notes.append(
                "The data set's train and val splits were replaced by a new split, because a class has no training "
                "image or no val image can be used for validation."
            )
        held_out_mask = np.zeros((len(examples), member_count), bool)
        if is_eligible.any():
            held_out_mask[is_eligible] = _choose_held_out_mask(
                labels[is_eligible], groups[is_eligible], member_count, job
            )
        max_share = 1 if member_count > 1 else job.settings.validation_share
        split_data = training_data.split_examples(~held_out_mask.all(axis=1), held_out_mask.any(axis=1), notes)
    if not held_out_mask.any():
        condition = " that the starting model was not trained on" if job.parent_model else ""
        raise UsageError(f"Too few images for validation. Provide at least two different images of a class{condition}.")

    if clean_mask.any():
        groups_by_example = dict(compress(zip(examples, defect_groups.tolist(), strict=True), is_defective))
        split_data = assign_defect_groups(split_data, groups_by_example, job, max_share)
    is_training = ~held_out_mask.all(axis=1)
    is_validation = held_out_mask.any(axis=1)
    return MemberSplits(split_data, ~held_out_mask[is_training], held_out_mask[is_validation], groups[is_validation])


def choose_side_length(samples: list[Sample], default_side_length: int, is_within_budget: Callable[[int], bool]) -> int:
    """Adapt `default_side_length` to the image sizes and the budget, for an encoder that accepts any input size."""
    median_side_length = float(np.median(_compute_side_lengths(samples)))
    side_length = min(
        max(default_side_length, median_side_length / _MAX_DOWNSCALE_FACTOR),
        _MAX_SIDE_GROWTH_FACTOR * default_side_length,
        _MAX_UPSCALE_FACTOR * median_side_length,
    )
    # A lower resolution costs less accuracy than dropping images.
    while side_length > _MIN_BUDGETED_SIDE_LENGTH and not is_within_budget(round(side_length)):
        side_length = max(0.9 * side_length, _MIN_BUDGETED_SIDE_LENGTH)
    return round(side_length)


def choose_preprocessing(
    samples: list[Sample], side_length: int, encoder: Encoder, is_square: bool, base_preprocessing: Preprocessing
) -> Preprocessing:
    if encoder.fixed_side_length:
        side_length = encoder.fixed_side_length
        is_square = True
    else:
        side_length = max(2, round(side_length / encoder.stride)) * encoder.stride
    image_side_lengths = _compute_side_lengths(samples)
    scale = side_length / float(np.median(image_side_lengths))
    if is_square:
        min_scale = side_length / max(max(sample.width, sample.height) for sample in samples)
    else:
        min_scale = min(scale, INPUT_SIDE_RATIO_RANGE[1] * side_length / max(image_side_lengths))
    input_size = InputSize(
        side=side_length, step=encoder.stride, square=is_square, least_scale=min_scale, offset=encoder.cell_offset
    )
    return base_preprocessing.model_copy(update={"scale": scale, "fit": input_size})


def describe_downscaling(preprocessing: Preprocessing) -> list[str]:
    factor = 1 / preprocessing.scale
    if factor < _MIN_REPORTED_DOWNSCALE_FACTOR:
        return []
    return [
        f"Images are downscaled by a factor of {factor:.0f}. If defects are only a few pixels wide, "
        "increase the setting size or crop the images."
    ]


def sample_augmented_view(
    frame: Frame, input_size: InputSize, augmentation: Augmentation, rng: np.random.Generator
) -> Floats:
    """Return a randomly augmented network input.

    Half of the views are flipped but not warped, because interpolation blurs and inspection sees unblurred pixels.
    """
    probabilities = (0.5, *augmentation.flip_probabilities, 0.5, 0.5)
    is_warped, flip_x, flip_y, is_transposed, has_noise = rng.random(5) < probabilities
    zoom, rotation, shift_x, shift_y = rng.uniform(-1, 1, 4) * is_warped
    gain, offset, noise = rng.uniform(-1, 1, 3)

    frame_size = np.array([frame.width, frame.height])
    if input_size.square:
        view_size = frame_size
        pixel_pitch = np.full(2, np.exp(-zoom * augmentation.zoom))
    else:  # the view grows with the zoom, so that no defect is cropped
        cell_counts = np.rint(frame_size * np.exp(zoom * augmentation.zoom) / input_size.step)
        view_size = np.maximum(cell_counts, 1).astype(int) * input_size.step
        pixel_pitch = frame_size / view_size

    rotation_matrix = sample_rotation_and_shear(rotation, augmentation, rng) if is_warped else np.eye(2)
    axes = rotation_matrix * pixel_pitch * np.where((flip_x, flip_y), -1, 1)
    if is_transposed and augmentation.transpose:
        axes = axes[:, ::-1]
        view_size = view_size[::-1]
    center = frame_size * (0.5 + augmentation.shift * np.array([shift_x, shift_y]))
    origin = center - axes @ view_size / 2
    pixels = frame.extract_affine_window(axes, origin, int(view_size[0]), int(view_size[1]), reflect_border=True)
    return apply_color_jitter(pixels, (gain, offset, noise * has_noise), augmentation, rng)


def _list_default_clean_classes(classes: list[str], job: AnyTrainingJob) -> list[str]:
    """Return the classes with a clean name. A class of the parent model keeps the status that it had there."""
    clean_classes = [name for name in classes if is_clean_name(name)]
    if not job.parent_model:
        return clean_classes
    parent_card = job.parent_model.card
    new_clean_classes = [name for name in clean_classes if not create_clean_mask(parent_card.classes, [name]).any()]
    return ClassThresholds.model_validate(parent_card.thresholds).clean + new_clean_classes


def _choose_held_out_mask(labels: Ints, groups: Ints, member_count: int, job: AnyTrainingJob) -> Bools:
    """Return an images x members mask: one fold for each member, or one validation split for a single member."""
    settings = job.settings
    if member_count > 1:
        folds = choose_folds(labels, groups, member_count, settings.seed)
        return np.asarray(folds[:, None] == np.arange(member_count))
    is_validation = choose_validation_split(list(labels[:, None]), groups, settings.validation_share, settings.seed)
    return is_validation[:, None]


def _find_defect_groups(examples: list[Example], is_defective: Bools, group_duplicates: bool) -> Ints:
    """Return an id for each image, which is equal for the images of one physical defect."""
    if sites := [example.sample.page.site for example in examples if example.sample.page.site]:
        return _index_keys(site.key for site in sites)
    if group_duplicates:
        return find_defect_groups(examples, is_defective)
    return _index_keys(example.fingerprint.digest for example in examples)


def _assign_groups(
    examples: list[Example], labels: Ints, defect_groups: Ints, group_duplicates: bool
) -> tuple[Ints, list[str]]:
    """Return the group index of each image, and notes. A split never divides a group.

    Images are grouped by lot, wafer or similarity. A class that falls into a single group could not be validated, so
    it is regrouped by the next finer unit.
    """
    fingerprints = [example.fingerprint for example in examples]
    sites = [example.sample.page.site for example in examples if example.sample.page.site]
    strategies: list[tuple[str, Callable[[], Ints]]] = []  # from coarse to fine
    if sites:
        if len({site.lot for site in sites}) >= _MIN_LOTS_FOR_LOT_SPLIT:
            strategies.append(("lot", lambda: _index_keys(site.lot for site in sites)))
        strategies.append(("wafer", lambda: _index_keys((site.lot, site.wafer) for site in sites)))
        strategies.append(("defect", lambda: defect_groups))
    elif group_duplicates:
        near_duplicate_groups = find_duplicate_groups(fingerprints, include_near_duplicates=True)
        strategies.append(("near duplicate", lambda: merge_groups(defect_groups, near_duplicate_groups)))
        strategies.append(("defect", lambda: defect_groups))
        strategies.append(("duplicate", lambda: find_duplicate_groups(fingerprints)))
    strategies.append(("image", lambda: _index_keys(fingerprint.digest for fingerprint in fingerprints)))

    groups = np.zeros(len(labels), np.int64)
    applied_units = []
    for unit, compute_groups in strategies:
        single_group_labels = [label for label in set(labels) if len(set(groups[labels == label])) == 1]
        if single_group_labels:
            groups = np.where(np.isin(labels, single_group_labels), groups.max() + 1 + compute_groups(), groups)
            applied_units.append(unit)
    if not sites:
        return groups, []
    note = f"Validation is split by {applied_units[0]}."
    if len(applied_units) > 1:
        note += (
            f" Classes that occur in only one {applied_units[0]} are split by {applied_units[-1]}, "
            "so their metrics are optimistic."
        )
    return groups, [note]


def _index_keys(keys: Iterable[Hashable]) -> Ints:
    """Give equal keys the same index, in order of first occurrence."""
    index_by_key: dict[Hashable, int] = {}
    return np.array([index_by_key.setdefault(key, len(index_by_key)) for key in keys])


def _describe_label_conflicts(examples: list[Example], labels: Ints) -> list[str]:
    names_by_digest: dict[str, dict[int, str]] = defaultdict(dict)  # one image name for each label
    for example, label in zip(examples, labels, strict=True):
        names_by_digest[example.fingerprint.digest][label] = example.sample.page.display_name
    conflicts = [" and ".join(names.values()) for names in names_by_digest.values() if len(names) > 1]
    if not conflicts:
        return []
    return [f"Labelled with more than one class: {format_count(len(conflicts), 'image')}, such as {conflicts[0]}."]


def _compute_side_lengths(samples: list[Sample]) -> list[float]:
    """Return the side length of a square with each image's area."""
    return [math.sqrt(sample.width * sample.height) for sample in samples]
