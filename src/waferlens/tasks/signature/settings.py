"""The settings of `train signature`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from waferlens.tasks.classify.settings import BaseClassifierSettings
from waferlens.training.settings import reject_unsupported_settings

_IMAGE_ONLY_SETTINGS = {"backbone", "augment", "pixel_size", "data_bar_height"}


class SignatureSettings(BaseClassifierSettings):
    arch: Literal["cnn"] = "cnn"
    batch_size: int = Field(default=64, ge=2)

    @model_validator(mode="after")
    def _reject_image_settings(self) -> Self:
        reject_unsupported_settings("for die maps", self.model_fields_set & _IMAGE_ONLY_SETTINGS)
        return self
