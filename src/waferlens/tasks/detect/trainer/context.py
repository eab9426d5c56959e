"""Training of the context branch, which precedes that of the fine branch."""

import math
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save
from torch import nn

from waferlens.core.concurrency import get_core_count
from waferlens.core.errors import UsageError
from waferlens.core.progress import show_progress
from waferlens.formats.storage import write_atomically
from waferlens.inference.engine import CpuEngine, choose_fastest_precision
from waferlens.inference.model_directory import (
    CHECKPOINT_FILE,
    CONTEXT_GRAPH_FILE,
    CONTEXT_WEIGHTS_FILE,
    STAGING_DIRECTORY,
)
from waferlens.inference.network_configs import ContextConfig, HeatmapConfig
from waferlens.nn.backbones import Backbone, find_backbone
from waferlens.nn.warm_start import copy_class_rows
from waferlens.tasks.detect.dataset import choose_context_cells, needs_context
from waferlens.tasks.detect.loss.context import compute_loss
from waferlens.tasks.detect.networks.context import ContextBranch
from waferlens.tasks.detect.postprocess.context import resize_to_cells
from waferlens.tasks.detect.settings import HeatmapSettings
from waferlens.tasks.detect.trainer.context_views import ContextBatchSampler, ContextView, extract_views
from waferlens.training.data import Example, TrainingData
from waferlens.training.export import check_graph_matches_network, convert_to_onnx
from waferlens.training.feature_extraction import FeatureExtractor
from waferlens.training.hardware import Hardware
from waferlens.training.job import TrainingJob
from waferlens.training.optimizer import OptimizerConfig, TrainingStage
from waferlens.training.settings import DEFAULT_TRANSFORMER_BACKBONE, create_network_mismatch_error
from waferlens.training.state import TrainState
from waferlens.training.task import ExportSpec
from waferlens.training.thread_tuner import adapt_thread_count

# Fractions of the time budget.
_FEATURE_TIME_FRACTION = 0.17
_HEAD_TIME_FRACTION = 0.11

_MIN_BUDGET_SECONDS = 120  # below it, compiling the transformer takes too much of the time
_STEPS_PER_EPOCH = 25
_MAX_STEPS = 2500
_LEARNING_RATE = 0.004
_WEIGHT_DECAY = 0.05
_MAX_PROJECTION_VIEWS = 200


@dataclass(frozen=True)
class TrainedContext:
    config: ContextConfig
    engine: CpuEngine
    files: dict[str, bytes]


def find_context_backbone(
    examples: list[Example], job: TrainingJob[HeatmapSettings], notes: list[str]
) -> Backbone | None:
    """Return the backbone of a new context branch, or None. Unless the user asks for the branch, it is optional."""
    settings = job.settings
    if settings.context or (settings.context is None and settings.context_backbone and needs_context(examples)):
        return find_backbone(settings.context_backbone or DEFAULT_TRANSFORMER_BACKBONE)
    if settings.context is False or not needs_context(examples):
        return None
    missing_branch = "Large defects are found less well without the context branch, which"
    if (settings.budget_seconds or math.inf) < _MIN_BUDGET_SECONDS:
        notes.append(f"{missing_branch} needs a budget of at least {_MIN_BUDGET_SECONDS // 60} minutes.")
        return None
    if not settings.backbone:  # a user who supplies a backbone may not want a download
        try:
            return find_backbone(DEFAULT_TRANSFORMER_BACKBONE)
        except UsageError:
            pass
    notes.append(f"{missing_branch} needs {DEFAULT_TRANSFORMER_BACKBONE}. Give it as the setting context_backbone.")
    return None


def train_context_branch(
    training_data: TrainingData, classes: list[str], job: TrainingJob[HeatmapSettings], notes: list[str]
) -> TrainedContext | None:
    """Return None if the model gets no context branch. Reasons that the user should know are added to `notes`."""
    examples = training_data.training_examples
    channel_count = training_data.preprocessing.input_channel_count
    torch.manual_seed(job.settings.seed)
    if job.parent_model:
        parent_context = HeatmapConfig.model_validate(job.parent_model.card.network).context
        if job.settings.context_backbone or job.settings.context not in (None, parent_context is not None):
            raise create_network_mismatch_error("remove the settings context and context_backbone")
        if parent_context is None:
            return None
        architecture, weights_path = parent_context.backbone, None
    elif backbone := find_context_backbone(examples, job, notes):
        architecture, weights_path = backbone.architecture, backbone.weights_path
    else:
        return None
    branch = ContextBranch(architecture, channel_count, len(classes), weights_path).eval()
    if branch.encoder.fixed_side_length:
        raise UsageError(f"The context_backbone {architecture} accepts only one input size. Choose another.")
    cell_size, tile_cells = choose_context_cells(examples)
    config = ContextConfig(
        backbone=architecture,
        patch_size=branch.encoder.stride,
        cell_size=cell_size,
        tile_cells=tile_cells,
        precision=choose_fastest_precision([] if job.settings.precision == "f32" else ["bf16"]),
        weights=[0.5] * len(classes),
    )

    # The fine branch's checkpoint is written later, and its signature vouches for these weights too.
    staged_weights_path = job.output_directory / STAGING_DIRECTORY / CONTEXT_WEIGHTS_FILE
    if job.resume and (job.output_directory / CHECKPOINT_FILE).exists() and staged_weights_path.exists():
        _load_staged_weights(branch, staged_weights_path.read_bytes())
    else:
        _fit_branch(branch, config, training_data, classes, job)
    weights = save({name: tensor.contiguous() for name, tensor in branch.state_dict().items()})
    staged_weights_path.parent.mkdir(exist_ok=True)
    write_atomically(staged_weights_path, weights)

    tiles = [
        resize_to_cells(examples[0].frame, config).extract_window(
            0, 0, cells * config.patch_size, 3 * config.patch_size
        )
        for cells in (4, 7)
    ]
    export_spec = ExportSpec(branch, {"output": True}, tiles[:1], tiles[1])
    graph = convert_to_onnx(export_spec)
    core_count = get_core_count()
    engine = CpuEngine(graph, config.precision, core_count, stream_count=core_count)
    check_graph_matches_network(
        export_spec, engine if config.precision == "f32" else CpuEngine(graph, "f32", core_count)
    )
    return TrainedContext(config, engine, {CONTEXT_GRAPH_FILE: graph, CONTEXT_WEIGHTS_FILE: weights})


class _HeadTask:
    def __init__(self, head: nn.Module) -> None:
        self.network = head
        self.optimizer_config = OptimizerConfig([TrainingStage(patience=1)], weight_decay=_WEIGHT_DECAY)
        self.sampler_state: list[Any] = []

    def compute_loss(self, outputs: torch.Tensor, targets: list[torch.Tensor]) -> torch.Tensor:
        return compute_loss(outputs, *targets)


def _fit_branch(
    branch: ContextBranch,
    config: ContextConfig,
    training_data: TrainingData,
    classes: list[str],
    job: TrainingJob[HeatmapSettings],
) -> None:
    settings = job.settings
    rng = np.random.default_rng(settings.seed)
    if job.parent_model:
        weights = load(job.parent_model.read_file(CONTEXT_WEIGHTS_FILE))
        for name in ("head.output.weight", "head.output.bias"):
            rows = torch.cat([branch.state_dict()[name][:-4], weights[name][-4:]])
            copy_class_rows(rows, weights[name], classes, job.parent_model)
            weights[name] = rows
        branch.load_state_dict(weights)
    extractor = FeatureExtractor(branch.encoder, training_data.preprocessing.input_channel_count, settings)
    with show_progress("Encoding", 1, job.show_progress):
        deadline = job.get_phase_deadline(_FEATURE_TIME_FRACTION)
        views = extract_views(training_data.training_examples, extractor, config, settings.augment, rng, deadline)
    if not job.parent_model:
        cells = [torch.from_numpy(view.features).flatten(0, 1)[::3] for view in views[:_MAX_PROJECTION_VIEWS]]
        branch.fit_projection(torch.cat(cells).float())
    for index, view in enumerate(views):  # in place, which frees each unprojected map
        views[index] = _project_view(view, branch.projection)
    trained_head = _train_head(branch.head, ContextBatchSampler(views, settings.augment), rng, job)
    branch.cpu().eval().head.load_state_dict(trained_head.state_dict())


@torch.no_grad()
def _project_view(view: ContextView, projection: nn.Conv2d) -> ContextView:
    features = nn.functional.linear(
        torch.from_numpy(view.features).float(), projection.weight.flatten(1), projection.bias
    )
    return replace(view, features=features.half().numpy())


def _train_head(
    head: nn.Module, sampler: ContextBatchSampler, rng: np.random.Generator, job: TrainingJob[HeatmapSettings]
) -> nn.Module:
    hardware = Hardware.from_device_name(job.settings.device)
    task = _HeadTask(head)
    (stage,) = task.optimizer_config.stages
    train_state = TrainState(task, hardware, _LEARNING_RATE)
    step_count = min(_MAX_STEPS, _STEPS_PER_EPOCH * (job.settings.epochs or _MAX_STEPS))
    start_time = time.monotonic()
    seconds = job.get_phase_deadline(_HEAD_TIME_FRACTION) - start_time
    with (
        show_progress("Training the context branch", 1, job.show_progress) as update_progress,
        adapt_thread_count(hardware, job.settings) as record_step,
    ):
        for step in range(step_count):
            step_start_time = time.monotonic()
            progress = max(step / step_count, (step_start_time - start_time) / seconds)
            if progress >= 1:
                break
            learning_rate_factor = stage.compute_learning_rate_factor(step, progress, [])
            train_state.run_training_step(sampler.sample_batch(rng), step, learning_rate_factor)
            record_step(time.monotonic() - step_start_time)
            update_progress(progress)
    return train_state.ema_network.cpu()


def _load_staged_weights(branch: ContextBranch, content: bytes) -> None:
    try:
        branch.load_state_dict(load(content))
    except RuntimeError:
        raise UsageError(
            "Cannot resume: the interrupted run had other classes or another context_backbone. "
            "Repeat the original command, or start again with --overwrite."
        ) from None
