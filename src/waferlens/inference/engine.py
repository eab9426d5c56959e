"""CPU inference of exported ONNX graphs with OpenVINO."""

import platform
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from waferlens.core.arrays import Floats
from waferlens.core.concurrency import hold_batch_lock
from waferlens.core.errors import InputError
from waferlens.core.settings import Precision

# Maps a [channels, height, width] input to the network outputs, without their batch axis.
type Network = Callable[[Floats], list[Floats]]

# OpenVINO's bindings initialize lazily and release the GIL while they do, which deadlocks two threads that
# initialize concurrently. This lock serializes the import, compilation and the first call of each engine.
_initialization_lock = threading.RLock()


@dataclass(frozen=True)
class BranchedNetwork:
    """The `Network` of a model that also has a context branch."""

    fine: Network
    context: Network

    def __call__(self, tile: Floats) -> list[Floats]:
        return self.fine(tile)


def check_finite(outputs: Floats) -> Floats:
    """Reject NaN and infinity. NaN exceeds no threshold, so the image would otherwise pass."""
    if not np.isfinite(outputs.sum()):
        raise InputError("the network output contains NaN or infinity")
    return outputs


def is_precision_native(precision: Precision) -> bool:
    """Return whether the CPU has hardware support for `precision`."""
    if precision == "int8":
        return platform.machine().lower() in ("x86_64", "amd64")
    return precision == "f32" or "BF16" in _get_openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def choose_fastest_precision(precisions: Sequence[Precision]) -> Precision:
    return next(filter(is_precision_native, precisions), "f32")


class CpuEngine:
    """A thread-safe compiled graph. `stream_count` calls run concurrently and share `thread_count` threads."""

    def __init__(self, graph: bytes, precision: Precision, thread_count: int, stream_count: int = 1) -> None:
        options = {
            "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32",
            "INFERENCE_NUM_THREADS": thread_count,
            "NUM_STREAMS": stream_count,
            "ENABLE_HYPER_THREADING": stream_count > 1,
            "ENABLE_CPU_PINNING": False,
        }
        with _initialization_lock:
            core = _get_openvino_core()
            self._compiled_model = core.compile_model(core.read_model(graph), "CPU", options)
        self._has_run = False
        self._idle_requests: list[Any] = []

    @hold_batch_lock(False)
    def __call__(self, tile: Floats) -> list[Floats]:
        if not self._has_run:
            with _initialization_lock:
                if not self._has_run:
                    outputs = self._run_inference(tile)
                    self._has_run = True
                    return outputs
        return self._run_inference(tile)

    def _run_inference(self, tile: Floats) -> list[Floats]:
        try:
            request = self._idle_requests.pop()
        except IndexError:
            request = self._compiled_model.create_infer_request()
        request.infer(tile[None], share_inputs=True, share_outputs=True)
        outputs = [tensor.data[0].copy() for tensor in request.output_tensors]
        self._idle_requests.append(request)
        return outputs


@cache
def _get_openvino_core() -> Any:
    # OpenVINO's model converter reports each import to an analytics service. It is optional, so its import is blocked
    # while the runtime loads: telemetry never starts, and the user's opt-out file does not have to be modified.
    converter_module = "openvino.tools.ovc"
    with _initialization_lock:
        block_converter = converter_module not in sys.modules
        if block_converter:
            sys.modules[converter_module] = None  # type: ignore[assignment]
        try:
            import openvino
        finally:
            if block_converter:
                del sys.modules[converter_module]
        return openvino.Core()
