"""The `metrics` section of a model card. Each task fills the keys that apply to it."""

from typing import TypedDict

from waferlens.metrics.verdicts import BoundedRate


class MaskScore(TypedDict):
    per_image: float | None
    pooled: float | None


ValidationMetrics = TypedDict(
    "ValidationMetrics",
    {
        "images": int,
        "score_by_precision": dict[str, float],
        # Verdicts
        "verdicts": dict[str, dict[str, int]],
        "escapes": BoundedRate,
        "overkill": BoundedRate,
        "to_review": BoundedRate,
        # Detection and classification
        "classes": dict[str, dict[str, int | float | None]],
        # Detection
        "defects": int,
        "mAP50": float | None,
        "mAP50-95": float | None,
        "missed": int,
        "false_calls": int,
        "misclassified": int,
        "missed_per_image": float,
        "false_calls_per_image": float,
        "capture_rate": float | None,
        # Classification
        "accuracy": float,
        "macro": dict[str, float | None],
        "weighted": dict[str, float | None],
        "confusion": list[list[int]],
        "automated": BoundedRate,
        "errors": BoundedRate,
        "decisions": dict[str, dict[str, int]],
        # Masks
        "IoU": MaskScore,
        "Dice": MaskScore,
        "defects_found": BoundedRate,
        "clean_flagged": BoundedRate,
        # Anomaly scores of the held-out good images
        "distances": list[float],
    },
    total=False,
)
