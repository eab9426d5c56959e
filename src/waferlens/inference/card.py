"""The schema of `model.json`, which holds all model data except the weights. Field names are stored."""

from collections.abc import Iterable
from typing import Any, Literal, cast

from pydantic import Field

from waferlens.core.settings import Precision, Record
from waferlens.inference.card_metrics import ValidationMetrics
from waferlens.inference.network_configs import ContextConfig, HeatmapConfig, NetworkConfig
from waferlens.inference.pass_rule import PassRule
from waferlens.metrics.verdicts import BoundedRate, compute_bounded_rate

MODEL_FORMAT_VERSION = 6

_ONE_SIDED_BOUNDS_FORMAT = 6


class InputSize(Record):
    """The target input size of a network that processes the whole image at once."""

    side: int = Field(gt=0)  # side of a square with the area of a typical working image
    step: int = Field(gt=0)  # the working width and height are multiples of this
    square: bool  # whether the network accepts only side x side pixels
    least_scale: float = Field(gt=0)  # minimum scale: no image is downscaled more than the training images were
    offset: float = 0  # shift of a map cell's receptive field up and left from the cell's center, in cells


class Preprocessing(Record):
    channels: Literal[1, 3]
    scale: float = Field(gt=0)
    pixel_size_nm: tuple[float, float] | None = None  # finest and coarsest in training
    fit: InputSize | None = None
    references: bool = False
    die_map: bool = False

    @property
    def input_channel_count(self) -> int:
        """The number of network input channels. A reference adds one."""
        return self.channels + self.references


class BoxThresholds(Record):
    defect: dict[str, float]
    review: float


class MaskThresholds(Record):
    """Thresholds that select defect pixels and accept their connected regions as defects."""

    pixel: float  # minimum probability of a defect pixel
    min_area: int  # in working pixels
    defect: float  # minimum score of a confident defect
    review: float  # minimum score of an unsure defect

    def accepts_region(self, score: float, area: int) -> bool:
        return score >= self.review and area >= self.min_area


class ClassThresholds(Record):
    """Thresholds that decide between automatic classification and review."""

    clean: list[str]
    head_weights: list[float]  # combine the heads' logits into calibrated logits
    defect: float  # minimum confidence for a defect class
    passing: float  # minimum confidence for a clean class
    unknown: tuple[float, float]  # maximum feature distance to the training images: of the defect, of the whole image
    error_rate: float
    escape_rate: float
    error_rate_is_estimate: bool
    escape_rate_is_estimate: bool


class AnomalyThresholds(Record):
    """`usual` and `threshold` are distances in the units of the network output."""

    usual: float  # the distance at a typical position in a good image
    threshold: float
    false_call_rate: float  # the rate that the held-out images support


AnyThresholds = BoxThresholds | ClassThresholds | MaskThresholds | AnomalyThresholds


class ValidationRecord(Record):
    """The result of one validation run during training."""

    step: int
    epoch: float
    seconds: float
    loss: float
    score: float
    figures: dict[str, float] = {}  # additional task-specific metrics


class TrainingRecord(Record):
    settings: dict[str, Any]
    device: str
    seconds: float
    steps: int
    kept_step: int
    stopped_early: bool
    still_improving: bool
    history: list[ValidationRecord]


class DataRecord(Record):
    name: str
    layout: str
    simulated: bool
    training_images: int
    validation_images: int
    defects: dict[str, int]
    failed_inputs: list[str]


class ModelCard(Record):
    format_version: int = MODEL_FORMAT_VERSION
    waferlens_version: str
    task: str
    arch: str
    classes: list[str]
    preprocessing: Preprocessing
    network: NetworkConfig
    thresholds: AnyThresholds
    pass_rule: PassRule | None = None  # since format 6; an anomaly model has one only if it saw defective images
    gate: dict[str, tuple[float, float]]
    precisions: list[Precision]  # those that passed validation, fastest first
    metrics: ValidationMetrics
    trained_on: DataRecord
    training: TrainingRecord
    notes: list[str]
    checksums: dict[str, int] = {}

    @property
    def clean_classes(self) -> list[str]:
        """The class names that training treated as defect-free."""
        if isinstance(self.thresholds, ClassThresholds):
            return self.thresholds.clean
        return self.training.settings.get("clean") or []

    @property
    def data_bar_height(self) -> int | None:
        """The value set for training, which is also the default for inspection."""
        return self.training.settings.get("data_bar_height")

    @property
    def context(self) -> ContextConfig | None:
        return self.network.context if isinstance(self.network, HeatmapConfig) else None

    @property
    def current_metrics(self) -> ValidationMetrics:
        """`metrics` with one-sided bounds. A card before format 6 stores two-sided intervals."""
        if self.format_version >= _ONE_SIDED_BOUNDS_FORMAT:
            return self.metrics
        metrics: dict[str, Any] = dict(self.metrics)
        for key, value in metrics.items():
            if isinstance(value, dict) and value.keys() == BoundedRate.__required_keys__:
                metrics[key] = compute_bounded_rate(value["count"], value["of"])
        return cast(ValidationMetrics, metrics)

    @property
    def user_notes(self) -> list[str]:
        """The notes that are shown to the user after training."""
        return self.notes + [f"Left out: {failure}" for failure in self.trained_on.failed_inputs]


def choose_data_bar_height(cards: Iterable[ModelCard]) -> int | None:
    """Return the minimum stored height of models that inspect the same image, so that no picture row is skipped."""
    return min((card.data_bar_height for card in cards if card.data_bar_height is not None), default=None)
