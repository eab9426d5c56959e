"""`train classify`: builds the classifier for an architecture, trains it and saves the model."""

import time
from dataclasses import replace
from functools import partial

import torch

from waferlens.core.arrays import Bools
from waferlens.datasets.class_layouts import read_class_dataset
from waferlens.inference.card import InputSize
from waferlens.inference.network_configs import ClassifierConfig
from waferlens.nn.backbones import find_backbone
from waferlens.nn.encoders import Encoder, create_encoder
from waferlens.tasks.classify.dataset import (
    choose_preprocessing,
    choose_side_length,
    describe_downscaling,
    resolve_clean_mask,
    select_classes_and_samples,
    split_by_member,
)
from waferlens.tasks.classify.networks import (
    Classifier,
    ClassifierHead,
    DenseHead,
    PatchHeads,
    PlainCnnEncoder,
    load_parent_weights,
)
from waferlens.tasks.classify.settings import ARCHITECTURES, ClassifierArchitecture, ClassifySettings
from waferlens.tasks.classify.trainer.finetune import FineTuneTrainingTask
from waferlens.tasks.classify.trainer.frozen import ENCODING_TIME_FRACTION, FrozenEncoderTrainingTask
from waferlens.training.data import MAX_TRAINING_DATA_BYTES, read_training_data
from waferlens.training.feature_extraction import FeatureExtractor
from waferlens.training.job import TrainingJob
from waferlens.training.model_writer import save_trained_model, train_and_export
from waferlens.training.preprocessing import choose_input_channels
from waferlens.training.task import TrainingTask

type ClassifyTrainingJob = TrainingJob[ClassifySettings]

_MAX_MEMBERS = 10
_MAX_BUDGET_UTILIZATION = 0.8  # of time and of memory, when the input size is chosen


def train_model(job: ClassifyTrainingJob) -> None:
    dataset = read_class_dataset(
        job.data_path, with_test=False, deadline=job.get_deadline(0.8), klarf_settings=job.settings
    )
    classes, samples = select_classes_and_samples(dataset, job)
    clean_mask = resolve_clean_mask(classes, job)
    architecture = ARCHITECTURES[job.settings.arch]
    base_preprocessing = choose_input_channels(samples, job)
    channel_count = base_preprocessing.input_channel_count

    torch.manual_seed(job.settings.seed)
    backbone_name, encoder = _build_encoder(architecture, channel_count, job)
    member_count = _choose_member_count(architecture, job)
    classifier = Classifier(encoder, _build_head(architecture, encoder.feature_count, clean_mask, member_count))
    side_length = job.settings.size
    if job.parent_model:
        load_parent_weights(classifier, classes, job.parent_model)
        side_length = side_length or InputSize.model_validate(job.parent_model.card.preprocessing.fit).side

    task: TrainingTask
    if architecture.training_method == "frozen":
        job = replace(job, resume=False)  # checkpoints do not store the features, and the heads train quickly
        extractor = FeatureExtractor(encoder, channel_count, job.settings)
        if side_length is None:
            is_within_budget = partial(_is_within_budget, job, extractor, len(samples))
            side_length = choose_side_length(samples, architecture.default_side_length, is_within_budget)
        preprocessing = choose_preprocessing(
            samples, side_length, encoder, is_square=False, base_preprocessing=base_preprocessing
        )
        training_data = read_training_data(
            samples,
            preprocessing,
            job,
            ENCODING_TIME_FRACTION,
            create_task_data=lambda _sample, _image, frame: extractor(frame.to_network_input()),
        )
        member_splits = split_by_member(training_data, clean_mask, job, member_count)
        task = FrozenEncoderTrainingTask(classifier, extractor, member_splits, classes, clean_mask, job)
    else:
        side_length = side_length or architecture.default_side_length
        preprocessing = choose_preprocessing(
            samples, side_length, encoder, is_square=True, base_preprocessing=base_preprocessing
        )
        training_data = read_training_data(samples, preprocessing, job)
        member_splits = split_by_member(training_data, clean_mask, job, member_count)
        task = FineTuneTrainingTask(classifier, member_splits, classes, clean_mask, job.settings)

    network_config = ClassifierConfig(backbone=backbone_name, members=member_count)
    notes = describe_downscaling(preprocessing)
    trained_model = train_and_export(task, member_splits.training_data, job, network_config, notes)
    save_trained_model(trained_model, dataset, job, classes)


def _build_encoder(
    architecture: ClassifierArchitecture, channel_count: int, job: ClassifyTrainingJob
) -> tuple[str | None, Encoder]:
    """Return the backbone's name, if there is a backbone, and the encoder."""
    if architecture.default_backbone is None:
        return None, PlainCnnEncoder(channel_count)
    if job.parent_model:
        name = str(ClassifierConfig.model_validate(job.parent_model.card.network).backbone)
        weights_path = None  # `load_parent_weights` supplies the weights
    else:
        backbone = find_backbone(job.settings.backbone or architecture.default_backbone)
        name = backbone.architecture
        weights_path = backbone.weights_path
    is_frozen = architecture.training_method == "frozen"
    return name, create_encoder(name, channel_count, weights_path, use_intermediate_layers=is_frozen)


def _choose_member_count(architecture: ClassifierArchitecture, job: ClassifyTrainingJob) -> int:
    if job.parent_model:
        return ClassifierConfig.model_validate(job.parent_model.card.network).members
    if architecture.training_method == "frozen":  # one member for each cross-validation fold
        return min(round(1 / job.settings.validation_share), _MAX_MEMBERS)
    return 1


def _build_head(
    architecture: ClassifierArchitecture, feature_count: int, clean_mask: Bools, member_count: int
) -> ClassifierHead:
    if architecture.training_method == "frozen":
        return PatchHeads(feature_count, clean_mask.tolist(), member_count)
    if architecture.training_method == "scratch":
        return DenseHead(feature_count, clean_mask.tolist(), [(256, 0.5)], use_batch_norm=False)
    return DenseHead(feature_count, clean_mask.tolist(), [(512, 0.5), (256, 0.3)], use_batch_norm=True)


def _is_within_budget(
    job: ClassifyTrainingJob, extractor: FeatureExtractor, image_count: int, side_length: int
) -> bool:
    """Whether the features of all images can be extracted in time and held in memory."""
    required_seconds = image_count * extractor.estimate_seconds(side_length)
    available_seconds = job.get_deadline(ENCODING_TIME_FRACTION) - time.monotonic()
    if required_seconds > _MAX_BUDGET_UTILIZATION * available_seconds:
        return False
    return image_count * extractor.estimate_bytes(side_length) <= _MAX_BUDGET_UTILIZATION * MAX_TRAINING_DATA_BYTES
