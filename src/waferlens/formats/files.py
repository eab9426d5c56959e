"""Listing, identifying and reading input files."""

import math
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from waferlens.core.errors import InputError, UsageError

SIMULATED_PREFIX = "simulated_"
NO_IMAGES_MESSAGE = "No images were found. WaferLens reads PNG, JPEG, BMP and TIFF."

_SUPPORTED_IMAGE_SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".tif", ".tiff"})
# Unsupported images are listed too, so that they produce an error instead of being skipped silently.
_UNSUPPORTED_IMAGE_SUFFIXES = frozenset({".gif", ".webp", ".jp2", ".heic", ".avif", ".pgm", ".ppm", ".dm3", ".dm4"})
_IMAGE_SUFFIXES = _SUPPORTED_IMAGE_SUFFIXES | _UNSUPPORTED_IMAGE_SUFFIXES
_REVIEW_TOOL_SUFFIX_PATTERN = re.compile(r"\.[it]\d\d")  # review tools number their TIFF files .I01 or .t01
_SIGNATURE_BYTES = 10
_IMAGE_SIGNATURE_PATTERN = re.compile(rb"II[*+]\0|MM\0[*+]|\x89PNG|\xff\xd8\xff|BM.{4}\0{4}", re.DOTALL)
# No signature check for these: label files are too numerous, and backups and partial copies duplicate other files.
_IGNORED_SUFFIXES = frozenset(
    {".txt", ".json", ".xml", ".bak", ".tmp", ".part", ".partial", ".filepart", ".crdownload"}
)
_SYSTEM_DIRECTORIES = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})
_CHECKSUM_CHUNK_BYTES = 1 << 20


def get_suffix(path: str | Path) -> str:
    return os.path.splitext(path)[1].lower()


def has_image_suffix(path: str | Path) -> bool:
    return get_suffix(path) in _IMAGE_SUFFIXES


def is_image_name(name: str | Path) -> bool:
    """Identify an image by `name` only, since a file named in a label file may not exist."""
    return has_image_suffix(name) or bool(_REVIEW_TOOL_SUFFIX_PATTERN.fullmatch(get_suffix(name)))


def is_image(path: str | Path) -> bool:
    """Identify an image by its suffix or, failing that, by its file signature."""
    if has_image_suffix(path):
        return True
    if get_suffix(path) in _IGNORED_SUFFIXES or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb", buffering=0) as file:
            signature = file.read(_SIGNATURE_BYTES)
    except OSError:
        signature = b""
    if _IMAGE_SIGNATURE_PATTERN.match(signature):
        return True
    # An empty or unreadable file with a review tool's suffix is listed, so that it gets the verdict `error`.
    return len(signature) < _SIGNATURE_BYTES and is_image_name(path)


def walk_files(directory: str | Path, ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yield all files under `directory` in name order, except hidden entries and system directories.

    A directory that cannot be listed is yielded itself, with a trailing separator.
    """
    real_path = os.path.realpath(directory)
    if real_path in ancestors:  # symlink cycle
        return
    try:
        with os.scandir(directory) as directory_entries:
            entries = sorted((entry.name, entry.is_dir()) for entry in directory_entries)
    except OSError:
        yield os.path.join(directory, "")
        return
    for name, is_directory in entries:
        if name.startswith(".") or name in _SYSTEM_DIRECTORIES:
            continue
        path = os.path.join(directory, name)
        if is_directory:
            yield from walk_files(path, ancestors | {real_path})
        else:
            yield path


def walk_image_files(directory: str | Path) -> Iterator[str]:
    return (path for path in walk_files(directory) if is_image(path) or path.endswith(os.sep))


def expand_path(path: str | Path, is_match: Callable[[str], bool], output_directory: Path | None = None) -> list[str]:
    """Return `path` if it is a file, else the matching files under it, excluding a nested `output_directory`."""
    path = os.fspath(path)
    if not os.path.isdir(path):
        return [path]
    files: Iterable[str] = walk_files(path)
    if output_directory:
        absolute_output_directory = os.path.abspath(output_directory)
        if Path(os.path.abspath(path)) in Path(absolute_output_directory).parents:
            excluded_prefix = os.path.join(absolute_output_directory, "")
            files = (file for file in files if not os.path.abspath(file).startswith(excluded_prefix))
    return [file for file in files if file.endswith(os.sep) or is_match(file)]


def require_existing_paths(paths: Iterable[str | Path]) -> None:
    for path in paths:
        if not os.path.exists(path):
            raise UsageError(f"{path} does not exist.")


def deduplicate_paths(files: Iterable[str]) -> list[str]:
    """Of the entries with the same absolute path, keep the first."""
    files_by_absolute_path: dict[str, str] = {}
    for file in files:
        files_by_absolute_path.setdefault(os.path.abspath(file), file)
    return list(files_by_absolute_path.values())


def expand_paths(
    paths: Sequence[str | Path], is_match: Callable[[str], bool], output_directory: Path | None = None
) -> list[str]:
    """Apply `expand_path` to each of `paths`, which must exist, and remove duplicates."""
    require_existing_paths(paths)
    return deduplicate_paths(file for path in paths for file in expand_path(path, is_match, output_directory))


def list_image_files(path: str | Path) -> list[str]:
    files = expand_paths([path], is_image)
    if not files:
        raise UsageError(NO_IMAGES_MESSAGE)
    return files


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def compute_file_checksum(path: str | Path, max_bytes: float = math.inf) -> int:
    """Return the CRC-32 of the first `max_bytes` bytes."""
    checksum = 0
    remaining_bytes = max_bytes
    with open(path, "rb") as file:
        while chunk := file.read(int(min(remaining_bytes, _CHECKSUM_CHUNK_BYTES))):
            checksum = zlib.crc32(chunk, checksum)
            remaining_bytes -= len(chunk)
    return checksum


def get_file_stamp(path: str | Path) -> str | None:
    """Return the size and modification time, for change detection, or None if the file is missing or inaccessible."""
    try:
        file_status = os.stat(path)
    except OSError:
        return None
    return f"{file_status.st_size} {file_status.st_mtime_ns}"
