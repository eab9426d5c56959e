"""The `tune` command: search hyperparameters within a time budget, and train a model with the best ones."""

import json
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from waferlens.core.errors import UsageError, require_torch
from waferlens.core.progress import print_note
from waferlens.experiments.plan import unflatten_settings
from waferlens.experiments.search_space import create_search_space
from waferlens.experiments.trial import PRUNING_STEP_COUNT, TrialRequest, TrialRunner
from waferlens.formats.config import load_settings
from waferlens.formats.storage import create_output_directory, lock_directory, write_atomically
from waferlens.inference.model_directory import CARD_FILE, MODEL_FILES
from waferlens.predictors.loading import load_model
from waferlens.predictors.model import Model
from waferlens.runs.ray_executor import RayCluster
from waferlens.tasks.registry import get_task_spec

_LOCK_FILE = ".tuning.lock"  # separate from the directory's default lock, which the final training acquires
_STAGING_DIRECTORY = ".tuning"
_TRIALS_FILE = "trials.json"
_DEFAULT_MINUTES = 30.0
_FINAL_TRAINING_SHARE = 0.25  # of the time budget
_TRIALS_PER_BATCH = 4


def tune(
    task: str,
    data: str | Path,
    out: str | Path,
    *,
    trials: int = 12,
    config: str | Path | None = None,
    references: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    cluster: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Model:
    """Search hyperparameters on validation data, then train a model with the best ones into `out`.

    `minutes` limits the total time. With `epochs`, each trial and the final model train for that many epochs instead.
    """
    start_time = time.monotonic()
    data_path = Path(data)
    output_directory = Path(out)
    fixed_settings = load_settings(config, settings)
    requested_ranges = fixed_settings.pop("search", None)
    space, defaults = create_search_space(task, fixed_settings, requested_ranges)
    total_seconds = None if fixed_settings.get("epochs") else 60 * fixed_settings.pop("minutes", _DEFAULT_MINUTES)
    if not data_path.exists():
        raise UsageError(f"{data} does not exist.")
    if trials < 2:
        raise UsageError(f"trials must be at least 2, but is {trials}.")
    if resume and overwrite:
        raise UsageError("Give either --resume or --overwrite, not both.")
    require_torch("Tuning")
    staging_directory = output_directory / _STAGING_DIRECTORY
    if resume and (output_directory / CARD_FILE).exists() and not staging_directory.exists():
        print_note(f"{output_directory} is already finished.")
        return load_model(output_directory, references=references)
    if staging_directory.exists() and not (resume or overwrite):
        raise UsageError(
            f"{output_directory} contains an unfinished search. Continue it with --resume, or give --overwrite."
        )
    create_output_directory(output_directory, (*MODEL_FILES, _TRIALS_FILE), overwrite or resume)
    ray_cluster = RayCluster(cluster) if cluster else None
    runner = TrialRunner(task, data_path, references, fixed_settings, progress and not ray_cluster)

    get_task_spec(task).load_trainer()  # so that importing PyTorch does not use the first trial's time budget
    with lock_directory(output_directory, _LOCK_FILE):
        if overwrite:
            shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir(exist_ok=True)
        arguments = {
            "task": task,
            "data": str(data_path.resolve()),
            "settings": fixed_settings,
            "search": requested_ranges,
            "trials": trials,
            "seconds": total_seconds,
        }
        study = _open_study(staging_directory, arguments, defaults, fixed_settings.get("seed", 0))
        start_time -= study.user_attrs["spent"]
        if total_seconds is None:
            trial_seconds = None
            start_deadline = None
            # A fixed batch size makes a cluster sample the same trials as a single computer.
            batch_size = _TRIALS_PER_BATCH
        else:
            trial_seconds = total_seconds * (1 - _FINAL_TRAINING_SHARE) / trials
            start_deadline = start_time + trial_seconds * (trials - 0.9)
            batch_size = ray_cluster.node_count if ray_cluster else 1
        while remaining_count := _count_remaining_trials(study, trials, start_deadline):
            batch = [study.ask(space) for _ in range(min(batch_size, remaining_count))]
            pruning_thresholds = _compute_pruning_thresholds(study)
            requests = [
                TrialRequest(staging_directory / f"trial_{index}", trial.params, trial_seconds, pruning_thresholds)
                for index, trial in enumerate(batch)
            ]
            for trial, result in zip(batch, _map_requests(runner.run_trial, requests, ray_cluster), strict=True):
                for step, score in result.intermediate_scores.items():
                    trial.report(score, step)
                study.tell(trial, result.score, TrialState[result.state])
                if not study.get_trials(states=[TrialState.COMPLETE]):
                    shutil.rmtree(staging_directory, ignore_errors=True)  # there is nothing to resume
                    raise UsageError(f"The first trial failed: {result.problem}")
                study.set_user_attr("spent", time.monotonic() - start_time)
                if progress:
                    print_note(f"Trial {trial.number + 1}: {result.state.lower()}; best {study.best_value:.3f}")
        final_seconds = None
        if total_seconds is not None and trial_seconds is not None:
            elapsed_seconds = time.monotonic() - start_time
            final_seconds = max(0.98 * total_seconds - elapsed_seconds, trial_seconds)
        final_request = TrialRequest(output_directory, study.best_params, final_seconds, {})
        list(_map_requests(runner.train_final_model, [final_request], ray_cluster))
        _write_trials(output_directory / _TRIALS_FILE, study)
        shutil.rmtree(staging_directory)
    return load_model(output_directory, references=references)


def _map_requests[Output](
    run_request: Callable[[TrialRequest], Output], requests: list[TrialRequest], ray_cluster: RayCluster | None
) -> Iterable[Output]:
    """Lazily run `requests` on `ray_cluster`, one per node, or in this process if it is None."""
    if ray_cluster:
        return ray_cluster.map(run_request, requests, use_whole_node=True)
    return map(run_request, requests)


def _open_study(
    staging_directory: Path, arguments: dict[str, Any], defaults: dict[str, Any], seed: int
) -> optuna.Study:
    """Create the Optuna study, or resume it if it was started with the same `arguments`."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        study_name="tune",
        storage=JournalStorage(JournalFileBackend(str(staging_directory / "journal"))),
        direction="maximize",
        load_if_exists=True,
    )
    has_complete_trial = bool(study.get_trials(states=[TrialState.COMPLETE]))
    if has_complete_trial and study.user_attrs.get("call", arguments) != arguments:
        raise UsageError(
            "Cannot resume, because the search was started with other data or settings. "
            "Repeat the original arguments, or start again with --overwrite."
        )
    for interrupted_trial in study.get_trials(states=[TrialState.RUNNING]):
        study.tell(interrupted_trial.number, state=TrialState.FAIL)
    if not has_complete_trial:
        study.set_user_attr("call", arguments)
        study.set_user_attr("spent", 0)
        study.enqueue_trial(defaults)  # so that the best trial is at least as good as the defaults
    # The seed depends on the trial count, so that a resumed search does not sample its first trials again.
    study.sampler = optuna.samplers.TPESampler(n_startup_trials=5, seed=(seed + len(study.trials)) % 2**32)
    return study


def _count_remaining_trials(study: optuna.Study, trial_count: int, start_deadline: float | None) -> int:
    """With `start_deadline`, any number of trials may start until then, so pruning makes time for more trials."""
    finished_count = len(study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED]))
    if start_deadline is not None:
        return sys.maxsize if not finished_count or time.monotonic() < start_deadline else 0
    has_too_many_failures = finished_count > 0 and len(study.trials) >= 3 * trial_count
    return 0 if has_too_many_failures else max(trial_count - finished_count, 0)


def _compute_pruning_thresholds(study: optuna.Study) -> dict[int, float]:
    """Return the median score of the complete trials at each pruning step in the second half of training."""
    curves = [trial.intermediate_values for trial in study.get_trials(states=[TrialState.COMPLETE])]
    thresholds = {}
    for step in range(PRUNING_STEP_COUNT // 2, PRUNING_STEP_COUNT):
        scores = [curve[step] for curve in curves if step in curve]
        if len(scores) >= 2:
            thresholds[step] = statistics.median(scores)
    return thresholds


def _write_trials(path: Path, study: optuna.Study) -> None:
    trial_records = [
        {"settings": unflatten_settings(trial.params), "state": trial.state.name.lower(), "score": trial.value}
        for trial in study.trials
    ]
    document = {"best": unflatten_settings(study.best_params), "trials": trial_records}
    write_atomically(path, json.dumps(document, indent=1).encode())
