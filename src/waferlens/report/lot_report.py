"""The lot report, as a standalone page or as the first section of an inspection report."""

import base64
import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from waferlens.core.arrays import Array, Ints
from waferlens.datasets.lot_classes import REVIEW_CLASS_NAME, get_lookup_key, is_unclassified_name
from waferlens.formats.files import SIMULATED_PREFIX
from waferlens.formats.klarf.lot import WaferLayout
from waferlens.imaging.drawing import get_class_color
from waferlens.lots.wafer_summary import DefectGroup, LotSummary, WaferSummary
from waferlens.report.pages import encode_data_url, write_html_page
from waferlens.report.thumbnails import collect_thumbnails

type _DefectImages = dict[int, tuple[str, str, str | None]]  # defect index -> (file name, caption, thumbnail URL)

_MAX_LISTED_GROUPS = 12
_UNCLASSIFIED_COLOR = "#9aa5b1"
_REVIEW_COLOR = "#1c2733"
_SCRIPT_FILES = ("wafer_map.js", "lot.js")


def write_lot_report(path: Path, lot_summary: LotSummary) -> None:
    write_html_page(path, "lot_report.html", lot_section=create_lot_section(lot_summary, []))


def create_lot_section(lot_summary: LotSummary, model_classes: Sequence[str]) -> dict[str, Any]:
    """Return the value of `lot_section` in `lot.html`."""
    wafers = lot_summary.wafers
    titles = _create_wafer_titles(wafers)
    titled_wafers = list(zip(titles, wafers, strict=True))
    class_counts = sum((wafer.class_counts for wafer in wafers), Counter[str]()).most_common()
    class_names = [name for name, _ in class_counts]
    class_colors = _assign_class_colors(class_names, model_classes)
    images_by_wafer = _collect_defect_images(lot_summary)
    unverified_reasons = dict.fromkeys(reason for wafer in wafers for reason in wafer.layout.unverified_reasons)
    map_data = {
        "classes": [{"name": name, "color": class_colors[name]} for name in class_names],
        "wafers": [
            _serialize_wafer(wafer, title, class_names, images_by_wafer[wafer.klarf_path, wafer.index])
            for title, wafer in titled_wafers
        ],
    }
    template_directory = files("waferlens.report") / "templates"
    script = "".join((template_directory / name).read_text(encoding="utf-8") for name in _SCRIPT_FILES)
    return {
        "titled_wafers": titled_wafers,
        "lot_ids": list(dict.fromkeys(wafer.lot for wafer in wafers if wafer.lot)),
        "class_counts": class_counts,
        "class_colors": class_colors,
        "density": _compute_overall_density(wafers),
        "clusters": _select_largest_groups(titles, [wafer.clusters for wafer in wafers]),
        "repeaters": _select_largest_groups(titles, [wafer.repeaters for wafer in wafers]),
        "notes": lot_summary.notes + [f"The wafer map is unverified, because {text}." for text in unverified_reasons],
        "is_simulated": all(PurePath(wafer.klarf_path).name.startswith(SIMULATED_PREFIX) for wafer in wafers),
        "map_data": map_data,
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }


def serialize_wafer_layout(layout: WaferLayout, radius: float, dies: Ints) -> dict[str, Any]:
    """Return the wafer outline and the die grid in the format of `WaferMap.show` in `wafer_map.js`."""
    return {
        "radius": radius,
        "mark": layout.mark_type,
        "side": layout.mark_side,
        "pitch": layout.pitch,
        "corner": layout.origin_die_corner.tolist(),
        "dies": encode_array_base64(dies, "<i4"),
    }


def encode_array_base64(values: Array, dtype: str) -> str:
    return base64.b64encode(values.astype(dtype).tobytes()).decode()


def _create_wafer_titles(wafers: list[WaferSummary]) -> list[str]:
    """Return "lot wafer step" for each wafer, omitting a lot or a step that all wafers share."""
    has_multiple_lots = len({wafer.lot for wafer in wafers}) > 1
    has_multiple_steps = len({wafer.step for wafer in wafers}) > 1
    titles = []
    for wafer in wafers:
        title = wafer.id or "?"
        if has_multiple_lots:
            title = f"{wafer.lot} {title}"
        if has_multiple_steps:
            title = f"{title} {wafer.step}"
        titles.append(title)
    return titles


def _assign_class_colors(class_names: list[str], model_classes: Sequence[str]) -> dict[str, str]:
    """Return a color per KLARF class. `model_classes` are ordered first, so that their colors match the galleries."""
    keys_by_name = {name: get_lookup_key(name) for name in class_names}
    model_keys = [get_lookup_key(name) for name in model_classes]
    classified_keys = [key for key in keys_by_name.values() if not is_unclassified_name(key)]
    palette_keys = [key for key in dict.fromkeys(model_keys + classified_keys) if key != "pass"]
    colors = {}
    for name, key in keys_by_name.items():
        if key == REVIEW_CLASS_NAME:
            colors[name] = _REVIEW_COLOR
        elif key in palette_keys:
            colors[name] = get_class_color(key, palette_keys)
        else:
            colors[name] = _UNCLASSIFIED_COLOR
    return colors


def _collect_defect_images(lot_summary: LotSummary) -> defaultdict[tuple[str, int], _DefectImages]:
    """Return the defect images of each wafer, keyed by (KLARF path, wafer index)."""
    thumbnails = collect_thumbnails(lot_summary)
    images_by_wafer = defaultdict[tuple[str, int], _DefectImages](dict)
    for site_key, page in lot_summary.pages.items():
        klarf_path, wafer_index, defect_index = site_key
        file_name = PurePath(page.path).name
        if page.index:
            file_name += f", page {page.index + 1}"
        caption = lot_summary.captions.get(site_key, "")
        thumbnail = thumbnails.get(site_key)
        thumbnail_url = encode_data_url(thumbnail, "jpeg") if thumbnail else None
        images_by_wafer[klarf_path, wafer_index][defect_index] = (file_name, caption, thumbnail_url)
    return images_by_wafer


def _serialize_wafer(wafer: WaferSummary, title: str, class_names: list[str], images: _DefectImages) -> dict[str, Any]:
    """Return a wafer in the format that `lot.js` reads, with class indices that refer to `class_names`."""
    index_by_name = {name: index for index, name in enumerate(class_names)}
    class_indices = np.array([index_by_name[name] for name in wafer.classes])[wafer.class_indices]
    return serialize_wafer_layout(wafer.layout, wafer.radius, wafer.dies) | {
        "title": title,
        "ids": encode_array_base64(wafer.defect_ids, "<f8"),
        "positions": encode_array_base64(wafer.positions, "<f4"),
        "sizes": encode_array_base64(wafer.sizes, "<f4"),
        "classIndices": encode_array_base64(class_indices, "<u4"),
        "flags": encode_array_base64(wafer.defect_flags, "u1"),
        "images": images,
    }


def _compute_overall_density(wafers: list[WaferSummary]) -> float | None:
    """Return defects per cm² over the wafers whose inspected area is known, or None if there are none."""
    areas = [wafer.area_cm2 for wafer in wafers if wafer.area_cm2]
    defect_count = sum(len(wafer.defect_ids) for wafer in wafers if wafer.area_cm2)
    return defect_count / sum(areas) if areas else None


def _select_largest_groups(
    titles: list[str], groups_by_wafer: list[list[DefectGroup]]
) -> list[tuple[str, DefectGroup]]:
    titled_groups = [
        (title, group)
        for title, groups in zip(titles, groups_by_wafer, strict=True)
        for group in groups[:_MAX_LISTED_GROUPS]
    ]
    return sorted(titled_groups, key=lambda titled_group: -titled_group[1].count)[:_MAX_LISTED_GROUPS]
