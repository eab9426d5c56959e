"""Timing of functions and commands, and Markdown tables of the results."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

type Table = Iterator[Sequence[str]]
"""Rows of cells. The first row is the header, and a shorter row is padded with empty cells."""

WAFERLENS = (sys.executable, "-m", "waferlens")
NOT_RUN = "not run"

# A child inherits the peak memory of its parent, so a minimal interpreter starts each measured command.
_LAUNCHER = """
import os, sys, time
start_time = time.perf_counter()
_, status, usage = os.wait4(os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print("", time.perf_counter() - start_time, usage.ru_maxrss, file=sys.stderr)
sys.exit(bool(status))
"""


@dataclass(frozen=True)
class CommandResult:
    seconds: float
    peak_megabytes: float  # of the largest process
    output: str


def run_command(*command: object, environment: Mapping[str, str] | None = None) -> CommandResult:
    arguments = [str(argument) for argument in command]
    process = subprocess.run(
        [sys.executable, "-S", "-c", _LAUNCHER, *arguments], capture_output=True, text=True, env=environment
    )
    if process.returncode:
        raise SystemExit(f"{' '.join(arguments)} failed:\n{process.stderr}")
    seconds, kilobytes = map(float, process.stderr.split()[-2:])
    return CommandResult(seconds, kilobytes / 1024, process.stdout)


def run_waferlens(*arguments: object) -> CommandResult:
    return run_command(*WAFERLENS, *arguments)


def time_call(function: Callable[..., object], *arguments: object) -> float:
    """Return the duration of the call in seconds."""
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def measure_rates(
    workloads: Mapping[str, Callable[[], object]], item_count: int, round_count: int = 3
) -> dict[str, list[float]]:
    """Return each workload's items per second in each round. Alternating them spreads background load evenly."""
    rates: dict[str, list[float]] = {name: [] for name in workloads}
    for _ in range(round_count):
        for name, workload in workloads.items():
            rates[name].append(item_count / time_call(workload))
    return rates


def format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 20 else f"{rate:.2g}"


def format_median(rates: Sequence[float]) -> str:
    return format_rate(statistics.median(rates))


def format_score(score: float | None) -> str:
    return "" if score is None else f"{score:.3f}"


def format_count(bounded_rate: Mapping[str, Any]) -> str:
    """Format a rate of `waferlens.evaluate` as "3 of 40"."""
    return f"{bounded_rate['count']} of {bounded_rate['of']}"


def print_table(table: Table) -> None:
    """Print each row as soon as it is measured."""
    header = next(table)
    _print_row(header)
    _print_row(["---"] * len(header))
    for row in table:
        _print_row([*row, *[""] * (len(header) - len(row))])


def _print_row(cells: Sequence[str]) -> None:
    print("|" + "".join(f" {cell} |" if cell else " |" for cell in cells), flush=True)
