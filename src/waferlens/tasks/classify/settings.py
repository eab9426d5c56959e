"""The classifier architectures, and the settings of `train classify`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from waferlens.core.errors import format_unknown_name
from waferlens.core.settings import KlarfSettings
from waferlens.training.settings import (
    DEFAULT_CNN_BACKBONE,
    DEFAULT_TRANSFORMER_BACKBONE,
    ClassNames,
    TrainSettings,
    merge_architecture_defaults,
    reject_unsupported_settings,
)

_DEFAULT_ARCHITECTURE = "patches"
_FROZEN_DEFAULTS = {"learning_rate": 0.003, "batch_size": 16}
_SCRATCH_AUGMENTATION = {"rotation": 90, "shift": 0.1, "zoom": 0.1, "brightness": 0.2}
_SCRATCH_DEFAULTS = {"learning_rate": 0.001, "batch_size": 32, "patience": 10, "augment": _SCRATCH_AUGMENTATION}
_TRANSFER_DEFAULTS = {"learning_rate": 0.001, "batch_size": 16, "patience": 7}


@dataclass(frozen=True)
class ClassifierArchitecture:
    # frozen: train heads on a fixed encoder. scratch: train the whole network from random weights.
    # transfer: train the head, and then also the encoder's later layers.
    training_method: Literal["frozen", "scratch", "transfer"]
    default_backbone: str | None
    default_side_length: int
    default_settings: dict[str, Any]


ARCHITECTURES = {
    "patches": ClassifierArchitecture("frozen", DEFAULT_TRANSFORMER_BACKBONE, 336, _FROZEN_DEFAULTS),
    "fast": ClassifierArchitecture("frozen", DEFAULT_CNN_BACKBONE, 192, _FROZEN_DEFAULTS),
    "cnn": ClassifierArchitecture("scratch", None, 128, _SCRATCH_DEFAULTS),
    "resnet50v2": ClassifierArchitecture("transfer", "resnetv2_50.a1h_in1k", 224, _TRANSFER_DEFAULTS),
    "resnet50": ClassifierArchitecture("transfer", "resnet50.a1_in1k", 224, _TRANSFER_DEFAULTS),
    "transfer": ClassifierArchitecture("transfer", DEFAULT_CNN_BACKBONE, 224, _TRANSFER_DEFAULTS),
}


class BaseClassifierSettings(TrainSettings):
    """The settings that `train classify` and `train signature` share."""

    batch_size: int = Field(ge=2)
    size: int | None = Field(default=None, ge=32, le=1024)
    clean: ClassNames | None = None
    error_rate: float = Field(default=0.05, gt=0, le=0.5)
    escape_rate: float = Field(default=0.01, gt=0, le=0.5)
    unknown_rate: float = Field(default=0.03, gt=0, le=0.5)


class ClassifySettings(BaseClassifierSettings, KlarfSettings):
    @model_validator(mode="before")
    @classmethod
    def _apply_architecture_defaults(cls, raw_values: Mapping[str, Any]) -> dict[str, Any]:
        """A backbone name in `arch` is shorthand for the architecture `transfer` with that backbone."""
        values = {"arch": _DEFAULT_ARCHITECTURE, **raw_values}
        name = str(values["arch"])
        if name not in ARCHITECTURES:
            if values.get("backbone") or not _is_backbone(name):
                raise ValueError(format_unknown_name("architecture", name, ARCHITECTURES))
            values |= {"arch": "transfer", "backbone": name}
        return merge_architecture_defaults(values, ARCHITECTURES[values["arch"]].default_settings)

    @model_validator(mode="after")
    def _reject_unused_backbone(self) -> Self:
        if self.backbone and not ARCHITECTURES[self.arch].default_backbone:
            reject_unsupported_settings(self.arch, ["backbone"])
        return self


def _is_backbone(name: str) -> bool:
    import timm  # loads torch, so it is imported only when needed

    return os.path.isdir(name) or timm.is_model(name)
