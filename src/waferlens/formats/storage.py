"""Atomic writes, rollback and locking for output files and directories."""

import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from waferlens.core.errors import UsageError

_BACKUP_DIRECTORY = ".replaced"


class AppendOnlyFile:
    """An unbuffered file that is truncated to `initial_size` bytes, and then grows by complete chunks only."""

    def __init__(self, path: Path, initial_size: int = 0) -> None:
        self._path = path
        self._size = initial_size
        self._file = path.open("ab", buffering=0)
        self._file.truncate(initial_size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def append(self, chunk: bytes) -> None:
        with rollback_on_write_error(self._path, lambda: self._file.truncate(self._size)):
            bytes_written = 0
            while bytes_written < len(chunk):
                bytes_written += self._file.write(chunk[bytes_written:])
        self._size += bytes_written


@contextmanager
def rollback_on_write_error(path: Path, rollback: Callable[[], object]) -> Iterator[None]:
    """On an `OSError`, such as a full disk, call `rollback` and re-raise the error with `path` as its file name."""
    try:
        yield
    except OSError as error:
        with suppress(OSError):
            rollback()
        raise OSError(error.errno, error.strerror, str(path)) from None


def write_atomically(path: Path, content: bytes) -> None:
    # The temporary name is a hash, because `path.name` may already have the file system's maximum length.
    name_hash = zlib.crc32(os.fsencode(path.name))
    temporary_path = path.with_name(f".{name_hash:08x}.partial")
    with rollback_on_write_error(path, temporary_path.unlink):
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)


@contextmanager
def replace_files(directory: Path, names: Iterable[str]) -> Iterator[None]:
    """Back up the files in `names` while the block writes their replacements, and restore them all on an exception.

    On Windows, a file that another program has open cannot be moved, so the error occurs before any data is lost.
    """
    paths = [directory / name for name in dict.fromkeys(names)]
    for path in paths:
        if os.path.isdir(path):
            raise UsageError(f"{path} is a directory, and cannot be replaced by a file.")
    backup_directory = directory / _BACKUP_DIRECTORY
    backup_paths = {path: backup_directory / str(index) for index, path in enumerate(paths) if os.path.lexists(path)}
    with ExitStack() as rollback:
        if backup_paths:
            backup_directory.mkdir(exist_ok=True)
            rollback.callback(_remove_directory_if_empty, backup_directory)
        for path in paths:
            if path in backup_paths:
                with rollback_on_write_error(path, lambda: None):
                    path.replace(backup_paths[path])
                rollback.callback(backup_paths[path].replace, path)
            else:
                rollback.callback(path.unlink, missing_ok=True)
        yield
        rollback.pop_all()
    shutil.rmtree(backup_directory, ignore_errors=True)


def create_output_directory(directory: Path, output_names: Iterable[str], overwrite: bool) -> None:
    """Raise a `UsageError` if `directory` already contains any of `output_names` and `overwrite` is false."""
    existing_names = [name for name in output_names if (directory / name).exists()]
    if existing_names and not overwrite:
        raise UsageError(
            f"{directory} already contains {existing_names[0]}. Choose another directory, or pass --overwrite."
        )
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot create the directory {directory}: {error.strerror}.") from None


@contextmanager
def lock_directory(directory: Path, lock_name: str = ".lock") -> Iterator[None]:
    """Prevent two commands from writing to `directory` concurrently. The lock is released if its process exits."""
    from filelock import FileLock, Timeout

    lock_path = directory / lock_name
    lock = FileLock(lock_path)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise UsageError(f"Another WaferLens command is writing to {directory}.") from None
    try:
        yield
    finally:
        # Unlink before releasing: filelock rejects a lock on an unlinked file. On Windows, it unlinks the file itself.
        if os.name == "posix":
            lock_path.unlink(missing_ok=True)
        lock.release()


def is_locked(directory: Path) -> bool:
    try:
        with lock_directory(directory):
            return False
    except UsageError:
        return True


def _remove_directory_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
