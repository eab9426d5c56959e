"""RetinaNet (Lin et al., 2017): the feature pyramid, head and loss of torchvision on a timm backbone."""

from collections import OrderedDict
from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision.models.detection.retinanet import RetinaNetHead
from torchvision.ops import FeaturePyramidNetwork, box_iou

from waferlens.core.boxes import get_box_sides
from waferlens.inference.network_configs import ANCHOR_STRIDES, AnchorConfig
from waferlens.nn.backbones import create_backbone_network
from waferlens.nn.layers import freeze_stem
from waferlens.tasks.detect.dataset import choose_crop_size, create_default_anchor_shapes
from waferlens.tasks.detect.loss.anchor_targets import (
    AnchorTargets,
    compute_false_positive_scores,
    create_box_table,
    unpack_box_table,
)
from waferlens.tasks.detect.networks import Detector, DetectorRequest, choose_anchor_batch_size

_PYRAMID_CHANNELS = 256
# An anchor whose best IoU is between these limits is ignored.
_MAX_BACKGROUND_IOU = 0.4
_MIN_FOREGROUND_IOU = 0.5
# torchvision's match indices for anchors without a box.
_BACKGROUND_INDEX = -1
_IGNORED_INDEX = -2


class RetinaNet(nn.Module):
    def __init__(
        self, backbone: str, channels: int, class_count: int, anchors_per_cell: int, weights_path: Path | None
    ) -> None:
        super().__init__()
        self.trunk, stage_channels = create_backbone_network(backbone, channels, list(ANCHOR_STRIDES), weights_path)
        freeze_stem(self.trunk)
        self.pyramid = FeaturePyramidNetwork(stage_channels, _PYRAMID_CHANNELS)
        self.head = RetinaNetHead(_PYRAMID_CHANNELS, anchors_per_cell, class_count)

    def forward(self, images: Tensor) -> Tensor:
        """batch x channels x H x W  ->  batch x anchors x (4 box offsets + class logits)."""
        features_by_stride = OrderedDict(zip(map(str, ANCHOR_STRIDES), self.trunk(images), strict=True))
        pyramid_features = self.pyramid(features_by_stride)
        outputs = self.head(list(pyramid_features.values()))
        return torch.cat([outputs["bbox_regression"], outputs["cls_logits"]], dim=2)

    def compute_loss(self, outputs: Tensor, targets: AnchorTargets) -> Tensor:
        centers = targets.anchors[:, :2]
        half_sizes = targets.anchors[:, 2:4] / 2
        anchor_corners = torch.cat([centers - half_sizes, centers + half_sizes], dim=1)
        # torchvision's loss indexes a box even if none is matched, so each crop gets one outside the image.
        dummy_box = anchor_corners.new_tensor([[-9, -9, -8, -8]])
        labels, matched_indices = [], []
        for crop_index, ignored_mask in enumerate(targets.ignored_mask):
            is_in_crop = targets.crop_indices == crop_index
            corners = torch.cat([targets.corners[is_in_crop], dummy_box])
            ious = box_iou(corners, anchor_corners)  # boxes x anchors
            best_ious, best_box_indices = ious.max(dim=0)
            is_best_for_a_box = (ious == ious.amax(dim=1, keepdim=True))[:-1].any(dim=0)
            is_positive = (best_ious >= _MIN_FOREGROUND_IOU) | (is_best_for_a_box & (best_ious > 0))
            is_ignored = (best_ious >= _MAX_BACKGROUND_IOU) | ignored_mask
            unmatched_indices = torch.where(is_ignored, _IGNORED_INDEX, _BACKGROUND_INDEX)
            labels.append({"boxes": corners, "labels": targets.classes[is_in_crop]})
            matched_indices.append(torch.where(is_positive, best_box_indices, unmatched_indices))
        head_outputs = {"bbox_regression": outputs[..., :4], "cls_logits": outputs[..., 4:]}
        losses = self.head.compute_loss(labels, head_outputs, [anchor_corners] * len(outputs), matched_indices)
        return torch.stack(list(losses.values())).sum()


def build_detector(request: DetectorRequest) -> Detector:
    anchor_shapes = create_default_anchor_shapes()
    anchors_per_cell = len(anchor_shapes[0])
    config = AnchorConfig(
        coding="retinanet",
        backbone=request.backbone_name,
        shapes=anchor_shapes,
        crop=choose_crop_size(get_box_sides(request.boxes.corners)),
        combine=request.settings.model_dump()["combine"],
    )
    network = RetinaNet(
        request.backbone_name, request.input_channels, request.class_count, anchors_per_cell, request.weights_path
    )

    def compute_loss_and_errors(outputs: Tensor, targets: list[Tensor], crop_size: int) -> tuple[Tensor, Tensor]:
        anchor_targets = unpack_box_table(targets[0], config, crop_size)
        loss = network.compute_loss(outputs, anchor_targets)
        max_class_logits = torch.amax(outputs[..., 4:], 2)
        return loss, compute_false_positive_scores(max_class_logits, anchor_targets, crop_size, anchors_per_cell)

    return Detector(
        network=network,
        network_config=config,
        choose_batch_size=lambda crop_size: choose_anchor_batch_size(crop_size) // 2,
        create_targets=create_box_table,
        compute_loss=compute_loss_and_errors,
        class_row_offsets={f"head.classification_head.cls_logits.{name}": (0, 0) for name in ("weight", "bias")},
    )
