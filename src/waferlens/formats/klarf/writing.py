"""Replacing the class numbers of a KLARF file, while all other bytes stay unchanged."""

from collections import defaultdict
from collections.abc import Mapping

from waferlens.formats.klarf.lot import ClassLookup, Lot

_NEWLINE_DETECTION_BYTES = 4096
_NESTED_ENTRY_INDENT = " " * 9
_FLAT_LOOKUP_TEMPLATE = "ClassLookup {entry_count}{entries};\n"
_NESTED_LOOKUP_TEMPLATE = (
    "  List ClassLookupList\n"
    "    {{\n"
    "      Columns 2 {{ int32 CLASSNUMBER, string CLASSNAME }}\n"
    "      Data {entry_count}\n"
    "      {{{entries}\n"
    "      }}\n"
    "    }}\n"
    "  "
)

type _Edit = tuple[int, int, bytes]  # start offset, end offset, replacement


def replace_class_numbers(
    lot: Lot, column: str, class_numbers: Mapping[tuple[int, int], int], class_names: Mapping[int, str]
) -> bytes:
    """Return the file content with `class_numbers`, keyed by wafer index and row index, written to `column`.

    A new number that is missing from the wafer's class lookup is added to it, with its name from `class_names`.
    """
    tokens = lot.tokens
    token_indices = [wafer.get_token_indices(column) for wafer in lot.wafers]
    old_numbers = [wafer.parse_column(column, require_integers=True) for wafer in lot.wafers]
    edits: list[_Edit] = []
    numbers_by_lookup: dict[ClassLookup, set[int]] = defaultdict(set)
    for (wafer_index, row_index), number in class_numbers.items():
        if old_numbers[wafer_index][row_index] != number:
            token_index = token_indices[wafer_index][row_index]
            edits.append((tokens.starts[token_index], tokens.ends[token_index], b"%d" % number))
            numbers_by_lookup[lot.wafers[wafer_index].class_lookup].add(number)
    for lookup, numbers in numbers_by_lookup.items():
        new_classes = {number: class_names[number] for number in sorted(numbers - lookup.names.keys())}
        if new_classes:
            edits += _create_lookup_edits(lot, lookup, new_classes)
    return _apply_edits(tokens.content, edits)


def sanitize_class_name(name: str) -> str:
    """KLARF has no escape sequence for a double quote or a line break inside a string."""
    return " ".join(name.replace('"', "'").split())


def _create_lookup_edits(lot: Lot, lookup: ClassLookup, new_classes: dict[int, str]) -> list[_Edit]:
    """Append `new_classes` to `lookup`, or insert a class lookup if the file has none."""
    content = lot.tokens.content
    entries = "".join(_format_lookup_entry(lookup, number, name, lot.is_nested) for number, name in new_classes.items())
    entry_count = lookup.entry_count + len(new_classes)
    edits: list[_Edit] = []
    if lookup.count_span:
        edits.append((*lookup.count_span, b"%d" % entry_count))
        is_last_entry_unterminated = lot.is_nested and content[lookup.end_offset - 1] not in b";{"
        inserted_text = f";{entries}" if is_last_entry_unterminated else entries
    else:
        template = _NESTED_LOOKUP_TEMPLATE if lot.is_nested else _FLAT_LOOKUP_TEMPLATE
        inserted_text = template.format(entry_count=entry_count, entries=entries)
    if b"\r\n" in content[:_NEWLINE_DETECTION_BYTES]:
        inserted_text = inserted_text.replace("\n", "\r\n")
    edits.append((lookup.end_offset, lookup.end_offset, inserted_text.encode()))
    return edits


def _format_lookup_entry(lookup: ClassLookup, number: int, name: str, is_nested: bool) -> str:
    cells = []
    for column in lookup.columns:
        if column == "CLASSNUMBER":
            cells.append(str(number))
        elif column == "CLASSNAME":
            cells.append(f'"{sanitize_class_name(name)}"')
        elif column in lookup.text_columns:
            cells.append('""')
        else:
            cells.append("0")
    row = " ".join(cells)
    return f"\n{_NESTED_ENTRY_INDENT}{row};" if is_nested else f"\n {row}"


def _apply_edits(content: bytes, edits: list[_Edit]) -> bytes:
    parts = []
    offset = 0
    for start, end, replacement in sorted(edits):
        parts += [content[offset:start], replacement]
        offset = end
    parts.append(content[offset:])
    return b"".join(parts)
