"""Model promotion and rollback. The workspace keeps its own copy of every promoted model."""

import shutil
import threading
from pathlib import Path
from typing import Any

import tomli_w

from waferlens.core.errors import UsageError
from waferlens.formats.storage import write_atomically
from waferlens.inference.model_directory import CARD_FILE
from waferlens.predictors.loading import load
from waferlens.predictors.model import Model
from waferlens.predictors.recipe import Recipe
from waferlens.station.database import Database, get_utc_timestamp


class ModelRegistry:
    def __init__(self, workspace: Path, database: Database, load_options: dict[str, Any]) -> None:
        """`load_options` are passed to `waferlens.load`."""
        self._workspace = workspace
        self._database = database
        self._load_options = load_options
        self._lock = threading.Lock()
        promotions = self._list_active_promotions()
        self.current_model: Model | Recipe | None = self._load_promoted_model(promotions[-1]) if promotions else None

    def promote_if_new(self, model_path: str | Path, author: str) -> None:
        """Skip a model that was promoted before, so that a restart with the same --model undoes no later promotion."""
        identities = load(model_path).identities
        if not self._database.fetch_rows("SELECT 1 FROM promotions WHERE identity IN (?, ?)", identities):
            self.promote_model(model_path, author)

    def promote_model(self, model_path: str | Path, author: str) -> None:
        with self._lock:
            source_model = load(model_path, **self._load_options)
            if self.current_model and self.current_model.identity == source_model.identity:
                raise UsageError(f"The model {model_path} is already in use.")
            version = self._database.fetch_rows("SELECT count(*) + 1 FROM promotions")[0][0]
            copy_path = copy_model(self._workspace / "models" / f"version_{version}", source_model)
            model = load(copy_path, **self._load_options)
            with self._database.transaction() as connection:
                values = (str(copy_path.relative_to(self._workspace)), model.identity, get_utc_timestamp(), author)
                connection.execute("INSERT INTO promotions VALUES (NULL, ?, ?, ?, ?, NULL, NULL)", values)
            self.current_model = model

    def roll_back(self, author: str) -> None:
        with self._lock:
            promotions = self._list_active_promotions()
            if len(promotions) < 2:
                raise UsageError("There is no earlier model to roll back to.")
            model = self._load_promoted_model(promotions[-2])
            with self._database.transaction() as connection:
                values = (get_utc_timestamp(), author, promotions[-1]["id"])
                connection.execute("UPDATE promotions SET rolled_back = ?, rolled_back_by = ? WHERE id = ?", values)
            self.current_model = model

    def list_promotions(self) -> list[dict[str, Any]]:
        return [dict(row) for row in self._database.fetch_rows("SELECT * FROM promotions ORDER BY id")]

    def _list_active_promotions(self) -> list[dict[str, Any]]:
        return [promotion for promotion in self.list_promotions() if not promotion["rolled_back"]]

    def _load_promoted_model(self, promotion: dict[str, Any]) -> Model | Recipe:
        return load(self._workspace / promotion["path"], **self._load_options)


def copy_model(output_directory: Path, model: Model | Recipe) -> Path:
    """Copy a model, or a recipe with all of its models, and return the path to pass to `load`."""
    shutil.rmtree(output_directory, ignore_errors=True)  # an interrupted promotion can leave a partial copy
    if isinstance(model, Model):
        _copy_model_files(output_directory, model)
        return output_directory
    for step_name, step_model in model.steps.items():
        copy_model(output_directory / step_name, step_model)
    step_paths = {step_name: step_name for step_name in model.steps}
    recipe_path = output_directory / f"{output_directory.name}.toml"
    write_atomically(recipe_path, tomli_w.dumps(step_paths | model.recipe_file.non_step_values).encode())
    return recipe_path


def _copy_model_files(output_directory: Path, model: Model) -> None:
    for file_name in (*model.card.checksums, CARD_FILE):
        output_path = output_directory / file_name
        if not output_path.resolve().is_relative_to(output_directory.resolve()):
            raise UsageError(f"The model {model.path} lists the file {file_name}, which is outside its directory.")
        if file_name == CARD_FILE:
            content = (model.path / CARD_FILE).read_bytes()
        else:
            content = model.model_directory.read_file(file_name)
        output_path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(output_path, content)
