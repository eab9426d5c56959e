"""Training of a segmenter: the entry point of `train segment` and its `TrainingTask`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from safetensors.torch import load
from torch import nn

from waferlens.core.arrays import Array, Floats, Ints
from waferlens.core.errors import UsageError
from waferlens.core.image import Image
from waferlens.core.result import render_defect_mask
from waferlens.datasets.mask_layouts import read_mask_dataset
from waferlens.datasets.samples import Sample
from waferlens.inference.card import MaskThresholds
from waferlens.inference.engine import Network
from waferlens.inference.frames import Frame
from waferlens.inference.model_directory import WEIGHTS_FILE, ModelDirectory
from waferlens.inference.network_configs import SegmenterConfig
from waferlens.inference.quality_gate import has_uniform_orientation
from waferlens.inference.verdict import Findings, Prediction
from waferlens.metrics.overlap import MaskOverlap, compute_overlap_metrics
from waferlens.metrics.thresholds import count_conformal_samples
from waferlens.metrics.verdicts import compute_verdict_metrics
from waferlens.nn.backbones import find_backbone
from waferlens.nn.warm_start import copy_class_rows
from waferlens.tasks.segment.dataset import (
    MaskCropSampler,
    choose_crop_size,
    choose_scale,
    create_mask_frame,
    create_mask_planes,
    crop_foreground_mask,
)
from waferlens.tasks.segment.loss import compute_loss
from waferlens.tasks.segment.metrics import choose_thresholds, compute_background_suspicion
from waferlens.tasks.segment.networks import LightUNet, UNet
from waferlens.tasks.segment.postprocess import (
    NETWORK_STRIDE,
    compute_segmentation_maps,
    create_findings,
    quantize_probability,
    wrap_with_flip_averaging,
)
from waferlens.tasks.segment.settings import SegmentSettings
from waferlens.training.data import (
    Example,
    TrainingData,
    describe_missing_classes,
    read_training_data,
)
from waferlens.training.defect_split import split_by_boxes
from waferlens.training.job import TrainingJob
from waferlens.training.model_writer import save_trained_model, train_and_export
from waferlens.training.optimizer import OptimizerConfig, TrainingStage
from waferlens.training.preprocessing import choose_input_channels
from waferlens.training.previews import MAX_PREVIEW_IMAGES, PreviewWriter
from waferlens.training.settings import DEFAULT_CNN_BACKBONE, create_network_mismatch_error
from waferlens.training.task import ExportSpec, ValidationResult, estimate_export_seconds
from waferlens.training.validation import ValidationView, calibrate_views, list_comparable_verdicts
from waferlens.training.validation_budget import (
    estimate_pixel_cost,
    measure_pixel_budget,
    select_views_within_budget,
    split_frame,
)

MAX_CLASSES = 254

_DEFAULT_UNET_WIDTH = 64
_MIN_CROPS_PER_EPOCH = 256
_MIN_STEPS = 600
# Training ends on larger crops: in a small crop every cell's receptive field includes zero padding,
# which is rare in a whole image.
_LARGE_CROP_START_PROGRESS = 0.75
_LARGE_CROP_FACTOR = 1.5
_MAX_VIEW_SIDE = 1024
# Limits of each call of `compute_score` (quick) and `validate` (full): a fraction of the time budget, and pixels.
_QUICK_VALIDATION_TIME_FRACTION = 0.003
_FULL_VALIDATION_TIME_FRACTION = 0.03
_MAX_QUICK_VALIDATION_PIXELS = 8e6
_MAX_FULL_VALIDATION_PIXELS = 60e6
_CALIBRATION_BATCH_COUNT = 3
_CAPTURE_RATE_TOLERANCE = 0.05


def train_model(job: TrainingJob[SegmentSettings]) -> None:
    dataset = read_mask_dataset(job.data_path, with_test=False, deadline=job.get_deadline(0.8))
    dataset.require_valid_labels()
    classes, samples = dataset.filter_used_classes()
    if not 0 < len(classes) <= MAX_CLASSES:
        if classes:
            message = f"{job.data_path} has {len(classes)} classes, but the limit is {MAX_CLASSES}. Merge some classes."
        else:
            message = f"No outlined defects were found in {job.data_path}. Add masks or polygons, then train again."
        raise UsageError("\n".join([message, *dataset.list_notes(), *dataset.unreadable_images[:10]]))
    preprocessing = choose_input_channels(samples, job)
    torch.manual_seed(job.settings.seed)
    network_config, network = _build_network(preprocessing.input_channel_count, classes, job)

    scale, defect_thicknesses = choose_scale(samples)
    preprocessing = preprocessing.model_copy(update={"scale": job.settings.scale or scale})
    # Maps the data set's class numbers to the model's. Number 0 is the background.
    class_numbers = [classes.index(name) + 1 if name in classes else 0 for name in dataset.classes]
    class_lookup = np.array([0, *class_numbers], np.uint8)
    training_data = read_training_data(
        samples, preprocessing, job, create_task_data=partial(_load_mask_planes, class_lookup)
    )
    training_data = split_by_boxes(training_data, job)

    frames = [example.frame for example in training_data.training_examples]
    if "transpose" not in job.settings.augment.model_fields_set and has_uniform_orientation(frames):
        # A groove parallel to the pattern is often harmless, while a line across the pattern is a defect.
        augmentation = job.settings.augment.model_copy(update={"transpose": False})
        job = replace(job, settings=job.settings.model_copy(update={"augment": augmentation}))
    network_config = network_config.model_copy(update={"both_ways": job.settings.uses_flip_averaging})

    crop_size = choose_crop_size(defect_thicknesses * preprocessing.scale)
    task = SegmentTrainingTask(network, classes, training_data, crop_size, job)
    notes = describe_missing_classes(training_data, classes)
    trained_model = train_and_export(task, training_data, job, network_config, notes)
    save_trained_model(trained_model, dataset, job, classes)


@dataclass(frozen=True)
class MaskView(ValidationView):
    mask: Array  # 1 on labelled defects, 0 elsewhere


class SegmentTrainingTask:
    def __init__(
        self,
        network: nn.Module,
        classes: list[str],
        training_data: TrainingData,
        crop_size: int,
        job: TrainingJob[SegmentSettings],
    ) -> None:
        settings = job.settings
        self.network = network
        self._classes = classes
        self._settings = settings
        self._preview_writer = PreviewWriter(job)
        is_plain_unet = settings.arch == "unet"
        stage = TrainingStage(settings.patience, plateau_patience=5 if is_plain_unet else None)
        self.optimizer_config = OptimizerConfig([stage], use_muon=not is_plain_unet, min_steps=_MIN_STEPS)

        examples = training_data.training_examples
        self._sampler = MaskCropSampler(examples, settings.augment)
        defect_count = len(self._sampler.defect_areas)
        if defect_count == 0:
            scale = training_data.preprocessing.scale
            raise UsageError(f"All labelled defects are too small at scale {scale:g}. Increase the setting scale.")
        self.sampler_state = self._sampler.hard_examples.locations
        longest_side = max(max(example.frame.width, example.frame.height) for example in examples)
        self._crop_size = _round_up_crop_size(min(crop_size, longest_side))
        self._large_crop_size = _round_up_crop_size(min(_LARGE_CROP_FACTOR * crop_size, longest_side))
        self.steps_per_epoch = math.ceil(max(defect_count, _MIN_CROPS_PER_EPOCH) / settings.batch_size)

        views = [view for example in training_data.validation_examples for view in _create_validation_views(example)]
        pixel_budget = measure_pixel_budget(network, training_data.preprocessing.input_channel_count, settings)
        quick_budget = min(_MAX_QUICK_VALIDATION_PIXELS, _QUICK_VALIDATION_TIME_FRACTION * pixel_budget)
        full_budget = min(_MAX_FULL_VALIDATION_PIXELS, _FULL_VALIDATION_TIME_FRACTION * pixel_budget)
        self._quick_views = select_views_within_budget(views, quick_budget)
        self._full_views = select_views_within_budget(views, full_budget, count_conformal_samples(settings.escape_rate))
        self._defect_groups = training_data.defect_groups

        pass_count = 2 if settings.uses_flip_averaging else 1
        calibration_pixels = _CALIBRATION_BATCH_COUNT * settings.batch_size * self._crop_size**2
        full_cost = pass_count * estimate_pixel_cost(self._full_views) + calibration_pixels / 2
        self.validation_cost_ratio = full_cost / estimate_pixel_cost(self._quick_views)
        self.export_seconds = estimate_export_seconds(network)
        defective_view_count = sum(view.is_defective for view in self._quick_views)
        self.score_noise = 0.3 / math.sqrt(max(1, defective_view_count))

    def sample_batch(self, rng: np.random.Generator, progress: float) -> tuple[Array, ...]:
        crop_size = self._crop_size if progress < _LARGE_CROP_START_PROGRESS else self._large_crop_size
        # Larger crops come in smaller batches, which keeps the pixels per batch about constant.
        scaled_batch_size = round(self._settings.batch_size * (self._crop_size / crop_size) ** 2)
        batch_size = max(min(4, self._settings.batch_size), scaled_batch_size)
        return self._sampler.sample_batch(rng, batch_size, crop_size)

    def compute_loss(self, outputs: torch.Tensor, targets: list[torch.Tensor]) -> torch.Tensor:
        crop_sources, coverage, block_classes = targets
        loss, block_errors = compute_loss(outputs, coverage, block_classes, self._settings.loss)
        self._sampler.hard_examples.add_errors(block_errors.cpu().numpy(), crop_sources.cpu().numpy())
        return loss

    def compute_score(self, network: Network) -> tuple[float, dict[str, float]]:
        overlaps = []
        previews: list[tuple[Array, Array, Array]] = []
        for view in self._quick_views:
            maps = compute_segmentation_maps(view.frame, network)
            predicted_mask = maps.quantized_logits >= quantize_probability(0.5)
            overlaps.append(MaskOverlap.from_masks(predicted_mask, view.mask))
            if len(previews) < MAX_PREVIEW_IMAGES:
                previews.append((_create_preview_image(view.frame), view.mask, predicted_mask))
        self._preview_writer.write_preview(previews)
        metrics = compute_overlap_metrics(overlaps)
        return metrics["IoU"]["per_image"] or 0, {"Dice": metrics["Dice"]["per_image"] or 0}

    def create_export_spec(self, trained_network: nn.Module, rng: np.random.Generator) -> ExportSpec:
        tiles = [tile for _ in range(_CALIBRATION_BATCH_COUNT) for tile in self.sample_batch(rng, progress=1)[0]]
        return ExportSpec(
            network=trained_network,
            is_map_by_output={"output": True},
            calibration_tiles=tiles,
            dynamic_shape_tile=np.concatenate(tiles[:2], axis=2),
            feature_layer="down.3" if isinstance(trained_network, UNet) else "trunk",
        )

    def validate(self, network: Network, thresholds: MaskThresholds | None = None) -> ValidationResult:
        settings = self._settings
        if settings.uses_flip_averaging:
            network = wrap_with_flip_averaging(network)
        maps_and_masks = [(compute_segmentation_maps(view.frame, network), view.mask) for view in self._full_views]
        small_defect_area = float(np.quantile(self._sampler.defect_areas, 0.1))
        calibrated_thresholds = choose_thresholds(
            maps_and_masks, small_defect_area, settings.capture_rate, settings.max_clean_review
        )

        def create_all_findings(mask_thresholds: MaskThresholds) -> list[Findings]:
            # Without the heat maps, which validation does not need to keep.
            return [
                replace(create_findings(maps, self._classes, mask_thresholds, mask.shape[::-1]), evidence=None)
                for maps, mask in maps_and_masks
            ]

        views = self._full_views
        findings = create_all_findings(calibrated_thresholds)
        overlaps = []
        background_suspicions = []
        for (maps, mask), view_findings in zip(maps_and_masks, findings, strict=True):
            overlaps.append(
                MaskOverlap.from_masks(render_defect_mask(view_findings.accepted_defects, mask.shape), mask)
            )
            if mask.any():
                background_suspicions.append(compute_background_suspicion(maps, mask, calibrated_thresholds.pixel))
            else:
                assert view_findings.suspicion
                background_suspicions.append(view_findings.suspicion)
        metrics = {"images": len(overlaps), **compute_overlap_metrics(overlaps)}

        notes = []
        measured_rate = metrics["defects_found"]["rate"]
        if measured_rate is not None and measured_rate < settings.capture_rate - _CAPTURE_RATE_TOLERANCE:
            notes.append(
                f"Only {measured_rate:.0%} of the validation defects are found. Label more images to find the others."
            )
        return ValidationResult(
            score=metrics["IoU"]["per_image"] or 0,
            metrics=metrics,
            thresholds=calibrated_thresholds,
            views=views,
            findings=findings,
            pass_rule=calibrate_views(
                views, findings, background_suspicions, self._defect_groups, settings.escape_rate
            ),
            comparable_verdicts=list_comparable_verdicts(create_all_findings(thresholds) if thresholds else findings),
            notes=notes,
            compute_verdict_metrics=self._compute_clean_flagged,
        )

    def compute_scene_features(self, network: Network, frame: Frame) -> Floats | None:
        return compute_segmentation_maps(frame, network).features.scene_features

    def _compute_clean_flagged(self, predictions: list[Prediction]) -> dict[str, Any]:
        pairs = zip(self._full_views, predictions, strict=True)
        metrics = compute_verdict_metrics((view.is_defective, prediction.verdict) for view, prediction in pairs)
        return {"clean_flagged": metrics["overkill"]}


def _load_mask_planes(class_lookup: Ints, sample: Sample, image: Image, frame: Frame) -> Array | None:
    if sample.load_mask is None:
        return None
    class_map = sample.load_mask()[: len(image.picture)]  # without the data bar
    return create_mask_planes(class_lookup[class_map], frame)


def _build_network(
    channels: int, classes: list[str], job: TrainingJob[SegmentSettings]
) -> tuple[SegmenterConfig, nn.Module]:
    weights_path = None
    if job.parent_model:
        config = SegmenterConfig.model_validate(job.parent_model.card.network)
        if job.settings.width not in (None, config.width):
            raise create_network_mismatch_error("remove the setting width")
        if job.settings.slim not in (None, config.slim):
            raise create_network_mismatch_error("remove the setting slim")
    elif job.settings.arch == "unet":
        config = SegmenterConfig(backbone=None, width=job.settings.width or _DEFAULT_UNET_WIDTH)
    else:
        backbone = find_backbone(job.settings.backbone or DEFAULT_CNN_BACKBONE)
        config = SegmenterConfig(backbone=backbone.architecture, width=None, slim=job.settings.slim is not False)
        weights_path = backbone.weights_path

    network: nn.Module
    if config.backbone:
        network = LightUNet(config.backbone, channels, len(classes), config.slim, weights_path)
    else:
        network = UNet(config.width or _DEFAULT_UNET_WIDTH, channels, len(classes))
    if job.parent_model:
        _load_parent_weights(network, classes, job.parent_model)
    return config, network


def _load_parent_weights(network: nn.Module, classes: list[str], parent_model: ModelDirectory) -> None:
    """Load the weights of `parent_model`. Output rows are copied for the foreground and for the shared classes."""
    weights = load(parent_model.read_file(WEIGHTS_FILE))
    for name in ("output.weight", "output.bias"):
        parent_rows = weights[name]
        rows = network.state_dict()[name].clone()
        class_start = len(parent_rows) - len(parent_model.card.classes)
        rows[:class_start] = parent_rows[:class_start]
        copy_class_rows(rows[class_start:], parent_rows[class_start:], classes, parent_model)
        weights[name] = rows
    network.load_state_dict(weights)


def _round_up_crop_size(crop_size: float) -> int:
    return max(2, math.ceil(crop_size / NETWORK_STRIDE)) * NETWORK_STRIDE


def _create_preview_image(frame: Frame) -> Array:
    """Return the first channel, mapped from the network's input range to about 0 to 1."""
    return np.asarray(frame.to_network_input()[0] / 3 + 0.5)


def _create_validation_views(example: Example) -> Iterator[MaskView]:
    mask_frame = create_mask_frame(example)
    for x, y, frame in split_frame(example.frame, _MAX_VIEW_SIDE, NETWORK_STRIDE):
        if mask_frame:
            mask = crop_foreground_mask(mask_frame, x, y, frame.width, frame.height)
        else:
            mask = np.zeros((frame.height, frame.width), np.uint8)
        yield MaskView(example, frame, bool(mask.any()), mask)
