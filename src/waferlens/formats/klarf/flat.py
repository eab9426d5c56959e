"""Parser for KLARF 1.1, 1.2 and 1.7, where each statement is a keyword, its values and a semicolon."""

from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np

from waferlens.core.errors import InputError
from waferlens.formats.klarf.flat_rows import (
    DefectList,
    ImageListEncoding,
    list_image_encodings,
    parse_listed_images,
    split_defect_rows,
)
from waferlens.formats.klarf.header import WaferHeader, parse_die_indices
from waferlens.formats.klarf.lot import ClassLookup, Lot, Wafer
from waferlens.formats.klarf.tokens import Tokens

_UM_PER_UNIT = 1
_LIST_KEYWORDS = ("DEFECTLIST", "SUMMARYLIST")
# One of these at the start of a line inside a statement indicates a missing semicolon.
_RESERVED_KEYWORDS = frozenset(
    b"LOTID WAFERID STEPID SAMPLESIZE DIEPITCH DIEORIGIN SAMPLECENTERLOCATION CLASSLOOKUP SAMPLETESTPLAN AREAPERTEST "
    b"TIFFFILENAME DEFECTRECORDSPEC DEFECTLIST".split()
)
# The semicolon check skips these statements, which are validated separately or contain column names.
_TABLE_KEYWORDS = ("DEFECTLIST", "DEFECTRECORDSPEC", "SUMMARYSPEC")
_MAX_SEMICOLON_CHECK_TOKENS = 16  # per statement


@dataclass
class _WaferSection:
    """The statements of one wafer, including those inherited from the previous wafer. Values are token indices."""

    fields: dict[str, range]
    class_lookup: ClassLookup
    wafer_id_index: int | None = None
    defect_lists: list[DefectList] = field(default_factory=list)
    test_plans: list[range] = field(default_factory=list)
    area_indices: list[int] = field(default_factory=list)
    has_list: bool = False  # once true, further header statements belong to the next wafer


def parse_flat_klarf(tokens: Tokens) -> Lot:
    """Try each image list encoding. If none fits, raise the error of the standard encoding."""
    sections, fields = _parse_sections(tokens)
    version = ".".join(map(tokens.get_text, fields.get("FILEVERSION", ()))) or "1.2"
    errors = []
    for encoding in list_image_encodings(tokens, fields.get("TIFFSPEC")):
        page_counts: Counter[str] = Counter()
        try:
            wafers = [_parse_wafer(tokens, section, encoding, page_counts) for section in sections]
        except InputError as error:
            errors.append(error)
        else:
            # A fallback encoding is accepted only if it finds images; otherwise it would hide a malformed row.
            if not errors or page_counts.total():
                return Lot(version, wafers, tokens)
    raise errors[0]


def _iterate_statements(tokens: Tokens) -> Iterator[tuple[str, range]]:
    """Yield the keyword and the token indices of the values for each statement before EndOfFile."""
    start = 0
    for stop in array("q", tokens.find_delimiters(";").tobytes()):
        if start < stop:
            keyword = tokens.get_keyword(start)
            if not (keyword[:1].isalpha() and keyword.isascii()):
                raise tokens.create_error(start, f"expected a keyword, but found {tokens.get_excerpt(start)!a}")
            if keyword == "ENDOFFILE":
                if stop + 1 < len(tokens):
                    raise tokens.create_error(stop + 1, "unexpected content after EndOfFile")
                return
            if keyword not in _TABLE_KEYWORDS:
                _check_missing_semicolon(tokens, start, stop)
            yield keyword, range(start + 1, stop)
        start = stop + 1
    raise tokens.create_truncation_error()


def _check_missing_semicolon(tokens: Tokens, start: int, stop: int) -> None:
    for index in range(start + 1, min(stop, start + _MAX_SEMICOLON_CHECK_TOKENS)):
        if tokens.get_bytes(index).upper() in _RESERVED_KEYWORDS and tokens.is_line_start(index):
            raise tokens.create_error(index - 1, f"a semicolon is missing before {tokens.get_text(index)}")


def _parse_sections(tokens: Tokens) -> tuple[list[_WaferSection], dict[str, range]]:
    """Return one section per wafer, and the last values of each header keyword in the file."""
    fields: dict[str, range] = {}
    class_lookup = ClassLookup({}, count_span=None, end_offset=-1)
    columns = None
    tiff_file = ""
    section = _WaferSection(fields, class_lookup)
    sections = [section]
    for keyword, values in _iterate_statements(tokens):
        keyword_index = values.start - 1
        if keyword == "WAFERID":
            if section.wafer_id_index is not None:
                _require_defect_list(tokens, section)
                section = _WaferSection(fields, class_lookup)
                sections.append(section)
            section.wafer_id_index = keyword_index
        elif keyword == "CLASSLOOKUP":
            class_lookup = _parse_class_lookup(tokens, values)
            if not section.has_list or section.class_lookup.count_span is None:
                section.class_lookup = class_lookup
        elif keyword == "DEFECTRECORDSPEC":
            columns = _parse_column_names(tokens, values)
            if section.class_lookup.end_offset < 0:  # a missing ClassLookup would be inserted before this statement
                section.class_lookup.end_offset = tokens.starts[keyword_index]
        elif keyword == "TIFFFILENAME":
            tiff_file = tokens.get_span_text(values)
        elif keyword == "SAMPLETESTPLAN":
            section.test_plans.append(values[1:])
        elif keyword == "AREAPERTEST":
            section.area_indices += values[:1]
        elif keyword == "DEFECTLIST":
            if columns is not None:
                section.defect_lists.append(DefectList(values, columns, tiff_file))
            elif values:
                raise tokens.create_error(keyword_index, "a DefectList must be preceded by a DefectRecordSpec")
        if keyword not in _LIST_KEYWORDS:
            fields[keyword] = values
        elif not section.has_list:
            section.fields = dict(fields)
            section.has_list = True
    _require_defect_list(tokens, section)
    for previous_section, section in pairwise(sections):
        if not section.test_plans and not section.area_indices:
            section.test_plans = previous_section.test_plans
            section.area_indices = previous_section.area_indices
    return sections, fields


def _require_defect_list(tokens: Tokens, section: _WaferSection) -> None:
    if not section.has_list:
        error_index = len(tokens) if section.wafer_id_index is None else section.wafer_id_index
        raise tokens.create_error(error_index, "this wafer has no DefectList")


def _parse_column_names(tokens: Tokens, values: range) -> tuple[str, ...]:
    names = tuple(map(tokens.get_keyword, values[1:]))
    declared_count = tokens.parse_integer(values.start, "the DefectRecordSpec column count")
    if declared_count != len(names) or not names:
        raise tokens.create_error(
            values.start, f"DefectRecordSpec declares {declared_count} columns, but names {len(names)}"
        )
    if len(set(names)) < len(names):
        duplicate_name, _ = Counter(names).most_common(1)[0]
        raise tokens.create_error(values.start, f"DefectRecordSpec names the column {duplicate_name} more than once")
    return names


def _parse_class_lookup(tokens: Tokens, values: range) -> ClassLookup:
    tokens.parse_integer(values.start, "the ClassLookup entry count")  # validated, but not used
    names: dict[int, str] = {}
    pending_number = None
    entry_count = 0
    for index in values[1:]:
        if pending_number is not None:
            names.setdefault(pending_number, tokens.get_text(index).strip())
            pending_number = None
            continue
        # Some tools write a quoted class code after the name, which is skipped.
        is_class_code = entry_count > 0 and tokens.get_bytes(index).startswith(b'"')
        if not is_class_code:
            pending_number = tokens.parse_integer(index, "a class number")
            entry_count += 1
    if pending_number is not None:
        raise tokens.create_error(values[-1], f"class {pending_number} has no name")
    count_span = (tokens.starts[values.start], tokens.ends[values.start])
    return ClassLookup(names, count_span, end_offset=tokens.ends[values[-1]], entry_count=entry_count)


def _parse_wafer(
    tokens: Tokens, section: _WaferSection, encoding: ImageListEncoding, page_counts: Counter[str]
) -> Wafer:
    """`page_counts` accumulates the number of images per TIFF file across all wafers."""
    header = WaferHeader(tokens, section.fields, _UM_PER_UNIT)
    row_groups, image_cells = split_defect_rows(tokens, section.defect_lists, encoding, page_counts)
    for test_plan in section.test_plans:
        if len(test_plan) % 2:
            raise tokens.create_error(test_plan[-1], "each die in SampleTestPlan needs an x index and a y index")
    inspected_dies = parse_die_indices(tokens, [index for test_plan in section.test_plans for index in test_plan])
    areas = tokens.parse_numbers(section.area_indices, "AreaPerTest")
    return Wafer(
        id=header.get_text("WAFERID") or header.get_text("SLOT"),
        lot=header.get_text("LOTID"),
        step=header.get_text("STEPID"),
        layout=header.parse_layout(),
        class_lookup=section.class_lookup,
        inspected_dies=inspected_dies,
        inspected_area=float(np.nansum(areas)) or None,
        tokens=tokens,
        row_groups=row_groups,
        um_per_unit=_UM_PER_UNIT,
        list_images=partial(parse_listed_images, tokens, image_cells, encoding),
    )
