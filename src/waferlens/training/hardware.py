"""Select the device and floating-point type for training, and run modules on them."""

import timeit
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from waferlens.core.arrays import Array, Floats
from waferlens.core.errors import UsageError
from waferlens.inference.engine import Network


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def from_device_name(cls, device_name: str) -> Hardware:
        if device_name != "cpu" and torch.cuda.is_available():
            has_native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
            return cls(torch.device("cuda"), torch.bfloat16 if has_native_bf16 else torch.float16)
        if device_name == "cuda":
            raise UsageError("The setting device is 'cuda', but PyTorch finds no CUDA device. Use 'cpu' or 'auto'.")
        # Emulated bf16 is several times slower than f32.
        has_native_bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        return cls(torch.device("cpu"), torch.bfloat16 if has_native_bf16 else torch.float32)

    def __str__(self) -> str:
        return f"{self.device.type} {str(self.dtype).removeprefix('torch.')}"

    def to_tensor(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def run_forward_pass(self, module: nn.Module, images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            outputs: torch.Tensor = module(images.to(self.dtype).contiguous(memory_format=torch.channels_last))
        return outputs.float()

    def measure_pixels_per_second(self, module: nn.Module, channel_count: int) -> float:
        """Time a forward pass, because networks and processors differ in speed by a factor of 30 and more."""
        tile = np.zeros((channel_count, 192, 192), np.float32)
        module = module.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        run_network = self.wrap_module(module.eval())
        run_network(tile)  # warm-up
        seconds = min(timeit.repeat(lambda: run_network(tile), repeat=2, number=1))
        return int(tile[0].size) / max(seconds, 1e-3)

    def wrap_module(self, module: nn.Module) -> Network:
        """Adapt `module` to the engine's interface, so that validation runs the same postprocessing as inspection."""

        def run_network(tile: Floats) -> list[Floats]:
            with torch.inference_mode():
                outputs = self.run_forward_pass(module, self.to_tensor(tile[None]))
                return [outputs[0].contiguous().cpu().numpy()]

        return run_network
