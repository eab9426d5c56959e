"""`train`: checks the arguments and the output directory, and runs the task's trainer."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from waferlens.core.errors import UsageError, require_torch
from waferlens.core.progress import print_note
from waferlens.datasets.references import ReferenceFiles
from waferlens.formats.config import load_settings
from waferlens.formats.storage import create_output_directory, lock_directory
from waferlens.inference.model_directory import CARD_FILE, CHECKPOINT_FILE, MODEL_FILES, ModelDirectory
from waferlens.predictors.ensemble import ENSEMBLE_ARCH
from waferlens.predictors.loading import load_model
from waferlens.predictors.model import Model
from waferlens.tasks.registry import get_task_spec
from waferlens.training.job import TrainingJob
from waferlens.training.settings import create_network_mismatch_error


def train(
    task: str,
    data: str | Path,
    out: str | Path,
    *,
    config: str | Path | None = None,
    from_model: str | Path | Model | None = None,
    references: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    watch: Callable[[float, float], None] | None = None,
    **settings: Any,
) -> Model:
    """Train a model on the labelled images in `data`, store it in the directory `out` and return it.

    `settings` are listed in `docs/settings.md`, and include `minutes`, `epochs` and `seed`. `watch` is called after
    each validation, with the fraction of the budget that has been used and the validation score.
    """
    start_time = time.monotonic()
    data_path = Path(data)
    output_directory = Path(out)
    require_torch("Training")
    spec = get_task_spec(task)
    user_settings = load_settings(config, settings)
    parent_model = None
    inherited_settings: dict[str, Any] = {}
    if from_model is not None:
        parent_model = _open_parent_model(from_model, task, user_settings)
        inherited_settings = {
            "arch": parent_model.card.arch,
            "data_bar_height": parent_model.card.data_bar_height,
            **spec.get_warm_start_settings(parent_model.card),
        }
    train_settings = spec.settings_type.parse(load_settings(None, inherited_settings) | user_settings)
    reference_files = None if references is None else ReferenceFiles(references)
    if parent_model:
        _check_references_match(parent_model, has_references=reference_files is not None)

    if resume and overwrite:
        raise UsageError("Give --resume or --overwrite, not both.")
    if not data_path.exists():
        raise UsageError(f"{data} does not exist.")
    has_checkpoint = (output_directory / CHECKPOINT_FILE).exists()
    if has_checkpoint and not (resume or overwrite):
        raise UsageError(
            f"{output_directory} contains an unfinished training run. "
            "Continue it with --resume, or start again with --overwrite."
        )
    if resume and not has_checkpoint and (output_directory / CARD_FILE).exists():
        print_note(
            f"Training in {output_directory} is already finished. "
            "To train the model further, pass it to --from and choose a new --out."
        )
        return load_model(output_directory, references=references)

    job = TrainingJob(
        task_name=task,
        data_path=data_path,
        output_directory=output_directory,
        settings=train_settings,
        parent_model=parent_model,
        references=reference_files,
        resume=resume,
        start_time=start_time,
        show_progress=progress,
        on_validation=watch,
    )
    is_new_directory = not output_directory.exists()
    create_output_directory(output_directory, MODEL_FILES, overwrite or resume)
    try:
        with lock_directory(output_directory):
            train_model = spec.load_trainer()
            train_model(job)
    finally:
        if is_new_directory and not any(output_directory.iterdir()):
            output_directory.rmdir()
    model = load_model(output_directory, references=references)
    for note in model.card.user_notes:
        print_note(note)
    return model


def _open_parent_model(from_model: str | Path | Model, task: str, user_settings: dict[str, Any]) -> ModelDirectory:
    parent_model = from_model.model_directory if isinstance(from_model, Model) else ModelDirectory.open(from_model)
    card = parent_model.card
    if card.arch == ENSEMBLE_ARCH:
        members_directory = parent_model.path / "members"
        raise UsageError(f"An ensemble cannot be trained further. Start from one of the models in {members_directory}.")
    if card.task != task:
        raise UsageError(
            f"{parent_model.path} is a {card.task} model, but --from needs a model of the same task, {task}."
        )
    if user_settings.get("backbone") or user_settings.get("arch", card.arch) != card.arch:
        raise create_network_mismatch_error("leave out --arch and --backbone")
    return parent_model


def _check_references_match(parent_model: ModelDirectory, has_references: bool) -> None:
    needs_references = parent_model.card.preprocessing.references
    if needs_references and not has_references:
        raise UsageError(f"The starting model {parent_model.path} takes reference images; give --references.")
    if has_references and not needs_references:
        raise UsageError(f"The starting model {parent_model.path} takes no reference images; leave out --references.")
