"""The `study` command: train variants of one configuration with several seeds, and compare their metrics."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from waferlens.commands.evaluate import evaluate
from waferlens.commands.train import train
from waferlens.core.errors import UsageError, require_torch
from waferlens.core.progress import print_note
from waferlens.datasets.samples import NoLabelsError
from waferlens.experiments.metrics import compute_validation_metrics
from waferlens.experiments.plan import StudyPlan
from waferlens.experiments.statistics import compare_variants
from waferlens.formats.files import read_text
from waferlens.formats.storage import create_output_directory, lock_directory, write_atomically
from waferlens.report.pages import write_html_page
from waferlens.runs.ray_executor import RayCluster
from waferlens.tasks.base import CLASS_METRIC_PREFIX
from waferlens.tasks.registry import get_task_spec

STUDY_FILE = "study.json"

_REPORT_FILE = "study.html"
_RUNS_DIRECTORY = "runs"
_METRICS_FILE = "figures.json"


def study(
    file: str | Path,
    out: str | Path,
    *,
    data: str | Path | None = None,
    resume: bool = False,
    cluster: str | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Train each variant of the study `file` with each seed, and write the comparison tables into `out`."""
    plan_path = Path(file)
    output_directory = Path(out)
    plan = StudyPlan.from_file(plan_path)
    require_torch("A study")
    settings_by_variant = plan.build_variant_settings()
    if data:
        data_path = Path(data)
    elif plan.data:
        data_path = plan_path.parent / plan.data
    else:
        raise UsageError(f"Give --data, or set `data` in {plan_path}.")
    if not data_path.exists():
        raise UsageError(f"{data_path} does not exist.")
    references = plan_path.parent / plan.references if plan.references else None
    if (output_directory / _RUNS_DIRECTORY).exists() and not resume:
        raise UsageError(
            f"{output_directory} already contains a study. Continue it with --resume, or choose another directory."
        )
    ray_cluster = RayCluster(cluster) if cluster else None
    create_output_directory(output_directory, (STUDY_FILE, _REPORT_FILE), resume)
    shared_arguments = {"task": plan.task, "data": data_path.resolve(), "references": references}
    # The seed is the outer loop, so that an interrupted study has a result for every variant.
    jobs = [
        _StudyJob(variant, {**shared_arguments, "seed": seed, **settings})
        for seed in dict.fromkeys(plan.seeds)
        for variant, settings in settings_by_variant.items()
    ]
    runs: list[dict[str, Any]] = []
    with lock_directory(output_directory):
        run_job = partial(_run_job, output_directory, progress and not ray_cluster)
        job_metrics = ray_cluster.map(run_job, jobs, use_whole_node=True) if ray_cluster else map(run_job, jobs)
        for job, metrics in zip(jobs, job_metrics, strict=True):
            seed = job.train_arguments["seed"]
            runs.append({"variant": job.variant, "seed": seed, "model": job.relative_directory, **metrics})
            if progress:
                print_note(f"Finished run {len(runs)} of {len(jobs)}: {job.variant}, seed {seed}")
            summary = _summarize_runs(plan.task, data_path, runs, len(jobs))
            write_atomically(output_directory / STUDY_FILE, json.dumps(summary, indent=1).encode())
            write_html_page(
                output_directory / _REPORT_FILE,
                "study.html",
                study=summary,
                prefix=CLASS_METRIC_PREFIX,
                class_metric=get_task_spec(plan.task).class_metric_name,
            )
    return summary


def select_best_model_per_class(study_directory: Path) -> list[Path]:
    """For each class, select the variant with the best mean validation AP50, and then the best run of that variant."""
    summary = json.loads(read_text(study_directory / STUDY_FILE))
    table = summary["tables"]["validation"]
    metric_names = dict.fromkeys(name for row in table.values() for name in row if name.startswith(CLASS_METRIC_PREFIX))
    model_paths = []
    for metric_name in metric_names:
        best_variant = max(table, key=lambda variant: table[variant].get(metric_name, {"mean": -1})["mean"])
        variant_runs = [run for run in summary["runs"] if run["variant"] == best_variant]
        best_run = max(variant_runs, key=lambda run: run["validation"].get(metric_name) or 0)
        model_paths.append(study_directory / best_run["model"])
    return list(dict.fromkeys(model_paths))


@dataclass(frozen=True)
class _StudyJob:
    variant: str
    train_arguments: dict[str, Any]

    @property
    def relative_directory(self) -> str:
        """The name includes a hash of all arguments, so that an edited study never reuses an outdated run."""
        serialized_arguments = json.dumps(self.train_arguments, sort_keys=True, default=str)
        digest = hashlib.sha256(serialized_arguments.encode()).hexdigest()[:8]
        slug = re.sub(r"[^A-Za-z0-9.]+", "_", self.variant)[:60]
        return f"{_RUNS_DIRECTORY}/{slug}-seed{self.train_arguments['seed']}-{digest}"


def _run_job(output_directory: Path, show_progress: bool, job: _StudyJob) -> dict[str, Any]:
    """Return the metrics of `job`. The model is trained and evaluated only if they are not stored yet."""
    model_directory = output_directory / job.relative_directory
    metrics_path = model_directory / _METRICS_FILE
    if not metrics_path.exists():
        data_path = job.train_arguments["data"]
        model = train(out=model_directory, resume=True, progress=show_progress, **job.train_arguments)
        metrics: dict[str, Any] = {"validation": compute_validation_metrics(model, data_path)}
        with suppress(NoLabelsError):
            evaluation = evaluate(model, data_path, progress=show_progress)
            if evaluation["split"] == "test":
                metrics["test"] = get_task_spec(job.train_arguments["task"]).get_headline_metrics(evaluation)
        metrics["simulated"] = model.card.trained_on.simulated
        write_atomically(metrics_path, json.dumps(metrics, indent=1).encode())
    return dict(json.loads(read_text(metrics_path)))


def _summarize_runs(task: str, data_path: Path, runs: list[dict[str, Any]], planned_run_count: int) -> dict[str, Any]:
    variants = dict.fromkeys(run["variant"] for run in runs)
    tables = {}
    for split in ("validation", "test"):
        if all(split in run for run in runs):
            metrics_by_variant = {
                variant: [run[split] for run in runs if run["variant"] == variant] for variant in variants
            }
            tables[split] = compare_variants(metrics_by_variant)
    return {
        "format_version": 1,
        "task": task,
        "data": str(data_path),
        "simulated": runs[0]["simulated"],
        "planned": planned_run_count,
        "tables": tables,
        "runs": runs,
    }
