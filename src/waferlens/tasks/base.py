"""`TaskSpec`: all that other packages know about a task."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, Protocol

from waferlens.core.boxes import Boxes
from waferlens.core.errors import UsageError
from waferlens.core.image import Image
from waferlens.core.result import Result
from waferlens.core.settings import KlarfSettings, Record
from waferlens.datasets.samples import Dataset, NoLabelsError, Sample
from waferlens.inference.card import BoxThresholds, ModelCard
from waferlens.inference.engine import Network
from waferlens.inference.features import FeatureRecorder
from waferlens.inference.frames import Frame
from waferlens.inference.model_directory import ModelDirectory
from waferlens.inference.quality_gate import QualityGate
from waferlens.inference.settings import InspectSettings
from waferlens.inference.verdict import Findings
from waferlens.training.job import TrainingJob
from waferlens.training.settings import TrainSettings

type Metrics = dict[str, Any]
type HeadlineMetrics = dict[str, float | None]
type LabelFormat = Literal["boxes", "masks", "classes"]

CLASS_METRIC_PREFIX = "class: "


class Postprocessor(Protocol):
    """Runs a model's network on a frame, and turns its outputs into defects and scores."""

    def get_thresholds(self, settings: InspectSettings) -> Record:
        """Return the card's thresholds, unless `settings` change them."""
        ...

    def find_defects(
        self, frame: Frame, network: Network, size: tuple[int, int], settings: InspectSettings
    ) -> Findings:
        """`size` is the width and height of the picture in its file, in which coordinates are given."""
        ...


@dataclass(frozen=True)
class LabelledResults:
    pairs: list[tuple[Sample, Result]]
    split: str
    failed_inputs: list[str]
    notes: list[str]


class EvaluationContext(Protocol):
    """A model and a data set, as a task's `compute_metrics` gets them."""

    data: Path
    with_test: bool
    model_directory: ModelDirectory
    settings: InspectSettings
    thresholds: Record
    quality_gate: QualityGate

    def predict_dataset(
        self,
        dataset: Dataset,
        *,
        check_classes: bool = True,
        min_score: float | None = None,
        on_result: Callable[[Sample, Result], None] | None = None,
    ) -> LabelledResults:
        """Inspect the test split, or else all but the training images. Only `on_result` sees the heat maps."""
        ...

    def map_images[T](self, function: Callable[[Image], T], samples: Sequence[Sample]) -> list[T | None]:
        """Apply `function` to each image as the model reads it. An unreadable image gives None."""
        ...


@dataclass(frozen=True)
class BoxEnsembling:
    """The steps of a task's postprocessing between which an ensemble fuses its members' boxes."""

    # Takes the card's `network`, and a minimum score.
    find_boxes: Callable[[Frame, Network, Any, float, FeatureRecorder | None], Boxes]
    create_findings: Callable[[Boxes, list[str], BoxThresholds, float | None], Findings]
    calibrate: Callable[
        [Sequence[Boxes], Sequence[Boxes], list[str], float, float], tuple[BoxThresholds, Metrics, list[str]]
    ]
    compute_background_score: Callable[[Boxes, Boxes], float]  # takes the boxes and the labels


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    name: str

    # Training
    settings_type: type[TrainSettings]
    label_format: LabelFormat  # in which the station writes a training set
    read_dataset: Callable[[Path, bool, ModelCard | None, KlarfSettings], Dataset]  # the flag includes the test split
    inherited_settings: tuple[str, ...]  # that a retrained model takes over
    learns_from_good_images: bool = False  # so it has no augmentation, and no validation score
    get_warm_start_settings: Callable[[ModelCard], dict[str, Any]] = lambda _: {}  # that `--from` takes over
    retains_learned_images: Callable[[ModelCard], bool] = lambda _: False  # so `--from` need not see them again

    # Inference
    create_postprocessor: Callable[[ModelDirectory], Postprocessor]
    describe_outputs: Callable[[ModelCard], str]  # of the exported graph
    recipe_steps: tuple[str, ...]
    gives_masks: bool = True
    gives_exact_extents: bool = False
    classifies_images: bool = False  # one class an image, with a reject option
    names_defects: bool = False
    ensembling: BoxEnsembling | None = None

    # Evaluation
    compute_metrics: Callable[[EvaluationContext], Metrics] | None  # besides those of masks
    get_headline_metrics: Callable[[Mapping[str, Any]], HeadlineMetrics]  # `tune` maximizes the last
    class_metric_name: str | None = None
    report_section: Literal["boxes", "classes", "masks", "scores"]
    plot_file: str

    def load_trainer(self) -> Callable[[TrainingJob[Any]], None]:
        """Import the task's `trainer` module only now, since it loads torch."""
        train: Callable[[TrainingJob[Any]], None] = import_module(f"waferlens.tasks.{self.name}.trainer").train_model
        return train


def create_no_samples_error(data: Path) -> UsageError:
    return NoLabelsError(f"{data} has no readable, labelled image that the model was not trained on.")
