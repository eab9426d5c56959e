"""`run.json`: the model, settings and inputs of a run, which resuming and reviewing it need."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from waferlens.core.errors import InputError, UsageError
from waferlens.core.settings import Record
from waferlens.formats.files import read_text
from waferlens.formats.storage import write_atomically

RUN_RECORD_FILE = "run.json"

_FORMAT_VERSION = 1


class RunRecord(Record):
    format_version: int = _FORMAT_VERSION
    model: str | None  # the model's absolute path; None for `compare`
    identity: str  # a hash of the model's files
    directory: str  # the working directory, against which relative paths are resolved
    references: str | None
    settings: dict[str, Any]
    heat_maps: bool
    lots: dict[str, str]  # maps each KLARF file to its classified copy, relative to the run directory
    lot_checksums: dict[str, int]
    finished: bool = False

    @classmethod
    def read(cls, run_directory: Path) -> RunRecord | None:
        """Return None if `run_directory` has no record."""
        path = run_directory / RUN_RECORD_FILE
        if not path.exists():
            return None
        try:
            return cls.model_validate(json.loads(read_text(path)))
        except InputError, ValidationError, ValueError:
            raise UsageError(f"{path} is damaged, or was written by a newer release of WaferLens.") from None

    def write(self, run_directory: Path) -> None:
        write_atomically(run_directory / RUN_RECORD_FILE, json.dumps(self.model_dump(), indent=1).encode())

    def get_classified_path(self, run_directory: Path, klarf_path: str) -> Path | None:
        """Return the path of the classified copy of `klarf_path`, or None if there is none.

        A run directory may come from an untrusted source, so a path outside `run_directory` is ignored.
        """
        if klarf_path not in self.lots:
            return None
        path = run_directory / self.lots[klarf_path]
        return path if path.resolve().is_relative_to(run_directory.resolve()) else None

    def list_classified_paths(self, run_directory: Path) -> list[Path]:
        paths = [self.get_classified_path(run_directory, klarf_path) for klarf_path in self.lots]
        return [path for path in paths if path is not None]
