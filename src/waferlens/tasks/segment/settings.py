"""Settings of `train segment`."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from waferlens.core.errors import format_unknown_name
from waferlens.training.settings import (
    CropAugmentation,
    TrainSettings,
    merge_architecture_defaults,
    reject_unsupported_settings,
)

_UNET_AUGMENTATION = {
    "rotation": 0.2,
    "shear": 0.05,
    "zoom": 0.05,
    "transpose": False,
    "brightness": 0,
    "noise": 0,
    "paste": 0,
}

ARCHITECTURES: dict[str, dict[str, Any]] = {
    "light": {"batch_size": 16, "patience": 12},
    "unet": {
        "batch_size": 8,
        "patience": 15,
        "learning_rate": 0.001,
        "augment": _UNET_AUGMENTATION,
        "both_ways": False,
    },
}


class MaskAugmentation(CropAugmentation):
    shift: float = Field(default=0.4, ge=0, le=0.5)
    paste: float = Field(default=0.5, ge=0, le=1)
    distort: float = Field(default=0.85, ge=0, le=1)


class SegmentSettings(TrainSettings):
    batch_size: int = Field(ge=2)
    scale: float | None = Field(default=None, ge=1 / 64, le=4)
    width: int | None = Field(default=None, ge=2, le=128)
    slim: bool | None = None
    loss: Literal["dice", "cross_entropy", "both"] = "both"
    both_ways: bool = True
    capture_rate: float = Field(default=0.98, gt=0, le=1)
    max_clean_review: float = Field(default=0.07, ge=0, le=1)
    augment: MaskAugmentation = MaskAugmentation()

    @property
    def uses_flip_averaging(self) -> bool:
        return self.both_ways and self.augment.flips_both_axes

    @model_validator(mode="before")
    @classmethod
    def _apply_architecture_defaults(cls, user_values: Mapping[str, Any]) -> dict[str, Any]:
        values = {"arch": "light", **user_values}
        architecture = str(values["arch"])
        if architecture not in ARCHITECTURES:
            raise ValueError(format_unknown_name("architecture", architecture, ARCHITECTURES))
        return merge_architecture_defaults(values, ARCHITECTURES[architecture])

    @model_validator(mode="after")
    def _check_supported_settings(self) -> Self:
        unsupported_names = ("backbone", "slim") if self.arch == "unet" else ("width",)
        reject_unsupported_settings(self.arch, [name for name in unsupported_names if getattr(self, name) is not None])
        return self
