"""The schema of `review.db`, and thread-safe access to it.

Decisions and promotions are never deleted, so each keeps its timestamp and author.
"""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from waferlens.core.errors import UsageError
from waferlens.core.reasons import UNJUDGED_IMAGE_CODES, parse_reason_code
from waferlens.datasets.class_names import is_clean_name

DATABASE_FILE = "review.db"

_FORMAT_VERSION = 2
_SCHEMA = """
CREATE TABLE runs (
    id INTEGER PRIMARY KEY, path TEXT NOT NULL, record TEXT, replaced INTEGER NOT NULL DEFAULT 0,
    bytes INTEGER NOT NULL DEFAULT 0, checksum INTEGER NOT NULL DEFAULT 0, stamp TEXT NOT NULL DEFAULT ''
);
CREATE TABLE items (
    id INTEGER PRIMARY KEY AUTOINCREMENT, run INTEGER NOT NULL, name TEXT NOT NULL,
    lot TEXT NOT NULL, wafer TEXT NOT NULL, x REAL, y REAL,
    verdict TEXT NOT NULL, predicted TEXT NOT NULL, score REAL, reason TEXT, need REAL NOT NULL,
    class TEXT NOT NULL, decision INTEGER
);
CREATE INDEX items_by_need ON items (need DESC, id, lot, wafer, class, verdict, decision);
CREATE INDEX items_by_kind ON items (lot, wafer, class, verdict, decision);
CREATE TABLE details (item INTEGER PRIMARY KEY, results TEXT NOT NULL);
CREATE TABLE files (run INTEGER, name BLOB, checksum INTEGER NOT NULL, PRIMARY KEY (run, name));
CREATE TABLE actions (id INTEGER PRIMARY KEY, time TEXT NOT NULL, author TEXT NOT NULL, undone TEXT);
CREATE TABLE decisions (
    id INTEGER PRIMARY KEY, action INTEGER NOT NULL, item INTEGER NOT NULL, label TEXT NOT NULL, boxes TEXT
);
CREATE INDEX decisions_by_item ON decisions (item);
CREATE INDEX decisions_by_action ON decisions (action);
CREATE TABLE roles (image BLOB PRIMARY KEY, held_out INTEGER NOT NULL);
CREATE TABLE promotions (
    id INTEGER PRIMARY KEY, path TEXT NOT NULL, identity TEXT NOT NULL, time TEXT NOT NULL, author TEXT NOT NULL,
    rolled_back TEXT, rolled_back_by TEXT
);
CREATE TABLE batches (
    id INTEGER PRIMARY KEY, files TEXT NOT NULL, checksums TEXT NOT NULL, done INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE taken (path BLOB PRIMARY KEY, stamp TEXT NOT NULL, checksum INTEGER NOT NULL);
CREATE TABLE windows (id INTEGER PRIMARY KEY, model TEXT NOT NULL, time TEXT NOT NULL, score REAL, review_share REAL);
"""

# Format 1 stored "no defect" as the prediction for an image that the model could not judge.
_MIGRATION_FROM_1 = """
UPDATE items SET predicted = '', score = NULL, class = iif(decision IS NULL, '', class)
WHERE verdict = 'review' AND is_unjudged(predicted, reason);
"""


class Database:
    """Each thread gets its own connection. A change is synced to disk when its `transaction` block exits."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread_local = threading.local()
        try:
            version = self.fetch_rows("PRAGMA user_version")[0][0]
            if version > _FORMAT_VERSION:
                raise UsageError(
                    f"{path} has format version {version}, but this release reads only up to {_FORMAT_VERSION}; "
                    "upgrade WaferLens to open it."
                )
            if version < _FORMAT_VERSION:
                self._connection.create_function("is_unjudged", 2, _is_unjudged)
                script = _MIGRATION_FROM_1 if version else _SCHEMA
                self._connection.executescript(f"BEGIN; {script} PRAGMA user_version = {_FORMAT_VERSION}; COMMIT;")
            self.fetch_rows("PRAGMA journal_mode = WAL")
        except sqlite3.DatabaseError as error:
            raise UsageError(f"The review database {path} cannot be opened: {error}.") from None

    def fetch_rows(self, query: str, parameters: Sequence[Any] = ()) -> list[sqlite3.Row]:
        return self._connection.execute(query, parameters).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._connection as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection

    @property
    def _connection(self) -> sqlite3.Connection:
        connection: sqlite3.Connection | None = getattr(self._thread_local, "connection", None)
        if connection is None:
            connection = sqlite3.connect(self._path, timeout=30, isolation_level=None)
            connection.row_factory = sqlite3.Row
            connection.execute("PRAGMA synchronous = FULL")
            self._thread_local.connection = connection
        return connection


def _is_unjudged(predicted_label: str, reason: str | None) -> bool:
    return is_clean_name(predicted_label) and parse_reason_code(reason or "?") in UNJUDGED_IMAGE_CODES


def get_utc_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def escape_surrogates(text: str) -> str:
    """Make `text` encodable as UTF-8. It can contain surrogates from a file name that is not valid UTF-8."""
    return text.encode(errors="backslashreplace").decode()
