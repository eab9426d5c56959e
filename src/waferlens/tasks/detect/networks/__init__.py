"""The interface between the trainer and the architectures, whose `build_detector` maps a request to a `Detector`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from waferlens.core.arrays import Array
from waferlens.core.boxes import Boxes
from waferlens.inference.model_directory import ModelDirectory
from waferlens.inference.network_configs import AnchorConfig, ContextConfig, HeatmapConfig
from waferlens.nn.backbones import Backbone
from waferlens.tasks.detect.settings import DetectSettings
from waferlens.training.box_crops import CropLabels

_PIXELS_PER_BATCH = 16 * 128**2


@dataclass(frozen=True)
class DetectorRequest:
    """The input of `build_detector`."""

    boxes: Boxes  # all training labels, in working pixels
    input_channels: int
    class_count: int
    settings: DetectSettings
    backbone: Backbone | None
    parent_model: ModelDirectory | None
    context: ContextConfig | None = None  # of the context branch, which is trained first

    @property
    def weights_path(self) -> Path | None:
        return self.backbone.weights_path if self.backbone else None

    @property
    def backbone_name(self) -> str:
        """Only defined for architectures that have a backbone."""
        if self.parent_model:
            assert isinstance(self.parent_model.card.network, HeatmapConfig | AnchorConfig)
            return str(self.parent_model.card.network.backbone)
        assert self.backbone is not None
        return self.backbone.architecture


@dataclass(frozen=True)
class Detector:
    """A network with the architecture-specific functions that training needs."""

    network: nn.Module
    network_config: HeatmapConfig | AnchorConfig
    choose_batch_size: Callable[[int], int]  # takes the crop size
    create_targets: Callable[[list[CropLabels], int], tuple[Array, ...]]  # takes each crop's labels and the crop size
    # Takes outputs, targets and crop size. Returns the loss and each cell's error.
    compute_loss: Callable[[Tensor, list[Tensor], int], tuple[Tensor, Tensor]]
    # The output weights consist of one group of rows per pyramid level or anchor. For each state-dict key:
    # the number of rows before and after the class rows of a group.
    class_row_offsets: dict[str, tuple[int, int]]
    crop_size: int | None = None  # of the training crops, if it is not `network_config.crop`
    feature_layer: str = "trunk"  # see `ExportSpec`
    frozen_modules: Sequence[nn.Module] = ()
    fuse_network: Callable[[nn.Module], nn.Module] = lambda network: network


def choose_anchor_batch_size(crop_size: int) -> int:
    return min(max(4, _PIXELS_PER_BATCH // crop_size**2), 16)
