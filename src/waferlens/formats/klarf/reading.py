"""Identifying KLARF files by content, and reading them with the parser for their syntax."""

import codecs
import os
import re
from pathlib import Path

from waferlens.core.errors import InputError
from waferlens.formats.files import has_image_suffix
from waferlens.formats.klarf.flat import parse_flat_klarf
from waferlens.formats.klarf.lot import Lot
from waferlens.formats.klarf.nested import parse_nested_klarf
from waferlens.formats.klarf.tokens import Tokens

MAX_KLARF_BYTES = 1 << 30

_SIGNATURE_SEARCH_BYTES = 1 << 16
_SIGNATURE_PATTERN = re.compile(
    rb"\A(?:\xef\xbb\xbf)?\s*+(?:(?P<flat>FileVersion\s)|(?:<.*?>\s*+)?(?P<nested>Record\s+FileRecord\s))",
    re.IGNORECASE | re.DOTALL,
)
_SUFFIX_PATTERN = re.compile(r"\.(?:klarf|klf|kla|trf|\d{3})$", re.IGNORECASE)


def is_klarf(path: str | Path) -> bool:
    """A file without a valid signature is identified by its suffix, so that truncation is reported as an error."""
    if has_image_suffix(path) or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            leading_bytes = file.read(_SIGNATURE_SEARCH_BYTES)
    except OSError:
        leading_bytes = b""
    if _SIGNATURE_PATTERN.match(leading_bytes):
        return True
    # Some tools give their binary image stacks the same numeric suffixes as their KLARF files.
    return bool(_SUFFIX_PATTERN.search(str(path))) and not _is_binary(leading_bytes)


def read_klarf(path: str | Path) -> Lot:
    try:
        if os.path.getsize(path) > MAX_KLARF_BYTES:
            raise InputError(f"{path}: the file exceeds the KLARF size limit of {MAX_KLARF_BYTES >> 30} GiB")
        return parse_klarf(Path(path).read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def parse_klarf(content: bytes, path: str) -> Lot:
    signature = _SIGNATURE_PATTERN.match(content, 0, _SIGNATURE_SEARCH_BYTES)
    if not signature:
        is_utf16 = b"\0" in content[:4]
        hint = "save it as UTF-8, not UTF-16" if is_utf16 else "this file may be truncated or in another format"
        raise InputError(f"{path}, line 1: a KLARF file must begin with FileVersion or Record FileRecord; {hint}")
    if signature["flat"]:
        return parse_flat_klarf(Tokens(path, content, signature.start("flat"), delimiters=b";"))
    return parse_nested_klarf(Tokens(path, content, signature.start("nested"), delimiters=b";{},"))


def _is_binary(leading_bytes: bytes) -> bool:
    """Return False for UTF-16 text, and for content that is too short to classify."""
    if len(leading_bytes) < 32 or leading_bytes.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return False
    return b"\0" in leading_bytes[:64]
