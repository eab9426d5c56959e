import numpy as np
import pytest

from waferlens.core.reasons import ReasonCode
from waferlens.core.result import Defect
from waferlens.inference.features import FeatureRecorder
from waferlens.inference.pass_rule import HeldOutDefects, Suspicion, calibrate_pass_rule
from waferlens.inference.tiling import iterate_tiles
from waferlens.inference.verdict import Findings, decide_verdict

AREA = 10_000


def calibrate(defect_scores, clean_scores):
    suspicions = [Suspicion(score, (0, 0), AREA) for score in (*defect_scores, *clean_scores)]
    groups = [*range(len(defect_scores)), *[None] * len(clean_scores)]
    backgrounds = [Suspicion(0, (0, 0), AREA)] * len(defect_scores) + suspicions[len(defect_scores) :]
    held_out = HeldOutDefects(len(defect_scores), len(defect_scores))
    return calibrate_pass_rule(groups, suspicions, backgrounds, [group is None for group in groups], held_out, 0.05)


def predict(rule, score, area=AREA):
    return decide_verdict(Findings(None, 1, [], suspicion=Suspicion(score, (3, 4), area), pass_rule=rule))


def test_overlapping_clean_images_do_not_raise_the_threshold():
    rule = calibrate(np.linspace(0, 5, 19), np.linspace(-1, 4, 100))
    assert [predict(rule, score).verdict for score in (-0.01, 0)] == ["pass", "review"]
    assert str(predict(rule, 0).reason) == "possible defect: the image is most unusual near x = 3, y = 4"


def test_score_between_clean_images_and_known_defects_goes_to_review():
    rule = calibrate(np.linspace(10, 12, 19), np.linspace(0, 1, 40))
    assert [predict(rule, score).verdict for score in (1, 3)] == ["pass", "review"]
    assert predict(rule, 3, 100 * AREA).verdict == "pass"  # a larger clean image has a higher maximum
    assert predict(rule, 10, 10**9 * AREA).verdict == "review"


def test_backgrounds_of_defective_images_substitute_for_clean_images():
    assert calibrate(np.linspace(10, 12, 19), []).clean_limit.score == pytest.approx(0.5, abs=0.01)


def test_too_few_defects_prevent_every_pass():
    rule = calibrate(np.linspace(10, 12, 6), np.linspace(0, 1, 40))
    reason = predict(rule, -100).reason
    assert (reason.code, reason.parameters) == (ReasonCode.TOO_FEW_DEFECTS, {"count": 3})
    findings = Findings("spot", 0.9, [Defect("spot", 0.9, (0, 0, 1, 1))], pass_rule=rule)
    assert decide_verdict(findings).verdict == "defect"
    assert decide_verdict(findings, None, lambda prediction: prediction.override("pass", None)).verdict == "review"


@pytest.mark.parametrize("seed", range(5))
def test_most_unusual_point_is_found_in_any_tile(seed):
    rng = np.random.default_rng(seed)
    width, height = rng.integers(600, 2500, 2).tolist()
    column, row = rng.integers((width // 16, height // 16))
    novelty = np.ones((1, 200, 200), np.float32)
    novelty[0, row, column] = 28
    recorder = FeatureRecorder((width, height))
    for columns, rows in iterate_tiles(width, height, 64, 16):
        tile = novelty[:, rows.start // 16 :, columns.start // 16 :][:, : rows.length // 16, : columns.length // 16]
        recorder.add_tile([None, tile, np.zeros(2)], columns, rows)

    suspicion = recorder.compute_suspicion(0.5, (2 * width, 2 * height))

    assert suspicion.point == pytest.approx((32 * column + 16, 32 * row + 16))
    assert suspicion.score == pytest.approx(1.5 * np.log(10), abs=1e-3)
    assert recorder.compute_suspicion(0.5, None, 16.0 * np.array([[column, row, column + 1, row + 1]])).score == 0
