"""Loading review items from the database, and locating their image files."""

import json
import os
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path, PurePath
from typing import Any

from waferlens.core.errors import UsageError
from waferlens.core.result import Result
from waferlens.core.settings import ReadSettings
from waferlens.formats.files import compute_file_checksum, get_file_stamp
from waferlens.formats.images import list_pages
from waferlens.formats.pages import Page
from waferlens.formats.results import parse_result
from waferlens.lots.klarf_classes import merge_defect_results
from waferlens.runs.record import RunRecord
from waferlens.station.database import Database

_ITEM_QUERY = """
SELECT items.*, results, path, record, replaced, label, boxes FROM items
JOIN details ON details.item = items.id JOIN runs ON runs.id = run LEFT JOIN decisions ON decisions.id = decision
"""

type LabelledBox = dict[str, Any]  # keys: "label" and "box"; a predicted box also has "unsure"


@dataclass(frozen=True)
class ReviewItem:
    """One KLARF defect with all of its images, or a single image that belongs to no KLARF file."""

    id: int
    run_id: int
    results: list[Result]
    run_directory: Path | None  # None if the run has been overwritten
    run_record: RunRecord | None
    predicted_label: str
    reviewed_label: str | None
    reviewed_boxes: list[LabelledBox] | None
    # Maps a file name to its checksum at the time when the hot folder processed it or a reviewer labelled it.
    get_stored_checksum: Callable[[str], int | None]

    @property
    def merged_result(self) -> Result:
        return merge_defect_results(self.results) if self.results[0].site else self.results[0]

    @property
    def label(self) -> str:
        """The reviewed label if there is one, otherwise the predicted label."""
        return self.reviewed_label or self.predicted_label

    @property
    def boxes(self) -> list[LabelledBox]:
        """The reviewed boxes if there are any, otherwise the predicted boxes."""
        if self.reviewed_boxes is not None:
            return self.reviewed_boxes
        return [
            {"label": defect.label, "box": list(defect.box), "unsure": defect.unsure}
            for defect in self.merged_result.accepted_defects
        ]

    @property
    def read_settings(self) -> ReadSettings:
        run_settings = self.run_record.settings if self.run_record else {}
        return ReadSettings.parse({name: run_settings.get(name) for name in ReadSettings.model_fields})

    def resolve_path(self, file_name: str) -> str:
        """Resolve `file_name` against the run's working directory or, if the run has moved, against its parents."""
        base_directories: list[str | Path] = []
        if self.run_record:
            base_directories.append(self.run_record.directory)
        if self.run_directory:
            base_directories.extend(self.run_directory.parents)
        base_directories.append(os.getcwd())
        candidates = [os.path.join(directory, file_name) for directory in base_directories]
        return next(filter(os.path.exists, candidates), candidates[0])

    def get_page(self, file_name: str, page_index: int) -> Page:
        """Return the page, with `problem` set if the file's checksum differs from the stored one.

        Inspection tools reuse file names, and a label must not be applied to a different image.
        """
        path = self.resolve_path(file_name)
        stored_checksum = self.get_stored_checksum(file_name)
        if stored_checksum is not None and self.compute_checksum(file_name) not in (stored_checksum, None):
            return Page(path, page_index, problem="the file was replaced by another image of the same name")
        return _get_file_page(path, page_index)

    def get_page_with_reference(self, result: Result) -> Page:
        page = self.get_page(result.image, result.page)
        reference = self.get_page(*result.reference) if result.reference else None
        return replace(page, reference=reference)

    def compute_checksum(self, file_name: str) -> int | None:
        """Return None if the file is missing or unreadable."""
        path = self.resolve_path(file_name)
        stamp = get_file_stamp(path)
        return _compute_checksum_cached(path, stamp) if stamp else None

    def find_map_file(self, map_directory: str, result: Result) -> Path | None:
        """Find the mask or heat map of `result` in the run's subdirectory `map_directory`."""
        if not self.run_directory or not result.mask:
            return None
        path = self.run_directory / map_directory / PurePath(result.mask).name
        return path if path.is_file() else None


class ItemStore:
    def __init__(self, workspace: Path, database: Database) -> None:
        self._workspace = workspace
        self._database = database

    def get_item(self, item_id: int) -> ReviewItem:
        return self.get_items([item_id])[0]

    def get_items(self, item_ids: list[int]) -> list[ReviewItem]:
        items = self._query_items("items.id IN (SELECT value FROM json_each(?))", json.dumps(item_ids))
        items_by_id = {item.id: item for item in items}
        missing_ids = [item_id for item_id in item_ids if item_id not in items_by_id]
        if missing_ids:
            raise UsageError(f"Item {missing_ids[0]} does not exist; its run may have been overwritten.")
        return [items_by_id[item_id] for item_id in item_ids]

    def list_reviewed_items(self) -> list[ReviewItem]:
        """Return the items that have a decision, oldest decision first."""
        return self._query_items("decision IS NOT NULL ORDER BY decision")

    def _query_items(self, condition: str, *parameters: object) -> list[ReviewItem]:
        rows = self._database.fetch_rows(f"{_ITEM_QUERY} WHERE {condition}", parameters)
        return [self._parse_row(row) for row in rows]

    def _parse_row(self, row: sqlite3.Row) -> ReviewItem:
        return ReviewItem(
            id=row["id"],
            run_id=row["run"],
            results=[parse_result(fields) for fields in json.loads(row["results"])],
            run_directory=None if row["replaced"] else self._workspace / row["path"],
            run_record=_parse_run_record(row["record"]) if row["record"] else None,
            predicted_label=row["predicted"],
            reviewed_label=row["label"],
            reviewed_boxes=json.loads(row["boxes"]) if row["boxes"] else None,
            get_stored_checksum=partial(self._get_stored_checksum, row["run"]),
        )

    def _get_stored_checksum(self, run_id: int, file_name: str) -> int | None:
        query = "SELECT checksum FROM files WHERE run = ? AND name = ?"
        rows = self._database.fetch_rows(query, (run_id, os.fsencode(file_name)))
        return rows[0][0] if rows else None


def _get_file_page(path: str, page_index: int) -> Page:
    if page_index == 0:
        return Page(path)
    pages = _list_pages_cached(path, get_file_stamp(path))
    if page_index < len(pages):
        return pages[page_index]
    return Page(path, page_index, problem=pages[-1].problem or "the file has changed since it was inspected")


@lru_cache(4096)
def _compute_checksum_cached(path: str, _stamp: str) -> int | None:
    """`_stamp` is part of the cache key, so a modified file is read again."""
    if os.path.isfile(path) and os.access(path, os.R_OK):
        return compute_file_checksum(path)
    return None


@lru_cache(64)
def _list_pages_cached(path: str, _stamp: str | None) -> list[Page]:
    return list(list_pages(path, include_thumbnails=True))


@lru_cache(256)
def _parse_run_record(text: str) -> RunRecord:
    return RunRecord.model_validate(json.loads(text))
