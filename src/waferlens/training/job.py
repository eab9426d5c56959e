"""The arguments and time budget of one call of `train`, as a task receives them."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from waferlens.core.errors import UsageError
from waferlens.datasets.references import ReferenceFiles
from waferlens.inference.model_directory import IMAGE_DIGESTS_FILE, ModelDirectory
from waferlens.training.settings import TrainSettings


@dataclass(frozen=True)
class TrainingJob[TaskSettings: TrainSettings]:
    task_name: str
    data_path: Path
    output_directory: Path
    settings: TaskSettings
    parent_model: ModelDirectory | None  # the starting model that `from_model` names
    references: ReferenceFiles | None
    resume: bool
    start_time: float  # `time.monotonic()` at the start of the command
    show_progress: bool
    on_validation: Callable[[float, float], None] | None = None  # called with each validation's progress and score

    def get_deadline(self, budget_fraction: float) -> float:
        """Return the monotonic time at which `budget_fraction` of the budget is spent; infinity if it is in epochs."""
        return self.start_time + budget_fraction * (self.settings.budget_seconds or math.inf)

    def get_phase_deadline(self, budget_fraction: float) -> float:
        """Return the deadline of a phase that starts now and may take `budget_fraction` of the budget."""
        return time.monotonic() + self.get_deadline(budget_fraction) - self.start_time

    def read_parent_digests(self, split: Literal["training", "validation"]) -> set[str]:
        """Return the digests of the images in one split of `parent_model`."""
        if self.parent_model is None:
            return set()
        return set(json.loads(self.parent_model.read_file(IMAGE_DIGESTS_FILE))[split])

    def create_time_budget_error(self, phase: str) -> UsageError:
        elapsed_seconds = time.monotonic() - self.start_time
        return UsageError(
            f"The time budget of {self.settings.budget_seconds:.3g} seconds is too short: {phase} took "
            f"{elapsed_seconds:.0f} seconds, which leaves no time for training and export. "
            "Give more minutes, or a number of epochs."
        )


# For code that is shared between tasks; a task's own code names its settings type.
type AnyTrainingJob = TrainingJob[TrainSettings]
