"""Find the images that show one physical defect: other exposures, overlapping tiles or neighboring video frames."""

from collections.abc import Iterator, Sequence
from itertools import batched, compress
from typing import NamedTuple

import cv2
import numpy as np

from waferlens.core.arrays import Array, Bools, Floats, Ints
from waferlens.core.boxes import Boxes, get_box_sides
from waferlens.core.graphs import label_components
from waferlens.core.image import to_gray

_PATCH_SIDE = 48
_MAX_SHIFT = 5  # in patch pixels
_CONTEXT_FACTOR = 1.5
_MIN_WINDOW_SIDE = 64  # in pixels of the original file; the background identifies a small defect
_MAX_LOG_SIZE_RATIO = 0.5
_CANDIDATE_COUNT = 16
_MIN_CORRELATION = 0.55
# At another position, a similar defect is more often a different one, so the match must be nearly exact.
_MAX_OFFSET = 0.1
_MIN_SHIFTED_CORRELATION = 0.93
_MIN_VIDEO_CORRELATION = 0.7  # for consecutive files
_MAX_SHIFTED_SHOTS = 3  # a defect at the corner of four overlapping tiles has three other views
_COMMON_SHAPE_CORRELATION = 0.75
# The largest distance, 1 - correlation, of a match, relative to that of a different defect.
_LAYOUT_DISTANCE_RATIO = 0.55
_SHAPE_DISTANCE_RATIO = 0.15
_BLOCK_SIZE = 3000  # keeps the time linear; repeated shots have neighboring file names


class DefectShot(NamedTuple):
    """The largest labelled defect of an image, with its surroundings."""

    patch: Floats
    class_index: int
    log_sides: Floats  # of its box
    position: Floats  # of its center, as a fraction of the width and height


def extract_defect_shot(pixels: Array, boxes: Boxes, scale: float = 1) -> DefectShot:
    """`boxes` are in the coordinates of `pixels`, which is the original picture resized by `scale`."""
    box_sides = get_box_sides(boxes.corners)
    index = int(box_sides.prod(axis=1).argmax())
    corners = boxes.corners[index]
    window_sides = np.maximum(_CONTEXT_FACTOR * box_sides[index], _MIN_WINDOW_SIDE * scale)
    width, height = np.minimum(window_sides, pixels.shape[1::-1]).clip(min=1).astype(int).tolist()
    x, y = np.rint((corners[:2] + corners[2:] - (width, height)) / 2).astype(int).tolist()
    # The window stays centered on the defect, so that a shifted view gives the same patch. Edge pixels are repeated.
    rows = np.arange(y, y + height).clip(0, pixels.shape[0] - 1)
    columns = np.arange(x, x + width).clip(0, pixels.shape[1] - 1)
    window = np.ascontiguousarray(pixels[rows][:, columns])
    patch = to_gray(cv2.resize(window, (_PATCH_SIDE, _PATCH_SIDE), interpolation=cv2.INTER_AREA)).astype(np.float32)
    # Band-pass filtering and local contrast normalization keep the texture, which does not depend on the lighting.
    patch = cv2.GaussianBlur(patch, (0, 0), 0.7) - cv2.GaussianBlur(patch, (0, 0), 2)
    contrast = np.sqrt(cv2.GaussianBlur(patch * patch, (0, 0), 3))
    patch /= contrast + 0.3 * contrast.mean() + 1e-6
    position = (corners[:2] + corners[2:]) / 2 / pixels.shape[1::-1]
    return DefectShot(patch, int(boxes.classes[index]), np.log(box_sides[index] / scale + 8), position)


def group_repeated_shots(shots: Sequence[DefectShot], names: Sequence[str]) -> Ints:
    """Return a group id for each shot. `names` are the file paths."""
    order = sorted(range(len(shots)), key=lambda index: (len(names[index]), names[index]))  # 9 before 10
    links = []
    for block in batched(order, _BLOCK_SIZE, strict=False):
        links += [(block[first], block[second]) for first, second in _match_shots([shots[index] for index in block])]
    return label_components(len(shots), np.array(links, np.int64).reshape(-1, 2))


def merge_groups(*groupings: Ints) -> Ints:
    """Return group ids under which two images are together if any of `groupings` has them together."""
    links = []
    for groups in groupings:
        _, first_indices, group_indices = np.unique(groups, return_index=True, return_inverse=True)
        links.append(np.column_stack([np.arange(len(groups)), first_indices[group_indices]]))
    return label_components(len(groupings[0]), np.concatenate(links))


def _match_shots(shots: list[DefectShot]) -> Iterator[tuple[int, int]]:
    # Candidates are ranked without a shift, on patches that are blurred to tolerate one.
    coarse = np.stack([cv2.GaussianBlur(shot.patch, (0, 0), 2)[::3, ::3].ravel() for shot in shots])
    coarse = coarse / (np.linalg.norm(coarse, axis=1, keepdims=True) + 1e-6)
    similarities = coarse @ coarse.T
    np.fill_diagonal(similarities, -np.inf)
    for index, shot in enumerate(shots):
        template = shot.patch[_MAX_SHIFT:-_MAX_SHIFT, _MAX_SHIFT:-_MAX_SHIFT]
        if not template.any():
            continue
        candidates = np.argsort(-similarities[index])[: min(_CANDIDATE_COUNT, len(shots) - 1)].tolist()
        correlations = [
            float(cv2.matchTemplate(shots[other].patch, template, cv2.TM_CCOEFF_NORMED).max()) for other in candidates
        ]
        is_consecutive = np.abs(np.array(candidates) - index) == 1
        is_match = _select_matches(shot, [shots[other] for other in candidates], np.array(correlations), is_consecutive)
        yield from ((index, other) for other in compress(candidates, is_match))


def _select_matches(
    shot: DefectShot, candidates: list[DefectShot], correlations: Floats, is_consecutive: Bools
) -> Bools:
    is_same_class = np.array([other.class_index == shot.class_index for other in candidates], bool)
    is_same_size = np.array(
        [abs(other.log_sides - shot.log_sides).max() <= _MAX_LOG_SIZE_RATIO for other in candidates], bool
    )
    is_shifted = np.array([abs(other.position - shot.position).max() > _MAX_OFFSET for other in candidates], bool)
    shifted_limits = np.where(is_consecutive, _MIN_VIDEO_CORRELATION, _MIN_SHIFTED_CORRELATION)
    min_correlations = np.where(is_shifted, shifted_limits, _MIN_CORRELATION)

    # Different defects correlate too, if they have one layout or one shape. A match must be much closer than those.
    layout_correlation = correlations[~is_same_class].max(initial=0)
    min_correlations = min_correlations.clip(min=1 - _LAYOUT_DISTANCE_RATIO * (1 - layout_correlation))
    shape_correlation = np.sort(correlations[is_shifted & ~is_consecutive])[:-_MAX_SHIFTED_SHOTS].max(initial=0)
    if shape_correlation >= _COMMON_SHAPE_CORRELATION:
        min_correlations = min_correlations.clip(min=1 - _SHAPE_DISTANCE_RATIO * (1 - shape_correlation))
    return np.asarray(is_same_class & is_same_size & (correlations >= min_correlations))
