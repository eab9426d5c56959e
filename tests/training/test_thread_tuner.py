"""The thread count follows the load of the computer. Step times are simulated."""

import pytest

from waferlens.training.thread_tuner import tune_thread_count


def simulate_training(core_count, get_busy_cores, seconds=300):
    """Return the start time and thread count of each step. Oversubscription makes a step six times as slow."""
    thread_counts = tune_thread_count(core_count)
    count = next(thread_counts)
    now = 0.0
    steps = []
    while now < seconds:
        is_oversubscribed = count > max(1, core_count - get_busy_cores(now))
        duration = 0.16 / count * (6 if is_oversubscribed else 1)
        steps.append((now, count))
        now += duration
        count = thread_counts.send(duration)
    return steps


@pytest.mark.parametrize(("core_count", "busy_cores"), [(1, 0), (2, 0), (2, 1), (2, 5), (8, 0), (8, 1), (8, 4)])
def test_step_count_is_close_to_that_of_the_best_fixed_thread_count(core_count, busy_cores):
    best_step_count = 300 / 0.16 * max(1, core_count - busy_cores)
    assert len(simulate_training(core_count, lambda _: busy_cores)) > 0.97 * best_step_count


def test_thread_count_falls_when_a_process_starts_and_recovers_when_it_ends():
    steps = simulate_training(2, lambda now: 100 < now < 200)

    def compute_mean_count(start, stop):
        counts = [count for now, count in steps if start < now < stop]
        return sum(counts) / len(counts)

    assert compute_mean_count(0, 100) > 1.95
    assert compute_mean_count(102, 200) < 1.05
    assert compute_mean_count(235, 300) > 1.95
