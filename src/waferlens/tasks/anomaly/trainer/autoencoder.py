"""Train the autoencoder with the shared training loop."""

import math
from typing import Any

import numpy as np
import torch
from safetensors.torch import load
from torch import nn

from waferlens.core.arrays import Array, Floats
from waferlens.datasets.samples import Sample
from waferlens.inference.card import AnomalyThresholds, InputSize
from waferlens.inference.engine import Network
from waferlens.inference.features import SCENE_OUTPUT
from waferlens.inference.frames import Frame
from waferlens.inference.model_directory import WEIGHTS_FILE
from waferlens.inference.network_configs import AutoencoderConfig
from waferlens.tasks.anomaly.dataset import MAX_TOTAL_FRAME_BYTES, split_held_out
from waferlens.tasks.anomaly.loss import compute_loss, convert_to_reconstruction_target
from waferlens.tasks.anomaly.networks.autoencoder import NETWORK_STRIDE, Autoencoder, ReconstructionErrorNetwork
from waferlens.tasks.anomaly.postprocess import compute_reconstruction_distances
from waferlens.tasks.anomaly.settings import AnomalySettings
from waferlens.tasks.anomaly.trainer.calibration import calibrate_distances
from waferlens.training.data import TrainingData, read_training_data
from waferlens.training.job import TrainingJob
from waferlens.training.model_writer import TrainedModel, train_and_export
from waferlens.training.optimizer import OptimizerConfig, TrainingStage
from waferlens.training.preprocessing import choose_input_channels
from waferlens.training.previews import MAX_PREVIEW_IMAGES, PreviewWriter
from waferlens.training.settings import create_network_mismatch_error
from waferlens.training.task import ExportSpec, ValidationResult, estimate_export_seconds

_MIN_IMAGES_PER_EPOCH = 320
_MAX_QUICK_VALIDATION_IMAGES = 48
_HALF_SCORE_ERROR = 0.01  # the mean squared error that gives a validation score of 0.5


def train_autoencoder(samples: list[Sample], job: TrainingJob[AnomalySettings]) -> TrainedModel:
    settings = job.settings
    preprocessing = choose_input_channels(samples, job)
    network_config = AutoencoderConfig.model_validate({"size": settings.size, "latent_size": settings.latent_size})
    if job.parent_model and job.parent_model.card.network != network_config:
        raise create_network_mismatch_error("leave out the settings size and latent_size")
    # There is no minimum scale: every image is resized to the square, however large it is.
    input_size = InputSize(side=network_config.size, step=NETWORK_STRIDE, square=True, least_scale=1e-9)
    preprocessing = preprocessing.model_copy(update={"fit": input_size})
    training_data = read_training_data(samples, preprocessing, job, max_bytes=MAX_TOTAL_FRAME_BYTES)
    training_data = split_held_out(training_data, job)

    torch.manual_seed(settings.seed)
    network = Autoencoder(preprocessing.input_channel_count, input_size.side, network_config.latent_size)
    if job.parent_model:
        ReconstructionErrorNetwork(network).load_state_dict(load(job.parent_model.read_file(WEIGHTS_FILE)))
    task = _AutoencoderTrainingTask(network, training_data, input_size, job)
    return train_and_export(task, training_data, job, network_config, [])


class _AutoencoderTrainingTask:
    score_noise = 0.002

    def __init__(
        self, network: nn.Module, training_data: TrainingData, input_size: InputSize, job: TrainingJob[AnomalySettings]
    ) -> None:
        self._training_examples = training_data.training_examples
        self._training_data = training_data
        self._good_examples = [example for example in training_data.validation_examples if not len(example.boxes)]
        self._input_size = input_size
        self._settings = job.settings
        self._batch_size = job.settings.batch_size or 0
        self._preview_writer = PreviewWriter(job)
        self.network = network
        stage = TrainingStage(job.settings.patience, plateau_patience=5)
        self.optimizer_config = OptimizerConfig([stage], validation_count=None)
        self.sampler_state: list[Any] = []
        self.steps_per_epoch = math.ceil(max(len(self._training_examples), _MIN_IMAGES_PER_EPOCH) / self._batch_size)
        self.validation_cost_ratio = len(training_data.validation_examples) / min(
            len(self._good_examples), _MAX_QUICK_VALIDATION_IMAGES
        )
        self.export_seconds = estimate_export_seconds(network)

    def sample_batch(self, rng: np.random.Generator, progress: float) -> tuple[Array, ...]:
        indices = rng.integers(len(self._training_examples), size=self._batch_size)
        images = np.stack([self._training_examples[index].frame.to_network_input() for index in indices])
        return images, images

    def compute_loss(self, outputs: torch.Tensor, targets: list[torch.Tensor]) -> torch.Tensor:
        return compute_loss(outputs, targets[0])

    def compute_score(self, network: Network) -> tuple[float, dict[str, float]]:
        image_errors = []
        preview_columns: list[list[Array]] = []
        for example in self._good_examples[:_MAX_QUICK_VALIDATION_IMAGES]:
            image = example.frame.to_network_input()
            target = convert_to_reconstruction_target(torch.from_numpy(image)).numpy()
            reconstruction = network(image)[0]
            difference = target - reconstruction
            image_errors.append(np.square(difference).mean())
            if len(preview_columns) < MAX_PREVIEW_IMAGES:
                panels = (target, reconstruction, 3 * np.abs(difference))
                preview_columns.append([panel.mean(axis=0) for panel in panels])
        self._preview_writer.write_preview(preview_columns)
        mean_squared_error = float(np.mean(image_errors))
        score = _HALF_SCORE_ERROR / (_HALF_SCORE_ERROR + mean_squared_error)
        return score, {"RMS error": mean_squared_error**0.5}

    def create_export_spec(self, trained_network: nn.Module, rng: np.random.Generator) -> ExportSpec:
        assert isinstance(trained_network, Autoencoder)
        return ExportSpec(
            network=ReconstructionErrorNetwork(trained_network),
            is_map_by_output={"errors": False, "reconstruction": False, SCENE_OUTPUT: False},
            calibration_tiles=[self._training_examples[0].frame.to_network_input()],
            dynamic_shape_tile=None,
            lowest_precision="bf16",
        )

    def validate(self, network: Network, thresholds: AnomalyThresholds | None = None) -> ValidationResult:
        examples = self._training_data.validation_examples
        distances = [compute_reconstruction_distances(example.frame, network, self._input_size) for example in examples]
        return calibrate_distances(
            self._training_data, distances, self._settings, median_distance=0, reference_thresholds=thresholds
        )

    def compute_scene_features(self, network: Network, frame: Frame) -> Floats | None:
        return compute_reconstruction_distances(frame, network, self._input_size).scene_features
