"""Measure the progress of a training run from 0 to 1, by step count or by elapsed time."""

import time

from waferlens.training.job import AnyTrainingJob
from waferlens.training.task import GATE_TIME_FRACTION, NOVELTY_TIME_FRACTION, TrainingTask

_ALL_PRECISIONS_COST_FACTOR = 2.5  # time to validate all precisions, relative to one full validation in PyTorch


class TrainingSchedule:
    def __init__(self, job: AnyTrainingJob, task: TrainingTask, initial_progress: float) -> None:
        self._job = job
        self._task = task
        self._total_steps = job.settings.epochs * task.steps_per_epoch if job.settings.epochs else None
        self._reserved_validation_seconds = 0.0
        # Time-based progress runs linearly from this point to 1 at the deadline.
        self._base_progress = initial_progress
        self._base_time = time.monotonic()

    @property
    def remaining_seconds(self) -> float:
        """Training time that remains after reserving time for the final validation and the export."""
        deadline = self._job.get_deadline(0.985 - NOVELTY_TIME_FRACTION - GATE_TIME_FRACTION)
        deadline -= self._task.export_seconds + self._reserved_validation_seconds
        return deadline - time.monotonic()

    def reserve_validation_time(self, validation_seconds: float) -> None:
        """Move the deadline according to the duration of the latest validation, without a jump in progress."""
        self._base_progress = self._compute_time_progress()
        self._base_time = time.monotonic()
        cost_factor = 1 + _ALL_PRECISIONS_COST_FACTOR * self._task.validation_cost_ratio
        self._reserved_validation_seconds = validation_seconds * cost_factor

    def get_progress(self, step: int) -> float:
        if self._total_steps:
            return step / self._total_steps
        max_steps = self._task.optimizer_config.max_steps
        step_progress = step / max_steps if max_steps else 0
        return max(self._compute_time_progress(), step_progress)

    def _compute_time_progress(self) -> float:
        elapsed_seconds = time.monotonic() - self._base_time
        remaining_seconds = self.remaining_seconds
        if remaining_seconds <= 0:
            return 1.0
        return self._base_progress + (1 - self._base_progress) * elapsed_seconds / (elapsed_seconds + remaining_seconds)
