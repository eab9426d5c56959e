"""Ordered parallel maps with bounded memory, the usable core count, and the process-wide batch lock."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

_PENDING_ITEMS_PER_WORKER = 4

_batch_lock = threading.Lock()
_thread_state = threading.local()


def get_core_count() -> int:
    core_count = os.process_cpu_count() or 1
    return min(core_count, _read_cgroup_core_limit() or core_count)


def map_in_threads[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item], worker_count: int | None = None
) -> Generator[Output]:
    """Like `map`, but computed a few items ahead in a thread pool. Image decoders and engines release the GIL."""
    worker_count = worker_count or get_core_count()
    if worker_count == 1:
        return (function(item) for item in items)
    max_pending = _PENDING_ITEMS_PER_WORKER * worker_count
    return map_in_executor(ThreadPoolExecutor(worker_count), function, items, max_pending, yield_eagerly=True)


def map_in_executor[Item, Output](
    executor: Executor,
    function: Callable[[Item], Output],
    items: Iterable[Item],
    max_pending: int,
    yield_eagerly: bool,
) -> Generator[Output]:
    """Yield the outputs in input order, and shut down `executor` when the generator ends.

    With `yield_eagerly`, all finished outputs are yielded before the next item is submitted, which can leave the
    workers idle.
    """
    pending: deque[Future[Output]] = deque()
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            while pending and (len(pending) >= max_pending or (yield_eagerly and pending[0].done())):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)


@contextmanager
def hold_batch_lock(acquire: bool) -> Iterator[None]:
    """Hold the batch lock within the context or, with `acquire=False`, release it if this thread holds it.

    The previous state is restored on exit. A thread must release the lock before it waits for another thread.
    """
    was_held = _is_batch_lock_held()
    _set_batch_lock_held(acquire)
    try:
        yield
    finally:
        _set_batch_lock_held(was_held)


@cache
def _read_cgroup_core_limit() -> int | None:
    """A container sees all cores of its host, even if its CPU quota is lower."""
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except OSError, ValueError:
        return None
    return math.ceil(quota / period)


def _is_batch_lock_held() -> bool:
    """Return whether the current thread holds the lock."""
    return getattr(_thread_state, "holds_batch_lock", False)


def _set_batch_lock_held(held: bool) -> None:
    if held == _is_batch_lock_held():
        return
    if held:
        _batch_lock.acquire()
    else:
        _batch_lock.release()
    _thread_state.holds_batch_lock = held
