"""Datasets and trained models shared by all tests."""

import json
import os
from contextlib import contextmanager
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

import waferlens
from tests.builders.scenes import create_striped_scene, write_class_dataset, write_mask_dataset, write_yolo_dataset

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run in two parallel processes
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


def write_random_backbone(directory, architecture):
    """Write a backbone with random weights, so that no test needs to download one."""
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    save_file(timm.create_model(architecture).state_dict(), directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps({"architecture": architecture}))
    return str(directory)


def pytest_addoption(parser):
    parser.addoption("--model-cache", type=Path, help="Keep the shared trained models in this directory between runs.")


@pytest.fixture(scope="session")
def train_once(request, tmp_path_factory):
    """Train a shared model in the first worker process that needs it; the others load it."""
    shared_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has its own subdirectory
        shared_directory = shared_directory.parent
    cache_directory = request.config.getoption("--model-cache") or shared_directory

    def load_or_train_model(name, task, data, **settings):
        model_path = cache_directory / name
        with FileLock(cache_directory / f"{name}.lock"):
            if not (model_path / "model.json").exists():
                waferlens.train(task, data, model_path, overwrite=True, progress=False, **settings)
        return waferlens.load(model_path)

    return load_or_train_model


@pytest.fixture
def killed_at(monkeypatch):
    """A context manager in which training must be interrupted by `KeyboardInterrupt` at `last_step`."""
    from waferlens.training.state import TrainState

    @contextmanager
    def interrupt_training(last_step):
        run_training_step = TrainState.run_training_step

        def run_step_or_interrupt(self, batch, step, learning_rate_factor):
            if step == last_step:
                raise KeyboardInterrupt
            return run_training_step(self, batch, step, learning_rate_factor)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(TrainState, "run_training_step", run_step_or_interrupt)
            yield

    return interrupt_training


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    return write_random_backbone(tmp_path_factory.mktemp("backbone"), "resnet10t")


@pytest.fixture(scope="session")
def transformer(tmp_path_factory):
    return write_random_backbone(tmp_path_factory.mktemp("transformer"), "test_vit")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    splits = {"train": range(48), "val": range(100, 132), "test": range(200, 216)}
    return write_yolo_dataset(tmp_path_factory.mktemp("data"), splits)


@pytest.fixture(scope="session")
def model(train_once, data, backbone):
    return train_once("spots", "detect", data, epochs=12, backbone=backbone, pixel_size="10nm")


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    return write_yolo_dataset(tmp_path_factory.mktemp("tiny"), {"": range(12)})


@pytest.fixture
def train_briefly(tiny_data, backbone, tmp_path):
    """Train a detector for a few steps on small images, which is enough to observe the effect of a setting."""

    def train_detector(name="model", data=tiny_data, **settings):
        defaults = {"epochs": 1, "scale": 0.33, "precision": "f32", "backbone": backbone, "progress": False}
        return waferlens.train("detect", data, tmp_path / name, **defaults | settings)

    return train_detector


@pytest.fixture(scope="session")
def class_data(tmp_path_factory):
    return write_class_dataset(tmp_path_factory.mktemp("classes"), {"train": range(180), "test": range(300, 345)})


@pytest.fixture(scope="session")
def classifier(train_once, class_data):
    return train_once("classifier", "classify", class_data, arch="cnn", size=48, epochs=16, validation_share=0.5)


@pytest.fixture(scope="session")
def tiny_classes(tmp_path_factory):
    return write_class_dataset(tmp_path_factory.mktemp("tiny_classes"), {"": range(18)})


@pytest.fixture
def classify_briefly(tiny_classes, backbone, tmp_path):
    def train_classifier(name="model", data=tiny_classes, **settings):
        defaults = {
            "arch": "fast",
            "epochs": 1,
            "size": 32,
            "precision": "f32",
            "backbone": backbone,
            "progress": False,
        }
        return waferlens.train("classify", data, tmp_path / name, **defaults | settings)

    return train_classifier


@pytest.fixture(scope="session")
def mask_data(tmp_path_factory):
    splits = {"train": range(40), "val": range(100, 124), "test": range(200, 216)}
    return write_mask_dataset(tmp_path_factory.mktemp("masks"), splits)


@pytest.fixture(scope="session")
def segmenter(train_once, mask_data, backbone):
    return train_once("segmenter", "segment", mask_data, epochs=4, backbone=backbone, batch_size=6)


@pytest.fixture(scope="session")
def good_data(tmp_path_factory):
    def create_scene(seed):
        is_clean = seed % 4 == 0
        return create_striped_scene(seed, spot_center=None if is_clean else (20 + seed % 50, 40))

    splits = {"train": [1, *range(0, 200, 4)], "test": range(200, 224)}
    return write_mask_dataset(tmp_path_factory.mktemp("good"), splits, create_scene)


@pytest.fixture(scope="session")
def screen(train_once, good_data, backbone):
    return train_once("screen", "anomaly", good_data, backbone=backbone, scale=1, memory_size=512, false_call_rate=0.06)
