"""Escape, overkill and review rates. All packages use these definitions."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TypedDict, get_args

from waferlens.core.result import Verdict
from waferlens.metrics.classification import compute_rate_upper_bound


class BoundedRate(TypedDict):
    count: int
    of: int
    rate: float | None
    bounds: list[float]


def compute_bounded_rate(count: int, total: int) -> BoundedRate:
    """Return `count` / `total` with its lower and upper bound, each a one-sided 95% Clopper-Pearson bound."""
    lower_bound = 1 - compute_rate_upper_bound(total - count, total)
    upper_bound = compute_rate_upper_bound(count, total)
    return {
        "count": count,
        "of": total,
        "rate": count / total if total else None,
        "bounds": [float(lower_bound), float(upper_bound)],
    }


def compute_verdict_metrics(cases: Iterable[tuple[bool, Verdict]]) -> dict[str, Any]:
    """Each of `cases` is (is_defective, verdict) for one image.

    An escape is a defective image that passes. Overkill is a clean image that gets the verdict `defect` or
    `review`. An image with the verdict `error` is counted, but excluded from all rates.
    """
    counts = Counter(cases)
    defective = {verdict: counts[True, verdict] for verdict in get_args(Verdict)}
    clean = {verdict: counts[False, verdict] for verdict in get_args(Verdict)}
    defective_count = sum(defective.values()) - defective["error"]
    clean_count = sum(clean.values()) - clean["error"]
    return {
        "escapes": compute_bounded_rate(defective["pass"], defective_count),
        "overkill": compute_bounded_rate(clean_count - clean["pass"], clean_count),
        "to_review": compute_bounded_rate(defective["review"] + clean["review"], defective_count + clean_count),
        "verdicts": {"defective": defective, "clean": clean},
    }


def compute_defect_escapes(groups: Sequence[int | None], verdicts: Sequence[Verdict]) -> BoundedRate:
    """Count the distinct defects of which any image passes. `groups` has each image's defect, or None to skip it.

    Repeated shots of one defect are not independent samples, so a bound over images would be too low.
    """
    escaped_groups = {group for group, verdict in zip(groups, verdicts, strict=True) if verdict == "pass"}
    return compute_bounded_rate(len(escaped_groups - {None}), len(set(groups) - {None}))


def format_rate(rate: BoundedRate, noun: str = "", is_higher_better: bool = False) -> str:
    """State a rate with the one bound that limits how bad it can be. `noun` names what `rate` counts."""
    lower_bound, upper_bound = rate["bounds"]
    bound = f"at least {lower_bound:.1%}" if is_higher_better else f"at most {upper_bound:.1%}"
    total = f"{rate['of']:,} {noun}".rstrip()
    return f"{rate['count']:,} of {total}, {rate['rate']:.1%} ({bound} with 95% confidence)"
