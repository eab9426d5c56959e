"""Settings of `train detect`, with one class per architecture family."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field

from waferlens.core.errors import UsageError, format_unknown_name
from waferlens.training.settings import (
    DEFAULT_CNN_BACKBONE,
    CropAugmentation,
    TrainSettings,
    reject_unsupported_settings,
)


class DetectSettings(TrainSettings):
    network_module: ClassVar[str] = "heatmap"  # the module in `networks` that defines `build_detector`
    default_backbone: ClassVar[str | None] = DEFAULT_CNN_BACKBONE

    arch: str = "heatmap"
    patience: int = Field(default=12, gt=0)
    scale: float | None = Field(default=None, ge=1 / 64, le=4)
    capture_rate: float = Field(default=0.98, gt=0, le=1)
    max_clean_review: float = Field(default=0.1, ge=0, le=1)
    augment: CropAugmentation = CropAugmentation()

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Parse `values` with the settings class of its `arch`, and reject the settings of other architectures."""
        architecture = str(values.get("arch", "heatmap"))
        if architecture not in ARCHITECTURES:
            raise UsageError(format_unknown_name("architecture", architecture, ARCHITECTURES))
        settings_type = ARCHITECTURES[architecture]
        all_names = {name for other_type in ARCHITECTURES.values() for name in other_type.model_fields}
        unsupported_names = all_names - settings_type.model_fields.keys()
        if settings_type.default_backbone is None:
            unsupported_names.add("backbone")
        reject_unsupported_settings(architecture, values.keys() & unsupported_names)
        return super(DetectSettings, settings_type).parse(values)  # type: ignore[return-value]


class HeatmapSettings(DetectSettings):
    slim: bool | None = None
    both_ways: bool | None = None
    context: bool | None = None
    context_backbone: str | None = None


class RetinaNetSettings(DetectSettings):
    network_module = "retinanet"
    default_backbone = "resnet50.a1_in1k"

    learning_rate: float = Field(default=0.003, gt=0)
    combine: Literal["nms", "fusion"] = "nms"


class YoloSettings(DetectSettings):
    network_module = "yolo"
    default_backbone = None

    combine: Literal["nms", "fusion"] = "nms"
    anchors: int = Field(default=3, ge=1, le=16)
    anchor_threshold: float = Field(default=4, ge=1)
    iou_threshold: float = Field(default=0.2, ge=0, le=1)
    object_gain: float = Field(default=0.7, gt=0)
    class_gain: float = Field(default=0.3, gt=0)
    box_gain: float = Field(default=0.05, gt=0)
    focal_gamma: float = Field(default=0, ge=0, le=5)
    frozen_layers: int = Field(default=0, ge=0)


ARCHITECTURES: dict[str, type[DetectSettings]] = {
    "heatmap": HeatmapSettings,
    "yolov7-tiny": YoloSettings,
    "yolov7": YoloSettings,
    "yolov7-x": YoloSettings,
    "retinanet": RetinaNetSettings,
}
