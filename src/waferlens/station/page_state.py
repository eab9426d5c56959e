"""Building the JSON responses that the review page displays."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from waferlens.core.errors import InputError
from waferlens.datasets.dies import get_wafer_radius, list_all_dies
from waferlens.formats.files import get_file_stamp
from waferlens.formats.klarf.lot import WaferLayout
from waferlens.formats.klarf.reading import read_klarf
from waferlens.imaging.drawing import get_class_color
from waferlens.report.lot_report import encode_array_base64, serialize_wafer_layout
from waferlens.station.exports import get_classified_klarf_path
from waferlens.station.gallery import ItemFilter
from waferlens.station.item_images import list_available_layers
from waferlens.station.items import ReviewItem
from waferlens.station.station import Station

_CLEAN_CLASS_COLOR = "#8a97a5"


def get_page_state(station: Station) -> dict[str, Any]:
    facets = station.gallery.get_facets()
    clean_classes = station.clean_classes
    item_counts = dict(facets["classes"])
    known_classes = station.list_classes(station.decisions.list_labels())
    class_names = list(dict.fromkeys([*known_classes, *sorted(item_counts), clean_classes[0]]))
    classes = [
        {
            "name": name,
            "count": item_counts.get(name, 0),
            "clean": name in clean_classes,
            "colour": _CLEAN_CLASS_COLOR if name in clean_classes else get_class_color(name, class_names),
        }
        for name in class_names
    ]
    return facets | {
        "classes": classes,
        "no_defect": clean_classes[0],
        "user": station.user,
        "start": station.instance_id,
        "workspace": station.workspace.name,
        "drift": station.get_drift_status(),
        "waiting_files": station.hot_folder.file_watcher.pending_file_count if station.hot_folder else None,
        "problems": list(station.problems.values()),
    }


def get_item_details(station: Station, item_id: int) -> dict[str, Any]:
    item = station.items.get_item(item_id)
    merged_result = item.merged_result
    page_keys = [(result.image, result.page) for result in item.results]
    images = [
        result.to_dict() | {"layers": list_available_layers(item, result, station.model)} for result in item.results
    ]
    return {
        "id": item_id,
        "class": item.label,
        "reason": merged_result.reason,
        "shown": page_keys.index((merged_result.image, merged_result.page)),
        "images": images,
        "boxes": item.boxes,
        "history": station.decisions.get_history(item_id),
    }


def get_wafer_map(station: Station, item_filter: ItemFilter) -> dict[str, Any] | None:
    """Return the positions of all matching items, with the die layout of the first item's wafer."""
    item_ids, positions, labels = station.gallery.get_positions(item_filter)
    if len(item_ids) == 0:
        return None
    layout = _find_wafer_layout(station.items.get_item(int(item_ids[0])))
    if layout is None:  # use a wafer without dies that encloses all positions
        radius = 1.02 * float(np.hypot(*positions.T).max()) + 1
        layout = serialize_wafer_layout(WaferLayout(), radius, np.empty((0, 2), np.int64))
    index_by_label = {label: index for index, label in enumerate(dict.fromkeys(labels))}
    class_indices = np.array([index_by_label[label] for label in labels])
    return layout | {
        "ids": encode_array_base64(item_ids, "<f8"),
        "positions": encode_array_base64(positions, "<f4"),
        "kinds": encode_array_base64(class_indices, "<u4"),
        "classes": list(index_by_label),
    }


def get_model_overview(station: Station) -> dict[str, Any]:
    model = station.model
    current_model = None
    if model:
        description = model.description
        current_model = {
            "name": description.name,
            "path": str(model.path),
            "identity": model.identity,
            "facts": description.details | description.verdict_rates,
        }
    return {
        "current": current_model,
        "promotions": station.model_registry.list_promotions(),
        "trainings": station.retraining_jobs.list_jobs(),
    }


def _find_wafer_layout(item: ReviewItem) -> dict[str, Any] | None:
    klarf_path = get_classified_klarf_path(item)
    site = item.results[0].site
    if not klarf_path or not site:
        return None
    try:
        return _read_wafer_layouts(klarf_path, get_file_stamp(klarf_path))[site.wafer_index]
    except InputError, IndexError:
        return None


@lru_cache(16)
def _read_wafer_layouts(klarf_path: Path, _stamp: str | None) -> list[dict[str, Any]]:
    """`_stamp` is part of the cache key, so a modified file is read again."""
    return [
        serialize_wafer_layout(wafer.layout, get_wafer_radius(wafer), list_all_dies(wafer))
        for wafer in read_klarf(klarf_path).wafers
    ]
