"""The interfaces that a task implements for the shared training loop and export."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from waferlens.core.arrays import Array, Floats
from waferlens.core.result import Verdict
from waferlens.core.settings import Precision
from waferlens.inference.card import AnyThresholds
from waferlens.inference.engine import Network
from waferlens.inference.frames import Frame
from waferlens.inference.network_configs import NetworkConfig
from waferlens.inference.pass_rule import PassRule
from waferlens.inference.verdict import Findings, Prediction
from waferlens.training.optimizer import OptimizerConfig
from waferlens.training.validation import ValidationView

# Fractions of the time budget for two steps of the export.
NOVELTY_TIME_FRACTION = 0.01
GATE_TIME_FRACTION = 0.03

_EXPORTED_WEIGHTS_PER_SECOND = 2.5e6


@dataclass(frozen=True)
class ValidationResult:
    """A network's results on the whole validation set."""

    score: float
    metrics: dict[str, Any]
    thresholds: AnyThresholds
    views: Sequence[ValidationView]
    findings: list[Findings]  # of each view, under `thresholds`
    pass_rule: PassRule | None
    comparable_verdicts: list[Verdict]  # under the thresholds passed to `validate`, to compare two precisions
    notes: list[str] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)  # extra files for the model directory
    network_config: NetworkConfig | None = None  # replaces the initial one, if validation chooses a part of it
    # The task's metrics that depend on the final verdicts, which are known only once the quality gate is fitted.
    compute_verdict_metrics: Callable[[list[Prediction]], dict[str, Any]] = lambda _: {}


@dataclass(frozen=True)
class ExportSpec:
    """The network to export for inspection, with example inputs."""

    network: nn.Module
    is_map_by_output: dict[str, bool]  # for each output name, whether the output is a spatial map
    calibration_tiles: Sequence[Floats]  # typical inputs
    dynamic_shape_tile: Floats | None  # an input of another size; None if the input size is fixed
    lowest_precision: Precision = "int8"
    warm_start_network: nn.Module | None = None  # the module whose weights are saved, if it is not `network`
    feature_layer: str | None = None  # the submodule from whose output the novelty and scene outputs are derived


def estimate_export_seconds(network: nn.Module) -> float:
    """Estimate the time to trace, compile and write `network`."""
    return 3.5 + sum(weight.numel() for weight in network.parameters()) / _EXPORTED_WEIGHTS_PER_SECOND


class ExportableTask(Protocol):
    score_noise: float  # smaller score differences are not significant on this validation set

    def create_export_spec(self, trained_network: nn.Module, rng: np.random.Generator) -> ExportSpec: ...

    def validate(self, network: Network, thresholds: Any = None) -> ValidationResult:
        """Calibrate and validate an exported network. At a reduced precision, `thresholds` are those of f32."""
        ...

    def compute_scene_features(self, network: Network, frame: Frame) -> Floats | None:
        """Return `Findings.scene_features` as inspection would compute them."""
        ...


class OptimizationTask(Protocol):
    network: nn.Module
    optimizer_config: OptimizerConfig
    sampler_state: list[Any]  # plain values that affect later batches; saved in checkpoints

    def compute_loss(self, outputs: torch.Tensor, targets: list[torch.Tensor]) -> torch.Tensor: ...


class TrainingTask(OptimizationTask, ExportableTask, Protocol):
    steps_per_epoch: int
    validation_cost_ratio: float  # duration of `validate` divided by that of `compute_score`
    export_seconds: float  # duration of the export, excluding validation

    def sample_batch(self, rng: np.random.Generator, progress: float) -> tuple[Array, ...]:
        """Return the images, followed by the targets for `compute_loss`."""
        ...

    def compute_score(self, network: Network) -> tuple[float, dict[str, float]]:
        """Run a quick validation. Return a score from 0 to 1, and other metrics for the training curves."""
        ...
