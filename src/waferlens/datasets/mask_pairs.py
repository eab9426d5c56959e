"""Pair each image with its mask file by path."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from waferlens.core.errors import InputError
from waferlens.datasets.file_index import FileIndex, get_name_key, strip_wrapper_directories
from waferlens.datasets.samples import Split, parse_split_directory

_MASK_DIRECTORY_PATTERN = re.compile(
    r"(.+[-_ ])?(masks?|labels?|annotations?|gt|ground[-_ ]?truth)|segmentationclass(png)?"
)
_IMAGE_DIRECTORY_PATTERN = re.compile(r"(.+[-_ ])?(images?|imgs?)|jpegimages")
_MASK_SUFFIX_PATTERN = re.compile(r"[-_. ](mask|label|gt|seg)$")
_IGNORED_DIRECTORIES = frozenset({"references", "segmentationobject"})

type _PairKey = tuple[tuple[str, ...], str]  # (directory names, stem)


@dataclass(frozen=True)
class MaskPair:
    image: Path
    mask: Path | None
    split: Split | None
    class_directory: str  # the outermost parent directory that may name a class, or ""


def find_data_root(directory: Path) -> Path:
    """Return `DATA` for `DATA/images` if a mask directory is next to it, and otherwise `directory`."""
    if get_name_key(directory.name) != "images":
        return directory
    sibling_names = (get_name_key(path.name) for path in directory.parent.glob("*/"))
    return directory.parent if any(map(_MASK_DIRECTORY_PATTERN.fullmatch, sibling_names)) else directory


def pair_masks(file_index: FileIndex) -> list[MaskPair]:
    """Pair by relative path, ignoring directories such as `images` or `masks`, and stem suffixes such as `_mask`."""
    keys_by_image: dict[Path, _PairKey] = {}
    masks_by_key: dict[_PairKey, list[Path]] = defaultdict(list)
    for path in file_index.images + file_index.auxiliary_images:
        directory_names = [get_name_key(name) for name in file_index.get_directory_names(path)]
        if not _IGNORED_DIRECTORIES.isdisjoint(directory_names):
            continue
        key_directories = tuple(name for name in directory_names if not _is_structural_directory(name))
        stem = get_name_key(path.stem)
        if any(map(_MASK_DIRECTORY_PATTERN.fullmatch, directory_names)) or _MASK_SUFFIX_PATTERN.search(stem):
            masks_by_key[key_directories, _MASK_SUFFIX_PATTERN.sub("", stem)].append(path)
        else:
            keys_by_image[path] = key_directories, stem

    directories_by_image = strip_wrapper_directories(
        {image: file_index.get_directory_names(image) for image in keys_by_image}
    )
    images_by_mask: dict[Path, Path] = {}
    pairs = []
    for image, key in keys_by_image.items():
        split = file_index.get_split(image)
        candidates = masks_by_key.get(key, [])
        matches = [path for path in candidates if file_index.get_split(path) == split]
        if not matches:
            # A mask without a split, as in the MVTec layout, matches an image of any split.
            matches = [path for path in candidates if file_index.get_split(path) is None]
        if len(matches) > 1:
            raise InputError(f"{image}: its mask could be {matches[0]} or {matches[1]}")
        mask = matches[0] if matches else None
        if mask:
            if mask in images_by_mask:
                raise InputError(f"{mask}: its image could be {images_by_mask[mask]} or {image}")
            images_by_mask[mask] = image
        class_names = (name for name in directories_by_image[image] if not _is_structural_directory(get_name_key(name)))
        pairs.append(MaskPair(image, mask, split, next(class_names, "").strip()))
    return pairs


def _is_structural_directory(name: str) -> bool:
    """Return whether `name` only denotes images, masks or a split."""
    return bool(
        _MASK_DIRECTORY_PATTERN.fullmatch(name)
        or _IMAGE_DIRECTORY_PATTERN.fullmatch(name)
        or parse_split_directory([name])
    )
