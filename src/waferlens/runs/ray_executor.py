"""Runs tasks on a Ray cluster, whose nodes must all have the same files under the same paths."""

import logging
import os
import socket
from collections.abc import Callable, Generator, Iterable
from typing import Any
from urllib.parse import urlsplit

from waferlens.core.concurrency import map_in_executor
from waferlens.core.errors import UsageError, WaferLensError
from waferlens.runs.executors import RemoteExecutor, load_function

_MAX_RETRIES = 5  # of a task whose worker died
_MAX_PENDING_TASKS_PER_CORE = 4
_CONNECT_TIMEOUT_SECONDS = 5
_POLL_INTERVAL_SECONDS = 1


class RayCluster:
    def __init__(self, address: str) -> None:
        try:
            import ray
        except ImportError:
            raise UsageError(
                '--cluster needs Ray, which runs only on Python 3.14. Under that version, run: pip install ".[cluster]"'
            ) from None
        self._ray: Any = ray
        try:
            if not ray.is_initialized():
                if address not in ("auto", "local"):
                    _check_connection(address)  # Ray itself would retry a wrong address for minutes
                initialize_ray(address)
        except (OSError, ValueError, RuntimeError) as error:
            raise UsageError(f"Cannot connect to a Ray cluster at {address}: {error}") from None
        if not self._list_core_counts():
            raise UsageError(f"The Ray cluster at {address} has no running node with a CPU core.")

    @property
    def node_count(self) -> int:
        return len(self._list_core_counts())

    def map[Item, Output](
        self, function: Callable[[Item], Output], items: Iterable[Item], use_whole_node: bool = False
    ) -> Generator[Output]:
        """Yield `function(item)` in order, with a bounded number of pending tasks.

        Each task reserves one core, or with `use_whole_node` as many cores as the smallest node has.
        """
        core_counts = self._list_core_counts()
        cores_per_task = min(core_counts) if use_whole_node else 1
        max_pending = _MAX_PENDING_TASKS_PER_CORE * sum(core_counts)
        executor = _RayExecutor(self._ray, cores_per_task, max_pending, use_new_processes=use_whole_node)
        return map_in_executor(executor, function, items, max_pending, yield_eagerly=True)

    def _list_core_counts(self) -> list[int]:
        """Return the core count of each running node that has at least one core."""
        core_counts = [int(node["Resources"].get("CPU", 0)) for node in self._ray.nodes() if node["Alive"]]
        return [count for count in core_counts if count >= 1]


class _RayExecutor(RemoteExecutor):
    def __init__(self, ray: Any, cores_per_task: int, max_pending: int, use_new_processes: bool) -> None:
        super().__init__(max_pending)
        self._ray = ray
        self._is_cancelled = False
        # PyTorch fixes its thread count at import, so each training task needs a new process. 0 means no limit.
        max_calls_per_process = 1 if use_new_processes else 0
        decorator = ray.remote(num_cpus=cores_per_task, max_retries=_MAX_RETRIES, max_calls=max_calls_per_process)
        self._remote_function = decorator(_run_task)

    def call_remote(self, pickled_function: bytes, item: Any) -> Any:
        object_ref = self._remote_function.remote(os.getcwd(), pickled_function, item)
        while True:
            ready_refs, _ = self._ray.wait([object_ref], timeout=_POLL_INTERVAL_SECONDS)
            if ready_refs:
                break
            if self._is_cancelled:
                return self._ray.cancel(object_ref)
        try:
            return self._ray.get(object_ref)
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, WaferLensError | OSError):
                raise cause from None
            raise WaferLensError(f"A task failed on the Ray cluster; continue with --resume. {error}") from None

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_cancelled = cancel_futures
        super().shutdown(wait, cancel_futures=cancel_futures)


def initialize_ray(address: str, **options: Any) -> Any:
    """Connect to a cluster, or start one for the address `local`, without contacting any other host.

    A head node's API server queries the cloud providers' metadata addresses even with usage statistics disabled.
    Ray has no option to leave it out, and tasks do not need it.
    """
    from unittest.mock import patch

    import ray

    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with patch("ray._private.node.Node.start_api_server"):
        return ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)


def _check_connection(address: str) -> None:
    url = urlsplit(address if "://" in address else f"//{address}")
    socket.create_connection((url.hostname, url.port or 0), _CONNECT_TIMEOUT_SECONDS).close()


def _run_task(working_directory: str, pickled_function: bytes, item: object) -> object:
    if not os.path.isdir(working_directory):
        raise UsageError(
            f"The directory {working_directory} does not exist on the node {socket.gethostname()}. "
            "All nodes need the same files under the same paths."
        )
    os.chdir(working_directory)
    function = load_function(pickled_function, working_directory)
    return function(item)
