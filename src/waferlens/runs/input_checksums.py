"""Checksums of each result's input files, which `--resume` uses to detect changed inputs."""

import os
import zlib
from contextlib import suppress
from functools import lru_cache

import numpy as np

from waferlens.core.errors import InputError
from waferlens.datasets.references import ReferenceFiles
from waferlens.formats.files import compute_file_checksum
from waferlens.formats.pages import Page
from waferlens.formats.sem_metadata import read_sidecar_file
from waferlens.inference.pipeline import References

CHECKSUMS_FILE = ".input_checksums"  # one line for each line of results.jsonl
CHECKSUM_LINE_BYTES = 9  # eight hexadecimal digits and a newline


class InputChecksums:
    """A checksum covers the image file, its reference file, and their metadata sidecar files."""

    def __init__(self, references: References | None, uses_references: bool) -> None:
        self._references = references
        self._uses_references = uses_references
        # The pages of a stack share one file, which is read only once.
        self._get_file_checksum = lru_cache(4096)(_compute_checksum_with_sidecar)

    def compute_line(self, page: Page) -> bytes:
        checksum = self._get_file_checksum(page.path)
        if self._uses_references:
            checksum = zlib.crc32(self._compute_reference_checksum(page).to_bytes(4), checksum)
        return b"%08x\n" % checksum

    def _compute_reference_checksum(self, page: Page) -> int:
        reference = page.reference or self._references
        if isinstance(reference, ReferenceFiles):
            with suppress(InputError):  # the page's result reports the missing reference
                reference = reference.find_page(page)
        if isinstance(reference, np.ndarray):
            return zlib.crc32(np.ascontiguousarray(reference).data)
        return self._get_file_checksum(reference.path) if isinstance(reference, Page) else 0


def _compute_checksum_with_sidecar(path: str) -> int:
    """Return 0 for a file that cannot be read."""
    with suppress(OSError):
        if os.path.isfile(path):
            return zlib.crc32(read_sidecar_file(path).encode(), compute_file_checksum(path))
    return 0
