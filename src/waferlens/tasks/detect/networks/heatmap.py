"""The default detector: a truncated pretrained backbone with a small head at stride 8."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from waferlens.core.boxes import get_box_sides
from waferlens.inference.network_configs import HEATMAP_STRIDE, HeatmapConfig
from waferlens.nn.backbones import create_backbone_network
from waferlens.nn.layers import create_convolution_block, freeze_stem
from waferlens.nn.pruning import can_prune_stage_channels, prune_block_channels, slim_backbone
from waferlens.tasks.detect.dataset import choose_heatmap_config
from waferlens.tasks.detect.loss.heatmap import compute_loss, create_heatmap_targets
from waferlens.tasks.detect.networks import Detector, DetectorRequest
from waferlens.tasks.detect.settings import HeatmapSettings
from waferlens.training.settings import create_network_mismatch_error

_CHANNEL_KEEP_RATIO = 0.5
_HEAD_CHANNELS = 64
_PRIOR_LOGIT = -5.0  # nearly all cells are background
# More defects in the same pixels gain more than more context around each, unless most of them fill a small crop.
_SMALL_CROP_SIZE = 80
_MAX_TYPICAL_SIDE_FOR_SMALL_CROPS = 48
_MIN_BOXES_FOR_SLIM = 500  # with this many labels, more steps gain more than the pretrained channels do


class HeatmapDetector(nn.Module):
    def __init__(
        self, network_config: HeatmapConfig, channels: int, class_count: int, weights_path: Path | None = None
    ) -> None:
        super().__init__()
        strides = [HEATMAP_STRIDE * 2**index for index in range(network_config.stages - 1)]
        self.trunk, stage_channels = create_backbone_network(network_config.backbone, channels, strides, weights_path)
        if network_config.slim and can_prune_stage_channels(self.trunk):
            stage_channels = slim_backbone(self.trunk, stage_channels, _CHANNEL_KEEP_RATIO, network_config.short)
        else:
            # The first stage costs as much as all later ones, and loses the least accuracy when pruned.
            prune_block_channels(getattr(self.trunk, "layer1", nn.Identity()), _CHANNEL_KEEP_RATIO)
        self.laterals = nn.ModuleList(
            create_convolution_block(coarse_channels, fine_channels, 1)[:2]  # without the activation
            for fine_channels, coarse_channels in pairwise(stage_channels)
        )
        self.head = nn.Sequential(
            create_convolution_block(stage_channels[0], _HEAD_CHANNELS, 3),
            create_convolution_block(_HEAD_CHANNELS, _HEAD_CHANNELS, 3, dilation=2),
        )
        self.output = nn.Conv2d(_HEAD_CHANNELS, network_config.levels * (class_count + 4), 1)
        # Distances are learned in units of max_edge_distance / 4, which keeps them near 1 for every stage count.
        distance_unit = network_config.max_edge_distance / 4
        units = torch.tensor([1.0] * class_count + [distance_unit] * 4).repeat(network_config.levels)
        self.units: torch.Tensor
        self.register_buffer("units", units, persistent=False)
        with torch.no_grad():
            self.output.weight *= 0.1
            self.output.get_parameter("bias").copy_(torch.where(units == 1, _PRIOR_LOGIT, 1.0))
        freeze_stem(self.trunk)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """batch x channels x H x W  ->  batch x levels * (class logits + left, top, right, bottom) x H/8 x W/8."""
        *finer_features, merged = self.trunk(images)
        for lateral, features in zip(reversed(self.laterals), reversed(finer_features), strict=True):
            merged = features + functional.interpolate(lateral(merged), scale_factor=2.0)
        weight = self.output.weight * self.units[:, None, None, None]
        bias = self.output.get_parameter("bias") * self.units
        return functional.conv2d(self.head(merged), weight, bias)


def build_detector(request: DetectorRequest) -> Detector:
    config = _choose_network_config(request)
    typical_side = np.median(get_box_sides(request.boxes.corners).min(axis=1))
    crop_size = _SMALL_CROP_SIZE if typical_side <= _MAX_TYPICAL_SIDE_FOR_SMALL_CROPS else config.crop
    return Detector(
        network=HeatmapDetector(config, request.input_channels, request.class_count, request.weights_path),
        network_config=config,
        choose_batch_size=lambda _: _choose_batch_size(config, crop_size),
        crop_size=crop_size,
        create_targets=lambda crop_labels, crop_size: create_heatmap_targets(crop_labels, crop_size, config),
        compute_loss=lambda outputs, targets, _: compute_loss(
            outputs, targets, config.levels, config.max_edge_distance
        ),
        class_row_offsets=dict.fromkeys(("output.weight", "output.bias"), (0, 4)),
    )


def _choose_batch_size(config: HeatmapConfig, crop_size: int) -> int:
    """A run gains from larger batches only once it has a few thousand steps."""
    if crop_size > _SMALL_CROP_SIZE:
        return 12
    return 48 if config.stages == 2 and config.slim and not config.context else 24


def _choose_network_config(request: DetectorRequest) -> HeatmapConfig:
    settings = request.settings
    assert isinstance(settings, HeatmapSettings)
    box_sides = get_box_sides(request.boxes.corners)
    has_context = request.context is not None
    if request.parent_model:
        parent_config = HeatmapConfig.model_validate(request.parent_model.card.network)
        if settings.slim not in (None, parent_config.slim):
            raise create_network_mismatch_error("remove the setting slim")
        config = choose_heatmap_config(box_sides, request.boxes.classes, request.backbone_name, parent_config.stages)
        config = config.model_copy(update=parent_config.model_dump(include={"slim", "short", "both_ways", "pyramid"}))
    else:
        config = choose_heatmap_config(box_sides, request.boxes.classes, request.backbone_name)
        slim = settings.slim
        if slim is None:  # the context branch leaves the fine one fewer steps
            slim = has_context or len(request.boxes) >= _MIN_BOXES_FOR_SLIM
        config = config.model_copy(
            update={"slim": slim, "short": slim, "both_ways": has_context, "pyramid": not has_context}
        )
    both_ways = config.both_ways if settings.both_ways is None else settings.both_ways
    return config.model_copy(
        update={
            "levels": config.levels if config.pyramid else 1,
            "both_ways": both_ways and settings.augment.flips_both_axes,
            "context": request.context,
        }
    )
