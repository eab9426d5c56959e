"""Index the files under a dataset directory, and find the image that a label refers to."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PureWindowsPath

from waferlens.core.errors import InputError
from waferlens.datasets.samples import Split, parse_split_directory
from waferlens.formats.files import get_suffix, is_image, is_image_name, walk_files

# These contain masks or references that have the same file names as the dataset's images.
_AUXILIARY_DIRECTORIES = frozenset({"masks", "references", "ground_truth", "segmentationclass", "segmentationobject"})


def get_name_key(name: str | Path) -> str:
    """Return a key that compares file names regardless of case and Unicode form."""
    return unicodedata.normalize("NFC", str(name)).casefold()


def strip_wrapper_directories(directories_by_image: Mapping[Path, Sequence[str]]) -> Mapping[Path, Sequence[str]]:
    """Remove shared top-level directories with no image directly in them, such as that of an extracted archive."""
    while True:
        top_level_names = {names[0] for names in directories_by_image.values() if names}
        if len(top_level_names) != 1 or any(len(names) == 1 for names in directories_by_image.values()):
            return directories_by_image
        directories_by_image = {image: names[1:] for image, names in directories_by_image.items()}


class FileIndex:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.images: list[Path] = []
        self.auxiliary_images: list[Path] = []
        self._files_by_suffix: dict[str, list[Path]] = defaultdict(list)
        self._images_by_stem: dict[str, list[Path]] = defaultdict(list)
        for file in walk_files(root):
            path = Path(file)
            if file.endswith(os.sep):
                raise InputError(f"{path}: the directory cannot be listed")
            if not is_image(file):
                self._files_by_suffix[get_suffix(file)].append(path)
            elif _AUXILIARY_DIRECTORIES.isdisjoint(map(get_name_key, self.get_directory_names(path))):
                self.images.append(path)
                self._images_by_stem[get_name_key(path.stem)].append(path)
            else:
                self.auxiliary_images.append(path)

    def list_files(self, *suffixes: str) -> list[Path]:
        return [path for suffix in suffixes for path in self._files_by_suffix[suffix]]

    def get_directory_names(self, path: Path) -> tuple[str, ...]:
        """Return the directory names between `root` and `path`, or () if `path` is outside `root`."""
        depth = len(self.root.parts)
        return path.parts[depth:-1] if path.parts[:depth] == self.root.parts else ()

    def get_split(self, path: Path) -> Split | None:
        return parse_split_directory(self.get_directory_names(path))

    def find_image(self, names: Iterable[str], label_file: Path, split: Split | None) -> Path:
        """Return the image that `label_file` refers to, using the first of `names` that matches any image."""
        name_paths = [PureWindowsPath(name.strip()) for name in names]  # accepts slashes and backslashes
        for name_path in name_paths:
            ranks = {
                image: self._rank_candidate(image, name_path, label_file, split)
                for image in self._list_candidates(name_path)
            }
            best_rank = max(ranks.values(), default=())
            matches = [image for image, rank in ranks.items() if rank == best_rank]
            if len(matches) > 1:
                raise InputError(f"{label_file}: '{name_path.as_posix()}' could be {matches[0]} or {matches[1]}")
            if matches:
                return matches[0]
        raise InputError(f"{label_file}: the image '{name_paths[0].as_posix()}' was not found")

    def _list_candidates(self, name_path: PureWindowsPath) -> list[Path]:
        stem_matches = self._images_by_stem.get(get_name_key(name_path.stem), [])
        if is_image_name(name_path.name):
            return stem_matches
        # The name is either the full name of an image with an unusual suffix, or a stem without a suffix.
        name_key = get_name_key(name_path.name)
        name_matches = [image for image in stem_matches if get_name_key(image.name) == name_key]
        return name_matches or self._images_by_stem.get(name_key, [])

    def _rank_candidate(
        self, image: Path, name_path: PureWindowsPath, label_file: Path, split: Split | None
    ) -> tuple[int, ...]:
        """Return a sort key that is higher for a better match."""
        is_split_compatible = split is None or self.get_split(image) in (split, None)
        matching_part_count = 0
        for image_part, name_part in zip(reversed(image.parts), reversed(name_path.parts), strict=False):
            if get_name_key(image_part) != get_name_key(name_part):
                break
            matching_part_count += 1
        is_sibling = image.parent == label_file.parent
        shared_directories = set(self.get_directory_names(image)) & set(self.get_directory_names(label_file))
        return is_split_compatible, matching_part_count, is_sibling, len(shared_directories)
