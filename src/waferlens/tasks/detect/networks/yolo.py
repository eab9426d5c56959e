"""YOLOv7 in three sizes, trained from random weights."""

import copy
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from waferlens.core.boxes import get_box_sides
from waferlens.inference.network_configs import ANCHOR_STRIDES, AnchorConfig
from waferlens.tasks.detect.dataset import choose_crop_size, fit_anchor_shapes
from waferlens.tasks.detect.loss.anchor_targets import compute_false_positive_scores, create_box_table
from waferlens.tasks.detect.loss.yolo import compute_loss
from waferlens.tasks.detect.networks import Detector, DetectorRequest, choose_anchor_batch_size
from waferlens.tasks.detect.networks.yolo_blocks import (
    ConvBlock,
    DownsampleBlock,
    ElanBlock,
    ImplicitHead,
    RepConv,
    SpatialPyramidPooling,
    fuse_modules_in_place,
)
from waferlens.tasks.detect.settings import YoloSettings
from waferlens.training.settings import create_network_mismatch_error

_PRIOR_LOGIT = -5.0  # nearly all anchors are background


@dataclass(frozen=True)
class _Variant:
    stem: tuple[tuple[int, int], ...]  # output channels and stride of each convolution
    stages: tuple[tuple[int, int], ...]  # hidden and output channels of each ELAN block
    chain_length: int
    stage_tap_interval: int
    neck: tuple[tuple[int, int, int], ...]  # branch, chain and output channels, at strides 8, 16 and 32
    neck_tap_interval: int
    is_tiny: bool = False  # has cheaper downsampling and pyramid pooling
    uses_rep_conv: bool = False


_VARIANTS = {
    "yolov7-tiny": _Variant(
        stem=((32, 2), (64, 2)),
        stages=((32, 64), (64, 128), (128, 256), (256, 512)),
        chain_length=2,
        stage_tap_interval=1,
        neck=((32, 32, 64), (64, 64, 128), (128, 128, 256)),
        neck_tap_interval=1,
        is_tiny=True,
    ),
    "yolov7": _Variant(
        stem=((32, 1), (64, 2), (64, 1), (128, 2)),
        stages=((64, 256), (128, 512), (256, 1024), (256, 1024)),
        chain_length=4,
        stage_tap_interval=2,
        neck=((128, 64, 128), (256, 128, 256), (512, 256, 512)),
        neck_tap_interval=1,
        uses_rep_conv=True,
    ),
    "yolov7-x": _Variant(
        stem=((40, 1), (80, 2), (80, 1), (160, 2)),
        stages=((64, 320), (128, 640), (256, 1280), (256, 1280)),
        chain_length=6,
        stage_tap_interval=2,
        neck=((128, 128, 160), (256, 256, 320), (512, 512, 640)),
        neck_tap_interval=2,
    ),
}


class YoloV7(nn.Module):
    def __init__(self, architecture: str, channels: int, class_count: int, anchors_per_cell: int) -> None:
        super().__init__()
        variant = _VARIANTS[architecture]
        self._values_per_anchor = 5 + class_count

        self.stem = nn.Sequential()
        for out_channels, stride in variant.stem:
            self.stem.append(ConvBlock(channels, out_channels, 3, stride))
            channels = out_channels
        self.stages = nn.ModuleList()
        for index, (hidden_channels, out_channels) in enumerate(variant.stages):
            stage = nn.Sequential()
            if index > 0:
                stage.append(nn.MaxPool2d(2) if variant.is_tiny else DownsampleBlock(channels, channels // 2))
            block = ElanBlock(
                channels,
                hidden_channels,
                hidden_channels,
                out_channels,
                variant.chain_length,
                variant.stage_tap_interval,
            )
            stage.append(block)
            self.stages.append(stage)
            channels = out_channels

        neck_channels = [out_channels for _, _, out_channels in variant.neck]

        def create_neck_block(level: int) -> ElanBlock:
            in_channels = 2 * neck_channels[level]
            return ElanBlock(in_channels, *variant.neck[level], variant.chain_length, variant.neck_tap_interval)

        self.pyramid = SpatialPyramidPooling(channels, neck_channels[2], pointwise_only=variant.is_tiny)
        self.narrowing = nn.ModuleList(ConvBlock(coarse, fine) for fine, coarse in pairwise(neck_channels))
        self.laterals = nn.ModuleList(ConvBlock(variant.stages[level + 1][1], neck_channels[level]) for level in (0, 1))
        self.top_down = nn.ModuleList(create_neck_block(level) for level in (0, 1))
        self.halving = nn.ModuleList(
            ConvBlock(fine, coarse, 3, 2) if variant.is_tiny else DownsampleBlock(fine, fine)
            for fine, coarse in pairwise(neck_channels)
        )
        self.bottom_up = nn.ModuleList(create_neck_block(level) for level in (1, 2))
        self.widening = nn.ModuleList(
            RepConv(width, 2 * width) if variant.uses_rep_conv else ConvBlock(width, 2 * width, 3)
            for width in neck_channels
        )
        heads = [ImplicitHead(2 * width, anchors_per_cell * self._values_per_anchor) for width in neck_channels]
        for head in heads:
            anchor_biases = head.convolution.get_parameter("bias").data.view(anchors_per_cell, -1)
            anchor_biases[:, 4] = _PRIOR_LOGIT  # objectness
        self.heads = nn.ModuleList(heads)

    def forward(self, images: Tensor) -> Tensor:
        """batch x channels x H x W  ->  batch x anchors x (4 box values + objectness + class logits)."""
        backbone_features = [self.stem(images)]
        for stage in self.stages:
            backbone_features.append(stage(backbone_features[-1]))
        features = [*backbone_features[2:4], self.pyramid(backbone_features[4])]  # at strides 8, 16 and 32
        for level in (1, 0):
            upsampled = functional.interpolate(self.narrowing[level](features[level + 1]), scale_factor=2.0)
            lateral = self.laterals[level](features[level])
            features[level] = self.top_down[level](torch.cat([lateral, upsampled], dim=1))
        for level in (0, 1):
            downsampled = self.halving[level](features[level])
            features[level + 1] = self.bottom_up[level](torch.cat([downsampled, features[level + 1]], dim=1))
        anchor_rows = []
        for level_features, widening, head in zip(features, self.widening, self.heads, strict=True):
            outputs = head(widening(level_features))
            anchor_rows.append(outputs.permute(0, 2, 3, 1).reshape(outputs.shape[0], -1, self._values_per_anchor))
        return torch.cat(anchor_rows, dim=1)

    def get_backbone_layers(self) -> list[nn.Module]:
        """Return the layers as the published layer list numbers them, which the setting `frozen_layers` refers to."""
        layers: list[nn.Module] = list(self.stem)
        for stage in self.stages:
            for block in stage.children():
                if isinstance(block, ElanBlock | DownsampleBlock):
                    layers.extend(block.get_layers())
                else:
                    layers.append(block)
        return layers

    def to_fused_module(self) -> nn.Module:
        """Return an equivalent network for inference, in which each block is a single convolution."""
        network = copy.deepcopy(self).eval()
        fuse_modules_in_place(network)
        return network


def build_detector(request: DetectorRequest) -> Detector:
    settings = request.settings
    assert isinstance(settings, YoloSettings)
    box_sides = get_box_sides(request.boxes.corners)
    if request.parent_model:
        anchor_shapes = AnchorConfig.model_validate(request.parent_model.card.network).shapes
        if "anchors" in settings.model_fields_set and settings.anchors != len(anchor_shapes[0]):
            raise create_network_mismatch_error("remove the setting anchors")
    else:
        anchor_shapes = fit_anchor_shapes(box_sides, settings.anchors, settings.seed)
    anchors_per_cell = len(anchor_shapes[0])
    config = AnchorConfig(
        coding="yolo", backbone=None, shapes=anchor_shapes, crop=choose_crop_size(box_sides), combine=settings.combine
    )
    network = YoloV7(settings.arch, request.input_channels, request.class_count, anchors_per_cell)

    def compute_loss_and_errors(outputs: Tensor, targets: list[Tensor], crop_size: int) -> tuple[Tensor, Tensor]:
        loss, anchor_targets = compute_loss(outputs, targets[0], crop_size, config, settings)
        return loss, compute_false_positive_scores(outputs[..., 4], anchor_targets, crop_size, anchors_per_cell)

    def fuse_network(trained_network: nn.Module) -> nn.Module:
        assert isinstance(trained_network, YoloV7)
        return trained_network.to_fused_module()

    class_row_offsets = {
        f"heads.{level}.{name}": (5, 0)
        for level in range(len(ANCHOR_STRIDES))
        for name in ("convolution.weight", "convolution.bias", "factor")
    }
    return Detector(
        network=network,
        network_config=config,
        choose_batch_size=choose_anchor_batch_size,
        create_targets=create_box_table,
        compute_loss=compute_loss_and_errors,
        class_row_offsets=class_row_offsets,
        frozen_modules=network.get_backbone_layers()[: settings.frozen_layers],
        feature_layer="stages.1",
        fuse_network=fuse_network,
    )
