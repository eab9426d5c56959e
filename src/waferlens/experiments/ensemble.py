"""The `ensemble` command: combine detectors into one model, and calibrate its thresholds."""

import json
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from waferlens.core.errors import UsageError
from waferlens.core.progress import print_note
from waferlens.core.settings import ReadSettings, to_list
from waferlens.datasets.samples import get_class_key
from waferlens.experiments.ensemble_calibration import EnsembleSettings, calibrate_ensemble
from waferlens.experiments.study import STUDY_FILE, select_best_model_per_class
from waferlens.formats.config import load_settings
from waferlens.formats.storage import create_output_directory, lock_directory
from waferlens.inference.card import MODEL_FORMAT_VERSION, ModelCard, choose_data_bar_height
from waferlens.inference.model_directory import CARD_FILE, IMAGE_DIGESTS_FILE, MODEL_FILES, ModelDirectory, write_model
from waferlens.inference.network_configs import EnsembleConfig
from waferlens.inference.settings import InspectSettings
from waferlens.predictors.ensemble import ENSEMBLE_ARCH, Ensemble, get_member_directory
from waferlens.predictors.loading import load_model
from waferlens.predictors.model import Model
from waferlens.tasks.registry import get_task_spec


def ensemble(
    members: Model | str | Path | Sequence[Model | str | Path],
    data: str | Path,
    out: str | Path,
    *,
    config: str | Path | None = None,
    references: str | Path | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> Model:
    """Combine detectors into one model in `out`. A study directory in `members` adds its best model for each class."""
    member_paths = []
    for member in to_list(members):
        path = member.model_directory.path if isinstance(member, Model) else Path(member)
        if (path / STUDY_FILE).exists():
            member_paths += select_best_model_per_class(path)
        else:
            member_paths.append(path)
    ensemble_settings = EnsembleSettings.parse(load_settings(config, settings))
    return build_ensemble(member_paths, Path(data), Path(out), ensemble_settings, references, overwrite)


def build_ensemble(
    member_paths: Sequence[Path],
    data_path: Path,
    output_directory: Path,
    settings: EnsembleSettings,
    references: str | Path | None,
    overwrite: bool,
) -> Model:
    if not member_paths:
        raise UsageError("An ensemble needs at least one model.")
    weights = settings.weights or [1.0] * len(member_paths)
    if len(weights) != len(member_paths) or min(weights) < 0 or not any(weights):
        raise UsageError(
            f"weights is {weights}. Give a weight for each model ({len(member_paths)} in total); "
            "none may be negative, and at least one must be greater than 0."
        )
    members = [_open_member(path) for path, weight in zip(member_paths, weights, strict=True) if weight]
    ensemble_config = EnsembleConfig(
        names=[member.path.resolve().name for member in members],
        weights=[weight for weight in weights if weight],
        flips=list(dict.fromkeys(settings.flips)),
        method=settings.method,
        iou=settings.iou,
    )
    if settings.data_bar_height is None:
        data_bar_height = choose_data_bar_height(member.card for member in members)
        settings = settings.model_copy(update={"data_bar_height": data_bar_height})
    inspect_settings = InspectSettings.parse(settings.model_dump(include=set(ReadSettings.model_fields)))
    model_directory = ModelDirectory(output_directory, _create_uncalibrated_card(members, ensemble_config))
    predictor = Ensemble(model_directory, inspect_settings, references, members)
    training_digests: set[str] = set()
    for member in members:
        training_digests.update(json.loads(member.read_file(IMAGE_DIGESTS_FILE))["training"])
    files = _read_member_files(members)
    create_output_directory(output_directory, MODEL_FILES, overwrite)
    with lock_directory(output_directory):
        card, validation_verdicts = calibrate_ensemble(predictor, data_path, training_digests, settings)
        digests = {
            "training": sorted(training_digests),
            "validation": sorted(validation_verdicts),
            "validation_verdicts": validation_verdicts,
        }
        files[IMAGE_DIGESTS_FILE] = json.dumps(digests).encode()
        write_model(output_directory, card, files)
    for note in card.user_notes:
        print_note(note)
    return load_model(output_directory, references=references)


def _open_member(path: Path) -> ModelDirectory:
    member = ModelDirectory.open(path)
    if member.card.arch == ENSEMBLE_ARCH:
        raise UsageError(f"{path} is already an ensemble, and ensembles cannot be nested; give its members instead.")
    if get_task_spec(member.card.task).ensembling is None:
        raise UsageError(f"Only detectors can be combined, but {path} is a model for the task {member.card.task}.")
    return member


def _read_member_files(members: list[ModelDirectory]) -> dict[str, bytes]:
    """Return the contents of the members' files, keyed by their paths in the ensemble's directory."""
    files = {}
    for index, member in enumerate(members):
        directory = get_member_directory(index)
        for name in member.card.checksums:
            files[f"{directory}/{name}"] = member.read_file(name)
        files[f"{directory}/{CARD_FILE}"] = (member.path / CARD_FILE).read_bytes()
    return files


def _create_uncalibrated_card(members: list[ModelDirectory], ensemble_config: EnsembleConfig) -> ModelCard:
    cards = [member.card for member in members]
    # A class that only some members predict would be outvoted by the others.
    class_sets = {frozenset(map(get_class_key, card.classes)) for card in cards}
    if len(class_sets) > 1:
        class_lists = "; ".join(
            f"{name}: {', '.join(card.classes)}" for name, card in zip(ensemble_config.names, cards, strict=True)
        )
        raise UsageError(f"The members must have the same classes, but they have {class_lists}.")
    base_card = cards[0]
    preprocessing_update = {
        "channels": max(card.preprocessing.channels for card in cards),
        "references": max(card.preprocessing.references for card in cards),
    }
    shared_precisions = [
        precision for precision in base_card.precisions if all(precision in card.precisions for card in cards)
    ]
    is_simulated = all(card.trained_on.simulated for card in cards)
    return base_card.model_copy(
        update={
            "format_version": MODEL_FORMAT_VERSION,
            "waferlens_version": version("waferlens"),
            "arch": ENSEMBLE_ARCH,
            "network": ensemble_config,
            "preprocessing": base_card.preprocessing.model_copy(update=preprocessing_update),
            "gate": {},
            "checksums": {},
            "precisions": shared_precisions,
            "trained_on": base_card.trained_on.model_copy(update={"simulated": is_simulated}),
        }
    )
