"""The mutable state of training: the network, its optimizers and the exponential moving average of its weights."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from waferlens.core.arrays import Array
from waferlens.training.hardware import Hardware
from waferlens.training.optimizer import create_optimizers
from waferlens.training.task import OptimizationTask

_MAX_EMA_DECAY = 0.99
_MAX_GRADIENT_NORM = 10.0
_STEM_STATISTICS_STEPS = 60


class TrainState:
    def __init__(self, task: OptimizationTask, hardware: Hardware, learning_rate: float) -> None:
        self._task = task
        self._hardware = hardware
        self._network = task.network.to(hardware.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.ema_network: nn.Module = copy.deepcopy(self._network).eval()
        self._scaler = torch.GradScaler(hardware.device.type, enabled=hardware.dtype == torch.float16)
        self._trainable_weights = [weight for weight in self._network.parameters() if weight.requires_grad]
        self._optimizers = create_optimizers(
            self._trainable_weights, task.optimizer_config, learning_rate, hardware.dtype
        )
        self._stem_norms = [
            module
            for module in self._network.modules()
            if isinstance(module, nn.BatchNorm2d) and module.affine and not module.weight.requires_grad
        ]
        self._ema_tensors = _list_float_tensors(self.ema_network)
        self._network_tensors = _list_float_tensors(self._network)

    def freeze_modules(self, modules: Sequence[nn.Module]) -> None:
        """Freeze the weights and batch statistics of `modules`, and unfreeze those of the previous call."""
        self._network.train()
        for weight in self._trainable_weights:
            weight.requires_grad_(True)
        for module in modules:
            module.eval().requires_grad_(False)

    def load_weights(self, weights: dict[str, torch.Tensor]) -> None:
        self._network.load_state_dict(weights)
        self.ema_network.load_state_dict(weights)

    def run_training_step(self, batch: tuple[Array, ...], step: int, learning_rate_factor: float) -> torch.Tensor:
        """Update the weights and their moving average from one batch, and return the loss."""
        if step >= _STEM_STATISTICS_STEPS:  # those of a frozen stem have settled, and cost 5% of a step
            for module in self._stem_norms:
                module.eval()
        images, *targets = map(self._hardware.to_tensor, batch)
        loss = self._task.compute_loss(self._hardware.run_forward_pass(self._network, images), targets)
        self._scaler.scale(loss).backward()  # type: ignore[no-untyped-call]
        for optimizer in self._optimizers:
            self._scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(self._trainable_weights, _MAX_GRADIENT_NORM, foreach=True)
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * learning_rate_factor
            self._scaler.step(optimizer)
            optimizer.zero_grad()
        self._scaler.update()
        ema_decay = min(_MAX_EMA_DECAY, (step + 1) / (step + 11))
        torch._foreach_lerp_(self._ema_tensors, self._network_tensors, 1 - ema_decay)
        return loss.detach()

    def state_dict(self) -> dict[str, Any]:
        component_states = [component.state_dict() for component in self._list_components()]
        return {"parts": component_states, "memory": self._task.sampler_state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for component, component_state in zip(self._list_components(), state["parts"], strict=True):
            component.load_state_dict(component_state)
        self._task.sampler_state[:] = state["memory"]

    def _list_components(self) -> list[Any]:
        return [self._network, self.ema_network, self._scaler, *self._optimizers]


def _list_float_tensors(module: nn.Module) -> list[torch.Tensor]:
    return [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
