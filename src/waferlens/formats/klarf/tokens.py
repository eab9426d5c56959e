"""KLARF tokenizer. Tokens are stored as byte offsets into the file, so that a single cell can be replaced."""

import re
from collections.abc import Sequence

import numpy as np

from waferlens.core.arrays import Array, Floats, Ints
from waferlens.core.errors import InputError

ASCII_LOWERCASE_BIT = 0x20

_CHUNK_BYTES = 1 << 18  # small enough for a chunk's boolean masks to stay in the CPU cache
_MAX_NUMBER_LENGTH = 40
_MAX_EXACT_INTEGER_DIGITS = 15  # in a float64
_MAX_EXCERPT_LENGTH = 40
_MISSING_VALUE_MARKERS = (b"NA", b"N/A", b"NAN")
_UNCLOSED_QUOTE_PATTERN = re.compile(rb'^[^"\n]*(?:"[^"\n]*"[^"\n]*)*+"', re.MULTILINE)


class Tokens:
    """The words, quoted strings and `delimiters` in `content`, from `start_offset` on.

    An `index` is a token index, and an `offset` is a byte offset.
    """

    def __init__(self, path: str, content: bytes, start_offset: int, delimiters: bytes) -> None:
        self.path = path
        self.content = content
        self._byte_array = np.frombuffer(content, np.uint8)
        self._start_array, self._end_array = _find_token_offsets(self._byte_array, start_offset, delimiters)
        # Scalar indexing is several times faster on a memoryview than on an array.
        self.starts = self._start_array.data
        self.ends = self._end_array.data
        if content.count(b'"', start_offset) % 2:
            quote_match = _UNCLOSED_QUOTE_PATTERN.search(content, start_offset)
            error_offset = quote_match.start() if quote_match else len(content)
            raise self._create_error_at_offset(error_offset, "a quote is never closed")
        self.first_bytes: Array = self._byte_array[self._start_array]

    def __len__(self) -> int:
        return len(self.starts)

    def get_bytes(self, index: int) -> bytes:
        if index >= len(self.starts):
            raise self.create_truncation_error()
        return self.content[self.starts[index] : self.ends[index]]

    def get_keyword(self, index: int) -> str:
        """Return the text in upper case, since keywords are case-insensitive."""
        return self.get_text(index).upper()

    def get_text(self, index: int) -> str:
        return self.get_bytes(index).decode(errors="replace").strip('"')

    def get_excerpt(self, index: int) -> str:
        """Return the text, truncated for an error message."""
        return self.get_text(index)[:_MAX_EXCERPT_LENGTH]

    def get_span_text(self, indices: range) -> str:
        """Return consecutive tokens as one string, such as a file name that contains spaces."""
        if not indices:
            return ""
        span = self.content[self.starts[indices[0]] : self.ends[indices[-1]]]
        return span.decode(errors="replace").strip('"').strip()

    def parse_integer(self, index: int, field_name: str) -> int:
        try:
            return int(self.get_text(index))
        except ValueError:
            raise self._create_value_error(index, field_name, "an integer") from None

    def parse_numbers(self, indices: Ints | Sequence[int], field_name: str, require_integers: bool = False) -> Floats:
        """A missing-value marker, such as NA, becomes NaN."""
        indices = np.asarray(indices, np.int64)
        starts = self._start_array[indices]
        lengths = self._end_array[indices] - starts
        width = min(int(lengths.max(initial=1)), _MAX_NUMBER_LENGTH)
        byte_positions = np.arange(width, dtype=np.int32)
        characters = self._byte_array.take(starts[:, None] + byte_positions, mode="clip")  # tokens x width
        characters *= byte_positions < lengths[:, None]  # pads each token with null bytes
        if require_integers and width <= _MAX_EXACT_INTEGER_DIGITS:
            integers = _parse_decimal_integers(characters)
            if integers is not None:
                return integers
        texts = characters.view(f"S{width}")[:, 0]
        try:
            values = texts.astype(np.float64)
        except ValueError:
            values = np.array([_parse_float(text) for text in texts.tolist()])
        is_invalid = np.isinf(values) | (lengths > width)
        if require_integers:
            is_fractional = (values != np.rint(values)) & ~np.isnan(values)
            is_invalid |= is_fractional | (np.abs(values) >= 2**53)
        if is_invalid.any():
            expected_type = "an integer" if require_integers else "a number"
            raise self._create_value_error(int(indices[is_invalid][0]), field_name, expected_type)
        return values

    def find_delimiters(self, delimiter: str) -> Ints:
        return np.flatnonzero(self.first_bytes == ord(delimiter))

    def is_line_start(self, index: int) -> bool:
        preceding_whitespace = self.content[self.ends[index - 1] : self.starts[index]]
        return b"\n" in preceding_whitespace or b"\r" in preceding_whitespace

    def create_error(self, index: int, problem: str) -> InputError:
        return self._create_error_at_offset(self.starts[min(index, len(self) - 1)], problem)

    def create_truncation_error(self) -> InputError:
        return self.create_error(len(self), "the file is truncated; it ends before EndOfFile")

    def create_row_error(self, index: int, column_count: int) -> InputError:
        return self.create_error(index, f"the values of this row do not fit the {column_count} columns")

    def _create_value_error(self, index: int, field_name: str, expected_type: str) -> InputError:
        return self.create_error(index, f"{field_name} is '{self.get_excerpt(index)}', which is not {expected_type}")

    def _create_error_at_offset(self, offset: int, problem: str) -> InputError:
        line_break_count = self.content.count(b"\n", 0, offset) or self.content.count(b"\r", 0, offset)
        return InputError(f"{self.path}, line {line_break_count + 1}: {problem}")


def _find_token_offsets(content: Array, start_offset: int, delimiters: bytes) -> tuple[Array, Array]:
    """Return the start offsets and the exclusive end offsets of all tokens."""
    starts = []
    ends = []
    # The state at the last byte of the previous chunk.
    in_quotes = False
    in_word = False
    for offset in range(start_offset, len(content), _CHUNK_BYTES):
        chunk = content[offset : offset + _CHUNK_BYTES]
        is_delimiter = np.logical_or.reduce([chunk == delimiter for delimiter in delimiters])
        is_word = chunk > ord(" ")
        is_quote = chunk == ord('"')
        if in_quotes or is_quote.any():
            is_quoted = np.logical_xor.accumulate(is_quote) ^ in_quotes
            is_delimiter &= ~is_quoted
            is_word |= is_quoted
            in_quotes = bool(is_quoted[-1])
        is_word &= ~is_delimiter
        follows_word = np.concatenate([[in_word], is_word[:-1]])
        # For booleans, `a > b` is `a & ~b` in one pass.
        is_start = (is_word > follows_word) | is_delimiter
        is_end = np.append(follows_word > is_word, False)
        is_end[1:] |= is_delimiter
        starts.append((np.flatnonzero(is_start) + offset).astype(np.int32))
        ends.append((np.flatnonzero(is_end) + offset).astype(np.int32))
        in_word = bool(is_word[-1])
    if in_word:
        ends.append(np.array([len(content)], np.int32))
    return np.concatenate(starts), np.concatenate(ends)


def _parse_decimal_integers(characters: Array) -> Floats | None:
    """Parse null-padded rows of ASCII digits, which is much faster than NumPy's string conversion.

    Return None unless every row consists of digits after an optional minus sign.
    """
    is_negative = characters[:, 0] == ord("-")
    if characters.shape[1] == 1 and is_negative.any():
        return None
    values = np.zeros(len(characters))
    for position, column in enumerate(characters.T):
        digits = column - np.uint8(ord("0"))
        is_digit = digits < 10
        if position == 0:
            is_valid = is_digit | is_negative
        elif position == 1:
            is_valid = is_digit | ((column == 0) & ~is_negative)  # a minus sign must be followed by a digit
        else:
            is_valid = is_digit | (column == 0)
        if not is_valid.all():
            return None
        values = np.where(is_digit, values * 10 + digits, values)
    return np.where(is_negative, -values, values)


def _parse_float(text: bytes) -> float:
    """Return NaN for a missing-value marker, and infinity for invalid text."""
    if text.upper() in _MISSING_VALUE_MARKERS:
        return np.nan
    try:
        return float(text.strip(b'"'))
    except ValueError:
        return np.inf
