"""Fit a memory bank model, or extend an existing one with more good images."""

import math
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import itemgetter

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from safetensors.torch import load, save
from torch import nn

from waferlens.core.arrays import Floats
from waferlens.core.concurrency import get_core_count, map_in_threads
from waferlens.core.errors import UsageError
from waferlens.core.progress import show_progress
from waferlens.datasets.samples import Sample
from waferlens.inference.card import AnomalyThresholds, InputSize, Preprocessing, TrainingRecord
from waferlens.inference.engine import CpuEngine, Network, choose_fastest_precision
from waferlens.inference.features import SCENE_OUTPUT
from waferlens.inference.frames import Frame
from waferlens.inference.model_directory import GRAPH_FILES, WEIGHTS_FILE, ModelDirectory
from waferlens.inference.network_configs import MemoryBankConfig
from waferlens.inference.quality_gate import QualityGate
from waferlens.inference.tiling import TileSpan
from waferlens.metrics.thresholds import count_conformal_samples
from waferlens.metrics.verdicts import compute_bounded_rate
from waferlens.nn.backbones import find_backbone
from waferlens.nn.encoders import Encoder, create_encoder
from waferlens.tasks.anomaly.dataset import MAX_TOTAL_FRAME_BYTES, split_held_out
from waferlens.tasks.anomaly.networks.memory_bank import CoresetSampler, MemoryBankNetwork
from waferlens.tasks.anomaly.postprocess import compute_memory_bank_distances, compute_tile_spans, crop_tile
from waferlens.tasks.anomaly.settings import AnomalySettings
from waferlens.tasks.anomaly.trainer.calibration import calibrate_distances
from waferlens.training.data import TrainingData, read_training_data
from waferlens.training.export import ExportResult, export_network
from waferlens.training.feature_extraction import FeatureExtractor
from waferlens.training.gate_fitting import widen_feature_gate
from waferlens.training.hardware import Hardware
from waferlens.training.job import TrainingJob
from waferlens.training.model_writer import TrainedModel, compute_training_gate_ranges
from waferlens.training.preprocessing import choose_input_channels
from waferlens.training.settings import DEFAULT_TRANSFORMER_BACKBONE, create_network_mismatch_error
from waferlens.training.task import GATE_TIME_FRACTION, ExportSpec, ValidationResult, estimate_export_seconds

MAX_MEMORY_BANK_SIZE = 65_536

_TARGET_SIDE_LENGTH = 256
_SCALES = (0.5, 1, 2)  # integer factors resample without blur, and halving keeps a defect of a few pixels visible
_DEPTH_FRACTIONS = (5 / 6,)  # earlier transformer blocks flag harmless texture, and later ones only add time
_READ_TIME_FRACTION = 0.15
_VALIDATION_TIME_FRACTION = 0.1  # of the time budget, for one pass over the held-out images
_ALL_PRECISIONS_COST_FACTOR = 4.0  # time to validate all precisions, in such passes
_MAX_CALIBRATION_TILES = 6
_MAX_GATE_IMAGES = 50  # that widen the gate of an extended model
_PCA_CELL_COUNT = 20_000  # cells to collect before fitting the principal axes

type _Tile = tuple[Frame, TileSpan, TileSpan]  # the arguments of `crop_tile`


def fit_memory_bank(samples: list[Sample], job: TrainingJob[AnomalySettings]) -> TrainedModel:
    backbone = find_backbone(job.settings.backbone or DEFAULT_TRANSFORMER_BACKBONE)
    preprocessing = choose_input_channels(samples, job)
    channel_count = preprocessing.input_channel_count
    encoder = create_encoder(
        backbone.architecture,
        channel_count,
        backbone.weights_path,
        use_intermediate_layers=True,
        depth_fractions=_DEPTH_FRACTIONS,
    )
    preprocessing = _choose_input_size(preprocessing, samples, encoder, job.settings.scale)
    training_data = read_training_data(
        samples, preprocessing, job, _READ_TIME_FRACTION, max_bytes=MAX_TOTAL_FRAME_BYTES
    )
    training_data = split_held_out(training_data, job)

    network = MemoryBankNetwork(encoder)
    extractor = FeatureExtractor(encoder, channel_count, job.settings)
    gate_ranges = compute_training_gate_ranges(training_data)
    reserved_seconds = estimate_export_seconds(encoder) + extractor.setup_seconds
    training_data, deadline = _allocate_time_budget(training_data, extractor, job, reserved_seconds)
    embeddings, training_record, notes = _collect_coreset(network, extractor, training_data, job, deadline)
    network.add_embeddings(embeddings)

    task = _MemoryBankExportableTask(training_data, job.settings)
    export_result = export_network(network, task, training_data, job)
    network_config = MemoryBankConfig(backbone=backbone.architecture, cells=len(embeddings))
    return TrainedModel(training_data, network_config, training_record, export_result, notes, gate_ranges)


def extend_memory_bank(
    samples: list[Sample], job: TrainingJob[AnomalySettings], parent_model: ModelDirectory
) -> TrainedModel:
    """Add cells to the memory bank of `parent_model`, and leave the rest of its graphs unchanged.

    More cells can only reduce distances, so the parent's held-out distances remain valid as upper bounds.
    """
    card = parent_model.card
    weights = load(parent_model.read_file(WEIGHTS_FILE))
    if "false_call_rate" not in job.settings.model_fields_set:
        inherited_settings = {"false_call_rate": card.training.settings["false_call_rate"]}
        job = replace(job, settings=job.settings.model_copy(update=inherited_settings))
    if job.settings.scale:
        raise create_network_mismatch_error("leave out the setting scale")
    parent_size = len(weights["memory"])
    if parent_size + (job.settings.memory_size or 0) > MAX_MEMORY_BANK_SIZE:
        raise UsageError(
            f"The starting model has {parent_size:,} cells, and adding memory_size = {job.settings.memory_size} would "
            f"exceed the limit of {MAX_MEMORY_BANK_SIZE:,}. Train a new model on all good images."
        )

    architecture = MemoryBankConfig.model_validate(card.network).backbone
    channel_count = card.preprocessing.input_channel_count
    encoder = create_encoder(
        architecture, channel_count, None, use_intermediate_layers=True, depth_fractions=_DEPTH_FRACTIONS
    )
    network = MemoryBankNetwork(encoder)
    # `load_state_dict` requires these buffers to have their final shapes.
    network.memory = weights["memory"]
    network.memory_offsets = weights["memory_offsets"]
    network.load_state_dict(weights)

    training_data = read_training_data(
        samples, card.preprocessing, job, _READ_TIME_FRACTION, max_bytes=MAX_TOTAL_FRAME_BYTES
    )
    # A few images are most likely false calls that should pass from now on, so none of them is held out.
    good_count = sum(not len(example.boxes) for example in training_data.training_examples)
    hold_out_good = good_count >= 2 * count_conformal_samples(job.settings.false_call_rate)
    training_data = replace(split_held_out(training_data, job, hold_out_good), preprocessing=card.preprocessing)
    extractor = FeatureExtractor(encoder, channel_count, job.settings)
    gate_ranges = compute_training_gate_ranges(training_data, card.gate)
    training_data, deadline = _allocate_time_budget(training_data, extractor, job, extractor.setup_seconds)
    embeddings, training_record, notes = _collect_coreset(network, extractor, training_data, job, deadline)
    network.add_embeddings(embeddings)

    export_result = _export_extended_network(network, parent_model, training_data, job.settings)
    network_config = MemoryBankConfig(backbone=architecture, cells=len(network.memory))
    return TrainedModel(training_data, network_config, training_record, export_result, notes, gate_ranges)


class _MemoryBankExportableTask:
    score_noise = 0.05

    def __init__(self, training_data: TrainingData, settings: AnomalySettings) -> None:
        self._training_data = training_data
        self._settings = settings
        self._input_size = InputSize.model_validate(training_data.preprocessing.fit)

    def create_export_spec(self, trained_network: nn.Module, rng: np.random.Generator) -> ExportSpec:
        frames = [example.frame for example in self._training_data.training_examples[:_MAX_CALIBRATION_TILES]]
        tiles = [crop_tile(frame, *compute_tile_spans(frame, self._input_size)[0]) for frame in frames]
        dynamic_shape_tile = None
        if not self._input_size.square:
            strip = tiles[0][:, : 2 * self._input_size.step]
            dynamic_shape_tile = np.concatenate([strip, strip], axis=2)
        return ExportSpec(trained_network, {"distances": True, SCENE_OUTPUT: False}, tiles, dynamic_shape_tile)

    def validate(self, network: Network, thresholds: AnomalyThresholds | None = None) -> ValidationResult:
        examples = self._training_data.validation_examples
        distances = [compute_memory_bank_distances(example.frame, network, self._input_size) for example in examples]
        return calibrate_distances(self._training_data, distances, self._settings, reference_thresholds=thresholds)

    def compute_scene_features(self, network: Network, frame: Frame) -> Floats | None:
        return compute_memory_bank_distances(frame, network, self._input_size).scene_features


def _choose_input_size(
    preprocessing: Preprocessing, samples: list[Sample], encoder: Encoder, scale: float | None
) -> Preprocessing:
    """Add a scale and input size to `preprocessing`. The default `scale` comes nearest to the target side length."""
    median_side = float(np.median([math.sqrt(sample.width * sample.height) for sample in samples]))
    if scale is None:
        scale = min(_SCALES, key=lambda factor: abs(math.log(factor * median_side / _TARGET_SIDE_LENGTH)))
    input_size = InputSize(
        side=encoder.fixed_side_length or max(encoder.stride, round(scale * median_side)),
        step=encoder.stride,
        square=encoder.fixed_side_length is not None,
        least_scale=scale,
        offset=encoder.cell_offset,
    )
    return preprocessing.model_copy(update={"scale": scale, "fit": input_size})


def _allocate_time_budget(
    training_data: TrainingData, extractor: FeatureExtractor, job: TrainingJob[AnomalySettings], reserved_seconds: float
) -> tuple[TrainingData, float]:
    """Move the held-out good images that there is no time to validate into the training set.

    Return the new split, and the deadline for feature extraction.
    """
    input_size = InputSize.model_validate(training_data.preprocessing.fit)

    def estimate_frame_seconds(frame: Frame) -> float:
        tile_areas = [columns.length * rows.length for columns, rows in compute_tile_spans(frame, input_size)]
        return sum(extractor.estimate_seconds(math.isqrt(area)) for area in tile_areas)

    held_out_examples = training_data.validation_examples
    cumulative_seconds = np.cumsum([0, *(estimate_frame_seconds(example.frame) for example in held_out_examples)])
    max_validation_seconds = _VALIDATION_TIME_FRACTION * (job.settings.budget_seconds or math.inf)
    affordable_count = int((cumulative_seconds[1:] <= max_validation_seconds).sum())
    validation_count = min(len(held_out_examples), max(1, affordable_count))
    validation_seconds = _ALL_PRECISIONS_COST_FACTOR * float(cumulative_seconds[validation_count])
    deadline = job.get_deadline(0.96 - GATE_TIME_FRACTION) - reserved_seconds - validation_seconds
    if deadline < time.monotonic():
        raise job.create_time_budget_error("starting up and reading the data")
    good_examples = [example for example in held_out_examples[validation_count:] if not len(example.boxes)]
    training_data = replace(
        training_data,
        training_examples=training_data.training_examples + good_examples,
        validation_examples=held_out_examples[:validation_count],
    )
    return training_data, deadline


def _interleave_tiles(training_data: TrainingData) -> list[_Tile]:
    """Order the training tiles round-robin by image, so that a short time budget covers a part of each image."""
    input_size = InputSize.model_validate(training_data.preprocessing.fit)
    ranked_tiles = [
        (rank, (example.frame, columns, rows))
        for example in training_data.training_examples
        for rank, (columns, rows) in enumerate(compute_tile_spans(example.frame, input_size))
    ]
    return [tile for _, tile in sorted(ranked_tiles, key=itemgetter(0))]


def _collect_coreset(
    network: MemoryBankNetwork,
    extractor: FeatureExtractor,
    training_data: TrainingData,
    job: TrainingJob[AnomalySettings],
    deadline: float,
) -> tuple[torch.Tensor, TrainingRecord, list[str]]:
    """Return the embeddings to add to the memory bank, the training record and notes.

    If the memory bank is empty, the principal axes of `network` are fitted to the first tiles.
    """
    start_time = time.monotonic()
    tiles = _interleave_tiles(training_data)
    sampler = CoresetSampler(job.settings.memory_size or 0, job.settings.seed, network.memory)
    processed_count = 0

    def extract_features(tile: _Tile) -> torch.Tensor:
        return torch.from_numpy(extractor(crop_tile(*tile))).flatten(0, 1)  # cells x features

    def iterate_until_deadline(stream: Iterator[torch.Tensor]) -> Iterator[torch.Tensor]:
        nonlocal processed_count
        for features in stream:
            processed_count += 1
            yield features
            update_progress(processed_count)
            if time.monotonic() > deadline:
                return

    with (
        show_progress("Learning", len(tiles), job.show_progress) as update_progress,
        closing(map_in_threads(extract_features, tiles)) as stream,
    ):
        feature_stream = iterate_until_deadline(stream)
        pca_features = []
        if not len(network.memory):
            for features in feature_stream:
                pca_features.append(features)
                if sum(map(len, pca_features)) >= _PCA_CELL_COUNT:
                    break
            network.fit_principal_axes(torch.cat(pca_features).float())
        for features in chain(pca_features, feature_stream):
            sampler.add_points(network.project_features(features.float()))

    training_record = TrainingRecord(
        settings=job.settings.model_dump(),
        device=Hardware.from_device_name(job.settings.device).device.type,
        seconds=round(time.monotonic() - start_time, 1),
        steps=processed_count,
        kept_step=processed_count,
        stopped_early=False,
        still_improving=False,
        history=[],
    )
    notes = []
    if processed_count < len(tiles):
        notes.append(
            f"Only {processed_count / len(tiles):.0%} of the good images' area was processed within the time budget. "
            "Give more minutes to use all of it."
        )
    return sampler.select_points(), training_record, notes


def _export_extended_network(
    network: MemoryBankNetwork,
    parent_model: ModelDirectory,
    training_data: TrainingData,
    settings: AnomalySettings,
) -> ExportResult:
    """Write the memory bank of `network` into the parent's graphs, and recalibrate the threshold."""
    card = parent_model.card
    graph_files = {GRAPH_FILES[precision] for precision in card.precisions}
    files = {name: _replace_memory_bank(parent_model.read_file(name), network) for name in graph_files}
    files[WEIGHTS_FILE] = save(network.state_dict())

    precision = choose_fastest_precision(card.precisions)
    engine = CpuEngine(files[GRAPH_FILES[precision]], precision, get_core_count())
    input_size = InputSize.model_validate(card.preprocessing.fit)
    examples = training_data.validation_examples
    distances = [compute_memory_bank_distances(example.frame, engine, input_size) for example in examples]
    median_distance = AnomalyThresholds.model_validate(card.thresholds).usual
    result = calibrate_distances(
        training_data, distances, settings, median_distance, parent_distances=card.metrics["distances"]
    )
    if not examples:  # the parent's false calls remain an upper bound, but smaller distances can add escapes
        result = replace(result, metrics={**card.current_metrics, "escapes": compute_bounded_rate(0, 0)})
    if card.pass_rule and not result.pass_rule:
        result = replace(result, pass_rule=card.pass_rule.model_copy(update={"held_out_defects": 0}))

    feature_gate = QualityGate.from_model(parent_model).feature_gate
    if feature_gate:
        task = _MemoryBankExportableTask(training_data, settings)
        frames = [example.frame for example in training_data.training_examples[:_MAX_GATE_IMAGES]]
        feature_gate = widen_feature_gate(feature_gate, frames, partial(task.compute_scene_features, engine))
    return ExportResult(files, card.precisions, result, card.metrics["score_by_precision"], result.notes, feature_gate)


def _replace_memory_bank(graph: bytes, network: MemoryBankNetwork) -> bytes:
    model = onnx.load_from_string(graph)
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    for name in ("memory", "memory_offsets"):
        initializers[name].CopyFrom(numpy_helper.from_array(network.get_buffer(name).numpy(), name))
    return bytes(model.SerializeToString())
