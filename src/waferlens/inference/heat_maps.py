"""Conversion of an abnormality heat map to scored defects. The map is 0 at normal pixels and 1 at the threshold."""

from collections.abc import Callable
from dataclasses import replace

from waferlens.core.arrays import Floats
from waferlens.core.result import Defect, Evidence, Patch
from waferlens.imaging.regions import Region, downsample_by_max_pooling, find_regions
from waferlens.inference.verdict import Findings

_REGION_THRESHOLD = 0.7  # the minimum heat map value within a region
_WEAK_REGION_THRESHOLD = 0.4  # the same for weak regions, which are listed only if `min_score` is set
_MAX_DEFECTS = 5000


def convert_abnormality_to_score(abnormality: float) -> float:
    """Return a score below 1 that is 0.5 at the threshold."""
    return round(0.5 + 0.5 * (abnormality - 1) / (1 + abs(abnormality - 1)), 6)


def find_heat_map_defects(
    heat_map: Floats,
    image_size: tuple[int, int],
    label: str,
    create_patch: Callable[[Region, float], Patch],
    min_score: float | None,
    sure_threshold: float = 1,
) -> Findings:
    """Return the regions of `heat_map` as defects in an image of `image_size` (width, height).

    `create_patch` receives a region and the threshold at which it was found, and returns its outline in image pixels.
    """
    candidates = [(region, _REGION_THRESHOLD) for region in find_regions(heat_map, _REGION_THRESHOLD)]
    if min_score is not None:
        for region in find_regions(heat_map, _WEAK_REGION_THRESHOLD):
            if region.peak_value < _REGION_THRESHOLD:
                candidates.append((region, _WEAK_REGION_THRESHOLD))
    candidates.sort(key=lambda candidate: -candidate[0].peak_value)

    defects = []
    for region, threshold in candidates[:_MAX_DEFECTS]:
        score = convert_abnormality_to_score(region.peak_value)
        accepted = region.peak_value >= 1
        if accepted or (min_score is not None and score >= min_score):
            unsure = accepted and region.peak_value < sure_threshold
            patch = create_patch(region, threshold)
            peak_x = round(region.peak[0] * image_size[0] / heat_map.shape[1], 2)
            peak_y = round(region.peak[1] * image_size[1] / heat_map.shape[0], 2)
            defects.append(Defect(label, score, patch.box, accepted, unsure, (peak_x, peak_y), patch=patch))

    odds = (downsample_by_max_pooling(heat_map) ** 2) ** 2  # the fourth power keeps noise dark in the display
    evidence = Evidence(odds / (1 + odds), image_size)
    max_score = convert_abnormality_to_score(float(heat_map.max()))
    findings = Findings.from_defects(defects, max_score, evidence)
    return replace(findings, score=max_score, has_exact_extents=False)
