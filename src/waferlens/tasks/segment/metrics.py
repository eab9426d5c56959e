"""Calibration of a segmenter's thresholds on the validation images."""

from collections.abc import Sequence

import numpy as np

from waferlens.core.arrays import Array
from waferlens.imaging.regions import find_regions
from waferlens.inference.card import MaskThresholds
from waferlens.inference.pass_rule import Suspicion
from waferlens.metrics.thresholds import compute_capture_threshold, compute_false_call_threshold, find_best_f1_threshold
from waferlens.tasks.segment.postprocess import (
    ScoredRegion,
    SegmentationMaps,
    find_candidate_regions,
    quantize_probability,
)

_PIXEL_THRESHOLDS = (0.5, 0.35, 0.65, 0.2, 0.8, 0.1, 0.05, 0.02, 0.01)  # on a tie, the earlier one is chosen
_MIN_SCORE_THRESHOLD = 0.2
_DEFAULT_THRESHOLD = 0.5
_MIN_CLEAN_IMAGES = 20
# Of the detected defects. A few images mislabelled as clean must not raise the review threshold above them.
_MIN_CAPTURE_RATE = 0.7


def choose_thresholds(
    maps_and_masks: Sequence[tuple[SegmentationMaps, Array]],
    min_label_area: float,
    capture_rate: float,
    max_clean_review: float,
) -> MaskThresholds:
    """`maps_and_masks` has each image's predicted maps and its labelled foreground mask."""
    pixel_threshold = max(
        _PIXEL_THRESHOLDS, key=lambda probability: round(_compute_mean_iou(maps_and_masks, probability), 3)
    )
    captures = []
    false_positives_by_image = []
    for maps, label_mask in maps_and_masks:
        candidates = find_candidate_regions(maps, pixel_threshold)
        captures.extend(_find_captures(candidates, label_mask))
        false_positives_by_image.append(_find_false_positives(candidates, label_mask))
    detected_scores = np.array([score for score, _ in captures if score > 0], float)
    detected_areas = np.array([area for score, area in captures if score > 0], float)

    # `min_area` is well below any real defect, and just large enough to remove the small false positives.
    area_limit = min(min_label_area, detected_areas.min(initial=np.inf)) / 2
    false_areas = [region.area for false_positives in false_positives_by_image for region, _ in false_positives]
    min_area = 1 + max((area for area in false_areas if area < area_limit), default=0)
    false_scores_by_image = [
        [score for region, score in false_positives if region.area >= min_area]
        for false_positives in false_positives_by_image
    ]

    image_scores = np.array([max(false_scores, default=0) for false_scores in false_scores_by_image])
    clean_scores = image_scores[[not label_mask.any() for _, label_mask in maps_and_masks]]
    if len(clean_scores) < _MIN_CLEAN_IMAGES:
        clean_scores = image_scores  # the defect-free areas of all images substitute for clean images
    threshold_limit = float(np.quantile(detected_scores, 1 - _MIN_CAPTURE_RATE)) if len(detected_scores) else 0
    false_call_threshold = min(compute_false_call_threshold(clean_scores, max_clean_review), threshold_limit)
    capture_threshold = compute_capture_threshold(np.array([score for score, _ in captures]), capture_rate)

    scores = np.concatenate([detected_scores, *false_scores_by_image])
    is_true_positive = np.arange(len(scores)) < len(detected_scores)
    best_threshold = find_best_f1_threshold(scores, is_true_positive, len(captures), _MIN_SCORE_THRESHOLD)
    f1_threshold = best_threshold or _DEFAULT_THRESHOLD
    review_threshold = max(capture_threshold, false_call_threshold, _MIN_SCORE_THRESHOLD)
    review_threshold = min(review_threshold, max(f1_threshold, false_call_threshold))
    defect_threshold = max(f1_threshold, review_threshold)
    return MaskThresholds(
        pixel=pixel_threshold, min_area=min_area, defect=round(defect_threshold, 5), review=round(review_threshold, 5)
    )


def compute_background_suspicion(maps: SegmentationMaps, label_mask: Array, pixel_threshold: float) -> Suspicion:
    """Return the suspicion that the image would have without its labelled defects."""
    false_positives = _find_false_positives(find_candidate_regions(maps, pixel_threshold), label_mask)
    label_boxes = np.array([label.cells.box for label in find_regions(label_mask, 1)], float).reshape(-1, 4)
    best_score = max((score for _, score in false_positives), default=0)
    return maps.features.compute_suspicion(best_score, excluded_boxes=label_boxes)


def _compute_mean_iou(maps_and_masks: Sequence[tuple[SegmentationMaps, Array]], pixel_threshold: float) -> float:
    """Return the mean IoU over the images that have a labelled defect."""
    min_level = quantize_probability(pixel_threshold)
    ious = []
    for maps, label_mask in maps_and_masks:
        if label_mask.any():
            predicted_mask = maps.quantized_logits >= min_level
            ious.append(np.count_nonzero(predicted_mask & label_mask) / np.count_nonzero(predicted_mask | label_mask))
    return float(np.mean(ious)) if ious else 0


def _find_captures(candidates: list[ScoredRegion], label_mask: Array) -> list[tuple[float, int]]:
    """Return, for each labelled defect, the score and area of the best candidate that overlaps it, or (0, 0)."""
    ranks = np.full(label_mask.shape, len(candidates), np.int32)
    for rank, (region, _) in enumerate(candidates):
        ranks[region.cells.slices][region.cells.pixels] = rank
    captures_by_rank = [(score, region.area) for region, score in candidates] + [(0, 0)]
    best_ranks = [ranks[label.cells.slices][label.cells.pixels].min() for label in find_regions(label_mask, 1)]
    return [captures_by_rank[rank] for rank in best_ranks]


def _find_false_positives(candidates: list[ScoredRegion], label_mask: Array) -> list[ScoredRegion]:
    return [
        (region, score)
        for region, score in candidates
        if not label_mask[region.cells.slices][region.cells.pixels].any()
    ]
