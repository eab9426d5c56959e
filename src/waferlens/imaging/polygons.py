"""Polygon rasterization."""

import numpy as np

from waferlens.core.arrays import Floats
from waferlens.core.result import Patch


def fill_polygon(points: Floats, width: int, height: int) -> Patch:
    """Return the pixels whose centers lie inside the polygon, by the even-odd rule.

    `cv2.fillPoly` also fills every pixel that the outline touches, which widens a thin defect.
    """
    x1, y1 = np.clip(np.floor(points.min(axis=0)), 0, (width, height)).astype(int).tolist()
    x2, y2 = np.clip(np.ceil(points.max(axis=0)), 0, (width, height)).astype(int).tolist()
    crossings = np.zeros((y2 - y1, x2 - x1 + 1), bool)
    vertices = points - (x1 + 0.5, y1 + 0.5)
    for (start_x, start_y), (end_x, end_y) in zip(vertices, np.roll(vertices, 1, axis=0), strict=True):
        first_row, stop_row = np.clip(np.ceil(sorted((start_y, end_y))), 0, y2 - y1).astype(int)
        rows = np.arange(first_row, stop_row)
        if len(rows):
            crossing_xs = start_x + (rows - start_y) * (end_x - start_x) / (end_y - start_y)
            columns = np.clip(np.ceil(crossing_xs), 0, x2 - x1).astype(int)
            crossings[rows, columns] ^= True
    return Patch(x1, y1, np.logical_xor.accumulate(crossings, axis=1)[:, :-1])
