"""The base class of the executors that run a function in another process, locally or on a cluster."""

import pickle
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any


class RemoteExecutor(ThreadPoolExecutor):
    """Runs a one-argument function remotely. Each thread waits for one remote call.

    The function is pickled once, and unpickled once per worker, so that each worker loads a model only once.
    """

    def __init__(self, max_pending: int) -> None:
        super().__init__(max_pending)
        self._function: object = None
        self._pickled_function = b""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **_: Any) -> Future[Any]:
        if function is not self._function:
            self._pickled_function = pickle.dumps(function)
            self._function = function
        return super().submit(self.call_remote, self._pickled_function, *arguments)

    def call_remote(self, pickled_function: bytes, item: Any) -> Any:
        raise NotImplementedError


@lru_cache(2)
def load_function(pickled_function: bytes, working_directory: str) -> Any:
    """`working_directory` is part of the cache key, since a pickled model may have a relative path."""
    return pickle.loads(pickled_function)
