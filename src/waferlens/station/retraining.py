"""The retraining process: write a dataset snapshot, train on it, and compare both models on its test split."""

import json
import os
import pickle
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from waferlens.commands.evaluate import evaluate
from waferlens.commands.train import train
from waferlens.core.errors import UsageError, WaferLensError
from waferlens.core.settings import KlarfSettings, ReadSettings
from waferlens.datasets.class_names import DEFAULT_CLEAN_NAME, is_clean_name
from waferlens.datasets.references import ReferenceFiles
from waferlens.datasets.samples import Dataset, get_class_key
from waferlens.evaluation.verdicts import evaluate_verdicts
from waferlens.formats.storage import lock_directory, write_atomically
from waferlens.inference.model_directory import IMAGE_DIGESTS_FILE, update_training_settings
from waferlens.predictors.ensemble import ENSEMBLE_ARCH
from waferlens.predictors.loading import load, load_model
from waferlens.predictors.model import Model
from waferlens.predictors.recipe import Recipe
from waferlens.station.model_registry import copy_model
from waferlens.station.training_jobs import OUTCOME_FILE, RetrainingRequest
from waferlens.station.training_set import LabelledImage, get_retraining_spec, write_training_set
from waferlens.tasks.base import TaskSpec

_VERDICT_METRICS = ("images", "escapes", "overkill", "wrong_class", "to_review")
_HEADLINE_METRIC_TITLES = {"accuracy": "Accuracy", "mAP50": "mAP50", "IoU": "IoU"}  # by key of `evaluate`'s result


def run_retraining(request: RetrainingRequest) -> dict[str, Any]:
    """Return the content of the job's outcome file. For a recipe, only its primary model is retrained."""
    old_predictor = load(request.model_path, **request.load_options) if request.model_path else None
    old_model = old_predictor.primary_model if old_predictor else None
    spec = get_retraining_spec(old_model)

    data_directory = request.job_directory / "data"
    notes = _write_snapshot(data_directory, request, spec, old_predictor)
    dataset = spec.read_dataset(data_directory, True, None, KlarfSettings())
    _check_dataset(dataset, old_model)

    new_model = _train_model(request, spec, old_model, data_directory, dataset)
    new_predictor: Model | Recipe = new_model
    if isinstance(old_predictor, Recipe):
        new_predictor = load(_write_updated_recipe(request.job_directory / "recipe", old_predictor, new_model))

    old_metrics = None
    if old_predictor:
        old_metrics = _compute_test_metrics(old_predictor, data_directory, dataset, request.clean_classes)
    new_metrics = _compute_test_metrics(new_predictor, data_directory, dataset, request.clean_classes)
    return {
        "state": "done",
        "model": str(new_predictor.path.relative_to(request.job_directory)),
        "identity": new_predictor.identity,
        "compared_with": old_predictor.identity if old_predictor else None,
        "new_classes": [name for name in new_model.classes if not _has_class(old_model, name)],
        "old": old_metrics,
        "new": new_metrics,
        "notes": notes + new_model.card.notes,
    }


def main() -> None:
    """Run the pickled `RetrainingRequest` that `RetrainingJobs.start_job` writes to standard input."""
    request: RetrainingRequest = pickle.load(sys.stdin.buffer)
    if hasattr(os, "nice"):
        os.nice(5)  # review and inspection get CPU priority
    with lock_directory(request.job_directory):
        try:
            outcome = run_retraining(request)
        except (WaferLensError, OSError) as error:
            outcome = {"state": "failed", "problem": str(error)}
        write_atomically(request.job_directory / OUTCOME_FILE, json.dumps(outcome, indent=1).encode())


def _write_snapshot(
    output_directory: Path, request: RetrainingRequest, spec: TaskSpec, old_predictor: Model | Recipe | None
) -> list[str]:
    """Write the reviewed images and the base dataset as one training set, and return notes on skipped images."""
    old_model = old_predictor.primary_model if old_predictor else None
    images = list(request.images)
    if request.data_path:
        images += _read_base_images(request, request.data_path, spec, old_predictor)
    if not (old_model and old_model.needs_references):
        images = [replace(image, page=replace(image.page, reference=None)) for image in images]

    trained_digests = []
    skip_trained_images = False
    if old_model:
        trained_digests = json.loads(old_model.model_directory.read_file(IMAGE_DIGESTS_FILE))["training"]
        skip_trained_images = spec.retains_learned_images(old_model.card)
    notes = write_training_set(output_directory, spec, images, DEFAULT_CLEAN_NAME, trained_digests, skip_trained_images)
    if spec.learns_from_good_images and not any(image.is_clean and not image.is_held_out for image in images):
        raise UsageError(
            'An anomaly model is trained on good images, and there are none. Label at least two images as "No defect".'
        )
    return notes


def _read_base_images(
    request: RetrainingRequest, data_path: Path, spec: TaskSpec, old_predictor: Model | Recipe | None
) -> list[LabelledImage]:
    """Read the dataset of --data, except for the images that have been reviewed."""
    old_model = old_predictor.primary_model if old_predictor else None
    old_card = old_model.card if old_model else None
    klarf_settings = old_predictor.settings if old_predictor else KlarfSettings()
    dataset = spec.read_dataset(data_path, False, old_card, klarf_settings)
    dataset.require_valid_labels()
    setting_values = {name: old_card.training.settings[name] for name in ReadSettings.model_fields} if old_card else {}
    read_settings = ReadSettings.parse(setting_values)

    images = []
    for sample in dataset.samples:
        page = sample.page
        if old_predictor and isinstance(old_predictor.references, ReferenceFiles):
            page = replace(page, reference=old_predictor.references.find_page(page))
        labels = [dataset.classes[index] for index in sample.boxes.classes]
        boxes = [{"label": label, "box": box} for label, box in zip(labels, sample.boxes.corners.tolist(), strict=True)]
        if labels:
            image_label = labels[0]
            is_clean = dataset.has_image_level_labels and _is_clean_class(image_label, request.clean_classes, old_model)
        else:
            image_label = request.clean_classes[0]
            is_clean = True
        images.append(
            LabelledImage(page, read_settings, image_label, is_clean, boxes, sample.load_mask, dataset.classes)
        )
    reviewed_pages = {_get_page_key(image) for image in request.images}
    return [image for image in images if _get_page_key(image) not in reviewed_pages]


def _get_page_key(image: LabelledImage) -> tuple[str, int]:
    return os.path.abspath(image.page.path), image.page.index


def _has_class(model: Model | None, name: str) -> bool:
    return model is not None and get_class_key(name) in map(get_class_key, model.classes)


def _is_clean_class(name: str, clean_classes: list[str], model: Model | None) -> bool:
    """Whether `name` is in `clean_classes`, or is a conventional clean name that is not a defect class of `model`."""
    if get_class_key(name) in map(get_class_key, clean_classes):
        return True
    return is_clean_name(name) and not _has_class(model, name)


def _check_dataset(dataset: Dataset, old_model: Model | None) -> None:
    """Require a test split, and a training image for each class of `old_model`."""
    if not any(sample.split == "test" for sample in dataset.samples):
        raise UsageError(
            "There are no held-out images to compare the models on. Review at least four images of one class "
            "that the current model was not trained on."
        )
    if old_model is None or old_model.spec.learns_from_good_images:
        return
    training_class_keys = {
        get_class_key(dataset.classes[class_index])
        for sample in dataset.samples
        if sample.split != "test"
        for class_index in sample.boxes.classes
    }
    missing_classes = [name for name in old_model.classes if get_class_key(name) not in training_class_keys]
    if missing_classes:
        raise UsageError(
            f"The new model would forget {', '.join(missing_classes)}, for which there are no training images. "
            "Confirm a few images of each class, or restart the server with the model's training images as --data."
        )


def _train_model(
    request: RetrainingRequest, spec: TaskSpec, old_model: Model | None, data_directory: Path, dataset: Dataset
) -> Model:
    old_settings = old_model.card.training.settings if old_model else {}
    settings = {name: old_settings[name] for name in spec.inherited_settings if old_settings.get(name) is not None}
    if spec.classifies_images:
        settings["clean"] = [
            name for name in dataset.classes if _is_clean_class(name, request.clean_classes, old_model)
        ]
    settings |= request.settings

    # The snapshot has no data bars and a single name for good images, unlike the images that the new model will
    # inspect. These settings are therefore written to the model card after training.
    deployment_settings = {"data_bar_height": settings.pop("data_bar_height", old_settings.get("data_bar_height"))}
    if spec.learns_from_good_images:
        deployment_settings["clean"] = old_settings.get("clean")

    references = data_directory / "references" if old_model and old_model.needs_references else None
    warm_start_model = old_model if old_model and old_model.card.arch != ENSEMBLE_ARCH else None
    model = train(
        spec.name,
        data_directory,
        request.job_directory / "model",
        from_model=warm_start_model,
        references=references,
        data_bar_height=0,
        **settings,
    )
    update_training_settings(model.model_directory, deployment_settings)
    return load_model(model.path, references=references)


def _write_updated_recipe(output_directory: Path, recipe: Recipe, new_model: Model) -> Path:
    """Copy `recipe`, move `new_model` into the copy as its primary model, and return the recipe file's path."""
    recipe_path = copy_model(output_directory, recipe)
    step_name = next(name for name, model in recipe.steps.items() if model is recipe.primary_model)
    step_directory = recipe_path.parent / step_name
    shutil.rmtree(step_directory)
    new_model.path.rename(step_directory)
    return recipe_path


def _compute_test_metrics(
    predictor: Model | Recipe, data_directory: Path, dataset: Dataset, clean_classes: list[str]
) -> dict[str, Any]:
    references = data_directory / "references" if predictor.needs_references else None
    # The snapshot's images have no data bar, and store their own pixel size.
    predictor = predictor.with_settings({"pixel_size": None, "data_bar_height": 0}, references)
    verdict_metrics = evaluate_verdicts(predictor, data_directory, False, dataset, clean_classes)
    metrics = {name: verdict_metrics[name] for name in _VERDICT_METRICS}
    if not isinstance(predictor, Model) or predictor.spec.learns_from_good_images:
        return metrics
    try:
        evaluation = evaluate(predictor, data_directory, progress=False)
    except UsageError:  # the test split contains none of the model's classes
        return metrics
    key = next(key for key in _HEADLINE_METRIC_TITLES if key in evaluation)
    value = evaluation[key]["per_image"] if key == "IoU" else evaluation[key]
    metrics["headline"] = {"name": _HEADLINE_METRIC_TITLES[key], "value": value}
    return metrics


if __name__ == "__main__":
    main()
