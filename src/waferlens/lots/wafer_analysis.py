"""Compute the density, clusters, repeaters and adders of each wafer, and control limits across wafers."""

import math
from collections import defaultdict

import numpy as np

from waferlens.core.arrays import Floats, Ints
from waferlens.core.settings import AnalysisSettings, parse_length_nm
from waferlens.datasets.dies import find_defective_dies, get_wafer_radius, list_all_dies
from waferlens.datasets.lot_classes import read_assigned_classes
from waferlens.formats.klarf.lot import Wafer
from waferlens.lots.spatial import (
    compute_link_distance,
    compute_match_distance,
    count_dies_per_group,
    find_unmatched_points,
    group_nearby_points,
)
from waferlens.lots.wafer_summary import ADDER_FLAG, CLUSTERED_FLAG, REPEATER_FLAG, DefectGroup, WaferSummary

# At a high defect density these distances are reduced, so that random defects rarely produce a finding.
_MAX_CLUSTER_DISTANCE_UM = 5000
_MAX_REPEATER_DISTANCE_UM = 20
_MAX_ADDER_DISTANCE_UM = 100
_UM2_PER_CM2 = 1e8
_MIN_WAFERS_PER_STEP = 3  # for an excursion limit
_EXCURSION_SIGMAS = 3.5
_SIGMAS_PER_MAD = 1.4826  # converts a median absolute deviation to a standard deviation


def analyze_wafer(
    wafer: Wafer, wafer_index: int, previous_inspections: list[Wafer] | None, settings: AnalysisSettings
) -> WaferSummary:
    """Summarize `wafer`. `previous_inspections` are of the same wafer at earlier layers, and determine the adders."""
    wafer_classes = read_assigned_classes(wafer, settings, require_column=False)
    class_numbers, class_indices = np.unique(wafer_classes.numbers, return_inverse=True)
    dies = list_all_dies(wafer)
    radius = get_wafer_radius(wafer)
    wafer_area = math.pi * radius**2
    inspected_area = _compute_inspected_area(wafer, len(dies), wafer_area)
    summary = WaferSummary(
        klarf_path=wafer.tokens.path,
        index=wafer_index,
        lot=wafer.lot,
        id=wafer.id,
        step=wafer.step,
        layout=wafer.layout,
        radius=radius,
        dies=dies,
        defect_ids=wafer.defect_ids,
        positions=wafer.positions,
        sizes=wafer.parse_column("DSIZE") * wafer.um_per_unit,
        classes=[wafer_classes.get_name(number) for number in class_numbers],
        class_indices=class_indices,
        defect_flags=np.zeros(len(wafer), np.uint8),
        area_cm2=inspected_area and inspected_area / _UM2_PER_CM2,
        defective_die_count=len(find_defective_dies(wafer)),
    )
    area = inspected_area or wafer_area
    pitch = wafer.layout.pitch
    rows = np.flatnonzero(~np.isnan(wafer.positions).any(axis=1))  # the defects that have a position
    if len(rows):
        _mark_clusters(summary, rows, area, settings)
        if pitch:
            _mark_repeaters(summary, wafer, rows, pitch[0] * pitch[1], settings)
    if previous_inspections and len(rows) == len(wafer):
        _mark_adders(summary, previous_inspections, area, settings)
    return summary


def set_excursion_limits(wafer_summaries: list[WaferSummary]) -> None:
    """Set each `density_limit` from the wafers of the same step. Medians keep an excursion from raising the limit."""
    summaries_by_step = defaultdict(list)
    for summary in wafer_summaries:
        if summary.area_cm2:
            summaries_by_step[summary.step].append(summary)
    for step_summaries in summaries_by_step.values():
        if len(step_summaries) < _MIN_WAFERS_PER_STEP:
            continue
        densities = np.array([summary.density for summary in step_summaries])
        median_density = float(np.median(densities))
        median_deviation = float(np.median(np.abs(densities - median_density)))
        step_sigma = max(_SIGMAS_PER_MAD * median_deviation, 0.1 * median_density)
        for summary in step_summaries:
            area = summary.area_cm2 or 1
            poisson_sigma = math.sqrt(median_density * area + 1) / area  # the random variation of a defect count
            summary.density_limit = median_density + _EXCURSION_SIGMAS * max(step_sigma, poisson_sigma)


def _compute_inspected_area(wafer: Wafer, die_count: int, wafer_area: float) -> float | None:
    """Return the area in square micrometres: as the file states it, else that of the dies, else that of the wafer."""
    if wafer.inspected_area:
        return wafer.inspected_area
    pitch = wafer.layout.pitch
    if pitch and die_count:
        return min(die_count * pitch[0] * pitch[1], wafer_area)
    return wafer.layout.diameter and wafer_area


def _mark_clusters(summary: WaferSummary, rows: Ints, area: float, settings: AnalysisSettings) -> None:
    min_count = settings.cluster_defects
    points = summary.positions[rows]
    link_distance = _parse_length_um(settings.cluster_distance)
    if not link_distance:
        link_distance = compute_link_distance(len(points), area, min_count, _MAX_CLUSTER_DISTANCE_UM)
    group_ids = group_nearby_points(points, link_distance)
    defect_counts = np.bincount(group_ids)
    summary.defect_flags[rows[defect_counts[group_ids] >= min_count]] |= CLUSTERED_FLAG
    summary.clusters = _summarize_groups(summary, rows, points, group_ids, defect_counts, min_count)


def _mark_repeaters(
    summary: WaferSummary, wafer: Wafer, rows: Ints, die_area: float, settings: AnalysisSettings
) -> None:
    min_count = settings.repeater_dies
    points = wafer.in_die_positions[rows]
    link_distance = _parse_length_um(settings.repeater_distance)
    if not link_distance:
        link_distance = compute_link_distance(len(points), die_area, min_count, _MAX_REPEATER_DISTANCE_UM)
    group_ids = group_nearby_points(points, link_distance)
    die_counts = count_dies_per_group(group_ids, wafer.die_indices[rows].astype(np.int64))
    summary.defect_flags[rows[die_counts[group_ids] >= min_count]] |= REPEATER_FLAG
    summary.repeaters = _summarize_groups(summary, rows, points, group_ids, die_counts, min_count)


def _mark_adders(
    summary: WaferSummary, previous_inspections: list[Wafer], area: float, settings: AnalysisSettings
) -> None:
    previous_positions = np.concatenate([inspection.positions for inspection in previous_inspections])
    if np.isnan(previous_positions).any():
        return
    match_distance = _parse_length_um(settings.adder_distance)
    if not match_distance:
        match_distance = compute_match_distance(len(previous_positions), area, _MAX_ADDER_DISTANCE_UM)
    is_adder = find_unmatched_points(summary.positions, previous_positions, match_distance)
    summary.defect_flags[is_adder] |= ADDER_FLAG
    summary.adder_count = int(np.count_nonzero(is_adder))


def _summarize_groups(
    summary: WaferSummary, rows: Ints, points: Floats, group_ids: Ints, group_sizes: Ints, min_size: int
) -> list[DefectGroup]:
    """Return the groups of at least `min_size`, largest first. `rows`, `points` and `group_ids` are parallel."""
    indices = np.flatnonzero(group_sizes[group_ids] >= min_size)
    if not len(indices):
        return []
    indices = indices[np.argsort(group_ids[indices], kind="stable")]
    boundaries = np.flatnonzero(np.diff(group_ids[indices])) + 1
    groups = []
    for member_indices in np.split(indices, boundaries):
        size = int(group_sizes[group_ids[member_indices[0]]])
        member_points = points[member_indices]
        x, y = member_points.mean(axis=0).tolist()
        extent = float(np.hypot(*np.ptp(member_points, axis=0)))
        majority_class = np.bincount(summary.class_indices[rows[member_indices]]).argmax()
        groups.append(DefectGroup(size, x, y, extent, summary.classes[majority_class]))
    return sorted(groups, key=lambda group: -group.count)


def _parse_length_um(length: str | None) -> float | None:
    return parse_length_nm(length) / 1000 if length else None
