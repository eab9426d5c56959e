"""Select as many validation views as fit in a time budget, measured in pixels."""

import math
from collections.abc import Iterator, Sequence
from operator import itemgetter

import numpy as np
from torch import nn

from waferlens.inference.frames import Frame
from waferlens.inference.tiling import iterate_tiles
from waferlens.training.hardware import Hardware
from waferlens.training.settings import TrainSettings
from waferlens.training.validation import ValidationView

_MIN_PIXEL_COST = 128**2  # the overhead of one network call, in pixels


def split_frame(frame: Frame, max_side_length: int, stride: int) -> Iterator[tuple[int, int, Frame]]:
    """Yield the x, y and pixels of each part of `frame`, so that a very large frame can be validated in part."""
    for columns, rows in iterate_tiles(frame.width, frame.height, margin=0, step=stride, tile_side=max_side_length):
        x, y = columns.core_start, rows.core_start
        yield x, y, frame.crop(x, y, columns.core_stop - x, rows.core_stop - y)


def measure_pixel_budget(network: nn.Module, channel_count: int, settings: TrainSettings) -> float:
    """Return the number of pixels that `network` processes in the whole time budget."""
    if settings.budget_seconds is None:
        return math.inf
    hardware = Hardware.from_device_name(settings.device)
    return settings.budget_seconds * hardware.measure_pixels_per_second(network, channel_count)


def select_views_within_budget[View: ValidationView](
    views: list[View], pixel_budget: float, min_defective_count: int = 0
) -> list[View]:
    """Interleave two defective views with one clean view until `pixel_budget` is spent, keeping at least one."""
    defective_views = [view for view in views if view.is_defective]
    clean_views = [view for view in views if not view.is_defective]
    ranked_views = [(index / 2, view) for index, view in enumerate(defective_views)]
    ranked_views += [(index + 0.6, view) for index, view in enumerate(clean_views)]
    ordered_views = [view for _, view in sorted(ranked_views, key=itemgetter(0))]
    cumulative_costs = np.cumsum([estimate_pixel_cost([view]) for view in ordered_views])
    view_count = int(np.searchsorted(cumulative_costs, pixel_budget))
    selected_views = ordered_views[: max(1, view_count)]
    selected_count = sum(view.is_defective for view in selected_views)
    return selected_views + defective_views[selected_count:min_defective_count]


def estimate_pixel_cost(views: Sequence[ValidationView]) -> int:
    return sum(max(view.frame.width * view.frame.height, _MIN_PIXEL_COST) for view in views)
