"""Parser for the syntax of KLARF 1.8: records that contain fields, lists and other records."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from waferlens.core.arrays import Ints
from waferlens.formats.klarf.lot import ClassLookup, RowGroup
from waferlens.formats.klarf.tokens import ASCII_LOWERCASE_BIT, Tokens

_MAX_NESTING_DEPTH = 32
_END_OF_FILE_SEARCH_BYTES = 200


@dataclass
class KlarfList:
    """`List NAME { Columns N { TYPE NAME, ... } Data N { ROW; ... } }`. All positions are token indices."""

    column_types: dict[str, str]  # by column name
    count_index: int | None  # the row count after `Data`; None if the list has no Data
    body: range
    row_ends: Ints


@dataclass
class KlarfRecord:
    """`Record TYPE "NAME" { ... }`, where the name is optional. All positions are token indices."""

    record_type: str
    name: str
    end_index: int  # the closing brace
    fields: dict[str, Sequence[int]] = field(default_factory=dict)
    lists: dict[str, list[KlarfList]] = field(default_factory=dict)
    children: list[KlarfRecord] = field(default_factory=list)
    class_lookup: ClassLookup | None = None

    def find_records(self, record_type: str) -> Iterator[list[KlarfRecord]]:
        """Yield one list per record of `record_type`: that record, followed by its ancestors up to `self`."""
        if self.record_type == record_type:
            yield [self]
        for child in self.children:
            for record_chain in child.find_records(record_type):
                yield [*record_chain, self]


class RecordParser:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._semicolons = tokens.find_delimiters(";")
        opening_braces = tokens.find_delimiters("{")
        closing_braces = tokens.find_delimiters("}")
        has_end_of_file = b"endoffile" in tokens.content[-_END_OF_FILE_SEARCH_BYTES:].lower()
        if len(opening_braces) > len(closing_braces) and not has_end_of_file:
            raise tokens.create_truncation_error()
        self._braces = np.sort(np.concatenate([opening_braces, closing_braces]))
        depth_changes = np.where(tokens.first_bytes[self._braces] == ord("{"), 1, -1)
        # A closing brace gets the depth of its opening brace, so the two alternate within each depth.
        self._brace_depths = np.cumsum(depth_changes) + (depth_changes < 0)
        max_depth = min(self._brace_depths.max(initial=0), _MAX_NESTING_DEPTH)
        self._braces_by_depth = [self._braces[self._brace_depths == depth] for depth in range(max_depth + 1)]

    def parse_record(self, start_index: int) -> KlarfRecord:
        """`start_index` is the token index of the keyword `Record`."""
        tokens = self._tokens
        has_name = tokens.get_bytes(start_index + 2) != b"{"
        record_name = tokens.get_text(start_index + 2) if has_name else ""
        body = self._find_block(start_index + (3 if has_name else 2))
        record = KlarfRecord(tokens.get_keyword(start_index + 1), record_name, end_index=body.stop)
        index = body.start
        while index < body.stop:
            keyword = tokens.get_keyword(index)
            name = tokens.get_keyword(index + 1)
            if keyword == "RECORD":
                child = self.parse_record(index)
                record.children.append(child)
                index = child.end_index + 1
            elif keyword == "FIELD":  # Field NAME N { VALUE, ... }
                block = self._find_block(index + 3)
                record.fields[name] = self._remove_commas(block)
                index = block.stop + 1
            elif keyword == "LIST":
                block = self._find_block(index + 2)
                record.lists.setdefault(name, []).append(self._parse_list(block))
                index = block.stop + 1
            elif keyword == ";":
                index += 1
            else:
                raise tokens.create_error(
                    index, f"expected Record, Field or List, but found '{tokens.get_excerpt(index)}'"
                )
        return record

    def _parse_list(self, block: range) -> KlarfList:
        tokens = self._tokens
        if tokens.get_keyword(block.start) != "COLUMNS":
            raise tokens.create_error(block.start, "a List must begin with Columns")
        columns_block = self._find_block(block.start + 2)
        keywords = [tokens.get_keyword(index) for index in self._remove_commas(columns_block)]
        column_types = dict(zip(keywords[1::2], keywords[::2], strict=False))
        if len(keywords) != 2 * len(column_types):
            raise tokens.create_error(block.start, "each of the Columns must have a type and a unique name")
        declared_count = tokens.parse_integer(block.start + 1, "the column count")
        if declared_count != len(column_types):
            raise tokens.create_error(
                block.start, f"the List declares {declared_count} columns, but names {len(column_types)}"
            )
        data_index = columns_block.stop + 1
        if data_index == block.stop:
            return KlarfList(column_types, None, range(block.stop, block.stop), np.empty(0, np.int64))
        if tokens.get_keyword(data_index) != "DATA":
            raise tokens.create_error(data_index, f"expected Data, but found '{tokens.get_excerpt(data_index)}'")
        body = self._find_block(data_index + 2)
        if body.stop + 1 != block.stop:
            raise tokens.create_error(data_index, "a List must end with its Data block")
        semicolons_start, semicolons_stop = np.searchsorted(self._semicolons, (body.start, body.stop))
        row_ends = self._semicolons[semicolons_start:semicolons_stop]
        if body and tokens.get_bytes(body[-1]) != b";":  # the last row may omit its semicolon
            row_ends = np.append(row_ends, body.stop)
        return KlarfList(column_types, data_index + 1, body, row_ends)

    def _find_block(self, opening_index: int) -> range:
        """Return the token indices between the brace at `opening_index` and its matching closing brace."""
        tokens = self._tokens
        if tokens.get_bytes(opening_index) != b"{":
            raise tokens.create_error(opening_index, f"expected {{, but found '{tokens.get_excerpt(opening_index)}'")
        depth = self._brace_depths[np.searchsorted(self._braces, opening_index)]
        if 0 < depth <= _MAX_NESTING_DEPTH:
            braces = self._braces_by_depth[depth]
            closing_position = np.searchsorted(braces, opening_index) + 1
            if closing_position < len(braces):
                return range(opening_index + 1, int(braces[closing_position]))
        raise tokens.create_error(opening_index, "this brace is never closed")

    def _remove_commas(self, token_indices: range) -> list[int]:
        return [index for index in token_indices if self._tokens.get_bytes(index) != b","]


def parse_list_rows(tokens: Tokens, klarf_list: KlarfList) -> RowGroup:
    columns = tuple(klarf_list.column_types)
    row_ends = klarf_list.row_ends
    row_starts = np.concatenate([[klarf_list.body.start], row_ends + 1])[:-1].astype(np.int64)
    is_nonempty = row_starts < row_ends
    row_starts = row_starts[is_nonempty]
    extra_token_counts = row_ends[is_nonempty] - row_starts - len(columns)
    is_valid = extra_token_counts == 0
    column_types = list(klarf_list.column_types.values())
    image_column = column_types.index("IMAGELIST") if "IMAGELIST" in column_types else None
    has_extra_tokens = extra_token_counts > 0
    if image_column is not None and has_extra_tokens.any():
        # Extra tokens are valid only in an image cell: Images N { ... }
        cell_starts = row_starts[has_extra_tokens] + image_column
        has_keyword = (tokens.first_bytes[cell_starts] | ASCII_LOWERCASE_BIT) == ord("i")
        has_opening_brace = tokens.first_bytes[cell_starts + 2] == ord("{")
        has_closing_brace = tokens.first_bytes[cell_starts + extra_token_counts[has_extra_tokens]] == ord("}")
        is_valid[has_extra_tokens] = has_keyword & has_opening_brace & has_closing_brace
    if not is_valid.all():
        raise tokens.create_row_error(int(row_starts[~is_valid][0]), len(columns))
    return RowGroup(columns, row_starts, extra_token_counts, image_column)
