"""Aggregation of a stream of results into counts and a bounded number of examples."""

import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from waferlens.core.reasons import UNFAMILIAR_IMAGE_CODES, UNJUDGED_IMAGE_CODES
from waferlens.core.result import Defect, Result
from waferlens.formats.defect_table import ClassAssignment
from waferlens.lots.wafer_summary import SiteKey

_MAX_CROPS_PER_CLASS = 10
_MAX_OVERLAYS_PER_VERDICT = 8
_MAX_DEFECTS_PER_OVERLAY = 500
_MIN_UNFAMILIAR_IMAGES = 3  # fewer say nothing about the run as a whole
_MAX_LISTED_RESULTS = 200  # applies to failures and to disagreements


class TopK[Item]:
    """Keeps the `capacity` items of highest rank. On equal rank, the item that was added first is kept."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._added_count = 0
        self._heap: list[tuple[float, int, Item]] = []  # a min-heap of (rank, negated insertion number, item)

    def accepts_rank(self, rank: float) -> bool:
        return len(self._heap) < self._capacity or rank > self._heap[0][0]

    def add(self, rank: float, item: Item) -> None:
        self._added_count += 1
        entry = (rank, -self._added_count, item)
        if len(self._heap) < self._capacity:
            heapq.heappush(self._heap, entry)
        else:
            heapq.heappushpop(self._heap, entry)

    def get_sorted_items(self) -> list[Item]:
        return [item for _, _, item in sorted(self._heap, reverse=True)]


@dataclass
class RunSummary:
    """The counts and examples of a run. Memory use is bounded, except for one caption per KLARF defect."""

    verdicts: Counter[str] = field(default_factory=Counter)
    confident_counts: Counter[str] = field(default_factory=Counter)
    unsure_counts: Counter[str] = field(default_factory=Counter)
    review_reasons: Counter[str] = field(default_factory=Counter)
    unfamiliar_count: int = 0
    verdict_rates: dict[str, str] = field(default_factory=dict)  # the predictor's, from its validation
    elapsed_seconds: float = 0.0
    failures: list[Result] = field(default_factory=list, repr=False)
    crops: dict[tuple[str, bool], TopK[tuple[Result, Defect]]] = field(  # keyed by (label, unsure)
        default_factory=lambda: defaultdict(lambda: TopK(_MAX_CROPS_PER_CLASS)), repr=False
    )
    overlays: dict[str, TopK[Result]] = field(  # keyed by verdict
        default_factory=lambda: defaultdict(lambda: TopK(_MAX_OVERLAYS_PER_VERDICT)), repr=False
    )
    classified: list[Path] = field(default_factory=list)  # the output KLARF files
    lot_defects: Counter[str] = field(default_factory=Counter)  # keys: the verdicts, `given`, `disagree`, `no image`
    disagreements: list[tuple[Result, ClassAssignment]] = field(default_factory=list, repr=False)
    captions: dict[SiteKey, str] = field(default_factory=dict, repr=False)

    @property
    def images(self) -> int:
        return self.verdicts.total()

    @property
    def wrong_model_warning(self) -> str | None:
        inspected_count = self.images - self.verdicts["error"]
        if self.unfamiliar_count < _MIN_UNFAMILIAR_IMAGES or 2 * self.unfamiliar_count <= inspected_count:
            return None
        return (
            f"{self.unfamiliar_count:,} of {inspected_count:,} images are unlike the model's training images, and went "
            "to review. This is probably the wrong model, layer or magnification."
        )

    @property
    def lot_summary_text(self) -> str:
        counts = self.lot_defects
        text = (
            f"{counts['defect'] + counts['pass']:,} defects classified, {counts['review']:,} to review, "
            f"{counts['no image']:,} without an image."
        )
        if counts["given"]:
            text += (
                f" {counts['given']:,} already had a class in the input KLARF; "
                f"the model disagrees on {counts['disagree']:,} of them."
            )
        return text

    def add_lot(self, classified_path: Path, imageless_defect_count: int) -> None:
        self.classified.append(classified_path)
        self.lot_defects["no image"] += imageless_defect_count

    def add_defect(self, result: Result, assignment: ClassAssignment) -> None:
        """Record the class that was assigned to a KLARF defect."""
        assert result.site
        self.lot_defects[result.verdict] += 1
        if assignment.given_class:
            self.lot_defects["given"] += 1
        if assignment.disagrees:
            self.lot_defects["disagree"] += 1
            if len(self.disagreements) < _MAX_LISTED_RESULTS:
                self.disagreements.append((replace(result, defects=[], evidence=None), assignment))
        caption_parts = []
        if result.score is not None:
            caption_parts.append(f"Model: {result.label or result.verdict}, {result.score:.2f}")
        if result.reason:
            caption_parts.append(result.reason)
        self.captions[result.site.key] = "; ".join(caption_parts)

    def add_result(self, result: Result) -> None:
        self.verdicts[result.verdict] += 1
        if result.verdict == "error" and len(self.failures) < _MAX_LISTED_RESULTS:
            self.failures.append(result)
        if result.verdict == "review":
            reason_name = (result.reason_code or "other").replace("_", " ")
            self.review_reasons[reason_name] += 1
            self.unfamiliar_count += result.reason_code in UNFAMILIAR_IMAGE_CODES
        defects = result.accepted_defects
        # A classifier makes one call per image, regardless of the number of regions.
        counted_defects = defects[:1] if result.probabilities else defects
        for defect in counted_defects:
            class_counts = self.unsure_counts if defect.unsure else self.confident_counts
            class_counts[defect.label] += 1
            top_crops = self.crops[defect.label, defect.unsure]
            if top_crops.accepts_rank(defect.score):
                top_crops.add(defect.score, (replace(result, defects=[], evidence=None), defect))
        if result.verdict in ("defect", "review"):
            rank = _compute_overlay_rank(result, defects)
            top_overlays = self.overlays[result.verdict]
            if top_overlays.accepts_rank(rank):
                top_overlays.add(rank, replace(result, defects=defects[:_MAX_DEFECTS_PER_OVERLAY]))


def _compute_overlay_rank(result: Result, accepted_defects: list[Defect]) -> float:
    if result.verdict == "defect" and not result.probabilities:
        return len(accepted_defects)
    if accepted_defects:
        return accepted_defects[0].score
    # Without a call, an image that could not be judged has the highest review priority, and any other the lowest.
    return float(result.reason_code in UNJUDGED_IMAGE_CODES)
