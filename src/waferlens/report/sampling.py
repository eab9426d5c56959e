"""Selection of the examples that a report displays."""

from collections.abc import Sequence

import numpy as np


def sample_evenly[Item](items: Sequence[Item], max_count: int) -> list[Item]:
    """Return at most `max_count` evenly spaced items, including the first and the last."""
    indices = np.linspace(0, len(items) - 1, min(len(items), max_count)).round().astype(int)
    return [items[index] for index in indices]
