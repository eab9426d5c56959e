"""Limits the size of a die map data set's validation split."""

from dataclasses import replace

import numpy as np

from waferlens.datasets.samples import Sample

_MAX_VALIDATION_MAPS = 4000


def limit_validation_split(samples: list[Sample], seed: int) -> tuple[list[Sample], list[str]]:
    """Move a random excess of validation samples to the training split. Return the samples and notes."""
    validation_indices = [index for index, sample in enumerate(samples) if sample.split == "val"]
    shuffled_indices = np.random.default_rng(seed).permutation(validation_indices)
    excess_indices = set(shuffled_indices[_MAX_VALIDATION_MAPS:].tolist())
    if not excess_indices:
        return samples, []
    limited_samples = [
        replace(sample, split="train") if index in excess_indices else sample for index, sample in enumerate(samples)
    ]
    note = (
        f"The validation split was limited to {_MAX_VALIDATION_MAPS:,} maps; "
        f"the other {len(excess_indices):,} were used for training."
    )
    return limited_samples, [note]
