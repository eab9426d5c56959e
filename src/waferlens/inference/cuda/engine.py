"""Dynamic batching of tiles from multiple threads for GPU inference."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from waferlens.core.arrays import Floats
from waferlens.core.concurrency import hold_batch_lock
from waferlens.core.errors import UsageError
from waferlens.inference.cuda.graph import TorchGraph
from waferlens.inference.engine import Network

_MAX_PIXELS_PER_BATCH = 4 * 1024**2
_RELATIVE_TOLERANCE = 0.03  # relative to the largest magnitude in an output


@dataclass(eq=False)
class _Request:
    tile: Floats
    outputs: list[Floats] | None = None


class CudaEngine:
    """The thread that acquires the device runs all pending tiles of its shape, so no tile waits for a full batch.

    The first output is verified against the CPU engine. A tile whose output overflows in fp16 is rerun on the CPU.
    """

    def __init__(
        self, graph: bytes, get_cpu_engine: Callable[[], Network], mixed_precision: bool, device: str = "cuda"
    ) -> None:
        self._get_cpu_engine = get_cpu_engine
        self._is_verified = False
        self._pending: list[_Request] = []
        self._pending_lock = threading.Lock()
        self._device_lock = threading.Lock()
        dtype = torch.float16 if mixed_precision else torch.float32
        with _convert_gpu_errors():
            self._graph = TorchGraph(graph, torch.device(device), dtype)

    @hold_batch_lock(False)
    def __call__(self, tile: Floats) -> list[Floats]:
        request = _Request(tile)
        with self._pending_lock:
            self._pending.append(request)
        with self._device_lock:
            if request.outputs is None:  # unless another thread's batch included it
                self._run_batch(self._dequeue_batch(request))
        if request.outputs is None:
            cpu_engine = self._get_cpu_engine()
            return cpu_engine(tile)
        return request.outputs

    def _dequeue_batch(self, request: _Request) -> list[_Request]:
        """Remove and return `request` and as many pending requests of the same tile shape as fit in a batch."""
        batch_size = max(_MAX_PIXELS_PER_BATCH // request.tile[0].size, 1)
        shape = request.tile.shape
        with self._pending_lock:
            compatible = [other for other in self._pending if other is not request and other.tile.shape == shape]
            batch = [request, *compatible[: batch_size - 1]]
            self._pending = [other for other in self._pending if other not in batch]
        return batch

    def _run_batch(self, batch: list[_Request]) -> None:
        with _convert_gpu_errors():
            tiles = torch.from_numpy(np.stack([request.tile for request in batch]))
            outputs = [output.cpu().numpy() for output in self._graph(tiles)]
            if not self._is_verified:
                self._verify_outputs(batch[0].tile, [output[0] for output in outputs])
                self._is_verified = True
        for index, request in enumerate(batch):
            if all(np.isfinite(output[index]).all() for output in outputs):  # fp16 may overflow on an atypical image
                request.outputs = [output[index].copy() for output in outputs]

    def _verify_outputs(self, tile: Floats, outputs: list[Floats]) -> None:
        cpu_engine = self._get_cpu_engine()
        for actual, expected in zip(outputs, cpu_engine(tile), strict=True):
            max_error = np.abs(actual - expected).max()
            tolerance = _RELATIVE_TOLERANCE * max(1, np.abs(expected).max())
            if not max_error <= tolerance:  # also true for NaN
                raise ArithmeticError(f"its output differs from the CPU's by {max_error:.3g} (limit {tolerance:.3g})")


@contextmanager
def _convert_gpu_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # drivers and PyTorch raise many exception types
        raise UsageError(f'The GPU cannot run this model: {error}. Remove the setting device = "cuda".') from error
