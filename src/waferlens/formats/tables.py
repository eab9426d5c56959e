"""CSV encoding for spreadsheets: UTF-8 with a byte order mark, and escaping against formula injection."""

import codecs
import csv
import io
from collections.abc import Iterable

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


def encode_csv_header(columns: Iterable[str]) -> bytes:
    """Spreadsheets need the byte order mark to detect UTF-8."""
    return codecs.BOM_UTF8 + encode_csv_rows([columns])


def encode_csv_rows(rows: Iterable[Iterable[object]]) -> bytes:
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    for row in rows:
        writer.writerow([_format_cell(value) if isinstance(value, (str, bool)) else value for value in row])
    return buffer.getvalue().encode(errors="backslashreplace")


def unescape_csv_cell(cell: str) -> str:
    """Remove the leading apostrophe that prevents a spreadsheet from evaluating `cell` as a formula."""
    is_escaped = cell.startswith("'") and _format_cell(cell[1:]) == cell
    return cell[1:] if is_escaped else cell


def _format_cell(value: str | bool) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"'{value}" if value.lstrip(" ").startswith(_FORMULA_PREFIXES) else value
