import ast
from pathlib import Path

import pytest

import waferlens
from waferlens.tasks.registry import TASK_NAMES, get_task_spec

SOURCE_DIRECTORY = Path(waferlens.__file__).parent
TASK_MODULES = {"spec", "settings", "networks", "loss", "dataset", "trainer", "postprocess", "metrics"}


@pytest.mark.parametrize("task", TASK_NAMES)
def test_every_task_has_the_same_modules(task):
    modules = {path.stem for path in (SOURCE_DIRECTORY / "tasks" / task).iterdir() if not path.name.startswith("_")}
    reused_modules = {"loss", "postprocess", "metrics"} if task == "signature" else set()
    assert modules == TASK_MODULES - reused_modules
    assert get_task_spec(task).name == task and callable(get_task_spec(task).load_trainer())


def test_no_code_outside_tasks_compares_a_task_name():
    offenders = []
    for path in SOURCE_DIRECTORY.rglob("*.py"):
        if path.is_relative_to(SOURCE_DIRECTORY / "tasks"):
            continue
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Compare | ast.MatchValue):
                constants = {child.value for child in ast.walk(node) if isinstance(child, ast.Constant)}
                if constants & set(TASK_NAMES):
                    offenders.append(f"{path.name}:{node.lineno}")
    assert not offenders
