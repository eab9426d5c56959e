"""Recording, undoing and listing review decisions."""

import json
import os
import sqlite3
from typing import Any

from waferlens.core.errors import UsageError
from waferlens.core.reasons import UNJUDGED_IMAGE_CODES
from waferlens.datasets.class_names import is_clean_name
from waferlens.datasets.lot_classes import get_lookup_key, is_unclassified_name
from waferlens.formats.labels import strip_invisible_characters
from waferlens.station.database import Database, get_utc_timestamp
from waferlens.station.items import LabelledBox, ReviewItem

_LATEST_ACTIVE_DECISION_QUERY = """
SELECT max(decisions.id) FROM decisions JOIN actions ON actions.id = action WHERE item = items.id AND undone IS NULL
"""
_HISTORY_QUERY = """
SELECT item, name, lot, time, author, label, boxes, undone FROM decisions
JOIN actions ON actions.id = action JOIN items ON items.id = item
"""


class DecisionStore:
    """An action is the unit of undo: it holds one decision for each item that was labelled in one request."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def record_decisions(
        self,
        items: list[ReviewItem],
        author: str,
        label: str | None,
        boxes: list[LabelledBox] | None,
        known_classes: list[str],
        clean_classes: list[str],
    ) -> int:
        """Record one action, and return the number of its decisions.

        If both `label` and `boxes` are None, each item's current label and boxes are confirmed.
        """
        # Reversed, so that the first spelling of each class takes precedence.
        class_names_by_key = {get_lookup_key(name): name for name in reversed([*clean_classes, *known_classes])}

        def normalize_class_name(name: str) -> str:
            key = get_lookup_key(name)
            if not key or is_unclassified_name(name):
                raise UsageError(
                    f"'{name}' is not a valid class name: it is empty or means unclassified. Choose another name."
                )
            if key in class_names_by_key:
                return class_names_by_key[key]
            return clean_classes[0] if is_clean_name(name) else strip_invisible_characters(name)

        decisions = []
        for item in items:
            item_label = item.label
            item_boxes = item.reviewed_boxes
            if boxes is not None:
                item_boxes = [
                    {"label": normalize_class_name(box["label"]), "box": _clip_box(box["box"], item)} for box in boxes
                ]
                item_label = item_boxes[0]["label"] if item_boxes else clean_classes[0]
            elif label is not None:
                item_label = normalize_class_name(label)
                item_boxes = [{"label": item_label, "box": box["box"]} for box in item.boxes]
            elif (
                not item.reviewed_label
                and item_label in clean_classes
                and item.merged_result.reason_code in UNJUDGED_IMAGE_CODES
            ):
                continue
            if not item_label:  # an unreadable or unjudged image has no prediction to confirm
                continue
            if item_label in clean_classes:
                item_boxes = []
            boxes_json = None if item_boxes is None else json.dumps(item_boxes)
            decisions.append((item.id, item_label, boxes_json))

        checksums = {
            (item.run_id, os.fsencode(result.image)): item.compute_checksum(result.image)
            for item in items
            for result in item.results
        }
        file_rows = [(run_id, file_name, checksum) for (run_id, file_name), checksum in checksums.items()]
        with self._database.transaction() as connection:
            connection.executemany("INSERT OR IGNORE INTO files VALUES (?, ?, ?)", file_rows)
            if decisions:
                _insert_action(connection, author, decisions)
        return len(decisions)

    def undo_last_action(self, author: str) -> list[int]:
        """Undo the latest action of `author`, and return its item ids. Later decisions by others stay in effect."""
        action_query = "SELECT max(id) FROM actions WHERE author = ? AND undone IS NULL"
        is_affected = "id IN (SELECT item FROM decisions WHERE action = ?)"
        current_label = "coalesce((SELECT label FROM decisions WHERE decisions.id = decision), predicted)"
        with self._database.transaction() as connection:
            action_id = connection.execute(action_query, [author]).fetchone()[0]
            connection.execute("UPDATE actions SET undone = ? WHERE id = ?", (get_utc_timestamp(), action_id))
            connection.execute(
                f"UPDATE items SET decision = ({_LATEST_ACTIVE_DECISION_QUERY}) WHERE {is_affected}", [action_id]
            )
            rows = connection.execute(
                f"UPDATE items SET class = {current_label} WHERE {is_affected} RETURNING id", [action_id]
            )
            return [row["id"] for row in rows]

    def list_labels(self) -> list[str]:
        """Return every label that a reviewer has used, in order of first use."""
        rows = self._database.fetch_rows("SELECT label FROM decisions GROUP BY label ORDER BY min(id)")
        return [row["label"] for row in rows]

    def get_history(self, item_id: int | None = None) -> list[dict[str, Any]]:
        """Return the decisions on `item_id`, or on all items if it is None. Undone decisions are included."""
        if item_id is None:
            rows = self._database.fetch_rows(f"{_HISTORY_QUERY} ORDER BY decisions.id")
        else:
            rows = self._database.fetch_rows(f"{_HISTORY_QUERY} WHERE item = ? ORDER BY decisions.id", [item_id])
        return [dict(row) for row in rows]


def _insert_action(connection: sqlite3.Connection, author: str, decisions: list[tuple[int, str, str | None]]) -> None:
    cursor = connection.execute("INSERT INTO actions VALUES (NULL, ?, ?, NULL)", (get_utc_timestamp(), author))
    action_id = cursor.lastrowid
    for item_id, label, boxes_json in decisions:
        cursor = connection.execute(
            "INSERT INTO decisions VALUES (NULL, ?, ?, ?, ?)", (action_id, item_id, label, boxes_json)
        )
        connection.execute("UPDATE items SET class = ?, decision = ? WHERE id = ?", (label, cursor.lastrowid, item_id))


def _clip_box(box: list[float], item: ReviewItem) -> list[float]:
    """Clip `box` to the inspected area of the item's image."""
    left, top, right, bottom = item.merged_result.inspected_box or (0, 0, 0, 0)
    limits = [(left, right), (top, bottom), (left, right), (top, bottom)]
    x1, y1, x2, y2 = (round(min(max(value, low), high), 2) for value, (low, high) in zip(box, limits, strict=True))
    if x2 <= x1 or y2 <= y1:
        raise UsageError(f"The box {box} is empty or lies outside the inspected area of the image. Draw it again.")
    return [x1, y1, x2, y2]
