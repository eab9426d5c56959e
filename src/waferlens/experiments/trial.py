"""Run one trial of a hyperparameter search. A trial does not access the Optuna study, so any node can run it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from waferlens.commands.train import train
from waferlens.core.errors import UsageError
from waferlens.experiments.metrics import compute_validation_metrics
from waferlens.experiments.plan import merge_settings
from waferlens.predictors.model import Model

PRUNING_STEP_COUNT = 6  # trials are compared once in each of this many equal intervals of training


class TrialPrunedError(Exception):
    """The trial's best intermediate score is below the pruning threshold."""


@dataclass(frozen=True)
class TrialRequest:
    output_directory: Path
    hyperparameters: dict[str, Any]
    budget_seconds: float | None
    pruning_thresholds: dict[int, float]  # the minimum score at each pruning step


@dataclass
class TrialResult:
    pruning_thresholds: dict[int, float]
    state: Literal["COMPLETE", "PRUNED", "FAIL"] = "COMPLETE"  # a name of Optuna's `TrialState`
    score: float | None = None
    problem: str | None = None
    intermediate_scores: dict[int, float] = field(default_factory=dict)

    def report_score(self, progress: float, score: float) -> None:
        """Record the first `score` of each pruning step, and prune if needed. `progress` is from 0 to 1."""
        step = int(progress * PRUNING_STEP_COUNT)
        if step >= PRUNING_STEP_COUNT or step in self.intermediate_scores:
            return
        self.intermediate_scores[step] = score
        if max(self.intermediate_scores.values()) < self.pruning_thresholds.get(step, 0):
            raise TrialPrunedError


@dataclass(frozen=True)
class TrialRunner:
    task: str
    data_path: Path
    references: str | Path | None
    fixed_settings: dict[str, Any]
    show_progress: bool

    def run_trial(self, request: TrialRequest) -> TrialResult:
        result = TrialResult(request.pruning_thresholds)
        try:
            model = self._train_model(request, watch=result.report_score)
            metrics = compute_validation_metrics(model, self.data_path)
            result.score = list(metrics.values())[-1] or 0  # the last headline metric is the objective
        except TrialPrunedError:
            result.state = "PRUNED"
        except UsageError as error:
            result.state = "FAIL"
            result.problem = str(error)
        return result

    def train_final_model(self, request: TrialRequest) -> None:
        self._train_model(request)

    def _train_model(self, request: TrialRequest, **options: Any) -> Model:
        options |= merge_settings(self.fixed_settings, request.hyperparameters)
        if request.budget_seconds:
            options["minutes"] = request.budget_seconds / 60
        return train(
            self.task,
            self.data_path,
            request.output_directory,
            references=self.references,
            overwrite=True,
            progress=self.show_progress,
            **options,
        )
