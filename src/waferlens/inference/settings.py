"""Settings of `inspect`, `evaluate` and `compare`."""

from pydantic import Field

from waferlens.core.errors import UsageError
from waferlens.core.settings import Device, LotSettings, Precision, ReadSettings


class RunSettings(ReadSettings, LotSettings):
    min_score: float | None = Field(default=None, ge=0, le=1)
    threads: int | None = Field(default=None, gt=0, le=1024)

    @property
    def uses_gpu(self) -> bool:
        return False


class InspectSettings(RunSettings):
    error_rate: float | None = Field(default=None, gt=0, le=0.5)
    precision: Precision | None = None
    device: Device = "auto"

    @property
    def uses_gpu(self) -> bool:
        """The GPU is used only on request; for inspection, `auto` means the CPU."""
        return self.device == "cuda"

    def reject_settings(self, *names: str, reason: str) -> None:
        """Raise `UsageError` if any of `names` is set. `reason` names the predictor on which they have no effect."""
        for name in names:
            if getattr(self, name) is not None:
                raise UsageError(f"Remove the setting {name}: it does not apply to {reason}.")
