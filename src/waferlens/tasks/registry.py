"""The tasks by name."""

from importlib import import_module

from waferlens.core.errors import UsageError, format_unknown_name
from waferlens.tasks.base import TaskSpec

TASK_NAMES = ("detect", "classify", "segment", "anomaly", "signature")


def get_task_spec(name: str) -> TaskSpec:
    """Import only the task that is asked for, which keeps start-up short."""
    if name not in TASK_NAMES:
        raise UsageError(format_unknown_name("task", name, TASK_NAMES))
    spec: TaskSpec = import_module(f"waferlens.tasks.{name}.spec").SPEC
    return spec
