"""Decide whether a run ended before it converged, and suggest a larger budget."""

import math

from waferlens.core.text import format_count
from waferlens.inference.card import TrainingRecord
from waferlens.training.settings import DEFAULT_MINUTES

_MIN_BUDGET_FACTOR = 2


def is_still_improving(scores: list[float], score_noise: float) -> bool:
    """Compare the last score with the best of the first three quarters. Too few or all-zero scores count as True."""
    earlier_scores = _get_earlier_scores(scores)
    if not earlier_scores or not any(scores):
        return True
    return scores[-1] > max(earlier_scores) + score_noise


def describe_convergence(record: TrainingRecord, min_steps: int) -> list[str]:
    """Return a note if the run was too short.

    The step count is a criterion of its own, because the decay of the learning rate flattens the score of any run.
    """
    has_few_steps = record.steps < min_steps and not record.stopped_early
    if not has_few_steps and not record.still_improving:
        return []
    finding = f"Training ended before it converged, after {format_count(record.steps, 'step')}"
    if has_few_steps:
        finding += f"; this network usually needs at least {min_steps:,}"
    scores = [validation.score for validation in record.history]
    earlier_scores = _get_earlier_scores(scores)
    if record.still_improving and earlier_scores and any(scores):
        finding += f". The validation score rose from {max(earlier_scores):.2f} to {scores[-1]:.2f} in the last quarter"
    factor = max(_MIN_BUDGET_FACTOR, min_steps / max(1, record.steps))
    if epochs := record.settings["epochs"]:
        return [f"{finding}. Try --epochs {math.ceil(epochs * factor)}."]
    # Only the time in the loop grows with the steps; reading and export do not.
    minutes = record.settings["minutes"] or DEFAULT_MINUTES
    return [f"{finding}. Try --minutes {math.ceil(minutes + (factor - 1) * record.seconds / 60)}."]


def _get_earlier_scores(scores: list[float]) -> list[float]:
    return scores[: len(scores) * 3 // 4]
