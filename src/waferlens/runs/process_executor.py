"""Local worker processes for small images, where the GIL keeps threads from using all cores.

The workers are started with `subprocess`, because `multiprocessing` would run the user's script again in each.
"""

import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from queue import SimpleQueue
from typing import Any

from waferlens.runs.executors import RemoteExecutor, load_function

MAX_PROCESSES = 8  # a single process writes the results, and cannot keep up with more workers

_MEASUREMENT_INTERVAL_SECONDS = 0.5
_MIN_REMAINING_SECONDS = 4  # less work would not make up for the workers' startup time
_MIN_CPU_UTILIZATION = 0.8  # below it, threads count as limited by the GIL
_MIN_ITEMS_PER_SECOND = 50  # slower work is limited by something other than the GIL


def iterate_until_gil_bound[Item](
    items: Iterator[Item], available_cores: int, prefetched_items: list[Item]
) -> Iterator[Item]:
    """Yield `items`, but stop early if the consumer leaves cores idle and enough work remains for worker processes.

    After an early stop, the remaining items are those appended to `prefetched_items`, followed by `items`.
    """
    start_time = time.monotonic()
    start_cpu_time = time.process_time()
    item_count = 0
    for item in items:
        yield item
        item_count += 1
        elapsed_seconds = time.monotonic() - start_time
        if elapsed_seconds < _MEASUREMENT_INTERVAL_SECONDS:
            continue
        cpu_seconds = time.process_time() - start_cpu_time
        is_fast = item_count >= _MIN_ITEMS_PER_SECOND * elapsed_seconds
        has_idle_cores = available_cores > 1 and cpu_seconds < _MIN_CPU_UTILIZATION * available_cores * elapsed_seconds
        if is_fast and has_idle_cores:
            min_remaining_count = round(_MIN_REMAINING_SECONDS * item_count / elapsed_seconds)
            next_items = list(islice(items, min_remaining_count))
            if len(next_items) == min_remaining_count:
                prefetched_items.extend(next_items)
                return
            yield from next_items
        start_time = time.monotonic()
        start_cpu_time = time.process_time()
        item_count = 0


class ProcessExecutor(RemoteExecutor):
    """An item that fails in a worker is passed to `fallback` in this process, one item at a time."""

    def __init__(self, process_count: int, fallback: Callable[[Any], Any]) -> None:
        super().__init__(process_count)
        self._fallback = fallback
        self._fallback_lock = threading.Lock()
        self._processes = [_start_worker() for _ in range(process_count)]
        self._idle_processes: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()
        for process in self._processes:
            self._idle_processes.put(process)

    def call_remote(self, pickled_function: bytes, item: Any) -> Any:
        process = self._idle_processes.get()
        response = None
        try:
            _send_message((pickled_function, item), process.stdin)
            assert process.stdout
            response = pickle.load(process.stdout)
        except Exception:  # bytes left in the pipe must not be read as the next response
            process.kill()
            process.wait()
        finally:
            self._idle_processes.put(process)
        if response is not None:
            return response[0]
        with self._fallback_lock:
            return self._fallback(item)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait, cancel_futures=cancel_futures)
        for process in self._processes:
            process.kill()
            process.communicate()


def _start_worker() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )


def _send_message(message: object, pipe: Any) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _serve_requests() -> None:
    """The worker's main loop. It ends when stdin closes, which also happens if the parent process is killed.

    A response is `(return_value,)`, or None if the function raised an exception.
    """
    while True:
        pickled_function, item = pickle.load(sys.stdin.buffer)
        response = None
        with suppress(Exception):
            function = load_function(pickled_function, os.getcwd())
            response = (function(item),)
        _send_message(response, sys.stdout.buffer)


if __name__ == "__main__":
    _serve_requests()
