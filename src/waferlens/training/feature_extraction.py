"""Run a frozen encoder on the fastest available backend, and estimate the time and memory that it needs."""

import copy
import time

import numpy as np
import torch

from waferlens.core.arrays import Array, Floats
from waferlens.core.concurrency import get_core_count, map_in_threads
from waferlens.inference.engine import CpuEngine, Network, choose_fastest_precision
from waferlens.nn.encoders import Encoder
from waferlens.training.export import convert_to_onnx
from waferlens.training.hardware import Hardware
from waferlens.training.settings import TrainSettings
from waferlens.training.task import ExportSpec

_PROBE_SIDE_LENGTH = 224
_ATTENTION_PARITY_TOKENS = 2500  # at this token count, attention costs as much as the rest of a transformer


class FeatureExtractor:
    """Thread-safe. On a CPU it runs the encoder in the inference engine, which is over twice as fast as PyTorch."""

    def __init__(self, encoder: Encoder, channels: int, settings: TrainSettings) -> None:
        start_time = time.monotonic()
        hardware = Hardware.from_device_name(settings.device)
        core_count = get_core_count()
        self._encoder = encoder.eval()
        self._probe_side_length = encoder.fixed_side_length or _PROBE_SIDE_LENGTH // encoder.stride * encoder.stride
        probe = np.zeros((channels, self._probe_side_length, self._probe_side_length), np.float32)
        self._network: Network
        if hardware.device.type == "cuda":
            self._network = hardware.wrap_module(copy.deepcopy(encoder).to(hardware.device))
        else:
            dynamic_shape_tile = None if encoder.fixed_side_length else probe
            graph = convert_to_onnx(ExportSpec(encoder, {"features": True}, [probe], dynamic_shape_tile))
            precision = choose_fastest_precision([] if settings.precision == "f32" else ["bf16"])
            self._network = CpuEngine(graph, precision, core_count, stream_count=core_count)
        self._measure_seconds_per_tile([probe] * core_count)  # warm-up
        self.setup_seconds = time.monotonic() - start_time
        self._probe_seconds = self._measure_seconds_per_tile([probe] * 3 * core_count)

    def __call__(self, tile: Floats) -> Array:
        """Return float16 features: rows x columns x features."""
        features = torch.from_numpy(self._network(tile)[0]).permute(1, 2, 0)
        return features.to(torch.float16, memory_format=torch.contiguous_format).numpy()

    def estimate_seconds(self, side_length: int) -> float:
        """Estimate the time per square image when many are processed in parallel."""
        return self._probe_seconds * self._estimate_cost(side_length) / self._estimate_cost(self._probe_side_length)

    def estimate_bytes(self, side_length: int) -> float:
        return 2 * self._encoder.feature_count * (side_length / self._encoder.stride) ** 2

    def _estimate_cost(self, side_length: int) -> float:
        cell_count = (side_length / self._encoder.stride) ** 2
        if self._encoder.is_convolutional:
            return cell_count
        return cell_count * (1 + cell_count / _ATTENTION_PARITY_TOKENS)

    def _measure_seconds_per_tile(self, tiles: list[Floats]) -> float:
        start_time = time.monotonic()
        list(map_in_threads(self, tiles))
        return (time.monotonic() - start_time) / len(tiles)
