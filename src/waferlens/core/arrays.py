"""Array type aliases, and a low-discrepancy sequence for sampling arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Floats = NDArray[np.floating[Any]]
type Ints = NDArray[np.integer[Any]]
type Bools = NDArray[np.bool_]

_INVERSE_GOLDEN_RATIO = 0.6180339887498949


def generate_golden_ratio_sequence(count: int) -> Floats:
    """Return `count` values in [0, 1). They sample an image evenly without aliasing with the pitch of its pattern."""
    return np.arange(count) * _INVERSE_GOLDEN_RATIO % 1
