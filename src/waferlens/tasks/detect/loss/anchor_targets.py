"""Training targets of the anchor-based detectors: a fixed-size box table per crop, and its unpacked form."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from waferlens.core.arrays import Array
from waferlens.core.boxes import get_box_sides
from waferlens.inference.network_configs import ANCHOR_STRIDES, AnchorConfig
from waferlens.tasks.detect.postprocess.anchors import create_anchor_table
from waferlens.training.box_crops import CropLabels, is_box_visible

_MAX_BOXES_PER_CROP = 256  # the finest level cannot separate more boxes than it has cells
# Special values in the class column of a box table.
_PADDING_CLASS = -2
_IGNORED_CLASS = -1


@dataclass(frozen=True)
class AnchorTargets:
    """The boxes of a batch. `crop_indices`, `corners` and `classes` have one row per box."""

    crop_indices: Tensor
    corners: Tensor
    classes: Tensor
    anchors: Tensor  # the anchor table of one crop
    ignored_mask: Tensor  # crops x anchors: whether the anchor's cell overlaps an ignored or truncated box
    covered_mask: Tensor  # crops x anchors: whether it overlaps any box


def create_box_table(crop_labels: list[CropLabels], crop_size: int) -> tuple[Array, ...]:
    """Return one array of shape crops x `_MAX_BOXES_PER_CROP` x (4 corner coordinates + class)."""
    table = np.full((len(crop_labels), _MAX_BOXES_PER_CROP, 5), _PADDING_CLASS, np.float32)
    for crop_table, labels in zip(table, crop_labels, strict=True):
        corners = np.clip(np.vstack([labels.corners, labels.ignored_boxes]), 0, crop_size)
        is_visible = is_box_visible(labels.corners, corners[: len(labels.corners)], crop_size / 2)
        label_classes = np.where(is_visible, labels.classes, _IGNORED_CLASS)
        classes = np.append(label_classes, np.full(len(labels.ignored_boxes), _IGNORED_CLASS))
        is_in_crop = (get_box_sides(corners) > 0).all(axis=1)
        rows = np.column_stack([corners, classes])[is_in_crop][:_MAX_BOXES_PER_CROP]
        crop_table[: len(rows)] = rows
    return (table,)


def unpack_box_table(table: Tensor, network_config: AnchorConfig, crop_size: int) -> AnchorTargets:
    anchors = torch.from_numpy(create_anchor_table(network_config.shapes, crop_size, crop_size)).to(table.device)
    crop_indices, row_indices = torch.nonzero(table[..., 4] > _PADDING_CLASS, as_tuple=True)
    corners = table[crop_indices, row_indices, :4]
    classes = table[crop_indices, row_indices, 4].long()

    half_strides = anchors[:, 4:] / 2
    cell_starts = anchors[:, :2] - half_strides
    cell_stops = anchors[:, :2] + half_strides
    overlaps = ((cell_stops > corners[:, None, :2]) & (cell_starts < corners[:, None, 2:])).all(
        dim=2
    )  # boxes x anchors
    is_ignored = classes == _IGNORED_CLASS
    zeros = table.new_zeros(len(table), len(anchors))
    return AnchorTargets(
        crop_indices=crop_indices[~is_ignored],
        corners=corners[~is_ignored],
        classes=classes[~is_ignored],
        anchors=anchors,
        ignored_mask=zeros.index_add(0, crop_indices[is_ignored], overlaps[is_ignored].float()) > 0,
        covered_mask=zeros.index_add(0, crop_indices, overlaps.float()) > 0,
    )


def compute_false_positive_scores(
    logits: Tensor, targets: AnchorTargets, crop_size: int, anchors_per_cell: int
) -> Tensor:
    """Return the highest anchor score in each background cell of the finest level: crops x rows x columns."""
    grid_size = crop_size // ANCHOR_STRIDES[0]
    background_scores = logits.detach().sigmoid() * ~targets.covered_mask
    finest_level_scores = background_scores[:, : grid_size**2 * anchors_per_cell]
    return finest_level_scores.reshape(len(logits), grid_size, grid_size, anchors_per_cell).amax(dim=3)
