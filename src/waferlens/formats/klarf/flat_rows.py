"""Splitting a flat DefectList into rows. Line breaks are insignificant; a row's length depends on its image count."""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from waferlens.core.errors import InputError
from waferlens.formats.klarf.lot import ListedImage, RowGroup
from waferlens.formats.klarf.tokens import ASCII_LOWERCASE_BIT, Tokens

_DEFAULT_VALUES_PER_IMAGE = 2  # page and image type
_MAX_IMAGE_COUNT_DIGITS = 4


@dataclass(frozen=True)
class DefectList:
    token_range: range
    columns: tuple[str, ...]
    tiff_file: str  # the value of the preceding TiffFileName


class ImageListEncoding(NamedTuple):
    repeats_count: bool  # IMAGELIST begins with the image count
    values_per_image: int


class ImageCell(NamedTuple):
    """The unparsed image list of one row."""

    row_index: int
    file: str
    image_count: int
    first_token_index: int | None  # None if the row lists no pages
    previous_page_count: int | None = None  # the images of preceding rows in `file`; None for a single-image file


def list_image_encodings(tokens: Tokens, tiff_spec: range | None) -> list[ImageListEncoding]:
    """Return the candidate encodings, standard first. The second value of TiffSpec may be `values_per_image`."""
    value_counts = [_DEFAULT_VALUES_PER_IMAGE]
    if tiff_spec and len(tiff_spec) > 1:
        declared_count = tokens.get_bytes(tiff_spec[1])
        if declared_count.isdigit() and int(declared_count) not in (0, _DEFAULT_VALUES_PER_IMAGE):
            value_counts.append(int(declared_count))
    return [
        ImageListEncoding(repeats_count, value_count) for repeats_count in (True, False) for value_count in value_counts
    ]


def split_defect_rows(
    tokens: Tokens, defect_lists: list[DefectList], encoding: ImageListEncoding, page_counts: Counter[str]
) -> tuple[list[RowGroup], list[ImageCell]]:
    """Also adds the number of listed images per file to `page_counts`."""
    row_groups: list[RowGroup] = []
    image_cells: list[ImageCell] = []
    for columns, consecutive_lists in groupby(defect_lists, lambda defect_list: defect_list.columns):
        first_row_index = sum(map(len, row_groups))
        splitter = _RowSplitter(tokens, columns, encoding, first_row_index, page_counts)
        for defect_list in consecutive_lists:
            for token_range, file in _split_at_file_names(tokens, defect_list):
                splitter.add_rows(token_range, file, has_inline_file_name=file != defect_list.tiff_file)
        row_groups.append(splitter.build_row_group())
        image_cells += splitter.image_cells
    return row_groups, image_cells


def parse_listed_images(
    tokens: Tokens, image_cells: list[ImageCell], encoding: ImageListEncoding
) -> dict[int, list[ListedImage]]:
    def parse_image(cell: ImageCell, image_index: int) -> ListedImage:
        if cell.first_token_index is not None:
            token_index = cell.first_token_index + image_index * encoding.values_per_image
            image_type = tokens.get_text(token_index + 1) if encoding.values_per_image > 1 else ""
            return ListedImage(cell.file, tokens.parse_integer(token_index, "a page in IMAGELIST"), image_type)
        if cell.previous_page_count is None:
            return ListedImage(cell.file, None, "")
        return ListedImage(cell.file, cell.previous_page_count + image_index + 1, "", is_page_inferred=True)

    return {cell.row_index: [parse_image(cell, index) for index in range(cell.image_count)] for cell in image_cells}


class _RowSplitter:
    """Accumulates the rows of consecutive DefectLists that have the same columns."""

    def __init__(
        self,
        tokens: Tokens,
        columns: tuple[str, ...],
        encoding: ImageListEncoding,
        first_row_index: int,
        page_counts: Counter[str],
    ) -> None:
        self._tokens = tokens
        self._columns = columns
        self._encoding = encoding
        self._first_row_index = first_row_index
        self._page_counts = page_counts
        self._count_column = columns.index("IMAGECOUNT") if "IMAGECOUNT" in columns else None
        self._list_column = columns.index("IMAGELIST") if "IMAGELIST" in columns else None
        self._row_starts: list[int] = []
        self._extra_token_counts: list[int] = []
        self.image_cells: list[ImageCell] = []

    def add_rows(self, token_range: range, file: str, has_inline_file_name: bool) -> None:
        # The loop runs once per defect, so attributes are copied to local variables.
        content = self._tokens.content
        token_starts = self._tokens.starts
        token_ends = self._tokens.ends
        row_starts = self._row_starts
        column_count = len(self._columns)
        list_column = self._list_column
        repeats_count, values_per_image = self._encoding
        count_column = list_column if repeats_count and list_column is not None else self._count_column
        # Without a leading count, an empty IMAGELIST has no token at all.
        min_extra_token_count = 0 if repeats_count or list_column is None else -1
        # A FILENAME line that applies to a single row names that row's image, even if its image count is 0.
        has_implicit_image = has_inline_file_name and len(token_range) < 2 * column_count
        previous_row_count = len(row_starts)
        page_count = self._page_counts[file]
        start = token_range.start
        stop = token_range.stop
        while start < stop:
            row_starts.append(start)
            count_text = b"0"
            if count_column is not None:
                count_index = start + count_column
                if count_index < stop:
                    count_text = content[token_starts[count_index] : token_ends[count_index]]
            extra_token_count = min_extra_token_count
            if count_text != b"0":
                if not self._is_valid_image_count(start, count_text):
                    raise self._create_row_error(previous_row_count)
                image_count = int(count_text)
                first_token_index = None
                if list_column is not None:
                    extra_token_count += image_count * values_per_image
                    first_token_index = start + list_column + (1 if repeats_count else 0)
                row_index = self._first_row_index + len(row_starts) - 1
                self.image_cells.append(ImageCell(row_index, file, image_count, first_token_index, page_count))
                page_count += image_count
            elif has_implicit_image:
                row_index = self._first_row_index + len(row_starts) - 1
                self.image_cells.append(ImageCell(row_index, file, image_count=1, first_token_index=None))
            self._extra_token_counts.append(extra_token_count)
            start += column_count + extra_token_count
        if start != stop:
            raise self._create_row_error(previous_row_count)
        self._page_counts[file] = page_count

    def build_row_group(self) -> RowGroup:
        row_starts = np.array(self._row_starts, np.int64)
        extra_token_counts = np.array(self._extra_token_counts, np.int64)
        return RowGroup(self._columns, row_starts, extra_token_counts, self._list_column)

    def _is_valid_image_count(self, row_start: int, count_text: bytes) -> bool:
        """`count_text` must be a small integer, and equal IMAGECOUNT if that column precedes IMAGELIST."""
        if not count_text.isdigit() or len(count_text) > _MAX_IMAGE_COUNT_DIGITS:
            return False
        if self._count_column is None or self._list_column is None or self._count_column > self._list_column:
            return True
        return self._tokens.get_bytes(row_start + self._count_column) == count_text

    def _create_row_error(self, previous_row_count: int) -> InputError:
        """Report the row that is most likely malformed: the first whose next row does not start a line."""
        row_starts = self._row_starts[previous_row_count:]
        error_index = next(
            (start for start, next_start in pairwise(row_starts) if not self._tokens.is_line_start(next_start)),
            row_starts[-1],
        )
        return self._tokens.create_row_error(error_index, len(self._columns))


def _split_at_file_names(tokens: Tokens, defect_list: DefectList) -> list[tuple[range, str]]:
    """Return each token range between FILENAME lines, with its image file.

    Some tools write FILENAME lines between the rows. A line applies to the following rows if the list begins with
    one, and to the preceding rows otherwise.
    """
    start = defect_list.token_range.start
    stop = defect_list.token_range.stop
    first_bytes = tokens.first_bytes[start:stop]
    first_characters = first_bytes.tobytes()
    if b"F" not in first_characters and b"f" not in first_characters:
        return [(defect_list.token_range, defect_list.tiff_file)]
    candidate_indices = start + np.flatnonzero((first_bytes | ASCII_LOWERCASE_BIT) == ord("f"))
    token_ranges = []
    file_names = []
    for keyword_index in candidate_indices.tolist():
        if keyword_index >= start and tokens.get_keyword(keyword_index) == "FILENAME":
            token_ranges.append(range(start, keyword_index))
            start = next((index for index in range(keyword_index + 2, stop) if tokens.is_line_start(index)), stop)
            file_names.append(tokens.get_span_text(range(keyword_index + 1, start)))
    token_ranges.append(range(start, stop))
    if token_ranges[0]:
        file_names.append(defect_list.tiff_file)
    else:
        file_names.insert(0, defect_list.tiff_file)
    return list(zip(token_ranges, file_names, strict=True))
