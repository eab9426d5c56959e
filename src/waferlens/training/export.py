"""Export a trained network to ONNX, and choose the lowest precision that preserves its validation results."""

import io
import time
import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import get_args

import numpy as np
import torch
from safetensors.torch import save
from torch import nn

from waferlens.core.concurrency import get_core_count
from waferlens.core.errors import WaferLensError
from waferlens.core.settings import Precision
from waferlens.inference.engine import CpuEngine, is_precision_native
from waferlens.inference.feature_gate import FeatureGate
from waferlens.inference.features import NOVELTY_OUTPUT, SCENE_OUTPUT
from waferlens.inference.model_directory import GRAPH_FILES, WEIGHTS_FILE
from waferlens.training.data import TrainingData
from waferlens.training.gate_fitting import GateSample, fit_feature_gate
from waferlens.training.job import AnyTrainingJob
from waferlens.training.novelty import add_novelty_outputs
from waferlens.training.quantize import quantize_graph
from waferlens.training.stem import fold_stem
from waferlens.training.task import (
    GATE_TIME_FRACTION,
    NOVELTY_TIME_FRACTION,
    ExportableTask,
    ExportSpec,
    ValidationResult,
)

_MAX_SCORE_DROP = 0.01
_MAX_FLIPPED_VERDICT_FRACTION = 0.02
_INT8_COST_FACTOR = 1.5  # calibration and validation of int8, relative to the validation of f32
_GRAPH_BYTES_PER_SECOND = 30e6  # throughput of quantizing a graph and writing the model


@dataclass(frozen=True)
class ExportResult:
    files: dict[str, bytes]
    precisions: list[Precision]  # the first one is deployed
    validation_result: ValidationResult  # at the deployed precision
    score_by_precision: dict[str, float]
    notes: list[str]
    feature_gate: FeatureGate | None


def export_network(
    trained_network: nn.Module, task: ExportableTask, training_data: TrainingData, job: AnyTrainingJob
) -> ExportResult:
    rng = np.random.default_rng(job.settings.seed)
    export_spec = task.create_export_spec(trained_network, rng)
    state_dict = (export_spec.warm_start_network or export_spec.network).state_dict()
    if export_spec.feature_layer:
        deadline = job.get_phase_deadline(NOVELTY_TIME_FRACTION)
        examples = training_data.training_examples
        export_spec = replace(
            export_spec,
            network=add_novelty_outputs(export_spec.network, export_spec.feature_layer, examples, rng, deadline),
            is_map_by_output=export_spec.is_map_by_output | {NOVELTY_OUTPUT: True, SCENE_OUTPUT: False},
        )
    graph = convert_to_onnx(export_spec)
    files = {
        WEIGHTS_FILE: save({name: tensor.contiguous() for name, tensor in state_dict.items()}),
        GRAPH_FILES["f32"]: graph,
    }
    start_time = time.monotonic()
    engine = CpuEngine(graph, "f32", get_core_count())
    check_graph_matches_network(export_spec, engine)
    f32_result = task.validate(engine)
    validation_seconds = time.monotonic() - start_time

    precisions: list[Precision] = ["f32"]
    deployed_result = f32_result
    scores = {"f32": f32_result.score}
    notes = []
    for precision in _list_reduced_precisions(job.settings.precision, export_spec.lowest_precision):
        cost_factor = _INT8_COST_FACTOR if precision == "int8" else 1
        estimated_seconds = validation_seconds * cost_factor + len(graph) / _GRAPH_BYTES_PER_SECOND
        if time.monotonic() + estimated_seconds > job.get_deadline(1 - GATE_TIME_FRACTION) - 1:
            notes.append(f"No time was left to validate {precision}, so inspection may be slower than it could be.")
            continue
        candidate_graph = quantize_graph(graph, export_spec.calibration_tiles) if precision == "int8" else graph
        candidate_engine = CpuEngine(candidate_graph, precision, get_core_count())
        result = task.validate(candidate_engine, f32_result.thresholds)
        scores[precision] = result.score
        if is_within_tolerance(result, f32_result, task.score_noise):
            precisions = [precision, "f32"]
            deployed_result = result
            engine = candidate_engine
            files[GRAPH_FILES[precision]] = candidate_graph
            break
        notes.append(f"{precision} changed the validation results, so a higher precision is used.")
    files |= deployed_result.files

    feature_gate = None
    if not training_data.preprocessing.die_map:  # which has no focus or magnification
        pairs = zip(deployed_result.views, deployed_result.findings, strict=True)
        samples = [GateSample(view.example, view.frame, findings.scene_features) for view, findings in pairs]
        compute_features = partial(task.compute_scene_features, engine)
        deadline = job.get_phase_deadline(GATE_TIME_FRACTION)
        feature_gate = fit_feature_gate(samples, training_data, compute_features, rng, deadline)
    return ExportResult(files, precisions, deployed_result, scores, deployed_result.notes + notes, feature_gate)


def is_within_tolerance(
    candidate_result: ValidationResult, reference_result: ValidationResult, score_noise: float
) -> bool:
    """Compare two precisions. A verdict may move to or from `review`, but rarely between `pass` and `defect`."""
    verdict_pairs = list(zip(candidate_result.comparable_verdicts, reference_result.comparable_verdicts, strict=True))
    flipped_count = sum(set(pair) == {"pass", "defect"} for pair in verdict_pairs)
    min_score = reference_result.score - max(_MAX_SCORE_DROP, score_noise / 2)
    return candidate_result.score >= min_score and flipped_count <= _MAX_FLIPPED_VERDICT_FRACTION * len(verdict_pairs)


def convert_to_onnx(export_spec: ExportSpec) -> bytes:
    dynamic_axes = None
    if export_spec.dynamic_shape_tile is not None:
        map_names = [name for name, is_map in export_spec.is_map_by_output.items() if is_map]
        dynamic_axes = {"image": {2: "height", 3: "width"}} | {name: {2: "rows", 3: "columns"} for name in map_names}
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            export_spec.network,
            (torch.from_numpy(export_spec.calibration_tiles[0][None]),),
            buffer,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=17,
            input_names=["image"],
            output_names=list(export_spec.is_map_by_output),
            dynamic_axes=dynamic_axes,
        )
    return fold_stem(buffer.getvalue())


def _list_reduced_precisions(requested_precision: Precision, lowest_precision: Precision) -> list[Precision]:
    """Return the precisions below f32 that both limits allow and that this CPU runs natively, lowest first."""
    precisions: tuple[Precision, ...] = get_args(Precision)
    first_index = max(precisions.index(requested_precision), precisions.index(lowest_precision))
    return [precision for precision in precisions[first_index:-1] if is_precision_native(precision)]


def check_graph_matches_network(export_spec: ExportSpec, engine: CpuEngine) -> None:
    tile = export_spec.dynamic_shape_tile
    if tile is None:
        tile = export_spec.calibration_tiles[-1]
    with torch.inference_mode():
        outputs = export_spec.network(torch.from_numpy(tile[None]))
    expected_outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    for expected, actual in zip(expected_outputs, engine(tile), strict=True):
        difference = np.abs(actual - expected[0].numpy()).max()
        tolerance = 1e-2 * max(1, float(expected.abs().max()))
        if not difference <= tolerance:  # negated, so that NaN fails too
            raise WaferLensError(
                f"The output of the exported graph differs from that of the trained network by {difference:.3g} "
                f"(tolerance {tolerance:.3g}). No model was written."
            )
