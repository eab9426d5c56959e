"""The evidence that an image without a call must show to get the verdict `pass`."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from waferlens.core.reasons import Reason, ReasonCode
from waferlens.core.settings import Record
from waferlens.metrics.thresholds import compute_pass_threshold, count_conformal_samples

_CLEAN_OUTLIER_RATE = 0.025
_CLEAN_MARGIN = 0.5
_MIN_CLEAN_SAMPLES = 8
_MIN_BACKGROUND_SHARE = 0.5  # of a defective image that substitutes for a clean one


class Suspicion(NamedTuple):
    """An image's evidence for any defect, as a score that has no upper or lower limit."""

    score: float
    point: tuple[float, float]  # the most unusual position, in pixels of the original file
    area: int  # in working pixels


class HeldOutDefects(NamedTuple):
    """The number of distinct defects that calibration has, and how further labels would add to it."""

    distinct_count: int
    labelled_count: int  # of the defects from which the held-out ones are drawn
    max_share: float = 1  # of `labelled_count` that can be held out

    def count_missing_labels(self, escape_rate: float) -> int:
        min_count = count_min_defects(escape_rate)
        if self.distinct_count >= min_count:
            return 0
        missing_count = math.ceil(min_count / self.max_share) - self.labelled_count
        # Rare classes and large groups of similar images can keep a split below `max_share`.
        return missing_count if missing_count > 0 else math.ceil((min_count - self.distinct_count) / self.max_share)


class CleanLimit(Record):
    """The suspicion that nearly all held-out clean images stay below."""

    score: float
    area: int  # their median, in working pixels


class PassRule(Record):
    """The section `pass_rule` of a model card. Field names are stored."""

    escape_rate: float
    held_out_defects: int  # distinct ones
    missing_defects: int  # to label in addition; no image passes unless this is 0
    threshold: float | None = None  # the lowest suspicion that does not pass; a classifier has `thresholds.passing`
    clean_limit: CleanLimit | None = None

    @property
    def is_conformal(self) -> bool:
        """False if the threshold is extrapolated below the lowest score of the held-out defects."""
        return self.held_out_defects >= count_conformal_samples(self.escape_rate)

    def check_suspicion(self, suspicion: Suspicion | None) -> Reason | None:
        """Return the reason why an image must not pass, or None."""
        if self.missing_defects:
            return Reason(ReasonCode.TOO_FEW_DEFECTS, count=self.missing_defects)
        if suspicion is None or self.threshold is None:
            return None
        threshold = self.threshold
        if self.clean_limit:
            # Suspicion is a maximum over positions, which grows with the logarithm of their number.
            area_allowance = math.log(max(1, suspicion.area / self.clean_limit.area))
            threshold = min(threshold, self.clean_limit.score + area_allowance)
        if suspicion.score < threshold:
            return None
        x, y = suspicion.point
        return Reason(ReasonCode.POSSIBLE_DEFECT, x=x, y=y)


def count_min_defects(escape_rate: float) -> int:
    """Return the fewest distinct held-out defects that allow `pass`: their conformal bound is twice `escape_rate`."""
    return max(1, count_conformal_samples(2 * escape_rate))


def calibrate_pass_rule(
    groups: Sequence[int | None],
    suspicions: Sequence[Suspicion | None],
    background_suspicions: Sequence[Suspicion],
    is_clean: Sequence[bool],
    held_out: HeldOutDefects,
    escape_rate: float,
) -> PassRule:
    """Each sequence has a value for each held-out image. `groups` has the id of its defect, or None.

    `background_suspicions` are those of the images without their labelled defects; if it is empty, the rule gets no
    clean limit. That limit closes the gap below the labelled kinds of defect, in which an unseen kind would pass.
    """
    cases = zip(groups, suspicions, strict=True)
    scores = np.array([(group, suspicion.score) for group, suspicion in cases if group is not None and suspicion])
    threshold = compute_pass_threshold(scores[:, 1], scores[:, 0].astype(int), escape_rate) if len(scores) else None
    clean = list(compress(background_suspicions, is_clean))
    if len(clean) < _MIN_CLEAN_SAMPLES:
        pairs = zip(background_suspicions, suspicions, strict=False)
        clean = [
            background for background, whole in pairs if whole and background.area >= _MIN_BACKGROUND_SHARE * whole.area
        ]
    clean_limit = None
    if len(clean) >= _MIN_CLEAN_SAMPLES:
        clean_scores = np.array([suspicion.score for suspicion in clean])
        # The same bound as for the defects, at the upper end of the scores.
        score = _CLEAN_MARGIN - compute_pass_threshold(-clean_scores, np.arange(len(clean)), _CLEAN_OUTLIER_RATE)
        clean_limit = CleanLimit(score=round(score, 4), area=int(np.median([suspicion.area for suspicion in clean])))
    return PassRule(
        escape_rate=escape_rate,
        held_out_defects=held_out.distinct_count,
        missing_defects=held_out.count_missing_labels(escape_rate),
        threshold=threshold,
        clean_limit=clean_limit,
    )


def describe_pass_rule(rule: PassRule) -> list[str]:
    """Return a note for the user unless the rule's threshold is a conformal bound."""
    if rule.is_conformal:
        return []
    rate = f"escape_rate = {rule.escape_rate:g}"
    if rule.missing_defects:
        return [
            f"No image can pass yet, so images without a defect go to review: {rate} needs at least "
            f"{count_min_defects(rule.escape_rate)} distinct held-out defects, and there are {rule.held_out_defects}. "
            f"Label {rule.missing_defects} more, each in a different image, or set a higher escape_rate."
        ]
    return [
        f"The pass threshold is extrapolated: a conformal bound for {rate} needs "
        f"{count_conformal_samples(rule.escape_rate)} distinct held-out defects, and there are {rule.held_out_defects}."
    ]
