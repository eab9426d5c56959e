"""The note on a run that ended too early."""

from waferlens.inference.card import TrainingRecord, ValidationRecord
from waferlens.training.convergence import describe_convergence, is_still_improving


def create_record(steps, scores, epochs=None, stopped_early=False):
    return TrainingRecord(
        settings={"minutes": None, "epochs": epochs},
        device="cpu",
        seconds=240,
        steps=steps,
        kept_step=steps,
        stopped_early=stopped_early,
        still_improving=is_still_improving(scores, 0.02),
        history=[ValidationRecord(step=0, epoch=0, seconds=0, loss=1, score=score) for score in scores],
    )


def test_flat_score_after_few_steps_suggests_the_minutes_for_enough_steps():
    assert describe_convergence(create_record(200, [0.3, 0.5, 0.5, 0.5]), 1000) == [
        "Training ended before it converged, after 200 steps; this network usually needs at least 1,000. "
        "Try --minutes 21."
    ]


def test_rising_score_is_quoted_and_doubles_the_epochs():
    (note,) = describe_convergence(create_record(5000, [0.3, 0.4, 0.5, 0.62], epochs=7), 1000)
    assert note.endswith("rose from 0.50 to 0.62 in the last quarter. Try --epochs 14.")


def test_converged_or_early_stopped_run_gets_no_note():
    assert describe_convergence(create_record(1000, [0.3, 0.5, 0.5, 0.51]), 1000) == []
    assert describe_convergence(create_record(200, [0.3, 0.5, 0.4, 0.4], stopped_early=True), 1000) == []
