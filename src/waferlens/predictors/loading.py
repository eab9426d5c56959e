"""Loading of models, ensembles and recipes from their paths."""

from pathlib import Path
from typing import Any, cast

from waferlens.core.errors import UsageError
from waferlens.formats.config import load_settings
from waferlens.formats.files import get_suffix
from waferlens.inference.inputs import Input
from waferlens.inference.model_directory import ModelDirectory
from waferlens.inference.pipeline import References
from waferlens.inference.settings import InspectSettings
from waferlens.predictors.ensemble import ENSEMBLE_ARCH, Ensemble
from waferlens.predictors.model import Model
from waferlens.predictors.recipe import RECIPE_STEPS, Recipe, RecipeFile

Loadable = Model | Recipe | str | Path  # not a `type` statement, because `isinstance` uses it


def load(
    path: str | Path, config: str | Path | None = None, *, references: Input | None = None, **settings: Any
) -> Model | Recipe:
    """Load a model directory or a recipe file."""
    return load_predictor(path, config, settings, references)


def is_recipe(model: Loadable) -> bool:
    if isinstance(model, Model | Recipe):
        return isinstance(model, Recipe)
    return get_suffix(model) == ".toml" and not Path(model).is_dir()


def load_predictor(
    model: Loadable, config: str | Path | None, settings: dict[str, Any], references: Input | References | None = None
) -> Model | Recipe:
    overrides = load_settings(config, settings)
    if isinstance(model, Model | Recipe):
        return model.with_settings(overrides, references)
    if is_recipe(model):
        return _load_recipe(Path(model), overrides, references)
    model_directory = ModelDirectory.open(model)
    model_class = Ensemble if model_directory.card.arch == ENSEMBLE_ARCH else Model
    return model_class(model_directory, InspectSettings.parse(overrides), references)


def load_model(
    model: Loadable,
    config: str | Path | None = None,
    settings: dict[str, Any] | None = None,
    references: Input | References | None = None,
) -> Model:
    """Like `load_predictor`, for callers that need a single model. A recipe is rejected."""
    if is_recipe(model):
        raise UsageError("Expected a model, but got a recipe. Specify one of the model directories that it lists.")
    return cast(Model, load_predictor(model, config, settings or {}, references))


def _load_recipe(path: Path, overrides: dict[str, Any], references: Input | References | None) -> Recipe:
    recipe_file = RecipeFile.from_file(path)
    steps = {}
    for step in RECIPE_STEPS:
        if model_path := getattr(recipe_file, step):
            steps[step] = load_model(path.parent / model_path)
    settings = InspectSettings.parse(recipe_file.settings | overrides)
    return Recipe(path, steps, recipe_file, settings, references)
