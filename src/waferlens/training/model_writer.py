"""The steps from a training task to a model directory that all tasks share: train, export and write the card."""

import json
from dataclasses import dataclass
from importlib.metadata import version
from typing import cast

from waferlens.core.text import format_count
from waferlens.datasets.samples import Dataset, count_defects_by_class
from waferlens.inference.card import DataRecord, ModelCard, TrainingRecord
from waferlens.inference.card_metrics import ValidationMetrics
from waferlens.inference.model_directory import FEATURE_GATE_FILE, IMAGE_DIGESTS_FILE, write_model
from waferlens.inference.network_configs import NetworkConfig
from waferlens.inference.pass_rule import describe_pass_rule
from waferlens.inference.quality_gate import (
    EDGE_ORIENTATION_KEY,
    QualityGate,
    StatisticRanges,
    compute_statistic_ranges,
)
from waferlens.training.convergence import describe_convergence
from waferlens.training.data import TrainingData
from waferlens.training.export import ExportResult, export_network
from waferlens.training.hardware import Hardware
from waferlens.training.job import AnyTrainingJob
from waferlens.training.loop import run_training_loop
from waferlens.training.task import TrainingTask
from waferlens.training.validation import predict_views

_MAX_GATE_IMAGES = 2000


@dataclass(frozen=True)
class TrainedModel:
    training_data: TrainingData
    network_config: NetworkConfig
    training_record: TrainingRecord
    export_result: ExportResult
    notes: list[str]
    gate_ranges: StatisticRanges


def compute_training_gate_ranges(
    training_data: TrainingData, parent_ranges: StatisticRanges | None = None
) -> StatisticRanges:
    """Compute the quality gate's ranges from the images, widened to include `parent_ranges`."""
    examples = training_data.validation_examples + training_data.training_examples
    ranges = compute_statistic_ranges([example.frame for example in examples[:_MAX_GATE_IMAGES]])
    for name, (parent_low, parent_high) in (parent_ranges or {}).items():
        low, high = ranges.get(name, (parent_low, parent_high))
        ranges[name] = (min(parent_low, low), max(parent_high, high))
    return ranges


def train_and_export(
    task: TrainingTask,
    training_data: TrainingData,
    job: AnyTrainingJob,
    network_config: NetworkConfig,
    notes: list[str],
) -> TrainedModel:
    # Focus and noise statistics do not apply to a die map.
    gate_ranges = {} if training_data.preprocessing.die_map else dict(compute_training_gate_ranges(training_data))
    if job.settings.augment.transpose:  # the network is trained on each pattern in both orientations
        gate_ranges.pop(EDGE_ORIENTATION_KEY, None)
    resume_signature = {"data": training_data.digest, "network": network_config.model_dump(mode="json")}
    hardware = Hardware.from_device_name(job.settings.device)
    network, training_record = run_training_loop(task, job, hardware, resume_signature)
    export_result = export_network(network, task, training_data, job)
    network_config = export_result.validation_result.network_config or network_config
    notes = notes + describe_convergence(training_record, task.optimizer_config.min_steps)
    return TrainedModel(training_data, network_config, training_record, export_result, notes, gate_ranges)


def save_trained_model(trained_model: TrainedModel, dataset: Dataset, job: AnyTrainingJob, classes: list[str]) -> None:
    training_data = trained_model.training_data
    export_result = trained_model.export_result
    validation_result = export_result.validation_result
    parent_digests = job.read_parent_digests("training")
    training_digests = [example.fingerprint.digest for example in training_data.training_examples]
    validation_digests = [example.fingerprint.digest for example in training_data.validation_examples]

    notes = dataset.list_notes() + training_data.notes + trained_model.notes
    if leaked_count := sum(digest in parent_digests for digest in validation_digests):
        notes.append(
            f"The starting model learned from {format_count(leaked_count, 'validation image')}, "
            "so the validation metrics are too optimistic."
        )
    pass_rule = validation_result.pass_rule
    if pass_rule:
        notes += describe_pass_rule(pass_rule)
    gate = QualityGate(training_data.preprocessing, trained_model.gate_ranges, export_result.feature_gate)
    verdicts = predict_views(validation_result.views, validation_result.findings, pass_rule, gate)
    metrics = validation_result.metrics | {"score_by_precision": export_result.score_by_precision}
    if verdicts.predictions:
        metrics |= validation_result.compute_verdict_metrics(verdicts.predictions)
        metrics |= verdicts.compute_metrics(training_data.defect_groups)
    card = ModelCard(
        waferlens_version=version("waferlens"),
        task=job.task_name,
        arch=job.settings.arch,
        classes=classes,
        preprocessing=training_data.preprocessing,
        network=trained_model.network_config,
        thresholds=validation_result.thresholds,
        pass_rule=pass_rule,
        gate=dict(trained_model.gate_ranges),
        precisions=export_result.precisions,
        metrics=cast(ValidationMetrics, metrics),
        trained_on=DataRecord(
            name=dataset.root.name,
            layout=dataset.layout,
            simulated=dataset.simulated,
            training_images=len(training_data.training_examples),
            validation_images=len(training_data.validation_examples),
            defects=count_defects_by_class((example.sample for example in training_data.training_examples), classes),
            failed_inputs=dataset.unreadable_images + training_data.failed_inputs,
        ),
        training=trained_model.training_record,
        notes=notes + export_result.notes,
    )
    image_digests = {
        "training": sorted(parent_digests.union(training_digests)),
        "validation": sorted(set(validation_digests)),
        "validation_verdicts": verdicts.get_verdicts_by_digest(),
    }
    files = export_result.files | {IMAGE_DIGESTS_FILE: json.dumps(image_digests).encode()}
    if gate.feature_gate:
        files[FEATURE_GATE_FILE] = gate.feature_gate.to_bytes()
    write_model(job.output_directory, card, files)
