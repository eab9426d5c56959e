"""The training loop that all tasks share: stages, validation, early stopping and checkpoints."""

import io
import math
import time
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from waferlens.core.errors import UsageError
from waferlens.core.progress import show_progress
from waferlens.formats.storage import write_atomically
from waferlens.inference.card import TrainingRecord, ValidationRecord
from waferlens.inference.model_directory import CHECKPOINT_FILE
from waferlens.training.convergence import is_still_improving
from waferlens.training.dataloader import generate_batches
from waferlens.training.hardware import Hardware
from waferlens.training.job import AnyTrainingJob
from waferlens.training.optimizer import TrainingStage
from waferlens.training.schedule import TrainingSchedule
from waferlens.training.state import TrainState
from waferlens.training.task import TrainingTask
from waferlens.training.thread_tuner import adapt_thread_count

_MIN_STEPS_BETWEEN_VALIDATIONS = 20
_MAX_VALIDATION_TIME_SHARE = 0.125  # the cost of postprocessing depends on the outputs, so it cannot be planned
_CHECKPOINT_INTERVAL_SECONDS = 60


@dataclass
class _LoopState:
    """The loop's counters and history. The field names are keys in the checkpoint file."""

    signature: dict[str, Any]  # values that must be unchanged to resume
    step: int = 0
    progress: float = 0.0
    seconds: float = 0.0
    validated_at: float = 0.0  # progress at the last validation
    stage: int = 0
    checkups_before_stage: int = 0  # number of validations in earlier stages
    losses: list[float] = field(default_factory=list)  # since the last validation
    history: list[dict[str, Any]] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    kept_step: int = 0
    kept_weights: dict[str, torch.Tensor] = field(default_factory=dict)

    @property
    def stage_scores(self) -> list[float]:
        return self.scores[self.checkups_before_stage :]

    def is_validation_due(self, task: TrainingTask, stage: TrainingStage, earliest_time: float) -> bool:
        if self.progress >= stage.end_progress:
            return True
        if time.monotonic() < earliest_time:
            return False
        # The first validation comes early, because its duration predicts the time that the export needs.
        is_first = not self.history
        if not is_first and len(self.losses) < _MIN_STEPS_BETWEEN_VALIDATIONS:
            return False
        if validation_count := task.optimizer_config.validation_count:
            return int(self.progress * validation_count) > int(self.validated_at * validation_count)
        return len(self.losses) >= task.steps_per_epoch or (is_first and self.progress > 0.1)

    def should_continue_stage(self, stage: TrainingStage) -> bool:
        return self.progress < stage.end_progress and not stage.should_stop_early(self.progress, self.stage_scores)


def run_training_loop(
    task: TrainingTask, job: AnyTrainingJob, hardware: Hardware, resume_signature: dict[str, Any]
) -> tuple[nn.Module, TrainingRecord]:
    """Train within the job's budget, and return the best network, on the CPU.

    A checkpoint is resumed only if the settings and `resume_signature` are unchanged.
    """
    train_state = TrainState(task, hardware, job.settings.learning_rate)
    signature = job.settings.model_dump(exclude={"device"}) | resume_signature
    checkpoint_path = job.output_directory / CHECKPOINT_FILE
    if job.resume and checkpoint_path.exists():
        loop = _load_checkpoint(checkpoint_path, train_state, signature)
    else:
        loop = _LoopState(signature)
    schedule = TrainingSchedule(job, task, loop.progress)
    if schedule.remaining_seconds <= 0:
        raise job.create_time_budget_error("starting up and reading the data")

    start_time = time.monotonic() - loop.seconds  # includes the training time before a resume
    checkpoint_time = time.monotonic()
    next_validation_time = -math.inf
    progress_detail = ""
    batches = generate_batches(
        task, job.settings.seed, loop.step, schedule.get_progress, prefetch=hardware.device.type == "cuda"
    )
    with (
        show_progress("Training", 1, job.show_progress) as update_progress,
        closing(batches),
        adapt_thread_count(hardware, job.settings) as record_step,
    ):
        for stage in task.optimizer_config.stages[loop.stage :]:
            train_state.freeze_modules(stage.frozen_modules)
            while loop.should_continue_stage(stage):
                torch.manual_seed(job.settings.seed + loop.step)  # makes dropout repeatable in a resumed run
                learning_rate_factor = stage.compute_learning_rate_factor(loop.step, loop.progress, loop.stage_scores)
                step_start_time = time.perf_counter()
                loss = float(train_state.run_training_step(next(batches), loop.step, learning_rate_factor))
                record_step(time.perf_counter() - step_start_time)
                if not math.isfinite(loss):
                    raise UsageError(
                        f"Training diverged: the loss is {loss} at step {loop.step}. "
                        f"Set learning_rate lower than {job.settings.learning_rate:g}."
                    )
                loop.losses.append(loss)
                loop.step += 1
                loop.progress = schedule.get_progress(loop.step)
                loop.seconds = time.monotonic() - start_time

                is_validation_due = loop.is_validation_due(task, stage, next_validation_time)
                if is_validation_due:
                    validation_start_time = time.monotonic()
                    _run_validation(loop, task, train_state, hardware)
                    validation_seconds = time.monotonic() - validation_start_time
                    schedule.reserve_validation_time(validation_seconds)
                    if job.settings.budget_seconds and task.optimizer_config.validation_count:
                        next_validation_time = validation_start_time + validation_seconds / _MAX_VALIDATION_TIME_SHARE
                    progress_detail = f"validation score {loop.scores[-1]:.3f}"
                    if job.on_validation:
                        job.on_validation(loop.progress, loop.scores[-1])
                if is_validation_due or time.monotonic() - checkpoint_time > _CHECKPOINT_INTERVAL_SECONDS:
                    _save_checkpoint(checkpoint_path, loop, train_state)
                    checkpoint_time = time.monotonic()
                update_progress(loop.progress, progress_detail)
            train_state.load_weights(loop.kept_weights)
            loop.stage += 1
            loop.checkups_before_stage = len(loop.history)

    record = TrainingRecord(
        settings=job.settings.model_dump(),
        device=str(hardware),
        seconds=round(loop.seconds, 1),
        steps=loop.step,
        kept_step=loop.kept_step,
        stopped_early=loop.progress < 1,
        still_improving=is_still_improving(loop.scores, task.score_noise),
        history=[ValidationRecord(**values) for values in loop.history],
    )
    return train_state.ema_network.cpu(), record


def _run_validation(loop: _LoopState, task: TrainingTask, train_state: TrainState, hardware: Hardware) -> None:
    score, metrics = task.compute_score(hardware.wrap_module(train_state.ema_network))
    record = ValidationRecord(
        step=loop.step,
        epoch=round(loop.step / task.steps_per_epoch, 2),
        seconds=round(loop.seconds, 1),
        loss=round(float(np.mean(loop.losses)), 4),
        score=round(score, 4),
        figures={name: round(value, 4) for name, value in metrics.items()},
    )
    loop.history.append(record.model_dump())
    loop.scores.append(record.score)
    loop.losses = []
    loop.validated_at = loop.progress
    # Among scores within noise of the best, keep the latest weights: they were trained on more crops.
    if record.score >= max(loop.scores) - task.score_noise:
        loop.kept_step = loop.step
        loop.kept_weights = {name: tensor.clone() for name, tensor in train_state.ema_network.state_dict().items()}


def _load_checkpoint(path: Path, train_state: TrainState, signature: dict[str, Any]) -> _LoopState:
    """Restore `train_state` in place, and return the loop's state."""
    try:
        checkpoint = torch.load(path, "cpu", weights_only=True)
        loop = _LoopState(**checkpoint["run"])
    except Exception as error:
        raise UsageError(f"The checkpoint {path} cannot be read. Start again with --overwrite.") from error
    if changed_names := [name for name, value in signature.items() if loop.signature.get(name) != value]:
        raise UsageError(
            f"Cannot resume: the interrupted run used other {', '.join(changed_names)} values. "
            "Repeat the original command, or start again with --overwrite."
        )
    train_state.load_state_dict(checkpoint["learner"])
    return loop


def _save_checkpoint(path: Path, loop: _LoopState, train_state: TrainState) -> None:
    buffer = io.BytesIO()
    torch.save({"run": vars(loop), "learner": train_state.state_dict()}, buffer)
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, buffer.getvalue())
