"""Calibrate an ensemble's thresholds and pass rule on the images that none of its members was trained on."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from waferlens.core.boxes import Boxes
from waferlens.core.errors import UsageError
from waferlens.core.image import Image
from waferlens.core.reasons import Reason
from waferlens.core.result import Verdict
from waferlens.core.settings import ReadSettings
from waferlens.datasets.box_layouts import read_box_dataset
from waferlens.datasets.duplicates import compute_pixel_digest, list_possible_digests
from waferlens.datasets.repeated_shots import DefectShot, extract_defect_shot, group_repeated_shots
from waferlens.datasets.samples import Dataset, get_class_key
from waferlens.formats.pages import Page
from waferlens.inference.card import ModelCard
from waferlens.inference.inputs import Source
from waferlens.inference.network_configs import EnsembleMethod, Flip
from waferlens.inference.pass_rule import HeldOutDefects, PassRule, calibrate_pass_rule, describe_pass_rule
from waferlens.inference.pipeline import format_failure, get_source_location
from waferlens.inference.verdict import decide_verdict
from waferlens.metrics.verdicts import compute_defect_escapes, compute_verdict_metrics
from waferlens.predictors.ensemble import Ensemble, EnsembleCandidates


class EnsembleSettings(ReadSettings):
    method: EnsembleMethod = "fusion"
    iou: float = Field(default=0.55, gt=0, lt=1)
    weights: list[float] | None = None
    flips: list[Flip] = Field(default=[])
    escape_rate: float = Field(default=0.05, gt=0, le=0.5)
    capture_rate: float = Field(default=0.98, gt=0, le=1)
    max_clean_review: float = Field(default=0.1, ge=0, le=1)


@dataclass(frozen=True)
class _HeldOutImage:
    name: str
    digest: str
    candidates: EnsembleCandidates
    labels: Boxes  # with the ensemble's class indices, and -1 for a class that it lacks
    shot: DefectShot | None  # None for a clean image
    alignment_failure: Reason | None


def calibrate_ensemble(
    predictor: Ensemble, data_path: Path, training_digests: set[str], settings: EnsembleSettings
) -> tuple[ModelCard, dict[str, Verdict]]:
    """Return the card with thresholds and metrics, and the verdict of each validation image by its digest."""
    dataset = read_box_dataset(data_path, with_test=False)
    dataset.require_valid_labels()
    images, failed_inputs = _predict_held_out_images(predictor, dataset, training_digests)
    ground_truth = [image.labels[image.labels.classes >= 0] for image in images]
    if not any(map(len, ground_truth)):
        raise UsageError(
            f"The thresholds cannot be calibrated: {data_path} has no image that contains a defect of these classes "
            "and is new to all members. Add a `val` split to the data, or train all members with the same seed."
        )
    candidate_boxes = [image.candidates.boxes for image in images]
    thresholds, metrics, notes = predictor.ensembling.calibrate(
        candidate_boxes, ground_truth, predictor.classes, settings.capture_rate, settings.max_clean_review
    )
    groups = _list_defect_groups(images)
    pass_rule = _calibrate_pass_rule(predictor, images, groups, settings.escape_rate)
    verdicts = [
        decide_verdict(
            predictor.create_findings(image.candidates, thresholds, pass_rule), image.alignment_failure
        ).verdict
        for image in images
    ]
    metrics |= compute_verdict_metrics(zip((group is not None for group in groups), verdicts, strict=True))
    metrics["escapes"] = compute_defect_escapes(groups, verdicts)

    card = predictor.card
    trained_on_update = {"validation_images": len(images), "failed_inputs": dataset.unreadable_images + failed_inputs}
    calibrated_card = card.model_copy(
        update={
            "thresholds": thresholds,
            "pass_rule": pass_rule,
            "metrics": metrics,
            "notes": dataset.list_notes() + notes + describe_pass_rule(pass_rule),
            "trained_on": card.trained_on.model_copy(update=trained_on_update),
            "training": card.training.model_copy(update={"settings": settings.model_dump(), "history": []}),
        }
    )
    return calibrated_card, {image.digest: verdict for image, verdict in zip(images, verdicts, strict=True)}


def _predict_held_out_images(
    predictor: Ensemble, dataset: Dataset, training_digests: set[str]
) -> tuple[list[_HeldOutImage], list[str]]:
    """Return the images that are new to all members, and a message for each unreadable image."""
    samples = [sample for sample in dataset.samples if sample.split == "val"] or dataset.samples
    samples_by_location = {get_source_location(sample.page): sample for sample in samples}
    model_indices_by_key = {get_class_key(name): index for index, name in enumerate(predictor.classes)}
    model_indices = [model_indices_by_key.get(get_class_key(name), -1) for name in dataset.classes]

    def predict_image(page: Source, image: Image) -> _HeldOutImage | str | None:
        assert isinstance(page, Page)
        if list_possible_digests(image, page) & training_digests:
            return None
        boxes = samples_by_location[get_source_location(page)].boxes
        return _HeldOutImage(
            name=page.display_name,
            digest=compute_pixel_digest(image),
            candidates=predictor.find_candidates(image, predictor.settings, use_all_threads=False),
            labels=Boxes.from_labels(boxes.corners, [model_indices[index] for index in boxes.classes]),
            shot=extract_defect_shot(image.pixels, boxes) if len(boxes) else None,
            alignment_failure=image.alignment_failure,
        )

    pipeline = predictor.create_pipeline({}).with_callbacks(predict_image, format_failure)
    outcomes = list(pipeline.stream(sample.page for sample in samples))
    images = [outcome for outcome in outcomes if isinstance(outcome, _HeldOutImage)]
    return images, [outcome for outcome in outcomes if isinstance(outcome, str)]


def _list_defect_groups(images: list[_HeldOutImage]) -> list[int | None]:
    shots = [image.shot for image in images if image.shot]
    shot_groups = iter(group_repeated_shots(shots, [image.name for image in images if image.shot]).tolist())
    return [next(shot_groups) if image.shot else None for image in images]


def _calibrate_pass_rule(
    predictor: Ensemble, images: list[_HeldOutImage], groups: list[int | None], escape_rate: float
) -> PassRule:
    background_suspicions = []
    for image in images:
        background_score = predictor.ensembling.compute_background_score(image.candidates.boxes, image.labels)
        background_suspicions.append(image.candidates.compute_suspicion(background_score, image.labels.corners))
    suspicions = [image.candidates.compute_suspicion() for image in images]
    is_clean = [group is None for group in groups]
    defect_count = len(set(groups) - {None})
    held_out = HeldOutDefects(defect_count, defect_count)
    return calibrate_pass_rule(groups, suspicions, background_suspicions, is_clean, held_out, escape_rate)
