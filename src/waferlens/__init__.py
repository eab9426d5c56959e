"""Deep-learning defect inspection for semiconductor wafers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from waferlens.commands.demo import demo
    from waferlens.commands.evaluate import evaluate
    from waferlens.commands.export import export
    from waferlens.commands.info import info
    from waferlens.commands.inspect import compare, inspect
    from waferlens.commands.preview import preview
    from waferlens.commands.report import report_lots
    from waferlens.commands.train import train
    from waferlens.core.errors import InputError, UsageError, WaferLensError
    from waferlens.core.result import Defect, Result
    from waferlens.experiments.ensemble import ensemble
    from waferlens.experiments.study import study
    from waferlens.experiments.tune import tune
    from waferlens.predictors.comparer import Comparer
    from waferlens.predictors.loading import load
    from waferlens.predictors.model import Model
    from waferlens.predictors.recipe import Recipe
    from waferlens.server.app import serve
    from waferlens.simulation.dataset import simulate

__all__ = [
    "Comparer",
    "Defect",
    "InputError",
    "Model",
    "Recipe",
    "Result",
    "UsageError",
    "WaferLensError",
    "compare",
    "demo",
    "ensemble",
    "evaluate",
    "export",
    "info",
    "inspect",
    "load",
    "preview",
    "report_lots",
    "serve",
    "simulate",
    "study",
    "train",
    "tune",
]

# Public names are imported on first access, so that `import waferlens` is fast and does not load torch.
_EXPORTS_BY_MODULE = {
    "commands.demo": ("demo",),
    "commands.evaluate": ("evaluate",),
    "commands.export": ("export",),
    "commands.info": ("info",),
    "commands.inspect": ("compare", "inspect"),
    "commands.preview": ("preview",),
    "commands.report": ("report_lots",),
    "commands.train": ("train",),
    "core.errors": ("InputError", "UsageError", "WaferLensError"),
    "core.result": ("Defect", "Result"),
    "experiments.ensemble": ("ensemble",),
    "experiments.study": ("study",),
    "experiments.tune": ("tune",),
    "predictors.comparer": ("Comparer",),
    "predictors.loading": ("load",),
    "predictors.model": ("Model",),
    "predictors.recipe": ("Recipe",),
    "server.app": ("serve",),
    "simulation.dataset": ("simulate",),
}


def __getattr__(name: str) -> Any:
    for module_name, exported_names in _EXPORTS_BY_MODULE.items():
        if name in exported_names:
            return getattr(import_module(f"{__name__}.{module_name}"), name)
    raise AttributeError(f"module 'waferlens' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
