"""The streaming pipeline: worker threads read and process images, and outputs are yielded in input order."""

import math
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from waferlens.core.arrays import Array
from waferlens.core.concurrency import hold_batch_lock, map_in_threads
from waferlens.core.errors import InputError
from waferlens.core.image import Image
from waferlens.core.settings import ReadSettings
from waferlens.core.text import format_page_name
from waferlens.datasets.references import ReferenceFiles
from waferlens.formats.images import create_image_from_array, decode_page, open_page, read_image
from waferlens.formats.pages import Page
from waferlens.imaging.alignment import align_reference
from waferlens.inference.inputs import Input, Source, convert_to_source

type References = ReferenceFiles | Source

# The total of decoded pixels across all threads. A larger image is processed exclusively, on all cores.
MAX_SHARED_PIXELS = 64_000_000
_MAX_BATCH_LOCK_PIXELS = 256**2  # images up to this size are processed while holding the batch lock
_PAIR_MEMORY_FACTOR = 4  # an image with its reference needs the memory of this many images


def get_source_location(source: Source) -> tuple[str, int]:
    """Return the image name and page index for the result of `source`."""
    return (source.path, source.index) if isinstance(source, Page) else ("<array>", 0)


def read_source(source: Source, settings: ReadSettings) -> Image:
    return read_image(source, settings) if isinstance(source, Page) else create_image_from_array(source, settings)


def open_references(references: Input | References) -> References:
    if isinstance(references, str | os.PathLike):
        return ReferenceFiles(references)
    return references if isinstance(references, ReferenceFiles) else convert_to_source(references)


def needs_entire_pixel_budget(image: Image) -> bool:
    """Return whether two images of this size would exceed `MAX_SHARED_PIXELS`."""
    memory_factor = _PAIR_MEMORY_FACTOR if image.reference else 1
    return 2 * memory_factor * image.width * image.height > MAX_SHARED_PIXELS


def format_failure(source: Source, reason: str) -> str:
    return f"{format_page_name(*get_source_location(source))}: {reason}"


class PixelBudget:
    """Limits the decoded pixels that threads hold concurrently to `MAX_SHARED_PIXELS`."""

    def __init__(self) -> None:
        self._reserved_pixels = 0
        self._admission_lock = threading.Lock()  # prevents starvation of a waiting large image
        self._condition = threading.Condition()

    @contextmanager
    def reserve_pixels(self, pixel_count: int) -> Iterator[None]:
        with self._admission_lock, self._condition:
            self._condition.wait_for(
                lambda: self._reserved_pixels == 0 or self._reserved_pixels + pixel_count <= MAX_SHARED_PIXELS
            )
            self._reserved_pixels += pixel_count
        try:
            yield
        finally:
            with self._condition:
                self._reserved_pixels -= pixel_count
                self._condition.notify_all()


@dataclass(frozen=True)
class Pipeline[Outcome]:
    """Calls `process_image` for each image, or `on_failure` if the image cannot be read or processed."""

    process_image: Callable[[Source, Image], Outcome]
    on_failure: Callable[[Source, str], Outcome]
    settings: ReadSettings
    color: bool
    worker_count: int | None = None
    references: References | None = None
    use_klarf_references: bool = False  # references listed in a KLARF file take precedence over `references`
    max_pixels: float = math.inf  # a larger image raises `OverflowError`, so that a process with more memory can retry

    def run(self, source: Source, budget: PixelBudget | None = None) -> Outcome:
        try:
            if isinstance(source, Page):
                return self._process_page(source, budget or PixelBudget())
            return self._process_array(source)
        except InputError as error:
            return self.on_failure(source, str(error))
        except MemoryError:
            return self.on_failure(source, "there was not enough memory for this image")

    def with_callbacks[NewOutcome](
        self, process_image: Callable[[Source, Image], NewOutcome], on_failure: Callable[[Source, str], NewOutcome]
    ) -> Pipeline[NewOutcome]:
        """Return a pipeline that reads images identically but has other callbacks."""
        return replace(self, process_image=process_image, on_failure=on_failure)  # type: ignore[arg-type, return-value]

    def stream(self, sources: Iterable[Source]) -> Generator[Outcome]:
        budget = PixelBudget()
        return map_in_threads(lambda source: self.run(source, budget), sources, self.worker_count)

    def _process_array(self, array: Array) -> Outcome:
        pixel_count = math.prod(array.shape[:2])
        with hold_batch_lock(pixel_count <= _MAX_BATCH_LOCK_PIXELS):
            image = create_image_from_array(array, self.settings)
            image = self._attach_reference(array, image)
            return self.process_image(array, image)

    def _process_page(self, page: Page, budget: PixelBudget) -> Outcome:
        uses_references = self.references is not None or self.use_klarf_references
        memory_factor = _PAIR_MEMORY_FACTOR if uses_references else 1
        with open_page(page) as opened_page:
            pixel_count = memory_factor * opened_page.width * opened_page.height
            if pixel_count > self.max_pixels:
                raise OverflowError(page.path)
            with budget.reserve_pixels(pixel_count), hold_batch_lock(pixel_count <= _MAX_BATCH_LOCK_PIXELS):
                image = decode_page(opened_page, self.settings, self.color)
                image = self._attach_reference(page, image)
                return self.process_image(page, image)

    def _attach_reference(self, source: Source, image: Image) -> Image:
        """Return `image` with its aligned reference, or unchanged if the pipeline uses no references."""
        page = source if isinstance(source, Page) else None
        reference_source: Source
        if self.use_klarf_references and page and page.reference:
            reference_source = page.reference
        elif isinstance(self.references, ReferenceFiles):
            reference_source = self.references.find_page(page)
        elif self.references is not None:
            reference_source = self.references
        elif self.use_klarf_references:
            raise InputError("no reference is listed for this image; give --references")
        else:
            return image
        try:
            reference_image = read_source(reference_source, self.settings)
        except InputError as error:
            raise InputError(f"its reference {format_failure(reference_source, str(error))}") from None
        aligned = align_reference(image, reference_image)
        if aligned.reference is None:
            return aligned
        origin = get_source_location(reference_source) if isinstance(reference_source, Page) else None
        return replace(aligned, reference=replace(aligned.reference, origin=origin))
