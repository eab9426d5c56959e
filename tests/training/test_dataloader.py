"""Batch prefetching in worker threads and processes."""

import multiprocessing
from contextlib import closing
from itertools import islice

import numpy as np
import pytest

from waferlens.training.dataloader import generate_batches


class StubTask:
    def __init__(self, element_count):
        self.element_count = element_count
        self.sampler_state = []

    def sample_batch(self, rng, progress):
        return np.full(self.element_count, rng.random()), np.array(progress), np.array(len(self.sampler_state))


def get_progress(step):
    return step / 100


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("element_count", [4, 600_000], ids=["processes", "threads"])
def test_prefetched_batches_match_sequential_batches_and_see_sampler_state_updates(element_count):
    task = StubTask(element_count)
    sequential = generate_batches(StubTask(element_count), 0, 3, get_progress, prefetch=False)
    with closing(generate_batches(task, 0, 3, get_progress, prefetch=True)) as prefetched:
        for _ in range(5):
            values, progress, _ = next(prefetched)
            expected_values, expected_progress, _ = next(sequential)
            assert values[0] == expected_values[0]
            assert progress == expected_progress
        task.sampler_state.append("hard example")
        _, _, state_length = next(islice(prefetched, 30, None))
        assert state_length == 1
    assert not multiprocessing.active_children()
