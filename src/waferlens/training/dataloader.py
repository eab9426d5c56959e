"""Generate training batches. For a GPU they are prefetched in worker threads or processes."""

import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from waferlens.core.arrays import Array
from waferlens.core.concurrency import get_core_count, map_in_executor
from waferlens.training.task import TrainingTask

type Batch = tuple[Array, ...]
type _BatchRequest = tuple[list[int], float]  # random seed, training progress

_MAX_WORKERS = 6
_MAX_PROCESS_BATCH_BYTES = 4 * 2**20  # larger batches are sampled in threads

_worker_task: TrainingTask  # set only in a forked worker process


def generate_batches(
    task: TrainingTask, seed: int, first_step: int, get_progress: Callable[[int], float], prefetch: bool
) -> Generator[Batch]:
    """Seed each step separately, so that a resumed run gets the same batches as an uninterrupted one."""
    requests = (([seed, step], get_progress(step)) for step in itertools.count(first_step))
    sample_batch = partial(_sample_batch, task)
    worker_count = min(max(2, get_core_count() - 1), _MAX_WORKERS)
    max_pending = 2 * worker_count
    first_batch = sample_batch(next(requests))
    yield first_batch
    if not prefetch:
        yield from map(sample_batch, requests)
    elif sys.platform != "linux" or sum(array.nbytes for array in first_batch) > _MAX_PROCESS_BATCH_BYTES:
        thread_pool = ThreadPoolExecutor(worker_count)
        yield from map_in_executor(thread_pool, sample_batch, requests, max_pending, yield_eagerly=False)
    else:
        # Small crops take many short Python calls. In threads, they would compete with the training loop for the GIL.
        process_pool = ProcessPoolExecutor(
            worker_count, multiprocessing.get_context("fork"), initializer=_initialize_worker, initargs=(task,)
        )
        messages = ((request, list(task.sampler_state)) for request in requests)
        yield from map_in_executor(process_pool, _sample_batch_in_worker, messages, max_pending, yield_eagerly=False)


def _sample_batch(task: TrainingTask, request: _BatchRequest) -> Batch:
    seed, progress = request
    return task.sample_batch(np.random.default_rng(seed), progress)


def _initialize_worker(task: TrainingTask) -> None:
    global _worker_task
    _worker_task = task
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(0)


def _sample_batch_in_worker(message: tuple[_BatchRequest, list[Any]]) -> Batch:
    request, sampler_state = message
    _worker_task.sampler_state[:] = sampler_state
    return _sample_batch(_worker_task, request)
