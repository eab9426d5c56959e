"""Training of a detector: the entry point of `train detect` and its `TrainingTask`."""

import math
from importlib import import_module
from typing import cast

import numpy as np
import torch
from safetensors.torch import load
from torch import nn

from waferlens.core.arrays import Array, Floats
from waferlens.core.boxes import Boxes, get_box_sides
from waferlens.core.errors import UsageError
from waferlens.datasets.box_layouts import read_box_dataset
from waferlens.datasets.samples import Sample
from waferlens.inference.card import BoxThresholds, Preprocessing
from waferlens.inference.engine import Network
from waferlens.inference.features import FeatureRecorder
from waferlens.inference.frames import Frame
from waferlens.inference.model_directory import WEIGHTS_FILE, ModelDirectory
from waferlens.inference.network_configs import HeatmapConfig
from waferlens.metrics.average_precision import compute_precision_curves
from waferlens.metrics.thresholds import count_conformal_samples
from waferlens.nn.backbones import find_backbone
from waferlens.nn.warm_start import copy_class_rows
from waferlens.tasks.detect.dataset import choose_scale, create_validation_views
from waferlens.tasks.detect.metrics import calibrate_boxes, compute_background_score
from waferlens.tasks.detect.networks import Detector, DetectorRequest
from waferlens.tasks.detect.postprocess import MIN_EVIDENCE_SCORE, MIN_SCORE_THRESHOLD, create_findings, find_boxes
from waferlens.tasks.detect.postprocess.context import MIN_FUSED_SCORE
from waferlens.tasks.detect.settings import DetectSettings, HeatmapSettings
from waferlens.tasks.detect.trainer.context import TrainedContext, train_context_branch
from waferlens.tasks.detect.trainer.fusion import ValidationFusion
from waferlens.training.box_crops import BoxCropSampler
from waferlens.training.data import TrainingData, describe_missing_classes, read_training_data
from waferlens.training.defect_split import split_by_boxes
from waferlens.training.job import TrainingJob
from waferlens.training.model_writer import save_trained_model, train_and_export
from waferlens.training.optimizer import OptimizerConfig, TrainingStage
from waferlens.training.preprocessing import choose_input_channels
from waferlens.training.task import ExportSpec, ValidationResult, estimate_export_seconds
from waferlens.training.validation import calibrate_views, list_comparable_verdicts
from waferlens.training.validation_budget import estimate_pixel_cost, measure_pixel_budget, select_views_within_budget

_MIN_CROPS_PER_EPOCH = 512
_MIN_STEPS = 800
# Training ends on larger crops: in a small crop every cell's receptive field includes zero padding,
# which is rare in the large tiles of inference.
_LARGE_CROP_START_PROGRESS = 0.8
# Limits of each call of `compute_score` (quick) and `validate` (full): a fraction of the time budget, and pixels.
_QUICK_VALIDATION_TIME_FRACTION = 0.005
_FULL_VALIDATION_TIME_FRACTION = 0.03
_MAX_QUICK_VALIDATION_PIXELS = 12e6
_MAX_FULL_VALIDATION_PIXELS = 36e6
_CALIBRATION_BATCH_COUNT = 6


def train_model(job: TrainingJob[DetectSettings]) -> None:
    dataset = read_box_dataset(job.data_path, with_test=False, deadline=job.get_deadline(0.8))
    dataset.require_valid_labels()
    classes, samples = dataset.filter_used_classes()
    if not classes:
        message = f"No labelled defects were found in {job.data_path}. Draw boxes around the defects, then train again."
        raise UsageError("\n".join([message, *dataset.unreadable_images[:10]]))
    backbone_name = job.settings.backbone or job.settings.default_backbone
    backbone = find_backbone(backbone_name) if backbone_name and not job.parent_model else None

    preprocessing = _choose_preprocessing(samples, job)
    training_data = split_by_boxes(read_training_data(samples, preprocessing, job), job)
    notes = describe_missing_classes(training_data, classes)
    context = None
    if isinstance(job.settings, HeatmapSettings):
        context = train_context_branch(training_data, classes, cast(TrainingJob[HeatmapSettings], job), notes)
    torch.manual_seed(job.settings.seed)
    request = DetectorRequest(
        boxes=Boxes.concatenate([example.boxes for example in training_data.training_examples]),
        input_channels=training_data.preprocessing.input_channel_count,
        class_count=len(classes),
        settings=job.settings,
        backbone=backbone,
        parent_model=job.parent_model,
        context=context.config if context else None,
    )
    network_module = import_module(f"waferlens.tasks.detect.networks.{job.settings.network_module}")
    detector: Detector = network_module.build_detector(request)
    if job.parent_model:
        _load_parent_weights(detector, classes, job.parent_model)

    task = DetectTrainingTask(detector, classes, training_data, job, context)
    trained_model = train_and_export(task, training_data, job, detector.network_config, notes)
    save_trained_model(trained_model, dataset, job, classes)


class DetectTrainingTask:
    def __init__(
        self,
        detector: Detector,
        classes: list[str],
        training_data: TrainingData,
        job: TrainingJob[DetectSettings],
        context: TrainedContext | None,
    ) -> None:
        settings = job.settings
        network_config = detector.network_config
        self._detector = detector
        self._classes = classes
        self._settings = settings
        self.network = detector.network
        stage = TrainingStage(settings.patience, frozen_modules=detector.frozen_modules)
        self.optimizer_config = OptimizerConfig([stage], use_muon=True, min_steps=_MIN_STEPS)
        self.export_seconds = estimate_export_seconds(self.network)

        views = [
            view
            for example in training_data.validation_examples
            for view in create_validation_views(example, network_config)
        ]
        pixel_budget = measure_pixel_budget(self.network, training_data.preprocessing.input_channel_count, settings)
        # The context branch runs separately, once for all validations, and the quick ones take a single pass.
        self._fine_config = self._quick_config = network_config
        pass_count = 1
        if isinstance(network_config, HeatmapConfig):
            self._fine_config = network_config.model_copy(update={"context": None})
            self._quick_config = self._fine_config.model_copy(update={"both_ways": False})
            pass_count += network_config.both_ways
        quick_budget = min(_MAX_QUICK_VALIDATION_PIXELS, _QUICK_VALIDATION_TIME_FRACTION * pixel_budget)
        full_budget = min(_MAX_FULL_VALIDATION_PIXELS, _FULL_VALIDATION_TIME_FRACTION * pixel_budget)
        min_defect_count = count_conformal_samples(settings.escape_rate)
        self._defect_groups = training_data.defect_groups
        self._quick_views = select_views_within_budget(views, quick_budget)
        self._full_views = select_views_within_budget(views, full_budget, min_defect_count)
        self._fusion = None
        if context:
            self._fusion = ValidationFusion(context, training_data, self._full_views, 2 * min_defect_count, job)
            self._full_views = self._fusion.views
        full_cost = pass_count * estimate_pixel_cost(self._full_views)
        self.validation_cost_ratio = full_cost / estimate_pixel_cost(self._quick_views)
        defect_count = sum(len(view.boxes) for view in self._quick_views)
        self.score_noise = 0.3 / math.sqrt(max(1, defect_count))

        examples = training_data.training_examples
        if self._fusion:
            examples = self._fusion.delegate_large_boxes(examples, network_config)
        self._sampler = BoxCropSampler(examples, network_config, settings.augment)
        self.sampler_state = self._sampler.hard_examples.locations
        longest_side = max(max(example.frame.width, example.frame.height) for example in examples)
        side_multiple = network_config.side_multiple
        max_crop_size = max(2, math.ceil(longest_side / side_multiple)) * side_multiple
        self._crop_size = min(detector.crop_size or network_config.crop, max_crop_size)
        self._large_crop_size = min(2 * self._crop_size, max_crop_size, max(self._crop_size, 256))
        self._batch_size = settings.batch_size or detector.choose_batch_size(self._crop_size)
        self.steps_per_epoch = math.ceil(max(self._sampler.defect_count, _MIN_CROPS_PER_EPOCH) / self._batch_size)

    def sample_batch(self, rng: np.random.Generator, progress: float) -> tuple[Array, ...]:
        """Return the images, the crop sources, the detector's targets and the crop size."""
        crop_size = self._crop_size if progress < _LARGE_CROP_START_PROGRESS else self._large_crop_size
        # Larger crops come in smaller batches, which keeps the pixels per batch about constant.
        scaled_batch_size = round(self._batch_size * (self._crop_size / crop_size) ** 2)
        batch_size = max(min(4, self._batch_size), scaled_batch_size)
        batch = self._sampler.sample_batch(rng, batch_size, crop_size, self._detector.create_targets)
        return *batch, np.array(crop_size)

    def compute_loss(self, outputs: torch.Tensor, targets: list[torch.Tensor]) -> torch.Tensor:
        crop_sources, *detector_targets, crop_size = targets
        loss, cell_errors = self._detector.compute_loss(outputs, detector_targets, int(crop_size))
        self._sampler.hard_examples.add_errors(cell_errors.cpu().numpy(), crop_sources.cpu().numpy())
        return loss

    def compute_score(self, network: Network) -> tuple[float, dict[str, float]]:
        predictions = [
            find_boxes(view.frame, network, self._quick_config, MIN_SCORE_THRESHOLD) for view in self._quick_views
        ]
        curves = compute_precision_curves(predictions, [view.boxes for view in self._quick_views])
        return _compute_validation_score(curves.compute_ap50(), curves.compute_ap50_95()), {}

    def create_export_spec(self, trained_network: nn.Module, rng: np.random.Generator) -> ExportSpec:
        tiles = [tile for _ in range(_CALIBRATION_BATCH_COUNT) for tile in self.sample_batch(rng, progress=1)[0]]
        return ExportSpec(
            network=self._detector.fuse_network(trained_network),
            is_map_by_output={"output": isinstance(self._detector.network_config, HeatmapConfig)},
            calibration_tiles=tiles,
            dynamic_shape_tile=np.concatenate(tiles[:2], axis=2),
            warm_start_network=trained_network,
            feature_layer=self._detector.feature_layer,
        )

    def validate(self, network: Network, thresholds: BoxThresholds | None = None) -> ValidationResult:
        views = self._full_views
        settings = self._settings
        recorders = [FeatureRecorder((view.frame.width, view.frame.height)) for view in views]
        min_score = MIN_FUSED_SCORE if self._fusion else MIN_EVIDENCE_SCORE
        predictions = [
            find_boxes(view.frame, network, self._fine_config, min_score, recorder)
            for view, recorder in zip(views, recorders, strict=True)
        ]
        network_config = self._fine_config
        files = {}
        if self._fusion:
            predictions, context = self._fusion.fuse_predictions(predictions)
            if context:
                network_config = network_config.model_copy(update={"context": context.config})
                files = context.files
        calibrated_thresholds, metrics, notes = calibrate_boxes(
            predictions, [view.boxes for view in views], self._classes, settings.capture_rate, settings.max_clean_review
        )
        findings = []
        background_suspicions = []
        for view, boxes, recorder in zip(views, predictions, recorders, strict=True):
            view_findings = create_findings(boxes, self._classes, calibrated_thresholds, None)
            findings.append(recorder.add_evidence(view_findings, float(boxes.scores.max(initial=0))))
            background_score = compute_background_score(boxes, view.boxes)
            background_suspicions.append(recorder.compute_suspicion(background_score, None, view.boxes.corners))
        compared_findings = findings
        if thresholds:
            compared_findings = [create_findings(boxes, self._classes, thresholds, None) for boxes in predictions]
        return ValidationResult(
            score=_compute_validation_score(metrics["mAP50"], metrics["mAP50-95"]),
            metrics=metrics,
            thresholds=calibrated_thresholds,
            views=views,
            findings=findings,
            pass_rule=calibrate_views(
                views, findings, background_suspicions, self._defect_groups, settings.escape_rate
            ),
            comparable_verdicts=list_comparable_verdicts(compared_findings),
            notes=notes,
            files=files,
            network_config=network_config,
        )

    def compute_scene_features(self, network: Network, frame: Frame) -> Floats | None:
        recorder = FeatureRecorder((frame.width, frame.height))
        find_boxes(frame, network, self._quick_config, MIN_EVIDENCE_SCORE, recorder)
        return recorder.scene_features


def _choose_preprocessing(samples: list[Sample], job: TrainingJob[DetectSettings]) -> Preprocessing:
    boxes = Boxes.concatenate([sample.boxes for sample in samples])
    image_sides = np.array([(sample.width, sample.height) for sample in samples], float)
    scale = job.settings.scale or choose_scale(get_box_sides(boxes.corners), boxes.classes, image_sides)
    return choose_input_channels(samples, job).model_copy(update={"scale": scale})


def _load_parent_weights(detector: Detector, classes: list[str], parent_model: ModelDirectory) -> None:
    """Load the weights of `parent_model`. Output rows are copied for the classes and groups that both models have."""
    weights = load(parent_model.read_file(WEIGHTS_FILE))
    initial_weights = detector.network.state_dict()
    for name, (leading_count, trailing_count) in detector.class_row_offsets.items():
        class_stop = leading_count + len(classes)
        parent_class_stop = leading_count + len(parent_model.card.classes)
        groups = torch.unflatten(initial_weights[name], 0, (-1, class_stop + trailing_count)).clone()
        parent_groups = torch.unflatten(weights[name], 0, (-1, parent_class_stop + trailing_count))
        for rows, parent_rows in zip(groups, parent_groups, strict=False):
            rows[:leading_count] = parent_rows[:leading_count]
            rows[class_stop:] = parent_rows[parent_class_stop:]
            copy_class_rows(rows[leading_count:], parent_rows[leading_count:], classes, parent_model)
        weights[name] = groups.flatten(0, 1)
    detector.network.load_state_dict(weights)


def _compute_validation_score(map50: float | None, map50_95: float | None) -> float:
    """Average both metrics, because mAP50 saturates early and then cannot rank checkpoints."""
    return ((map50 or 0) + (map50_95 or 0)) / 2
