"""Resolve the images that a KLARF file lists to pages of image files."""

import math
import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from pathlib import PureWindowsPath

from waferlens.core.errors import InputError
from waferlens.core.result import Site
from waferlens.core.settings import KlarfSettings
from waferlens.datasets.file_index import get_name_key
from waferlens.formats.images import list_pages
from waferlens.formats.klarf.lot import ListedImage, Lot
from waferlens.formats.pages import Page

_REFERENCE_TYPE_PATTERN = re.compile(r"(?<![a-z])ref(erence)?(?![a-z])", re.IGNORECASE)


@dataclass
class LotImages:
    pages: list[Page] = field(default_factory=list)  # the test images of each defect are consecutive
    files: set[str] = field(default_factory=set)  # real paths of the image files that were found
    missing_files: list[str] = field(default_factory=list)  # listed file names that were not found
    page_mismatch: str | None = None  # error message, if the listed page numbers do not match the files
    notes: list[str] = field(default_factory=list)

    def require_matching_pages(self) -> LotImages:
        if self.page_mismatch:
            raise InputError(self.page_mismatch)
        return self


def find_lot_images(lot: Lot, settings: KlarfSettings) -> LotImages:
    reference_types = {str(image_type).casefold() for image_type in settings.reference_types}

    @cache
    def is_reference_type(image_type: str) -> bool:
        return image_type.casefold() in reference_types or bool(_REFERENCE_TYPE_PATTERN.search(image_type))

    images_by_file: dict[str, list[ListedImage]] = defaultdict(list)
    for wafer in lot.wafers:
        for defect_images in wafer.images.values():
            for image in defect_images:
                images_by_file[image.file].append(image)
    klarf_directory = os.path.dirname(lot.path)
    search_directories = [settings.images, klarf_directory] if settings.images else [klarf_directory]
    paths = _resolve_image_paths(list(images_by_file), search_directories)
    pages_by_file = {name: list(list_pages(path, include_thumbnails=True)) for name, path in paths.items()}
    lot_images = LotImages(
        files={os.path.realpath(path) for path in paths.values()},
        missing_files=[name for name in images_by_file if name not in paths],
    )
    for name, file_pages in pages_by_file.items():
        listed_images = images_by_file[name]
        test_images = [image for image in listed_images if not is_reference_type(image.image_type)]
        unused_page_count = len(file_pages) - len({image.page for image in listed_images})
        if mismatch := _describe_page_mismatch(listed_images, test_images, file_pages):
            lot_images.page_mismatch = f"{lot.path}: its page numbers do not fit {paths[name]}: {mismatch}"
        elif unused_page_count > 0 and not file_pages[-1].problem:
            lot_images.notes.append(f"{unused_page_count} pages of {paths[name]} are not listed for any defect.")

    def create_page(image: ListedImage, site: Site | None = None, reference: Page | None = None) -> Page:
        page_index = max((image.page or 1) - 1, 0)  # KLARF page numbers start at 1
        if image.file in pages_by_file:
            file_pages = pages_by_file[image.file]
            page = file_pages[min(page_index, len(file_pages) - 1)]
            return Page(page.path, page.index, page.offset, page.problem, site, reference)
        if not image.file:
            return Page(lot.path, page_index, problem="names no image file for this defect", site=site)
        problem = "was not found in the KLARF file's directory; give its directory with --images"
        return Page(image.file, page_index, problem=problem, site=site)

    for wafer_index, wafer in enumerate(lot.wafers):
        rows = list(wafer.images)
        defect_ids = wafer.defect_ids[rows].tolist()
        positions = wafer.positions[rows].round(4).tolist()
        die_indices = wafer.die_indices[rows].tolist()
        for row, defect_id, position, die_index in zip(rows, defect_ids, positions, die_indices, strict=True):
            x, y = (None, None) if math.isnan(sum(position)) else position
            die_x, die_y = (None, None) if math.isnan(sum(die_index)) else map(int, die_index)
            site = Site(lot.path, wafer.lot, wafer.id, wafer_index, row, defect_id, x, y, die_x, die_y)
            references = [create_page(image) for image in wafer.images[row] if is_reference_type(image.image_type)]
            test_images = [image for image in wafer.images[row] if not is_reference_type(image.image_type)]
            for image_index, image in enumerate(test_images):
                reference = references[image_index % len(references)] if references else None
                lot_images.pages.append(create_page(image, site, reference))
            if references and not test_images:
                lot_images.pages.append(Page(lot.path, problem="this defect lists only reference images", site=site))
    return lot_images


def _describe_page_mismatch(
    listed_images: list[ListedImage], test_images: list[ListedImage], file_pages: list[Page]
) -> str | None:
    """Return why the page numbers of `listed_images` cannot refer to `file_pages`, or None if they can."""
    page_numbers = {image.page for image in listed_images if image.page is not None}
    if not page_numbers:
        return None
    page_count = len(file_pages)
    if page_count == 1 and len(page_numbers) == 1 and file_pages[0].offset is None:
        return None  # one file per defect: the number is an image id, not a page number
    first_number = min(page_numbers)
    last_number = max(page_numbers)
    if file_pages[-1].problem and first_number >= 1:
        return None  # a damaged file: the pages before the damage are valid, and the others go to review
    has_wrong_total = listed_images[0].is_page_inferred and last_number != page_count
    if first_number < 1 or last_number > page_count or has_wrong_total:
        return f"they range from {first_number} to {last_number}, but the image file has {page_count} pages"
    if test_images and len(page_numbers) < page_count:
        page_number, use_count = Counter(image.page for image in test_images).most_common(1)[0]
        if use_count > 1:
            unused_count = page_count - len(page_numbers)
            return f"page {page_number} is listed {use_count} times, and {unused_count} pages are not listed"
    return None


def _resolve_image_paths(names: list[str], search_directories: list[str]) -> dict[str, str]:
    """Map each of `names` to a file inside `search_directories`, ignoring case. Unresolved names are omitted.

    A name is often a path on the inspection tool's computer, so it is also tried without its leading directories.
    """
    allowed_prefixes = tuple(os.path.join(os.path.realpath(directory), "") for directory in search_directories)

    @cache
    def list_directory(directory: str) -> dict[str, str]:
        try:
            return {get_name_key(entry): entry for entry in os.listdir(directory or ".")}
        except OSError:
            return {}

    def find_file(directory: str, parts: tuple[str, ...]) -> str | None:
        path = directory
        for part in parts:
            entry = list_directory(path).get(get_name_key(part))
            if entry is None:
                return None
            exact_path = os.path.join(path, part)
            path = exact_path if os.path.exists(exact_path) else os.path.join(path, entry)
        return path if os.path.isfile(path) and os.path.realpath(path).startswith(allowed_prefixes) else None

    matches: dict[str, tuple[str, tuple[str, ...]]] = {}  # name -> (path, leading directories that were stripped)
    for name in names:
        parts = PureWindowsPath(name).parts
        for start, directory in product(range(len(parts)), search_directories):
            if path := find_file(directory, parts[start:]):
                matches[name] = path, tuple(map(get_name_key, parts[:start]))
                break
    # Names that resolve to one file only after different prefixes are stripped are ambiguous.
    prefixes_by_path = defaultdict(set)
    for path, prefix in matches.values():
        prefixes_by_path[path].add(prefix)
    return {name: path for name, (path, prefix) in matches.items() if len(prefixes_by_path[path]) == 1 or not prefix}
