"""Find the reference image of each inspected image by path."""

import os
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import Any

from waferlens.core.errors import InputError, UsageError
from waferlens.datasets.file_index import get_name_key
from waferlens.formats.files import list_image_files
from waferlens.formats.images import list_pages
from waferlens.formats.pages import Page

type _PathKey = tuple[str, ...]  # the case-folded directory names and stem


class ReferenceFiles:
    """A directory of reference images, or one reference file for all images."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.abspath(path))
        if not self.path.exists():
            raise UsageError(f"The references {path} do not exist.")
        self._files_by_key: dict[_PathKey, list[str]] = defaultdict(list)
        self._files_by_stem: dict[str, list[str]] = defaultdict(list)
        self._get_pages = lru_cache(16)(_list_pages_by_index)
        if self.path.is_dir():
            for file in list_image_files(self.path):
                key = _get_path_key(Path(file).relative_to(self.path))
                self._files_by_key[key].append(file)
                self._files_by_stem[key[-1]].append(file)

    def __reduce__(self) -> tuple[Any, ...]:
        return ReferenceFiles, (self.path,)

    def contains_file(self, file: str) -> bool:
        return Path(os.path.abspath(file)).is_relative_to(self.path)

    def find_page(self, image: Page | None) -> Page:
        """Return the reference of `image`, which is None for an array. A single-page reference matches any page."""
        file = self._find_file(image) if self._files_by_stem else str(self.path)
        if image and os.path.realpath(file) == os.path.realpath(image.path):
            raise InputError("the image is its own reference")
        pages = self._get_pages(file)
        if len(pages) == 1:
            return next(iter(pages.values()))
        page_index = image.index if image else 0
        if page_index not in pages:
            raise InputError(f"its reference {file} has no page {page_index}")
        return pages[page_index]

    def _find_file(self, image: Page | None) -> str:
        """Return the file whose relative path is the longest suffix of `image.path`, or the only one with its stem."""
        if image is None:
            raise InputError("an array has no file name to match in a reference directory; pass the reference image")
        image_key = _get_path_key(Path(os.path.abspath(image.path)))
        key_suffixes = (image_key[start:] for start in range(len(image_key)))
        matching_key = next((key for key in key_suffixes if key in self._files_by_key), None)
        files = self._files_by_key[matching_key] if matching_key else self._files_by_stem.get(image_key[-1], [])
        if len(files) > 1:
            extension = get_name_key(Path(image.path).suffix)
            files = [file for file in files if get_name_key(Path(file).suffix) == extension] or files
        if not files:
            raise InputError(f"it has no reference in {self.path}")
        if len(files) > 1:
            raise InputError(f"its reference could be {files[0]} or {files[1]}")
        return files[0]


def _get_path_key(path: Path) -> _PathKey:
    return tuple(map(get_name_key, (*path.parent.parts, path.stem)))


def _list_pages_by_index(file: str) -> dict[int, Page]:
    return {page.index: page for page in list_pages(file)}
