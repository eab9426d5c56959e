"""Locate the images, label files and class names of a YOLO dataset."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from waferlens.core.errors import InputError
from waferlens.datasets.file_index import FileIndex, get_name_key
from waferlens.datasets.samples import SPLIT_PRECEDENCE, Split, parse_split_name
from waferlens.formats.files import get_suffix, is_image, walk_image_files
from waferlens.formats.yolo import parse_yaml_class_names, read_data_yaml, read_lines

_CLASS_LIST_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")


class YoloLayout:
    def __init__(self, file_index: FileIndex, data_yaml: Path | None) -> None:
        self._file_index = file_index
        self._data_yaml = data_yaml
        self._config = read_data_yaml(data_yaml) if data_yaml else {}
        self._list_directory = cache(_list_directory)

    @property
    def is_simulated(self) -> bool:
        return str(self._config.get("simulated")).lower() == "true"

    def read_class_names(self) -> dict[int, str] | None:
        if self._data_yaml and "names" in self._config:
            return parse_yaml_class_names(self._config["names"], self._data_yaml)
        text_files = self._file_index.list_files(".txt", ".names", ".labels")
        class_files = [path for path in text_files if get_name_key(path.name) in _CLASS_LIST_FILES]
        class_lists = {tuple(read_lines(path)) for path in class_files} - {()}
        if len(class_lists) > 1:
            raise InputError(f"these files list different classes: {', '.join(map(str, class_files))}")
        return dict(enumerate(class_lists.pop())) if class_lists else None

    def iterate_images(self, with_test: bool) -> Iterator[tuple[Path, Split | None]]:
        """Return each image with its split: from data.yaml if that declares splits, else from the directory names."""
        entries_by_split = {}
        for key, value in self._config.items():
            declared_split = parse_split_name([key])
            if declared_split and value:
                entries_by_split[declared_split] = [value] if isinstance(value, str) else value
        splits_by_image: dict[Path, Split | None] = {}
        for split in reversed(SPLIT_PRECEDENCE):
            for entry in entries_by_split.get(split, []):
                images = self._list_entry_images(str(entry), is_optional=split == "test")
                splits_by_image |= dict.fromkeys(images, split)
        for image in self._file_index.images:
            directory_split = self._file_index.get_split(image)
            if not entries_by_split:
                splits_by_image[image] = directory_split
            elif directory_split == "test" and (image in splits_by_image or "test" not in entries_by_split):
                # A `test` directory is held out even if data.yaml puts it in another split, or has no test split.
                splits_by_image[image] = "test"
        return ((image, split) for image, split in splits_by_image.items() if with_test or split != "test")

    def find_label_file(self, image: Path) -> Path | None:
        """Search the `labels` directory that mirrors `images`, nearby `labels` directories, then `image.parent`."""
        root = self._file_index.root
        parent_parts = image.parent.parts
        relative_parts = self._file_index.get_directory_names(image)
        search_paths = [  # (base directory, subdirectory names)
            (Path(*parent_parts[:index]), ("labels", *parent_parts[index + 1 :]))
            for index in reversed(range(len(parent_parts)))
            if get_name_key(parent_parts[index]) == "images"
        ]
        search_paths += [
            (image.parent, ("labels",)),
            (root, ("labels", *relative_parts)),
            (root, ("labels", *relative_parts[1:])),
            (image.parent, ()),
        ]
        for directory, subdirectory_names in search_paths:
            if label_file := self._resolve_ignoring_case(directory, (*subdirectory_names, f"{image.stem}.txt")):
                return label_file
        return None

    def find_orphan_labels(self, used_label_files: set[Path]) -> list[Path]:
        """Return the label files without an image in the directories of `used_label_files`."""
        label_directories = {path.parent for path in used_label_files} - {self._file_index.root}
        image_stems = {get_name_key(image.stem) for image in self._file_index.images}
        orphan_files = []
        for path in self._file_index.list_files(".txt"):
            if path in used_label_files or path.parent not in label_directories:
                continue
            name_key = get_name_key(path.name)
            is_label_file = name_key not in _CLASS_LIST_FILES and not name_key.startswith("readme")
            if is_label_file and get_name_key(path.stem) not in image_stems:
                orphan_files.append(path)
        return orphan_files

    def _resolve_ignoring_case(self, directory: Path, parts: tuple[str, ...]) -> Path | None:
        path = directory
        for part in parts:
            entries = self._list_directory(path)
            entry_name = entries.get(part) or entries.get(get_name_key(part))
            if entry_name is None:
                return None
            path /= entry_name
        return path

    def _list_entry_images(self, entry: str, is_optional: bool) -> list[Path]:
        """Return the images of a split entry in data.yaml: a directory, an image or a text file of image paths."""
        path = self._resolve_entry(entry, self._file_index.root)
        if path is None:
            if is_optional:
                return []
            raise InputError(f"{self._data_yaml}: '{entry}' was not found")
        if path.is_dir():
            return [Path(file) for file in walk_image_files(path)]
        if get_suffix(path) == ".txt":
            return [self._resolve_entry(line, path.parent) or path.parent / line for line in read_lines(path)]
        return [path] if is_image(path) else []

    def _resolve_entry(self, entry: str, base_directory: Path) -> Path | None:
        """Return the existing path that `entry` refers to.

        data.yaml is often copied between machines, so the trailing parts of `entry` are also tried under the root.
        """
        path = Path(entry.replace("\\", "/"))
        root = self._file_index.root
        declared_paths = [root / str(self._config.get("path") or ".") / path, base_directory / path]
        fallback_paths = [root.joinpath(*path.parts[start:]) for start in range(1, len(path.parts))]
        if path.parts[:1] == ("..",):
            # `../train/images` is a common way to write `train/images`.
            candidates = [*fallback_paths[:1], *declared_paths, *fallback_paths[1:]]
        else:
            candidates = [*declared_paths, *fallback_paths]
        return next((Path(os.path.normpath(candidate)) for candidate in candidates if candidate.exists()), None)


def find_data_yaml(file_index: FileIndex) -> Path | None:
    yaml_files = [path for path in file_index.list_files(".yaml", ".yml") if path.parent == file_index.root]
    matches = [path for path in yaml_files if get_name_key(path.stem) in ("data", "dataset")]
    if not matches:
        matches = [path for path in yaml_files if "names" in read_data_yaml(path)]
    if len(matches) > 1:
        raise InputError(f"both {matches[0]} and {matches[1]} describe a data set; give one of them as DATA")
    return matches[0] if matches else None


def _list_directory(directory: Path) -> dict[str, str]:
    """Map both the exact name and the case-folded name of each entry to its exact name."""
    names = os.listdir(directory) if os.path.isdir(directory) else []
    return {get_name_key(name): name for name in names} | {name: name for name in names}
