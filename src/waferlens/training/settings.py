"""The settings of `train` that all tasks share."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from waferlens.core.errors import UsageError
from waferlens.core.settings import Device, Precision, ReadSettings, Settings, to_list

DEFAULT_MINUTES = 5.0
DEFAULT_CNN_BACKBONE = "resnet18.a1_in1k"
DEFAULT_TRANSFORMER_BACKBONE = "vit_small_patch14_dinov2.lvd142m"

# Accepts a single name as a one-element list, and an empty string as an empty list.
ClassNames = Annotated[list[str], BeforeValidator(lambda names: to_list(names) if names else [])]
Probability = Annotated[float, Field(ge=0, le=1)]


class Augmentation(Settings):
    flip_horizontal: bool | Probability = True
    flip_vertical: bool | Probability = True
    transpose: bool = True
    zoom: float = Field(default=0.2, ge=0, le=1)
    brightness: float = Field(default=0.15, ge=0, le=1)
    noise: float = Field(default=0.1, ge=0, le=1)
    rotation: float = Field(default=0, ge=0, le=180)
    shear: float = Field(default=0, ge=0, le=45)
    shift: float = Field(default=0, ge=0, le=0.5)
    hue: Probability = 0
    saturation: Probability = 0

    @property
    def flip_probabilities(self) -> tuple[float, float]:
        horizontal = 0.5 if self.flip_horizontal is True else float(self.flip_horizontal)
        vertical = 0.5 if self.flip_vertical is True else float(self.flip_vertical)
        return horizontal, vertical

    @property
    def flips_both_axes(self) -> bool:
        """Whether the network also learns each crop rotated by 180 degrees, so that inference can average both."""
        return all(0 < probability < 1 for probability in self.flip_probabilities)


class CropAugmentation(Augmentation):
    shift: float = Field(default=0.45, ge=0, le=0.5)
    mosaic: Probability = 0


class TrainSettings(ReadSettings):
    arch: str
    backbone: str | None = None
    minutes: float | None = Field(default=None, gt=0)
    epochs: int | None = Field(default=None, gt=0)
    seed: int = Field(default=0, ge=0, lt=2**63)
    patience: int = Field(default=5, gt=0)
    learning_rate: float = Field(default=0.012, gt=0)
    batch_size: int | None = Field(default=None, ge=2)
    validation_share: float = Field(default=0.2, gt=0, le=0.5)
    escape_rate: float = Field(default=0.05, gt=0, le=0.5)
    precision: Precision = "int8"
    device: Device = "auto"
    augment: Augmentation = Augmentation()

    @model_validator(mode="after")
    def _check_single_budget(self) -> Self:
        if self.minutes is not None and self.epochs is not None:
            raise ValueError("Give minutes or epochs, not both.")
        return self

    @property
    def budget_seconds(self) -> float | None:
        """The time budget, or None if the budget is a number of epochs."""
        return None if self.epochs else 60 * (self.minutes or DEFAULT_MINUTES)


def reject_unsupported_settings(architecture: str, setting_names: Iterable[str]) -> None:
    if names := sorted(setting_names):
        raise UsageError(f"The architecture {architecture} takes no {' or '.join(names)} setting.")


def create_network_mismatch_error(hint: str) -> UsageError:
    return UsageError(f"Training with --from keeps the network of the starting model; {hint}.")


def merge_architecture_defaults(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Override an architecture's `defaults` with the user's `values`. The `augment` tables are merged by key."""
    merged = {**defaults, **values}
    if isinstance(values.get("augment"), Mapping):
        merged["augment"] = {**defaults.get("augment", {}), **values["augment"]}
    return merged
