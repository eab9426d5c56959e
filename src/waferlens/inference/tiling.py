"""Overlapping tiles whose cores cover a frame exactly once."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product

DEFAULT_TILE_SIDE = 1024


@dataclass(frozen=True)
class TileSpan:
    """A tile along one axis. The network input is `length` pixels from `start`; only the core's output is used."""

    start: int
    length: int
    core_start: int
    core_stop: int

    def get_core_in_frame(self, cell_size: int = 1) -> slice:
        """Return the core's slice in a map of the frame whose cells are `cell_size` pixels wide."""
        return slice(self.core_start // cell_size, math.ceil(self.core_stop / cell_size))

    def get_core_in_tile(self, cell_size: int = 1) -> slice:
        """Return the core's slice in a map of the tile whose cells are `cell_size` pixels wide."""
        return slice((self.core_start - self.start) // cell_size, math.ceil((self.core_stop - self.start) / cell_size))


def iterate_tiles(
    width: int, height: int, margin: int, step: int, tile_side: int = DEFAULT_TILE_SIDE
) -> Iterator[tuple[TileSpan, TileSpan]]:
    """Yield the horizontal and vertical span of each tile. Tiles are equal in size and start at multiples of `step`."""
    row_spans = _split_axis(height, margin, step, tile_side)
    column_spans = _split_axis(width, margin, step, tile_side)
    for rows, columns in product(row_spans, column_spans):
        yield columns, rows


def _split_axis(extent: int, margin: int, step: int, tile_side: int) -> list[TileSpan]:
    total_steps = math.ceil(extent / step)
    margin_steps = math.ceil(margin / step)
    inner_steps = total_steps - 2 * margin_steps
    max_core_steps = tile_side // step - 2 * margin_steps
    tile_count = max(1, math.ceil(inner_steps / max_core_steps))
    core_steps = math.ceil(inner_steps / tile_count)
    tile_steps = core_steps + 2 * margin_steps
    seams = [(margin_steps + core_steps * index) * step for index in range(1, tile_count)]
    spans = []
    for index, (core_start, core_stop) in enumerate(pairwise([0, *seams, extent])):
        start = min(core_steps * index, total_steps - tile_steps) * step
        spans.append(TileSpan(start, tile_steps * step, core_start, core_stop))
    return spans
