"""Optimizers and learning rate schedules: Muon (orthogonalized momentum) for wide convolutions, AdamW for the rest.

A few minutes on a CPU allow only a few thousand steps, and orthogonalized updates converge further in that many.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

_DEFAULT_VALIDATION_COUNT = 12
_WARM_UP_STEPS = 30
_DECAY_START_PROGRESS = 0.3
_MAX_EARLY_STOP_PROGRESS = 0.7
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_BLOCK_ROWS = 64  # filters are orthogonalized in blocks, since the cost per weight grows with the number of rows
_MUON_WEIGHT_DECAY = 0.1
_ADAMW_LEARNING_RATE_FACTOR = 1 / 6  # relative to Muon's learning rate


@dataclass(frozen=True)
class TrainingStage:
    patience: int  # validations without a new best score that end the stage
    plateau_patience: int | None = None  # validations without one that halve the learning rate; None for linear decay
    learning_rate_factor: float = 1.0  # multiplies the setting learning_rate
    end_progress: float = 1.0  # fraction of the budget at which the stage ends
    frozen_modules: Sequence[nn.Module] = ()

    def compute_learning_rate_factor(self, step: int, progress: float, scores: list[float]) -> float:
        if self.plateau_patience is None:
            warm_up_factor = min(1, (step + 1) / _WARM_UP_STEPS)
            decay_factor = min(1, (1 - progress) / (1 - _DECAY_START_PROGRESS))
            return self.learning_rate_factor * warm_up_factor * decay_factor
        plateau_lengths = [_count_scores_since_best(scores[:count]) for count in range(1, len(scores) + 1)]
        halving_count = sum(length > 0 and length % self.plateau_patience == 0 for length in plateau_lengths)
        return self.learning_rate_factor * 0.5**halving_count

    def should_stop_early(self, progress: float, scores: list[float]) -> bool:
        if not any(scores):  # a score that is still zero is a slow start, not a plateau
            return False
        if self.plateau_patience is None and progress > _MAX_EARLY_STOP_PROGRESS:
            return False  # late in a run, finishing the decay gains more than stopping saves
        return _count_scores_since_best(scores) >= self.patience


@dataclass(frozen=True)
class OptimizerConfig:
    stages: Sequence[TrainingStage]
    use_muon: bool = False  # otherwise AdamW for all parameters
    weight_decay: float = 0.0
    validation_count: int | None = _DEFAULT_VALIDATION_COUNT  # per run; None for one per epoch
    min_steps: int = 0  # a shorter run gets a note that it has not converged
    max_steps: int | None = None  # ends a run with a time budget, even if time remains


class Muon(torch.optim.Optimizer):
    """The learning rate is relative to each filter's initial norm, so it suits weights of any scale."""

    def __init__(self, weights: Iterable[nn.Parameter], lr: float, dtype: torch.dtype) -> None:
        super().__init__(weights, {"lr": lr})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        weights_by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is None:
                continue
            weights_by_shape[weight.shape].append(weight)
            if not self.state[weight]:
                norms = torch.linalg.vector_norm(weight, dim=(1, 2, 3), keepdim=True)
                self.state[weight].update(momentum=torch.zeros_like(weight), norms=norms.clamp(0.3 * norms.median()))
        for weights in weights_by_shape.values():
            gradients = [weight.grad for weight in weights]
            momenta = [self.state[weight]["momentum"] for weight in weights]
            torch._foreach_lerp_(momenta, gradients, 0.1)
            nesterov_momenta = torch._foreach_lerp(gradients, momenta, 0.9)
            # layers x filters x height x width x inputs: filters are stored channels-last, so this order needs no copy.
            stacked = torch.stack([momentum.permute(0, 2, 3, 1) for momentum in nesterov_momenta])
            updates = _orthogonalize_matrices(stacked.flatten(2), self._dtype)
            updates = updates.reshape(stacked.shape).permute(0, 1, 4, 2, 3)
            step_sizes = torch.stack([self.state[weight]["norms"] for weight in weights]) * group["lr"]
            torch._foreach_mul_(weights, 1 - _MUON_WEIGHT_DECAY * group["lr"])
            torch._foreach_sub_(weights, list(updates * step_sizes))


def create_optimizers(
    parameters: list[nn.Parameter], optimizer_config: OptimizerConfig, learning_rate: float, dtype: torch.dtype
) -> list[torch.optim.Optimizer]:
    def create_adamw(weights: list[nn.Parameter], lr: float) -> torch.optim.Optimizer:
        return torch.optim.AdamW(weights, lr, betas=(0.9, 0.99), weight_decay=optimizer_config.weight_decay, fused=True)

    if not optimizer_config.use_muon:
        return [create_adamw(parameters, learning_rate)]
    muon_weights = [weight for weight in parameters if _is_muon_weight(weight)]
    adamw_weights = [weight for weight in parameters if not _is_muon_weight(weight)]
    muon_dtype = torch.float32 if dtype == torch.float16 else dtype
    return [
        Muon(muon_weights, learning_rate, muon_dtype),
        create_adamw(adamw_weights, learning_rate * _ADAMW_LEARNING_RATE_FACTOR),
    ]


def _count_scores_since_best(scores: list[float]) -> int:
    return len(scores) - 1 - int(np.argmax(scores))


def _is_muon_weight(weight: nn.Parameter) -> bool:
    # The cost of orthogonalization is cubic in the width, and outweighs the gain above 256 channels.
    return weight.dim() == 4 and min(weight.shape[:2]) >= 32 and len(weight) <= 256


def _orthogonalize_matrices(matrices: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Approximately orthogonalize a batch of matrices by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize_matrices(matrices.mT, dtype).mT
    if matrices.shape[1] > _BLOCK_ROWS and matrices.shape[1] % _BLOCK_ROWS == 0:
        blocks = matrices.reshape(-1, _BLOCK_ROWS, matrices.shape[2])
        return _orthogonalize_matrices(blocks, dtype).reshape(matrices.shape)
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    matrices = (matrices / (norms + 1e-12)).to(dtype)
    for _ in range(4):
        gram = torch.bmm(matrices, matrices.mT)
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=a)
    return matrices
