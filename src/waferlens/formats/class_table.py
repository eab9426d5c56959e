"""Reader for CSV tables that assign a class to each image."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from waferlens.core.errors import InputError
from waferlens.formats.files import is_image_name, read_text
from waferlens.formats.tables import unescape_csv_cell

TABLE_SUFFIXES = (".csv", ".tsv")

_DELIMITERS = ",;\t|"
# Header patterns for each field of ClassTableRow, in order of priority.
_HEADER_PATTERNS = {
    "file": (r"(image|img|file)?(file|path|filename|filepath)s?|(image|img)(name|s)?", r"(image|img)id|name|id"),
    "label": (r"(defect)?(class|label)(name|e?s)?", r"category|(defect)?type|defects?|target|(class|label)(id|number)"),
    "split": (r"split|subset|set",),
    "page": (r"page",),
}

type _Line = tuple[int, list[str]]  # line number and cells


class NoTableError(InputError):
    """The file has no image column and class column."""


@dataclass(frozen=True)
class ClassTableRow:
    location: str  # file and line number, for messages
    file: str
    label: str
    split: str = ""
    page: str = ""


class _Table(NamedTuple):
    data_lines: list[_Line]
    column_indices: dict[str, int]  # by field of ClassTableRow
    column_count: int


def read_class_table(path: Path, problems: list[str]) -> list[ClassTableRow]:
    """Lines above the header are skipped, and a two-column table needs no header. Invalid rows go to `problems`."""
    text = read_text(path)
    lines_per_delimiter = [_split_lines(text, delimiter, path) for delimiter in _DELIMITERS]
    for lines in lines_per_delimiter:
        if table := _find_table_with_header(lines, path):
            return _parse_rows(table, path, problems)
    for lines in lines_per_delimiter:
        if table := _find_table_without_header(lines):
            return _parse_rows(table, path, problems)
    raise NoTableError(f"{path}: no columns named `file` and `class` were found")


def _split_lines(text: str, delimiter: str, path: Path) -> list[_Line]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{path}:{reader.line_num}: {error}") from None
    return [(line_number, cells) for line_number, cells in lines if any(cells)]


def _find_table_with_header(lines: list[_Line], path: Path) -> _Table | None:
    for line_index, (line_number, header) in enumerate(lines):
        if any(map(is_image_name, header)):
            break
        matches = _match_header_cells(header)
        if "file" not in matches or "label" not in matches:
            continue
        for indices in matches.values():
            if len(indices) > 1:
                raise InputError(
                    f"{path}:{line_number}: the columns '{header[indices[0]]}' and '{header[indices[1]]}' "
                    "mean the same; remove or rename one of them"
                )
        data_lines = [(number, cells) for number, cells in lines[line_index + 1 :] if cells != header]
        column_indices = {field_name: indices[0] for field_name, indices in matches.items()}
        return _Table(data_lines, column_indices, len(header))
    return None


def _match_header_cells(header: list[str]) -> dict[str, list[int]]:
    """Map each field to the indices of the columns that match its first matching pattern."""
    normalized_cells = [re.sub("[^a-z]", "", cell.lower()) for cell in header]
    matches = {}
    for field_name, patterns in _HEADER_PATTERNS.items():
        for pattern in patterns:
            indices = [index for index, cell in enumerate(normalized_cells) if re.fullmatch(pattern, cell)]
            if indices:
                matches[field_name] = indices
                break
    return matches


def _find_table_without_header(lines: list[_Line]) -> _Table | None:
    """Infer the columns from the first line that contains an image name."""
    first_index = next((index for index, (_, cells) in enumerate(lines) if any(map(is_image_name, cells))), None)
    if first_index is None:
        return None
    # Below a header without a class column, the second column contains something else, such as the split.
    if first_index > 0:
        _, previous_cells = lines[first_index - 1]
        if sum(map(bool, previous_cells)) > 1:
            return None
    _, cells = lines[first_index]
    file_indices = [index for index, cell in enumerate(cells) if is_image_name(cell)]
    label_indices = [index for index, cell in enumerate(cells) if cell and index not in file_indices]
    if len(file_indices) != 1 or len(label_indices) != 1:
        return None
    column_indices = {"file": file_indices[0], "label": label_indices[0]}
    return _Table(lines[first_index:], column_indices, max(column_indices.values()) + 1)


def _parse_rows(table: _Table, path: Path, problems: list[str]) -> list[ClassTableRow]:
    rows = []
    for line_number, cells in table.data_lines:
        values = {
            field_name: unescape_csv_cell(cells[index]) if index < len(cells) else ""
            for field_name, index in table.column_indices.items()
        }
        row = ClassTableRow(f"{path}:{line_number}", **values)
        if any(cells[table.column_count :]):
            problems.append(
                f"{row.location}: the row has more cells than the table's {table.column_count} columns; "
                "put quotes around a name that contains the delimiter"
            )
        elif not row.file:
            problems.append(f"{row.location}: the file name is empty")
        elif "\n" in row.label:
            problems.append(f"{row.location}: the class name contains a line break; check for an unclosed quote")
        else:
            rows.append(row)
    return rows
