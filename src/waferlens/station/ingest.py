"""Ingesting runs into the review database: one item per KLARF defect, and one per image outside a KLARF file."""

import json
import os
import sqlite3
import threading
import zlib
from collections.abc import Iterator
from itertools import batched
from pathlib import Path, PurePath

from waferlens.core.reasons import UNJUDGED_IMAGE_CODES, ReasonCode
from waferlens.core.result import Result
from waferlens.core.text import format_page_name
from waferlens.datasets.class_names import is_clean_name
from waferlens.formats.files import compute_file_checksum, get_file_stamp
from waferlens.formats.results import RESULTS_FILE, read_results
from waferlens.lots.klarf_classes import PASS_CLASS, group_by_defect, merge_defect_results
from waferlens.runs.record import RunRecord
from waferlens.station.database import Database, escape_surrogates

_RESERVED_WORKSPACE_DIRECTORIES = ("models", "trainings", "exports", "hot")
_IMAGE_DIRECTORIES = ("masks", "heat_maps", "images", "labels")
_MAX_SEARCH_DEPTH = 3
_MAX_ITEMS_PER_TRANSACTION = 1000  # limits how long a reviewer's decision waits for the write lock

# The gallery is sorted by priority, highest first. Uncertainty, from 0 to 1, is added to the review priorities.
_UNREADABLE_PRIORITY = 2
_UNSURE_REVIEW_PRIORITY = 3
_OTHER_REVIEW_PRIORITY = 5  # for example an unknown class or an unfamiliar image


class RunIngester:
    def __init__(self, workspace: Path, database: Database) -> None:
        self._workspace = workspace
        self._database = database
        self._lock = threading.Lock()

    def ingest_run(self, run_directory: Path) -> None:
        """Insert the run's new results. If the run was overwritten, only the reviewed items of the old run are kept."""
        stored_path = self._get_stored_path(run_directory)
        results_path = run_directory / RESULTS_FILE
        with self._lock:
            record = RunRecord.read(run_directory)
            is_unfinished = record is not None and not record.finished
            stamp = f"{get_file_stamp(results_path)} {is_unfinished}"
            run_row = self._find_run(stored_path)
            if run_row and run_row["stamp"] == stamp:
                return
            if run_row is None or not _has_ingested_prefix(results_path, run_row):
                run_row = self._register_run(stored_path, run_row, record)

            run_id = run_row["id"]
            byte_count = run_row["bytes"]
            checksum = run_row["checksum"]
            groups = _read_result_groups(results_path, byte_count, is_unfinished)
            for batch in batched(groups, _MAX_ITEMS_PER_TRANSACTION, strict=False):
                for _, lines in batch:
                    for line in lines:
                        byte_count += len(line)
                        checksum = zlib.crc32(line, checksum)
                with self._database.transaction() as connection:
                    for results, lines in batch:
                        _insert_item(connection, run_id, results, lines)
                    connection.execute(
                        "UPDATE runs SET bytes = ?, checksum = ? WHERE id = ?", (byte_count, checksum, run_id)
                    )
            with self._database.transaction() as connection:
                connection.execute("UPDATE runs SET stamp = ? WHERE id = ?", (stamp, run_id))

    def store_checksums(self, run_directory: Path, checksums: dict[str, int]) -> None:
        """Store the checksums of the input files of an ingested run."""
        run_row = self._find_run(self._get_stored_path(run_directory))
        if run_row is None:
            return
        rows = [(run_row["id"], os.fsencode(file_name), checksum) for file_name, checksum in checksums.items()]
        with self._database.transaction() as connection:
            connection.executemany("INSERT OR REPLACE INTO files VALUES (?, ?, ?)", rows)

    def _get_stored_path(self, run_directory: Path) -> str:
        if run_directory.is_relative_to(self._workspace):
            return str(run_directory.relative_to(self._workspace))
        return str(run_directory)

    def _find_run(self, stored_path: str) -> sqlite3.Row | None:
        rows = self._database.fetch_rows("SELECT * FROM runs WHERE path = ? AND NOT replaced", [stored_path])
        return rows[0] if rows else None

    def _register_run(self, stored_path: str, old_run: sqlite3.Row | None, record: RunRecord | None) -> sqlite3.Row:
        """Insert a run that replaces `old_run`, and delete the old items that never had a decision."""
        record_json = json.dumps(record.model_dump()) if record else None
        with self._database.transaction() as connection:
            if old_run:
                unreviewed_ids = "SELECT id FROM items WHERE run = ? AND id NOT IN (SELECT item FROM decisions)"
                connection.execute(f"DELETE FROM details WHERE item IN ({unreviewed_ids})", [old_run["id"]])
                connection.execute(f"DELETE FROM items WHERE id IN ({unreviewed_ids})", [old_run["id"]])
                connection.execute("UPDATE runs SET replaced = 1 WHERE id = ?", [old_run["id"]])
            connection.execute("INSERT INTO runs (path, record) VALUES (?, ?)", (stored_path, record_json))
        run_row = self._find_run(stored_path)
        assert run_row
        return run_row


def find_run_directories(directory: Path, depth: int = 0) -> Iterator[Path]:
    is_run = (directory / RESULTS_FILE).is_file()
    if is_run:
        yield directory
    # Only the workspace itself can be a run and also contain other runs.
    if depth >= _MAX_SEARCH_DEPTH or (is_run and depth > 0):
        return
    skipped_names = set(_IMAGE_DIRECTORIES)
    if depth == 0:
        skipped_names.update(_RESERVED_WORKSPACE_DIRECTORIES)
    with os.scandir(directory) as entries:
        names = sorted(entry.name for entry in entries if entry.is_dir())
    for name in names:
        if name not in skipped_names and not name.startswith(".") and os.access(directory / name, os.R_OK):
            yield from find_run_directories(directory / name, depth + 1)


def _has_ingested_prefix(results_path: Path, run_row: sqlite3.Row) -> bool:
    """Whether part of the run has been ingested, and the results file still starts with those bytes."""
    byte_count: int = run_row["bytes"]
    stored_checksum: int = run_row["checksum"]
    return byte_count > 0 and compute_file_checksum(results_path, byte_count) == stored_checksum


def _read_result_groups(path: Path, offset: int, is_unfinished: bool) -> Iterator[tuple[list[Result], list[bytes]]]:
    """Yield the results and JSON lines of each item, starting at byte `offset`.

    The last KLARF defect of an unfinished run is omitted, because more of its images may follow.
    """
    pending_lines: dict[int, bytes] = {}  # by id(result); includes the result that `group_by_defect` has read ahead

    def iterate_results() -> Iterator[Result]:
        for result, line in read_results(path, offset):
            pending_lines[id(result)] = line
            yield result

    for results in group_by_defect(iterate_results()):
        lines = [pending_lines.pop(id(result)) for result in results]
        may_be_incomplete = is_unfinished and results[0].site and not pending_lines
        if not may_be_incomplete:
            yield results, lines


def _insert_item(connection: sqlite3.Connection, run_id: int, results: list[Result], lines: list[bytes]) -> None:
    site = results[0].site
    if site:
        result = merge_defect_results(results)
        name = f"{site.wafer} · {site.defect_id}"
        location = (site.lot, site.wafer, site.x_um, site.y_um)
    else:
        result = results[0]
        name = format_page_name(PurePath(result.image).name, result.page)
        location = ("", "", None, None)
    predicted_label = result.label or PASS_CLASS
    score = result.score
    # Without a call, an image that the model could not judge has no prediction that a reviewer could confirm.
    if result.reason_code in UNJUDGED_IMAGE_CODES and (not result.accepted_defects or is_clean_name(predicted_label)):
        predicted_label, score = "", None
    reason = escape_surrogates(result.reason) if result.reason else result.reason
    cursor = connection.execute(
        "INSERT INTO items VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, NULL)",
        (
            run_id,
            escape_surrogates(name),
            *location,
            result.verdict,
            predicted_label,
            score,
            reason,
            _compute_review_priority(result),
            predicted_label,
        ),
    )
    results_json = (b"[" + b",".join(lines) + b"]").decode()
    connection.execute("INSERT INTO details VALUES (?, ?)", (cursor.lastrowid, results_json))


def _compute_review_priority(result: Result) -> float:
    """Compute the `need` column. Automated verdicts have the lowest priority, and are ordered by uncertainty alone."""
    if result.score is None:
        return _UNREADABLE_PRIORITY if result.reason_code is ReasonCode.INPUT_ERROR else _OTHER_REVIEW_PRIORITY
    uncertainty = 1 - result.score if result.probabilities else 1 - 2 * abs(result.score - 0.5)
    if result.verdict != "review" or result.reason_code is ReasonCode.TOO_FEW_DEFECTS:
        return uncertainty
    if result.reason_code in (ReasonCode.UNSURE, ReasonCode.POSSIBLE_DEFECT):
        return uncertainty + _UNSURE_REVIEW_PRIORITY
    return uncertainty + _OTHER_REVIEW_PRIORITY
