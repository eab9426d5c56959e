"""Writes a run's directory incrementally, so that the run can be resumed after being killed at any point."""

import io
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path, PurePath
from typing import Any, Self

from waferlens.core.errors import InputError, UsageError
from waferlens.core.result import Result
from waferlens.core.settings import ReadSettings
from waferlens.formats.defect_table import DEFECTS_FILE
from waferlens.formats.masks import list_map_files, stage_map_files
from waferlens.formats.pages import Page
from waferlens.formats.results import RESULTS_FILE, encode_result_line, read_results
from waferlens.formats.storage import AppendOnlyFile, replace_files
from waferlens.imaging.drawing import render_result
from waferlens.inference.inputs import InputList
from waferlens.inference.pipeline import read_source
from waferlens.runs.input_checksums import CHECKSUM_LINE_BYTES, CHECKSUMS_FILE, InputChecksums
from waferlens.runs.record import RUN_RECORD_FILE, RunRecord

REPORT_FILE = "report.html"
WAFERS_FILE = "wafers.csv"
RUN_FILES = (RESULTS_FILE, DEFECTS_FILE, REPORT_FILE, RUN_RECORD_FILE)

_FIELDS_IGNORED_ON_RESUME: dict[str, Any] = {"finished": True, "model": True, "settings": {"threads"}}
_DESCRIPTION_BY_FIELD = {
    "format_version": "another format version",
    "identity": "another model",
    "directory": "another working directory",
    "references": "other references",
    "settings": "other settings",
    "heat_maps": "another value of --heat-maps",
    "lots": "other inputs",
    "lot_checksums": "other KLARF files",
}
_RESUME_HINT = "Repeat the original command, or use --overwrite to start again."


class CannotResumeError(UsageError):
    """The run in the directory does not match the current model, settings or inputs."""


class RunDirectory:
    """A context manager for a run's open files.

    The files of a previous run are deleted only after the first new result has been written.
    """

    def __init__(
        self,
        path: Path,
        record: RunRecord,
        inputs: InputList,
        checksums: InputChecksums,
        identities: tuple[str, str],
        resume: bool,
    ) -> None:
        self._path = path
        self._record = record
        self._inputs = inputs
        self._checksums = checksums
        self._identities = identities  # under which a stored record may name the same predictor
        self._is_resumed = resume and (path / RESULTS_FILE).exists()
        self._reused_count = 0
        self._reused_bytes = 0
        if self._is_resumed:
            self._check_stored_record()
            self._reused_count, self._reused_bytes = self._find_valid_prefix()
        self._line_count = self._reused_count
        self._pending_checksums: deque[bytes] = deque()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._replacement = stack.enter_context(ExitStack())
            if self._is_resumed:
                stale_map_files = list_map_files(self._path / RESULTS_FILE, self._reused_bytes)
            else:
                self._replacement.enter_context(replace_files(self._path, self._list_replaced_files()))
                stale_map_files = []
            self.defect_table = stack.enter_context(AppendOnlyFile(self._path / DEFECTS_FILE))
            self._record.write(self._path)
            for name in stale_map_files:
                (self._path / name).unlink(missing_ok=True)
            self._results_file = stack.enter_context(AppendOnlyFile(self._path / RESULTS_FILE, self._reused_bytes))
            checksum_bytes = self._reused_count * CHECKSUM_LINE_BYTES
            self._checksums_file = stack.enter_context(AppendOnlyFile(self._path / CHECKSUMS_FILE, checksum_bytes))
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *exception_info: Any) -> None:
        self._exit_stack.__exit__(*exception_info)

    def replay_results(self, settings: ReadSettings) -> Iterator[Result]:
        """Yield the stored results that a resumed run reuses."""
        stored_results = islice(read_results(self._path / RESULTS_FILE), self._reused_count)
        for (result, _), page in zip(stored_results, self._inputs.iterate_pages(), strict=False):
            yield replace(result, reopen=partial(read_source, page, settings), renderer=render_result)

    def iterate_remaining_pages(self) -> Iterator[Page]:
        """Each checksum is computed before its image is read, so that a later resume detects a change in between."""
        for page in islice(self._inputs.iterate_pages(), self._reused_count, None):
            self._pending_checksums.append(self._checksums.compute_line(page))
            yield page

    def append_result(self, result: Result, encoded_maps: dict[str, bytes]) -> Result:
        """Write `result` and its maps, and return it with the path of its mask."""
        self._line_count += 1
        self._checksums_file.append(self._pending_checksums.popleft())
        with stage_map_files(self._path, result, self._line_count, encoded_maps) as mask_path:
            if mask_path:
                result = replace(result, mask=mask_path)
            self._results_file.append(encode_result_line(result))
        self._replacement.close()
        return result

    def _list_replaced_files(self) -> list[str]:
        try:
            previous_record = RunRecord.read(self._path)
        except UsageError:
            previous_record = None
        previous_klarf_paths = previous_record.list_classified_paths(self._path) if previous_record else []
        _check_inputs_not_overwritten([*self._inputs.lots, *self._inputs.lot_errors], previous_klarf_paths)
        lot_files = [str(path.relative_to(self._path)) for path in previous_klarf_paths]
        lot_files += self._record.lots.values()
        if lot_files:
            lot_files.append(WAFERS_FILE)
        return [*RUN_FILES, CHECKSUMS_FILE, *lot_files, *list_map_files(self._path / RESULTS_FILE)]

    def _check_stored_record(self) -> None:
        stored_record = RunRecord.read(self._path)
        if stored_record is None:
            raise CannotResumeError(
                f"Cannot resume: {self._path} has no {RUN_RECORD_FILE}. Use --overwrite to start again."
            )
        if stored_record.identity in self._identities:
            stored_record = stored_record.model_copy(update={"identity": self._record.identity})
        stored_values = stored_record.model_dump(exclude=_FIELDS_IGNORED_ON_RESUME)
        current_values = self._record.model_dump(exclude=_FIELDS_IGNORED_ON_RESUME)
        changed_fields = [name for name, value in current_values.items() if value != stored_values[name]]
        if changed_fields:
            difference = _DESCRIPTION_BY_FIELD.get(changed_fields[0], f"another value of {changed_fields[0]}")
            raise CannotResumeError(f"Cannot resume: the run in {self._path} used {difference}. {_RESUME_HINT}")

    def _find_valid_prefix(self) -> tuple[int, int]:
        """Return the number of leading results whose inputs are unchanged, and their size in bytes."""
        checksums_path = self._path / CHECKSUMS_FILE
        stored_checksums = io.BytesIO(checksums_path.read_bytes() if checksums_path.exists() else b"")
        pages = self._inputs.iterate_pages()
        line_count = 0
        byte_count = 0
        is_valid = True
        # A power failure can corrupt the end of the file; those images are inspected again.
        with suppress(InputError):
            for result, line in read_results(self._path / RESULTS_FILE):
                page = next(pages, None)
                if page is None or (page.path, page.index) != (result.image, result.page):
                    raise CannotResumeError(f"Cannot resume: the inputs have changed at {result.image}. {_RESUME_HINT}")
                is_valid = (
                    is_valid
                    and stored_checksums.readline() == self._checksums.compute_line(page)
                    and (result.mask is None or (self._path / result.mask).exists())
                )
                if is_valid:
                    line_count += 1
                    byte_count += len(line)
        return line_count, byte_count


def assign_output_names(
    klarf_files: Iterable[str], output_directory: Path, reserved_names: Iterable[str]
) -> dict[str, str]:
    """Map each KLARF file to the relative path of its classified copy.

    The copy keeps the file's name. If that name is already used, the copy goes into a numbered subdirectory.
    """
    output_names = {}
    used_names = {name.casefold() for name in reserved_names}
    for number, klarf_file in enumerate(klarf_files, 1):
        name = PurePath(klarf_file).name
        output_names[klarf_file] = f"klarf_{number}/{name}" if name.casefold() in used_names else name
        used_names.add(name.casefold())
    _check_inputs_not_overwritten(output_names, [output_directory / name for name in output_names.values()])
    return output_names


def _check_inputs_not_overwritten(input_paths: Iterable[str], output_paths: Iterable[Path]) -> None:
    conflicts = set(map(os.path.realpath, input_paths)) & set(map(os.path.realpath, output_paths))
    if conflicts:
        raise UsageError(
            f"{min(conflicts)} is an input, and inputs are never overwritten. Choose another directory for --out."
        )
