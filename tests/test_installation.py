"""The inspection-only installation, simulated by hiding the training packages."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.builders.scenes import create_detection_scene, save_image

TRAINING_PACKAGES = ("huggingface-hub", "timm", "torch", "torchvision")


def run_without_training_packages(*arguments):
    modules = [name.replace("-", "_") for name in (*TRAINING_PACKAGES, "ray")]
    script = f"import sys; sys.modules.update(dict.fromkeys({modules})); import waferlens.__main__"
    return subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True)


def test_the_inspect_group_is_all_dependencies_but_those_of_training():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    expected = [line for line in project["project"]["dependencies"] if line.split(">")[0] not in TRAINING_PACKAGES]
    assert project["dependency-groups"]["inspect"] == expected


def test_inspection_runs_without_torch(model, tmp_path):
    image = save_image(tmp_path / "a.png", create_detection_scene(1)[0])
    process = run_without_training_packages("inspect", model.path, image, "--out", tmp_path / "run")
    assert process.returncode == 0 and "1 defect" in process.stdout, process.stderr


@pytest.mark.parametrize("command", [("train", "detect", "."), ("tune", "classify", "."), ("demo",)])
def test_training_without_torch_says_what_to_install(command, tmp_path):
    process = run_without_training_packages(*command, "--out", tmp_path / "model")
    assert process.returncode == 2 and "pip install ." in process.stderr and not list(tmp_path.iterdir())


def test_a_cluster_without_ray_says_what_it_needs_in_one_line(model, tmp_path):
    image = save_image(tmp_path / "a.png", create_detection_scene(1)[0])
    process = run_without_training_packages("inspect", model.path, image, "--out", tmp_path, "--cluster", "local")
    (line,) = process.stderr.splitlines()
    assert process.returncode == 2 and "Python 3.14" in line and "[cluster]" in line
