"""Finding the completely written files in a watched directory. It is polled, because network shares send no events."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from waferlens.core.errors import InputError
from waferlens.core.settings import KlarfSettings, ReadSettings
from waferlens.datasets.lot_images import find_lot_images
from waferlens.formats.files import expand_paths, get_file_stamp, is_image
from waferlens.formats.images import list_pages, read_image
from waferlens.formats.klarf.lot import Lot
from waferlens.formats.klarf.reading import is_klarf, read_klarf

DEBOUNCE_SECONDS = 2  # how long a file must be unchanged
KLARF_WAIT_SECONDS = 30  # the same for an image that a later KLARF file may list
INCOMPLETE_TIMEOUT_SECONDS = 600  # after this, an incomplete file is inspected anyway, so that its error is reported

_MAX_IMAGES_PER_BATCH = 500


@dataclass(frozen=True)
class FileBatch:
    inputs: list[str]
    stamps: dict[str, str]  # by path, for the inputs and for the images that a KLARF input lists


class _FileState(NamedTuple):
    stamp: str
    change_time: float  # the monotonic time at which `stamp` was first observed
    is_klarf: bool
    is_image: bool


class FileWatcher:
    def __init__(self, directory: Path, workspace: Path, only_klarf: bool) -> None:
        self._directory = directory
        self._workspace = workspace
        self._only_klarf = only_klarf
        self._files: dict[str, _FileState] = {}
        self.pending_file_count = 0

    def poll_ready_batches(self, processed_stamps: Mapping[str, str], settings: KlarfSettings) -> list[FileBatch]:
        """Return one batch per ready KLARF file, and one of the ready images that no KLARF file lists."""
        self._scan_directory()
        new_files = {path: state for path, state in self._files.items() if processed_stamps.get(path) != state.stamp}

        klarf_paths = [path for path, state in new_files.items() if state.is_klarf]
        batches = []
        listed_paths: set[str] = set()
        blocked_directories = []
        for path in klarf_paths:
            lot_paths, is_complete = self._check_lot(path, settings)
            if lot_paths is None:  # the unreadable KLARF file may list any image in its directory
                blocked_directories.append(_get_directory_prefix(path))
                lot_paths = set()
            listed_paths |= lot_paths
            if is_complete or self._get_age_seconds(path) >= INCOMPLETE_TIMEOUT_SECONDS:
                batches.append(self._create_batch([path], lot_paths))
        pending_klarf_count = len(klarf_paths) - len(batches)

        image_paths = []
        if not self._only_klarf:
            image_paths = [path for path, state in new_files.items() if state.is_image and path not in listed_paths]
        ready_paths = self._select_ready_images(image_paths, tuple(blocked_directories))
        if ready_paths:
            batches.append(self._create_batch(ready_paths, set()))
        self.pending_file_count = pending_klarf_count + len(image_paths) - len(ready_paths)
        return batches

    def _scan_directory(self) -> None:
        files = {}
        now = monotonic()
        for path in expand_paths([self._directory], lambda _: True, self._workspace):
            stamp = get_file_stamp(path)
            if not stamp:
                continue
            state = self._files.get(path)
            if state is None or state.stamp != stamp:
                state = _FileState(stamp, now, is_klarf(path), is_image(path))
            files[path] = state
        self._files = files

    def _get_age_seconds(self, path: str) -> float:
        """Measure the time since the file's last change with the local clock, because a share's clock can be skewed."""
        return monotonic() - self._files[path].change_time

    def _check_lot(self, klarf_path: str, settings: KlarfSettings) -> tuple[set[str] | None, bool]:
        """Return the image files that the KLARF file lists (None if it is unreadable), and whether all are complete."""
        try:
            lot = _read_klarf_cached(klarf_path, self._files[klarf_path].stamp)
            images = find_lot_images(lot, settings)
        except InputError:
            return None, False
        watched_paths = [path for path in (klarf_path, *images.files) if path in self._files]
        is_stable = all(self._get_age_seconds(path) >= DEBOUNCE_SECONDS for path in watched_paths)
        if not is_stable or any(images.missing_files) or images.page_mismatch:
            return images.files, False
        return images.files, all(_count_pages_if_complete(path, get_file_stamp(path)) for path in images.files)

    def _select_ready_images(self, paths: list[str], blocked_directories: tuple[str, ...]) -> list[str]:
        lot_directories = tuple({_get_directory_prefix(path) for path, state in self._files.items() if state.is_klarf})
        ready_paths = (
            path
            for path in paths
            if not path.startswith(blocked_directories) and self._is_image_ready(path, path.startswith(lot_directories))
        )
        return list(islice(ready_paths, _MAX_IMAGES_PER_BATCH))

    def _is_image_ready(self, path: str, is_in_lot_directory: bool) -> bool:
        age_seconds = self._get_age_seconds(path)
        min_age_seconds = KLARF_WAIT_SECONDS if is_in_lot_directory else DEBOUNCE_SECONDS
        if age_seconds < min_age_seconds:
            return False
        page_count = _count_pages_if_complete(path, self._files[path].stamp)
        if page_count == 0:
            return age_seconds >= INCOMPLETE_TIMEOUT_SECONDS
        if page_count > 1:  # a multi-page TIFF usually belongs to a KLARF file
            return age_seconds >= KLARF_WAIT_SECONDS
        return True

    def _create_batch(self, inputs: list[str], listed_paths: set[str]) -> FileBatch:
        stamps = {path: self._files[path].stamp for path in (*inputs, *listed_paths) if path in self._files}
        return FileBatch(inputs, stamps)


def _get_directory_prefix(path: str) -> str:
    """Return the parent directory with a trailing separator, for use with `str.startswith`."""
    return os.path.join(os.path.dirname(path), "")


@lru_cache(8)
def _read_klarf_cached(path: str, _stamp: str) -> Lot:
    """`_stamp` is part of the cache key, so a modified file is read again."""
    return read_klarf(path)


@lru_cache(4096)
def _count_pages_if_complete(path: str, _stamp: str | None) -> int:
    """Return 0 if the file's last page cannot be decoded yet."""
    try:
        pages = list(list_pages(path))
        read_image(pages[-1], ReadSettings(data_bar_height=0), color=False)
    except InputError:
        return 0
    return len(pages)
