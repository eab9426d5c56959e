"""Choose the number of PyTorch threads by measured step time.

OpenMP threads spin at each barrier. If another process takes a core from one of them, all wait for it, and fewer
threads are several times as fast. A shorter spin is no remedy: it slows an idle computer by a fifth.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from statistics import fmean

import torch

from waferlens.training.hardware import Hardware
from waferlens.training.settings import TrainSettings

_WINDOW_STEPS = 4
_MIN_SPEEDUP = 1.05
_SLOWDOWN_FACTOR = 1.6  # of the step time; starts a search at once
_MAX_SEARCH_TIME_FRACTION = 0.01
_SEARCH_INTERVAL_RANGE = (2.0, 30.0)  # in seconds

type ThreadCounts = Generator[int, float]


@contextmanager
def adapt_thread_count(hardware: Hardware, settings: TrainSettings) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes each step's duration and sets the thread count for the next step."""
    # The thread count changes the order of sums, so a budget in epochs, which is repeatable, keeps it fixed.
    is_enabled = hardware.device.type == "cpu" and settings.budget_seconds is not None
    initial_count = torch.get_num_threads()
    thread_counts = tune_thread_count(initial_count)
    next(thread_counts)

    def record_step(seconds: float) -> None:
        if is_enabled and (count := thread_counts.send(seconds)) != torch.get_num_threads():
            torch.set_num_threads(count)

    try:
        yield record_step
    finally:
        torch.set_num_threads(initial_count)


def tune_thread_count(max_count: int) -> ThreadCounts:
    """Yield the thread count for each training step, and receive that step's duration in seconds."""
    halvings = (max_count >> shift for shift in range(max_count.bit_length()))
    candidates = sorted({max(1, max_count - 1), *halvings}, reverse=True)
    best_count = max_count
    yield best_count  # the first step compiles kernels
    step_seconds = yield from _measure_step_time(best_count)
    while True:
        lost_seconds = 0.0
        for count in [count for count in candidates if count != best_count]:
            seconds = yield from _measure_step_time(count, _WINDOW_STEPS * step_seconds)
            if seconds * _MIN_SPEEDUP < step_seconds:
                best_count, step_seconds = count, seconds
            else:
                lost_seconds += max(seconds - step_seconds, _WINDOW_STEPS * step_seconds * (1 - step_seconds / seconds))
        min_interval, max_interval = _SEARCH_INTERVAL_RANGE
        interval = min(max(lost_seconds / _MAX_SEARCH_TIME_FRACTION, min_interval), max_interval)
        step_seconds = yield from _run_until_slowdown(best_count, step_seconds, interval)


def _measure_step_time(count: int, timeout: float = math.inf) -> Generator[int, float, float]:
    durations: list[float] = []
    while len(durations) < _WINDOW_STEPS and sum(durations) <= timeout:
        durations.append((yield count))
    return max(fmean(durations), 1e-6)


def _run_until_slowdown(count: int, step_seconds: float, timeout: float) -> Generator[int, float, float]:
    """Return the recent step time."""
    durations = deque([step_seconds] * _WINDOW_STEPS, _WINDOW_STEPS)
    while timeout > 0 and fmean(durations) < _SLOWDOWN_FACTOR * step_seconds:
        durations.append((yield count))
        timeout -= durations[-1]
    return max(fmean(durations), 1e-6)
