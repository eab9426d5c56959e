"""The verdict policy: thresholds, then a recipe's limits, the pass rule and the quality gate."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from waferlens.core.arrays import Floats
from waferlens.core.reasons import Reason, ReasonCode
from waferlens.core.result import Defect, Evidence, Verdict
from waferlens.inference.pass_rule import PassRule, Suspicion

type QualityCheck = Callable[[], Reason | None]


@dataclass(frozen=True)
class Findings:
    """The output of a task's postprocessor for one image: defects and scores, without a verdict."""

    label: str | None
    score: float | None  # None if the image could not be examined
    defects: list[Defect]  # by descending score; the task's thresholds have set `accepted` and `unsure`
    probabilities: dict[str, float] | None = None
    evidence: Evidence | None = None
    appearance: str | None = None
    review_reason: Reason | None = None  # forces the verdict `review`, as for an unknown class
    has_exact_extents: bool = False  # whether the boxes or outlines are accurate enough to compare with a size limit
    suspicion: Suspicion | None = None
    scene_features: Floats | None = None  # the network's mean features, for the quality gate
    # Whether there are calls that cover a small part of an image, and of which the quality gate has no examples.
    has_local_anomaly: bool = False
    # The predictor adds the policy of its model.
    pass_rule: PassRule | None = None
    quality_checks: tuple[QualityCheck, ...] = ()

    @classmethod
    def from_defects(cls, defects: list[Defect], best_score: float, evidence: Evidence | None = None) -> Findings:
        """Label the image by its highest-scoring defect, preferring confident defects to unsure ones.

        `best_score` is the maximum over all candidates, including rejected ones.
        """
        accepted = [defect for defect in defects if defect.accepted]
        if not accepted:
            return cls(None, round(1 - best_score, 5), defects, evidence=evidence, has_exact_extents=True)
        best = min(accepted, key=lambda defect: defect.unsure)
        return cls(best.label, best.score, defects, evidence=evidence, has_exact_extents=True)

    @property
    def accepted_defects(self) -> list[Defect]:
        return [defect for defect in self.defects if defect.accepted]


@dataclass(frozen=True)
class Prediction:
    findings: Findings
    verdict: Verdict
    reason: Reason | None = None

    def override(self, verdict: Verdict, reason: Reason) -> Prediction:
        return replace(self, verdict=verdict, reason=reason)


def decide_verdict(
    findings: Findings,
    alignment_failure: Reason | None = None,
    apply_limits: Callable[[Prediction], Prediction] | None = None,
) -> Prediction:
    prediction = _apply_thresholds(findings)
    if apply_limits and prediction.verdict == "defect":
        prediction = apply_limits(prediction)
    if prediction.verdict == "pass":
        prediction = _apply_pass_rule(prediction)
    return _apply_quality_gate(prediction, alignment_failure)


def _apply_thresholds(findings: Findings) -> Prediction:
    if findings.review_reason:
        return Prediction(findings, "review", findings.review_reason)
    accepted = findings.accepted_defects
    if not accepted:
        return Prediction(findings, "pass")
    if all(defect.unsure for defect in accepted):
        return Prediction(findings, "review", Reason(ReasonCode.UNSURE))
    return Prediction(findings, "defect")


def _apply_pass_rule(prediction: Prediction) -> Prediction:
    findings = prediction.findings
    if findings.pass_rule is None:
        return prediction
    # The suspicion of an image whose defects are within a recipe's limits is explained by those defects.
    suspicion = None if findings.accepted_defects else findings.suspicion
    reason = findings.pass_rule.check_suspicion(suspicion)
    return prediction.override("review", reason) if reason else prediction


def _apply_quality_gate(prediction: Prediction, alignment_failure: Reason | None) -> Prediction:
    """No output is reliable for an image that fails a check, so the reason of the check replaces any other."""
    if alignment_failure:
        return prediction.override("review", alignment_failure)
    for check in prediction.findings.quality_checks:
        if reason := check():
            return prediction.override("review", reason)
    return prediction
