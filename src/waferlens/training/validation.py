"""Apply the verdict policy and quality gate of inspection to validation images."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from waferlens.core.result import Verdict
from waferlens.inference.frames import Frame
from waferlens.inference.pass_rule import HeldOutDefects, PassRule, Suspicion, calibrate_pass_rule
from waferlens.inference.quality_gate import QualityGate
from waferlens.inference.verdict import Findings, Prediction, decide_verdict
from waferlens.metrics.verdicts import compute_defect_escapes, compute_verdict_metrics
from waferlens.training.data import DefectGroups, Example

_VERDICT_PRIORITY: tuple[Verdict, ...] = ("pass", "review", "defect")


@dataclass(frozen=True)
class ValidationView:
    """A validation image, or one part of a very large one."""

    example: Example
    frame: Frame
    is_defective: bool


@dataclass(frozen=True)
class ValidationVerdicts:
    views: Sequence[ValidationView]
    predictions: list[Prediction]

    def compute_metrics(self, defect_groups: DefectGroups) -> dict[str, Any]:
        verdicts = [prediction.verdict for prediction in self.predictions]
        is_defective = [view.is_defective for view in self.views]
        metrics = compute_verdict_metrics(zip(is_defective, verdicts, strict=True))
        if defect_groups.by_example:
            metrics["escapes"] = compute_defect_escapes(list_view_groups(self.views, defect_groups), verdicts)
        return metrics

    def get_verdicts_by_digest(self) -> dict[str, Verdict]:
        """An image with several views gets the most severe of their verdicts."""
        verdicts: dict[str, Verdict] = {}
        for view, prediction in zip(self.views, self.predictions, strict=True):
            digest = view.example.fingerprint.digest
            verdicts[digest] = max(verdicts.get(digest, "pass"), prediction.verdict, key=_VERDICT_PRIORITY.index)
        return verdicts


def list_view_groups(views: Sequence[ValidationView], defect_groups: DefectGroups) -> list[int | None]:
    """Return an id for the held-out defect of each view, or None. The parts of a large image show different defects."""
    part_counts: Counter[Example] = Counter()
    ids: dict[tuple[int, int], int] = {}
    view_groups: list[int | None] = []
    for view in views:
        if view.is_defective and view.example in defect_groups.by_example:
            part_counts[view.example] += 1
            key = (defect_groups.by_example[view.example], part_counts[view.example])
            view_groups.append(ids.setdefault(key, len(ids)))
        else:
            view_groups.append(None)
    return view_groups


def calibrate_views(
    views: Sequence[ValidationView],
    findings: Sequence[Findings],
    background_suspicions: Sequence[Suspicion],
    defect_groups: DefectGroups,
    escape_rate: float,
) -> PassRule:
    """`background_suspicions` are those of each view without its labelled defects, or empty."""
    groups = list_view_groups(views, defect_groups)
    held_out = HeldOutDefects(len(set(groups) - {None}), defect_groups.labelled_count, defect_groups.max_share)
    suspicions = [view_findings.suspicion for view_findings in findings]
    is_clean = [not view.is_defective for view in views]
    return calibrate_pass_rule(groups, suspicions, background_suspicions, is_clean, held_out, escape_rate)


def predict_views(
    views: Sequence[ValidationView], findings: Sequence[Findings], pass_rule: PassRule | None, gate: QualityGate
) -> ValidationVerdicts:
    predictions = []
    for view, view_findings in zip(views, findings, strict=True):
        quality_check = gate.create_check(view.frame, view.example.pixel_size_nm, view_findings)
        view_findings = replace(view_findings, pass_rule=pass_rule, quality_checks=(quality_check,))
        predictions.append(decide_verdict(view_findings, view.example.alignment_failure))
    return ValidationVerdicts(views, predictions)


def list_comparable_verdicts(findings: Iterable[Findings]) -> list[Verdict]:
    """Return the verdicts by the task's thresholds alone, by which two precisions are compared."""
    return [decide_verdict(view_findings).verdict for view_findings in findings]
