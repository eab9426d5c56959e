"""IoU, Dice and defect recall of predicted masks. Every class counts as foreground."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from waferlens.core.arrays import Array
from waferlens.metrics.verdicts import compute_bounded_rate

# A labelled defect is detected if this fraction of its pixels is predicted, which is enough to guide a reviewer to it.
_MIN_DETECTED_FRACTION = 0.1


@dataclass(frozen=True, slots=True)
class MaskOverlap:
    """Pixel and defect counts from comparing the predicted mask of one image with its label mask."""

    labelled_pixels: int
    predicted_pixels: int
    intersection_pixels: int
    defect_count: int
    detected_count: int

    @classmethod
    def from_masks(cls, predicted_mask: Array, label_mask: Array) -> MaskOverlap:
        is_predicted = predicted_mask > 0
        is_labelled = label_mask > 0
        _, component_map = cv2.connectedComponents(is_labelled.view(np.uint8))
        component_ids = component_map[is_labelled].astype(np.intp)
        # Component 0 is the background.
        areas = np.bincount(component_ids)[1:]
        intersections = np.bincount(component_ids, weights=is_predicted[is_labelled])[1:]
        return cls(
            labelled_pixels=int(areas.sum()),
            predicted_pixels=int(np.count_nonzero(is_predicted)),
            intersection_pixels=int(intersections.sum()),
            defect_count=len(areas),
            detected_count=int((intersections >= _MIN_DETECTED_FRACTION * areas).sum()),
        )

    @property
    def iou(self) -> float:
        union_pixels = self.labelled_pixels + self.predicted_pixels - self.intersection_pixels
        return self.intersection_pixels / max(1, union_pixels)

    @property
    def dice(self) -> float:
        return 2 * self.intersection_pixels / max(1, self.labelled_pixels + self.predicted_pixels)


def compute_overlap_metrics(overlaps: Sequence[MaskOverlap]) -> dict[str, Any]:
    """`pooled` is computed from the pixels of all images; `per_image` is the mean over the defective images."""
    defective_overlaps = [overlap for overlap in overlaps if overlap.labelled_pixels]
    total = MaskOverlap(
        labelled_pixels=sum(overlap.labelled_pixels for overlap in overlaps),
        predicted_pixels=sum(overlap.predicted_pixels for overlap in overlaps),
        intersection_pixels=sum(overlap.intersection_pixels for overlap in overlaps),
        defect_count=sum(overlap.defect_count for overlap in overlaps),
        detected_count=sum(overlap.detected_count for overlap in overlaps),
    )

    def summarize_metric(get_metric: Callable[[MaskOverlap], float]) -> dict[str, float | None]:
        values = [get_metric(overlap) for overlap in defective_overlaps]
        return {
            "pooled": get_metric(total) if total.labelled_pixels or total.predicted_pixels else None,
            "per_image": float(np.mean(values)) if values else None,
        }

    return {
        "IoU": summarize_metric(lambda overlap: overlap.iou),
        "Dice": summarize_metric(lambda overlap: overlap.dice),
        "defects_found": compute_bounded_rate(total.detected_count, total.defect_count),
    }
