"""Run a group of benchmarks, and print its table as Markdown. Without a group, list the groups."""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from inspect import getdoc
from pathlib import Path

from benchmarks import (
    classification,
    deployment,
    detection,
    experiments,
    interfaces,
    lots,
    masks,
    references,
    station,
    verdicts,
)
from benchmarks.context import Context
from benchmarks.measurement import Table, print_table

GROUPS: dict[str, Callable[[Context], Table]] = {
    "detection": detection.measure_accuracy,
    "speed": detection.measure_speed,
    "footprint": detection.measure_footprint,
    "demo": detection.measure_demo,
    "classification": classification.measure_architectures,
    "error-rates": classification.measure_error_rates,
    "activation-maps": classification.measure_activation_maps,
    "segmentation": masks.measure_segmentation,
    "anomaly": masks.measure_anomaly_models,
    "verdicts": verdicts.measure_verdicts,
    "unseen-classes": verdicts.measure_unseen_classes,
    "gate": verdicts.measure_quality_gate,
    "compare": references.measure_simulated_pairs,
    "references": references.measure_false_calls,
    "study": experiments.measure_study,
    "ensembles": experiments.measure_ensembles,
    "lots": lots.measure_lots,
    "station": station.measure_station,
    "interfaces": interfaces.measure_interfaces,
    "cluster": deployment.measure_cluster,
    "gpu": deployment.measure_gpu,
    "connections": deployment.trace_connections,
}


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("group", nargs="?", choices=GROUPS, metavar="GROUP")
    parser.add_argument("data_directory", nargs="?", type=Path, metavar="DATA_DIRECTORY")
    parser.add_argument(
        "--work-directory", type=Path, help="keeps trained models for later runs (default: a temporary directory)"
    )
    parser.add_argument("--minutes", type=float, help="replaces the budget of every timed training")
    parser.add_argument(
        "--size-factor", type=float, default=1, help="multiplies the count and area of generated inputs (default: 1)"
    )
    parser.add_argument(
        "--peer-python",
        type=Path,
        action="append",
        default=[],
        help="the interpreter of an environment with Ultralytics or anomalib; may be repeated",
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = create_parser()
    options = parser.parse_args(arguments)
    if options.group is None:
        for name, measure_group in GROUPS.items():
            print(f"{name:16} {getdoc(measure_group)}")
        return
    if options.data_directory is None or not options.data_directory.is_dir():
        parser.error("DATA_DIRECTORY must be an existing directory")
    if not options.size_factor > 0:
        parser.error(f"--size-factor must be greater than 0, not {options.size_factor}")
    for interpreter in options.peer_python:
        if not interpreter.is_file():
            parser.error(f"--peer-python {interpreter} is not a file")
    with tempfile.TemporaryDirectory() as scratch_directory:
        context = Context(
            data_directory=options.data_directory.resolve(),
            work_directory=(options.work_directory or Path(scratch_directory, "work")).resolve(),
            scratch_directory=Path(scratch_directory),
            minutes=options.minutes,
            size_factor=options.size_factor,
            peer_interpreters=tuple(options.peer_python),
        )
        print_table(GROUPS[options.group](context))


if __name__ == "__main__":
    main()
