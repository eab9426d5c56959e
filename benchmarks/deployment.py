"""Ray clusters, GPUs and network isolation."""

import os
import time
from collections.abc import Generator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import waferlens
from benchmarks.context import DEFAULT_MINUTES, Context
from benchmarks.datasets import link_repeatedly, list_files
from benchmarks.measurement import NOT_RUN, WAFERLENS, Table, format_median, format_score, measure_rates, run_command

# For each task: the dataset, its test images, and the keys of the main metric in the evaluation.
_GPU_TASKS = {
    "detect": ("deeppcb", "images/test", ("mAP50",)),
    "classify": ("wafer_optical", "test", ("macro", "F1")),
    "segment": ("magnetic_tile", "images/test", ("IoU", "per_image")),
    "anomaly": ("transistor", "test", ("by_image", "AUROC")),
}
_DEVICE_SETTINGS: dict[str, dict[str, Any]] = {
    "GPU": {"device": "cuda"},
    "CPU, f32": {"device": "cpu", "precision": "f32"},
    "CPU": {"device": "cpu"},
}
_TRACER = ("unshare", "--net", "--map-root-user", "strace", "-f", "--seccomp-bpf", "-e", "trace=%network")
_OUTGOING_CALLS = ("connect(", "sendto(", "sendmsg(", "sendmmsg(")


def measure_cluster(context: Context) -> Table:
    """`inspect` on a local Ray cluster against a plain run."""
    yield "Measure", "Figure"
    if not find_spec("ray"):
        yield "With Ray", NOT_RUN
        return
    model, image_count = context.train_default_detector().load(), context.scale_count(2000)
    files = list_files(context.get_data("deeppcb/images/test"))
    images = link_repeatedly(files, image_count, context.create_scratch_directory())
    output_directory = context.create_scratch_directory()
    run_plain = partial(
        waferlens.inspect, model, images, output_directory, report=False, overwrite=True, progress=False
    )
    run_on_cluster = partial(run_plain, cluster="local")
    run_on_cluster()  # starts Ray and its workers
    workloads = {"Without Ray": run_plain, "With Ray": run_on_cluster}
    for name, rates in measure_rates(workloads, image_count, round_count=2).items():
        yield name, f"{format_median(rates)} images per second"
    start_time = time.process_time()
    run_on_cluster()
    cpu_seconds = time.process_time() - start_time
    yield "CPU time of the writing process per image", f"{1000 * cpu_seconds / image_count:.2f} ms"
    byte_count = sum(path.stat().st_size for path in list_files(output_directory))
    yield "Output per image", f"{byte_count / image_count / 1000:.1f} kB"


def measure_gpu(context: Context) -> Table:
    """Training on a GPU, and inspection on it against the CPU of the same computer."""
    yield "Task", "Measure", "Figure"
    import torch

    for task in _GPU_TASKS:
        if torch.cuda.is_available():
            yield from ((task, *row) for row in measure_gpu_task(context, task))
        else:
            yield task, "CUDA is not available", NOT_RUN


def measure_gpu_task(context: Context, task: str) -> Table:
    dataset_name, test_subdirectory, metric_keys = _GPU_TASKS[task]
    data = context.get_data(dataset_name)
    start_time = time.perf_counter()
    model, wait_seconds = _train_with_batch_timer(context, task, data)
    record = model.card.training
    yield f"Training `{model.card.arch}` on {record.device}", f"{time.perf_counter() - start_time:.0f} s"
    yield "Steps per second", f"{record.steps / record.seconds:.0f}"
    yield "Time spent waiting for batches", f"{wait_seconds / record.seconds:.1%}"
    metric: Any = waferlens.evaluate(model, data, progress=False)
    for key in metric_keys:
        metric = metric[key]
    yield f"Test `{'.'.join(metric_keys)}`", format_score(metric)

    def inspect_images(device_name: str) -> list[waferlens.Result]:
        return list(model.inspect_many(data / test_subdirectory, **_DEVICE_SETTINGS[device_name]))

    gpu_results = inspect_images("GPU")
    for name in ("CPU, f32", "CPU"):
        pairs = list(zip(gpu_results, inspect_images(name), strict=True))
        verdict_count = sum(gpu.verdict == cpu.verdict for gpu, cpu in pairs)
        full_count = sum(_summarize_result(gpu) == _summarize_result(cpu) for gpu, cpu in pairs)
        yield f"The same verdict as on {name}", f"{verdict_count} of {len(pairs)}"
        yield f"The same verdict, label and defect count as on {name}", f"{full_count} of {len(pairs)}"
    workloads = {name: partial(inspect_images, name) for name in _DEVICE_SETTINGS}
    for name, rates in measure_rates(workloads, len(gpu_results), round_count=2).items():
        yield f"Images per second on {name}", format_median(rates)


def trace_connections(context: Context) -> Table:
    """Network calls of `train` and `inspect`, traced in a network namespace without a route."""
    yield "Command", "Attempts to connect or send", "Files in the home directory"
    from huggingface_hub.constants import HF_HUB_CACHE

    data, directory = context.get_data("deeppcb"), context.create_scratch_directory()
    home_directory, trace_path, model_path = (
        context.create_scratch_directory(),
        directory / "trace",
        directory / "model",
    )
    environment = {"PATH": os.environ["PATH"], "HOME": str(home_directory), "HF_HUB_CACHE": HF_HUB_CACHE}
    for arguments in (
        ("train", "detect", data, "--out", model_path, "--minutes", context.minutes or 0.5),
        ("inspect", model_path, data / "images" / "test", "--out", directory / "run"),
    ):
        run_command(*_TRACER, "-o", trace_path, *WAFERLENS, *arguments, environment=environment)
        # The C library looks up the user name through the nscd socket, which is not a network call.
        calls = [line for line in trace_path.read_text().splitlines() if "/nscd/socket" not in line]
        attempt_count = sum(any(name in call for name in _OUTGOING_CALLS) for call in calls)
        yield f"`{arguments[0]}`", str(attempt_count), str(len(list(home_directory.rglob("*"))))


def _train_with_batch_timer(context: Context, task: str, data: Path) -> tuple[waferlens.Model, float]:
    """Return the model, and the seconds that the training loop waited for the dataloader."""
    from waferlens.training.dataloader import generate_batches

    wait_seconds = 0.0

    def generate_timed_batches(*arguments: Any, **options: Any) -> Generator[Any]:
        nonlocal wait_seconds
        batches = generate_batches(*arguments, **options)
        try:
            start_time = time.perf_counter()
            for batch in batches:
                wait_seconds += time.perf_counter() - start_time
                yield batch
                start_time = time.perf_counter()
        finally:
            batches.close()

    minutes = context.minutes or DEFAULT_MINUTES
    with patch("waferlens.training.loop.generate_batches", generate_timed_batches):
        model = waferlens.train(task, data, context.create_scratch_directory(), minutes=minutes, progress=False)
    return model, wait_seconds


def _summarize_result(result: waferlens.Result) -> tuple[str, str | None, int]:
    return result.verdict, result.label, len(result.accepted_defects)
