"""The hot folder, which inspects each new file exactly once.

A batch is recorded in the database before it is run, and an interrupted run is resumed until it has finished.
"""

import json
import os
import shutil
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from waferlens.commands.inspect import inspect
from waferlens.core.errors import UsageError
from waferlens.core.result import Result
from waferlens.formats.files import compute_file_checksum
from waferlens.formats.klarf.reading import is_klarf
from waferlens.formats.results import RESULTS_FILE, encode_result_line
from waferlens.formats.storage import write_atomically
from waferlens.predictors.model import Model
from waferlens.predictors.recipe import Recipe
from waferlens.runs.directory import CannotResumeError
from waferlens.runs.record import RUN_RECORD_FILE
from waferlens.station.database import Database
from waferlens.station.file_watcher import FileBatch, FileWatcher

# Values of the column batches.done.
_PENDING = 0
_DONE = 1
_FAILED = 2

_UNREADABLE_CHECKSUM = -1


class HotFolder:
    def __init__(
        self,
        file_watcher: FileWatcher,
        workspace: Path,
        database: Database,
        on_run_finished: Callable[[Path, str, dict[str, int]], None],
    ) -> None:
        """`on_run_finished` receives the run directory, the model's identity and the checksums of the input files.

        If the process is killed, it can be called a second time for the same run.
        """
        self.file_watcher = file_watcher
        self._runs_directory = workspace / "hot"
        self._database = database
        self._on_run_finished = on_run_finished
        # Retry failed batches: the restart may have fixed the cause, for example with another model or option.
        with database.transaction() as connection:
            connection.execute("UPDATE batches SET done = ? WHERE done = ?", (_PENDING, _FAILED))
        rows = database.fetch_rows("SELECT * FROM taken")
        self._stamps = {os.fsdecode(row["path"]): row["stamp"] for row in rows}
        self._checksums = {os.fsdecode(row["path"]): row["checksum"] for row in rows}

    def poll(self, model: Model | Recipe) -> None:
        """Enqueue the ready files and run all pending batches. Raise the first error after all have been attempted."""
        for batch in self.file_watcher.poll_ready_batches(self._stamps, model.settings):
            self._enqueue_batch(batch)
        errors: list[Exception] = []
        query = "SELECT id, files, checksums FROM batches WHERE done = ? AND id > ? ORDER BY id LIMIT 1"
        batch_id = 0
        while rows := self._database.fetch_rows(query, (_PENDING, batch_id)):
            batch_id, paths_json, checksums_json = rows[0]
            try:
                self._process_batch(model, batch_id, json.loads(paths_json), json.loads(checksums_json))
            except (OSError, UsageError) as error:  # for example a full disk; the next poll retries this batch
                errors.append(error)
        if errors:
            raise errors[0]

    def _enqueue_batch(self, batch: FileBatch) -> None:
        """Enqueue the inputs whose content has changed. A new modification time alone does not count."""
        checksums = {}
        for path in batch.stamps:
            try:
                checksums[path] = compute_file_checksum(path)
            except OSError:
                checksums[path] = _UNREADABLE_CHECKSUM
        changed_paths = {path for path, checksum in checksums.items() if checksum != self._checksums.get(path)}
        # A KLARF file is also inspected again if only one of its images has changed.
        inputs = [path for path in batch.inputs if path in changed_paths or (changed_paths and is_klarf(path))]
        rows = [(os.fsencode(path), batch.stamps[path], checksum) for path, checksum in checksums.items()]
        with self._database.transaction() as connection:
            connection.executemany("INSERT OR REPLACE INTO taken VALUES (?, ?, ?)", rows)
            if inputs:
                _insert_batch(connection, inputs, checksums)
        self._stamps |= batch.stamps
        self._checksums |= checksums

    def _process_batch(self, model: Model | Recipe, batch_id: int, paths: list[str], checksums: dict[str, int]) -> None:
        inputs = [path for path in paths if os.path.exists(path)]
        output_directory = self._runs_directory / f"{batch_id:06}"
        state = _DONE
        retry_paths = []
        if inputs:
            try:
                _run_batch(model, inputs, output_directory)
            except OSError:
                raise
            except Exception as error:  # no error caused by one file may block the other files
                shutil.rmtree(output_directory, ignore_errors=True)
                if len(inputs) > 1:
                    retry_paths = inputs
                else:
                    state = _FAILED
                    _write_error_result(output_directory, inputs[0], error)
            if not retry_paths:
                self._on_run_finished(output_directory, model.identity, checksums)

        missing_paths = [path for path in paths if path not in inputs]  # treated as new files if they reappear
        with self._database.transaction() as connection:
            connection.execute("UPDATE batches SET done = ? WHERE id = ?", (state, batch_id))
            connection.executemany("DELETE FROM taken WHERE path = ?", [[os.fsencode(path)] for path in missing_paths])
            for path in retry_paths:  # one batch per file, to isolate the files that fail
                _insert_batch(connection, [path], {path: checksums[path]})
        for path in missing_paths:
            self._stamps.pop(path, None)
            self._checksums.pop(path, None)


def _insert_batch(connection: sqlite3.Connection, paths: list[str], checksums: dict[str, int]) -> None:
    values = (json.dumps(paths), json.dumps(checksums), _PENDING)
    connection.execute("INSERT INTO batches VALUES (NULL, ?, ?, ?)", values)


def _run_batch(model: Model | Recipe, inputs: list[str], output_directory: Path) -> None:
    run_inspection = partial(inspect, model, inputs, output_directory, report=is_klarf(inputs[0]), progress=False)
    if (output_directory / RUN_RECORD_FILE).exists():
        with suppress(CannotResumeError):  # the model or the files have changed since the run started
            run_inspection(resume=True)
            return
    run_inspection(overwrite=True)


def _write_error_result(output_directory: Path, input_path: str, error: Exception) -> None:
    result = Result.from_error(input_path, 0, str(error) or type(error).__name__)
    output_directory.mkdir(parents=True, exist_ok=True)
    write_atomically(output_directory / RESULTS_FILE, encode_result_line(result))
