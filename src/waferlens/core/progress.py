"""Progress reporting and notes on standard error."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

_LOG_INTERVAL_SECONDS = 15


class ProgressCallback(Protocol):
    def __call__(self, completed: float, detail: str = "") -> None: ...


def print_note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def show_progress(title: str, total: float, enabled: bool = True) -> Iterator[ProgressCallback]:
    """Show a progress bar in a terminal or notebook, and periodic log lines if standard error is redirected."""
    if enabled and (sys.stderr.isatty() or "ipykernel" in sys.modules):
        from rich.console import Console
        from rich.progress import Progress, TextColumn

        columns = (*Progress.get_default_columns(), TextColumn("{task.fields[detail]}", markup=False))
        with Progress(*columns, console=Console(stderr=True), refresh_per_second=4, redirect_stdout=False) as bar:
            task_id = bar.add_task(title, total=total, detail="")
            yield lambda completed, detail="": bar.update(task_id, completed=completed, detail=detail)
        return
    last_log_time = time.monotonic()

    def log_progress(completed: float, detail: str = "") -> None:
        nonlocal last_log_time
        if enabled and time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            print_note(f"{title} {completed / total:.0%} {detail}".rstrip())

    yield log_progress
