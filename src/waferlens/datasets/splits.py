"""Stratified validation splits and folds that keep each group of duplicates together."""

from collections.abc import Sequence

import numpy as np

from waferlens.core.arrays import Bools, Ints

_MAX_VALIDATION_IMAGES = 400
_MAX_CLASS_VALIDATION_SHARE = 0.6


def choose_validation_split(
    classes_by_image: Sequence[Ints], groups: Ints, validation_share: float, seed: int
) -> Bools:
    """Return a mask of the validation images.

    Each class gets about `validation_share` of its images, but keeps at least one for training. Clean images count as
    one more class.
    """
    validation_share = min(validation_share, _MAX_VALIDATION_IMAGES / len(groups))
    _, group_indices = np.unique(groups, return_inverse=True)
    group_count = group_indices.max() + 1
    clean_index = 1 + max((int(classes.max()) for classes in classes_by_image if len(classes)), default=0)
    image_counts = np.zeros((group_count, clean_index + 1), np.int64)  # (groups, classes)
    for group, classes in zip(group_indices, classes_by_image, strict=True):
        image_counts[group, np.unique(classes) if len(classes) else clean_index] += 1

    class_totals = image_counts.sum(axis=0)
    validation_counts = np.zeros_like(class_totals)
    is_validation_group = np.zeros(group_count, bool)
    shuffled_groups = np.random.default_rng(seed).permutation(group_count)
    strict_share = min(1.5 * validation_share, _MAX_CLASS_VALIDATION_SHARE)
    for class_index in np.argsort(class_totals, kind="stable"):  # rare classes first: they have the fewest candidates
        target_count = max(1, round(validation_share * class_totals[class_index]))
        candidate_groups = shuffled_groups[image_counts[shuffled_groups, class_index] > 0]
        # A group above the strict share removes much of a rare class from training, so only a second pass allows it.
        for max_share, min_count in ((strict_share, target_count), (_MAX_CLASS_VALIDATION_SHARE, target_count / 2)):
            max_counts = np.minimum(class_totals - 1, max_share * class_totals)
            for group in candidate_groups:
                if validation_counts[class_index] >= min_count:
                    break
                if is_validation_group[group]:
                    continue
                is_within_limit = validation_counts + image_counts[group] <= max_counts
                if is_within_limit[image_counts[group] > 0].all():
                    is_validation_group[group] = True
                    validation_counts += image_counts[group]
    return np.asarray(is_validation_group[group_indices])


def choose_folds(classes: Ints, groups: Ints, fold_count: int, seed: int) -> Ints:
    """Return a fold index for each image, with each class distributed as evenly as `groups` allows."""
    _, group_indices = np.unique(groups, return_inverse=True)
    group_count = group_indices.max() + 1
    class_count = classes.max() + 1
    image_counts = np.zeros((group_count, class_count))
    np.add.at(image_counts, (group_indices, classes), 1)
    group_shares = image_counts / np.maximum(image_counts.sum(axis=0), 1)  # each group's share of each class
    fold_shares = np.zeros((fold_count, class_count))
    fold_by_group = np.zeros(group_count, np.int64)
    shuffled_groups = np.random.default_rng(seed).permutation(group_count)
    largest_first = np.argsort(-group_shares[shuffled_groups].max(axis=1), kind="stable")
    for group in shuffled_groups[largest_first]:
        # Select the fold with the smallest share of this group's classes; break ties by the smallest total.
        fold = np.lexsort((fold_shares.sum(axis=1), fold_shares @ group_shares[group]))[0]
        fold_by_group[group] = fold
        fold_shares[fold] += group_shares[group]
    return fold_by_group[group_indices]
