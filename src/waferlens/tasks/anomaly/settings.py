"""Settings of `train anomaly`."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field, model_validator

from waferlens.core.errors import format_unknown_name
from waferlens.training.settings import ClassNames, TrainSettings, reject_unsupported_settings

ARCHITECTURES: dict[str, dict[str, Any]] = {
    "memory": {"backbone": None, "scale": None, "memory_size": 4096},
    "autoencoder": {"size": 128, "latent_size": 128, "batch_size": 32, "learning_rate": 0.001, "patience": 10},
}

# Neither architecture accepts `augment`: a good image that is flipped or brightened may look like a defective one.
_ARCHITECTURE_SPECIFIC_SETTINGS = {"augment", *(name for defaults in ARCHITECTURES.values() for name in defaults)}


class AnomalySettings(TrainSettings):
    clean: ClassNames | None = None
    false_call_rate: float = Field(default=0.05, gt=0, le=0.5)
    scale: float | None = Field(default=None, ge=1 / 64, le=4)
    memory_size: int | None = Field(default=None, ge=16, le=16_384)
    size: int | None = Field(default=None, ge=32, le=512, multiple_of=16)
    latent_size: int | None = Field(default=None, ge=1, le=2048)

    @model_validator(mode="before")
    @classmethod
    def _apply_architecture_defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        architecture = str(values.get("arch", "memory"))
        if architecture not in ARCHITECTURES:
            raise ValueError(format_unknown_name("architecture", architecture, ARCHITECTURES))
        defaults = ARCHITECTURES[architecture]
        unsupported_names = _ARCHITECTURE_SPECIFIC_SETTINGS - defaults.keys()
        reject_unsupported_settings(architecture, values.keys() & unsupported_names)
        return {"arch": architecture, **defaults, **values}
