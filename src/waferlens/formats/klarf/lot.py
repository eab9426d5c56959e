"""Data model of a KLARF file, shared by the flat and nested syntaxes. Lengths are in micrometers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from waferlens.core.arrays import Floats, Ints
from waferlens.formats.klarf.tokens import Tokens

type FloatPair = tuple[float, float]


class ListedImage(NamedTuple):
    file: str  # empty if the KLARF file names no image file
    page: int | None  # one-based; None for a single-image file
    image_type: str  # a type number or a label
    is_page_inferred: bool = False  # `page` is not listed, but computed from the preceding image counts


@dataclass(frozen=True)
class RowGroup:
    """Table rows that have the same columns."""

    columns: tuple[str, ...]
    starts: Ints  # the index of each row's first token
    extra_token_counts: Ints  # the token count of each row's image cell, minus 1
    image_column: int | None

    def __len__(self) -> int:
        return len(self.starts)

    def get_token_indices(self, column: str) -> Ints | None:
        if column not in self.columns:
            return None
        column_index = self.columns.index(column)
        token_indices = self.starts + column_index
        if self.image_column is not None and column_index > self.image_column:
            token_indices += self.extra_token_counts
        return token_indices


@dataclass(eq=False)
class ClassLookup:
    """Class names by class number, and the byte offsets needed to add entries to the file."""

    names: dict[int, str]
    count_span: tuple[int, int] | None  # start and end offset of the entry count; None if the file has no lookup
    end_offset: int  # where new entries are inserted
    columns: tuple[str, ...] = ("CLASSNUMBER", "CLASSNAME")
    text_columns: frozenset[str] = frozenset({"CLASSNAME"})
    entry_count: int = 0


@dataclass(frozen=True)
class WaferLayout:
    pitch: FloatPair | None = None
    center: FloatPair | None = None
    origin: FloatPair = (0, 0)
    diameter: float | None = None
    mark_type: str = "NOTCH"
    mark_side: str = "DOWN"
    is_mirrored: bool = False

    @property
    def origin_die_corner(self) -> Floats:
        """The corner of die (0, 0), relative to the wafer center."""
        return np.subtract(self.origin, self.center or (0, 0), dtype=float)

    @property
    def unverified_reasons(self) -> list[str]:
        """The properties of this layout whose interpretation no known KLARF file confirms."""
        conditions = {
            "DieOrigin is not 0": any(self.origin),
            "the coordinates are mirrored": self.is_mirrored,
            "the orientation mark is not at the bottom": self.mark_side != "DOWN",
            "there is no SampleCenterLocation": self.pitch is not None and self.center is None,
        }
        return [reason for reason, applies in conditions.items() if applies]


@dataclass(eq=False)
class Wafer:
    id: str
    lot: str
    step: str
    layout: WaferLayout
    class_lookup: ClassLookup
    inspected_dies: Ints  # dies x 2 (x, y); empty if the file has no test plan
    inspected_area: float | None  # in square micrometers
    tokens: Tokens = field(repr=False)
    row_groups: list[RowGroup] = field(repr=False)
    um_per_unit: float  # micrometers per length unit of the file
    list_images: Callable[[], dict[int, list[ListedImage]]] = field(repr=False)

    def __post_init__(self) -> None:
        """Parse the standard columns eagerly, so that an invalid cell raises an error when the file is read."""
        defect_ids = self.parse_column("DEFECTID", require_integers=True)
        row_numbers = np.arange(1, len(defect_ids) + 1)
        self.defect_ids: Ints = np.where(np.isnan(defect_ids), row_numbers, defect_ids).astype(np.int64)
        die_x = self.parse_column("XINDEX", require_integers=True)
        die_y = self.parse_column("YINDEX", require_integers=True)
        self.die_indices: Floats = np.column_stack([die_x, die_y])  # NaN for a missing index
        in_die_x = self.parse_column("XREL")
        in_die_y = self.parse_column("YREL")
        self.in_die_positions: Floats = np.column_stack([in_die_x, in_die_y]) * self.um_per_unit
        self.class_numbers = self.parse_column("CLASSNUMBER", require_integers=True)
        pitch = self.layout.pitch or (np.nan, np.nan)
        die_offsets = np.where(self.die_indices == 0, 0, self.die_indices * pitch)  # index 0 needs no pitch
        self.positions: Floats = die_offsets + self.in_die_positions + self.layout.origin_die_corner

    def __len__(self) -> int:
        return sum(map(len, self.row_groups))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row_group in self.row_groups for column in row_group.columns))

    @cached_property
    def images(self) -> dict[int, list[ListedImage]]:
        """The listed images by row index. Defects without images are omitted."""
        return self.list_images()

    def get_token_indices(self, column: str) -> Ints:
        """Return the token index of each defect's cell in `column`, or -1 for a defect without that column."""
        indices_per_group: list[Ints] = [np.empty(0, np.int64)]
        for row_group in self.row_groups:
            token_indices = row_group.get_token_indices(column)
            indices_per_group.append(np.full(len(row_group), -1) if token_indices is None else token_indices)
        return np.concatenate(indices_per_group)

    def parse_column(self, name: str, require_integers: bool = False) -> Floats:
        """Missing values are NaN."""
        token_indices = self.get_token_indices(name)
        has_cell = token_indices >= 0
        values = np.full(len(token_indices), np.nan)
        values[has_cell] = self.tokens.parse_numbers(token_indices[has_cell], name, require_integers)
        return values


@dataclass(frozen=True, eq=False)
class Lot:
    """The content of one KLARF file."""

    version: str
    wafers: list[Wafer]
    tokens: Tokens = field(repr=False)
    is_nested: bool = False  # the file uses the record syntax of KLARF 1.8

    @property
    def path(self) -> str:
        return self.tokens.path
