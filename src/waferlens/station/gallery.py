"""Filtered queries of review items, sorted by review priority (the `need` column)."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from waferlens.core.arrays import Floats, Ints
from waferlens.station.database import Database

_CARD_COLUMNS = "id, name, lot, wafer, verdict, predicted, score, reason, class, decision AS reviewed"
_STATUS_CONDITIONS = {"open": "decision IS NULL", "reviewed": "decision IS NOT NULL", "all": "1"}


@dataclass(frozen=True)
class ItemFilter:
    """The field names are also the query parameters of the HTTP API."""

    lot: str | None = None
    wafer: str | None = None
    label: str | None = None
    verdict: str | None = None
    status: Literal["open", "reviewed", "all"] = "open"

    def to_sql(self) -> tuple[str, list[str]]:
        """Return a WHERE condition and its parameters."""
        values_by_column = {"lot": self.lot, "wafer": self.wafer, "class": self.label, "verdict": self.verdict}
        conditions = [_STATUS_CONDITIONS[self.status]]
        parameters = []
        for column, value in values_by_column.items():
            if value is not None:
                conditions.append(f"{column} = ?")
                parameters.append(value)
        return " AND ".join(conditions), parameters


class Gallery:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get_page(self, item_filter: ItemFilter, offset: int, limit: int) -> dict[str, Any]:
        condition, parameters = item_filter.to_sql()
        id_query = (
            f"SELECT id FROM items INDEXED BY items_by_need WHERE {condition} ORDER BY need DESC, id LIMIT ? OFFSET ?"
        )
        card_query = f"SELECT {_CARD_COLUMNS} FROM items WHERE id IN ({id_query}) ORDER BY need DESC, id"
        rows = self._database.fetch_rows(card_query, [*parameters, limit, offset])
        total = self._database.fetch_rows(f"SELECT count(*) FROM items WHERE {condition}", parameters)[0][0]
        return {"total": total, "items": [dict(row) for row in rows]}

    def get_facets(self) -> dict[str, Any]:
        """Return the lots, wafers and classes to filter by, and the counts of the review's progress."""
        wafers_by_lot: dict[str, set[str]] = defaultdict(set)
        class_counts = Counter[str]()
        progress_counts = {"items": 0, "reviewed": 0, "waiting": 0}
        query = "SELECT lot, wafer, class, verdict, count(*), count(decision) FROM items GROUP BY 1, 2, 3, 4"
        for lot, wafer, label, verdict, item_count, reviewed_count in self._database.fetch_rows(query):
            wafers_by_lot[lot].add(wafer)
            class_counts[label] += item_count
            progress_counts["items"] += item_count
            progress_counts["reviewed"] += reviewed_count
            if verdict == "review":
                progress_counts["waiting"] += item_count - reviewed_count
        # An image outside a KLARF file has an empty lot and wafer, and an unjudged image has an empty label.
        lots = [
            {"name": lot, "wafers": sorted(wafers - {""})}
            for lot, wafers in wafers_by_lot.items()
            if lot or any(wafers)
        ]
        classes = [(label, count) for label, count in class_counts.items() if label]
        return {"lots": lots, "classes": classes, "counts": progress_counts}

    def get_positions(self, item_filter: ItemFilter) -> tuple[Ints, Floats, list[str]]:
        """Return the ids (N,), positions (N, 2) and labels of the matching items that have a wafer position."""
        condition, parameters = item_filter.to_sql()
        query = f"SELECT id, x, y, class FROM items WHERE x IS NOT NULL AND {condition}"
        rows = self._database.fetch_rows(query, parameters)
        if not rows:
            return np.empty(0, np.int64), np.empty((0, 2)), []
        item_ids, x, y, labels = zip(*rows, strict=True)
        return np.array(item_ids, np.int64), np.column_stack([x, y]), list(labels)
