"""Converting the records of a KLARF 1.8 file, whose lengths are in nanometers, to wafers."""

from collections import ChainMap
from functools import partial

import numpy as np

from waferlens.core.arrays import Ints
from waferlens.formats.klarf.header import WaferHeader, parse_die_indices
from waferlens.formats.klarf.lot import ClassLookup, ListedImage, Lot, RowGroup, Wafer
from waferlens.formats.klarf.records import KlarfList, KlarfRecord, RecordParser, parse_list_rows
from waferlens.formats.klarf.tokens import Tokens

_UM_PER_UNIT = 1e-3
_IMAGE_CELL_PREFIX_TOKENS = 3  # Images N {


def parse_nested_klarf(tokens: Tokens) -> Lot:
    root = RecordParser(tokens).parse_record(0)
    _check_end_of_file(tokens, root.end_index + 1)
    wafers = [_parse_wafer(tokens, record_chain) for record_chain in root.find_records("WAFERRECORD")]
    if not wafers:
        raise tokens.create_error(0, "the file has no WaferRecord")
    return Lot(root.name or "1.8", wafers, tokens, is_nested=True)


def _check_end_of_file(tokens: Tokens, index: int) -> None:
    if index + 1 >= len(tokens):
        raise tokens.create_truncation_error()
    if tokens.get_keyword(index) != "ENDOFFILE" or tokens.get_bytes(index + 1) != b";":
        raise tokens.create_error(index, "expected EndOfFile and a semicolon")
    if index + 2 < len(tokens):
        raise tokens.create_error(index + 2, "unexpected content after EndOfFile")


def _parse_wafer(tokens: Tokens, record_chain: list[KlarfRecord]) -> Wafer:
    """`record_chain` is the WaferRecord, followed by its ancestors, whose fields it inherits."""
    wafer_record = record_chain[0]
    header = WaferHeader(tokens, ChainMap(*(record.fields for record in record_chain)), _UM_PER_UNIT)
    test_records = [record for record, *_ in wafer_record.find_records("TESTRECORD")]
    inspected_dies = _parse_inspected_dies(tokens, test_records)
    area_indices = [index for record in test_records for index in record.fields.get("AREAPERTEST", [])[:1]]
    areas = tokens.parse_numbers(area_indices, "AreaPerTest")
    row_groups = [parse_list_rows(tokens, defect_list) for defect_list in wafer_record.lists.get("DEFECTLIST", ())]
    stack_file = _find_stack_file(tokens, record_chain)
    return Wafer(
        id=wafer_record.name or header.get_text("SLOTNUMBER"),
        lot=next((record.name for record in record_chain if record.record_type == "LOTRECORD"), ""),
        step=header.get_text("STEPID"),
        layout=header.parse_layout(),
        class_lookup=_resolve_class_lookup(tokens, record_chain),
        inspected_dies=inspected_dies,
        inspected_area=float(np.nansum(areas)) * _UM_PER_UNIT**2 or None,
        tokens=tokens,
        row_groups=row_groups,
        um_per_unit=_UM_PER_UNIT,
        list_images=partial(_parse_listed_images, tokens, row_groups, stack_file),
    )


def _parse_inspected_dies(tokens: Tokens, test_records: list[KlarfRecord]) -> Ints:
    indices_per_plan: list[Ints] = [np.empty(0, np.int64)]
    for record in test_records:
        for test_plan in record.lists.get("SAMPLETESTPLANLIST", ()):
            row_group = parse_list_rows(tokens, test_plan)
            x_indices = row_group.get_token_indices("XINDEX")
            y_indices = row_group.get_token_indices("YINDEX")
            if x_indices is not None and y_indices is not None:
                indices_per_plan.append(np.column_stack([x_indices, y_indices]).ravel())
    return parse_die_indices(tokens, np.concatenate(indices_per_plan))


def _find_stack_file(tokens: Tokens, record_chain: list[KlarfRecord]) -> str:
    """Return the name of the wafer's multi-page image file, or "" if no record names one."""
    for record in record_chain:
        for keyword in ("IMAGEFILENAME", "TIFFFILENAME"):
            if token_indices := record.fields.get(keyword):
                return tokens.get_text(token_indices[0])
    return ""


def _resolve_class_lookup(tokens: Tokens, record_chain: list[KlarfRecord]) -> ClassLookup:
    """Return the innermost class lookup. It is cached on its record, so that wafers share the same object."""
    for record in record_chain:
        if "CLASSLOOKUPLIST" in record.lists:
            if record.class_lookup is None:
                record.class_lookup = _parse_class_lookup(tokens, record.lists["CLASSLOOKUPLIST"][0])
            return record.class_lookup
    # A missing lookup would be inserted at the end of the wafer's parent record.
    parent = record_chain[min(1, len(record_chain) - 1)]
    if parent.class_lookup is None:
        parent.class_lookup = ClassLookup({}, count_span=None, end_offset=tokens.starts[parent.end_index])
    return parent.class_lookup


def _parse_class_lookup(tokens: Tokens, lookup_list: KlarfList) -> ClassLookup:
    row_group = parse_list_rows(tokens, lookup_list)
    number_indices = row_group.get_token_indices("CLASSNUMBER")
    name_indices = row_group.get_token_indices("CLASSNAME")
    count_index = lookup_list.count_index
    if number_indices is None or name_indices is None or count_index is None:
        raise tokens.create_error(
            lookup_list.body.start, "a ClassLookupList needs Data with the columns CLASSNUMBER and CLASSNAME"
        )
    names = {
        tokens.parse_integer(number_index, "a class number"): tokens.get_text(name_index).strip()
        for number_index, name_index in zip(number_indices.tolist(), name_indices.tolist(), strict=True)
    }
    text_columns = [column for column, column_type in lookup_list.column_types.items() if column_type == "STRING"]
    return ClassLookup(
        names,
        count_span=(tokens.starts[count_index], tokens.ends[count_index]),
        end_offset=tokens.ends[lookup_list.body.stop - 1],
        columns=row_group.columns,
        text_columns=frozenset(text_columns),
        entry_count=len(row_group),
    )


def _parse_listed_images(tokens: Tokens, row_groups: list[RowGroup], stack_file: str) -> dict[int, list[ListedImage]]:
    """An image cell has the form `Images N { ENTRY, ... }`."""
    images_by_row = {}
    first_row_index = 0
    for row_group in row_groups:
        has_entries = row_group.extra_token_counts > _IMAGE_CELL_PREFIX_TOKENS
        for row_index in np.flatnonzero(has_entries).tolist():
            cell_start = int(row_group.starts[row_index]) + (row_group.image_column or 0)
            closing_brace_index = cell_start + int(row_group.extra_token_counts[row_index])
            entries = _split_at_commas(tokens, range(cell_start + _IMAGE_CELL_PREFIX_TOKENS, closing_brace_index))
            images = [_parse_image_entry(tokens, entry, stack_file) for entry in entries if entry]
            images_by_row[first_row_index + row_index] = images
        first_row_index += len(row_group)
    return images_by_row


def _split_at_commas(tokens: Tokens, token_indices: range) -> list[list[int]]:
    entries: list[list[int]] = [[]]
    for index in token_indices:
        if tokens.get_bytes(index) == b",":
            entries.append([])
        else:
            entries[-1].append(index)
    return entries


def _parse_image_entry(tokens: Tokens, entry: list[int], stack_file: str) -> ListedImage:
    """The tokens at the indices in `entry` are `"path" "JPG" 1 "label"`, or a page of `stack_file` and its type."""
    image_type = tokens.get_text(entry[-1]) if len(entry) > 1 else ""
    has_path = tokens.get_bytes(entry[0]).startswith(b'"')
    if not has_path:
        return ListedImage(stack_file, tokens.parse_integer(entry[0], "an image page"), image_type)
    page = None
    if len(entry) > 2 and tokens.get_keyword(entry[1]).startswith("TIF") and tokens.get_bytes(entry[2]).isdigit():
        page = tokens.parse_integer(entry[2], "an image page")
    return ListedImage(tokens.get_text(entry[0]), page, image_type)
