"""The training loop: early stopping, stages, time budgets and device selection."""

import time

import numpy as np
import pytest
import torch
from torch import nn

from waferlens import UsageError
from waferlens.training.hardware import Hardware
from waferlens.training.job import TrainingJob
from waferlens.training.loop import run_training_loop
from waferlens.training.optimizer import OptimizerConfig, TrainingStage
from waferlens.training.settings import TrainSettings


class ScriptedTask:
    """A small regression task whose validations return `scores` in order."""

    steps_per_epoch = 240
    score_noise = 0.01
    validation_cost_ratio = 1
    export_seconds = 3.5

    def __init__(self, scores, on_step=lambda: None, patience=5):
        self.network = nn.Sequential(nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32), nn.Conv2d(32, 32, 1))
        self.optimizer_config = OptimizerConfig([TrainingStage(patience)], use_muon=True)
        self.sampler_state = []
        self.validation_outputs = []
        self._scores = iter(scores)
        self._on_step = on_step

    def sample_batch(self, rng, progress):
        self._on_step()
        return (rng.random((2, 32, 2, 2), np.float32),)

    def compute_loss(self, outputs, targets):
        return (outputs - 1).square().mean()

    def compute_score(self, network):
        self.validation_outputs.append(network(np.ones((32, 2, 2), np.float32))[0])
        return next(self._scores), {}


def train_task(task, output_directory, **settings):
    job = TrainingJob(
        task_name="detect",
        data_path=output_directory,
        output_directory=output_directory,
        settings=TrainSettings(arch="", **settings),
        parent_model=None,
        references=None,
        resume=False,
        start_time=time.monotonic(),
        show_progress=False,
    )
    return run_training_loop(task, job, Hardware(torch.device("cpu"), torch.float32), {})


def test_early_stopping_keeps_the_best_weights(tmp_path):
    task = ScriptedTask([0.2, 0.8, 0.5, 0.4, 0.3, 0.9], patience=3)
    network, record = train_task(task, tmp_path, epochs=1)
    assert record.stopped_early
    assert record.steps == 100
    assert record.kept_step == 40
    assert not record.still_improving
    np.testing.assert_allclose(network(torch.ones(1, 32, 2, 2))[0].detach(), task.validation_outputs[1], atol=1e-5)


def test_plateau_halves_the_learning_rate_and_a_new_best_score_resets_the_count():
    stage = TrainingStage(patience=9, plateau_patience=2, learning_rate_factor=0.1)
    scores = [0.5, 0.4, 0.4, 0.4, 0.6, 0.5, 0.5, 0.5, 0.5]
    factors = [stage.compute_learning_rate_factor(0, 0.9, scores[:count]) * 10 for count in range(10)]
    assert factors == pytest.approx([1, 1, 1, 0.5, 0.5, 0.5, 0.5, 0.25, 0.25, 0.125])


def test_next_stage_starts_from_the_best_weights_and_frozen_modules_do_not_change(tmp_path):
    task = ScriptedTask([0.5, 0.1, 0.1, 0.4, 0.3, 0.3])
    convolution, batch_norm, _ = task.network
    initial_weights = {name: tensor.clone() for name, tensor in task.network.state_dict().items()}
    stages = [
        TrainingStage(2, plateau_patience=5, end_progress=0.5, frozen_modules=[convolution, batch_norm]),
        TrainingStage(2, plateau_patience=5, learning_rate_factor=0, frozen_modules=[convolution, batch_norm]),
    ]
    task.optimizer_config = OptimizerConfig(stages, validation_count=None)
    network, record = train_task(task, tmp_path, epochs=10)
    assert [validation.epoch for validation in record.history] == [1, 2, 3, 4, 5, 6]
    assert record.kept_step == 240
    np.testing.assert_allclose(task.validation_outputs[3], task.validation_outputs[0], atol=1e-5)
    changed_names = {
        name for name, tensor in network.state_dict().items() if not torch.allclose(tensor, initial_weights[name])
    }
    assert changed_names == {"2.weight", "2.bias"}


def test_max_steps_ends_a_run_with_a_time_budget(tmp_path):
    task = ScriptedTask(np.linspace(0.1, 0.9, 99))
    task.optimizer_config = OptimizerConfig([TrainingStage(5)], max_steps=50)
    _, record = train_task(task, tmp_path, minutes=60)
    assert record.steps == 50


def test_rising_score_is_reported_as_still_improving(tmp_path):
    _, record = train_task(ScriptedTask(np.linspace(0.1, 0.9, 12)), tmp_path, epochs=1)
    assert not record.stopped_early
    assert record.kept_step == 240
    assert record.still_improving
    assert len(record.history) == 12
    assert record.history[-1].loss < record.history[0].loss / 2


def test_slow_validation_runs_less_often_and_leaves_most_of_the_time_to_training(tmp_path, monkeypatch):
    elapsed_seconds = 0.0
    monkeypatch.setattr(time, "monotonic", lambda: elapsed_seconds)

    def advance_clock(seconds):
        nonlocal elapsed_seconds
        elapsed_seconds += seconds
        return 0.5

    scores = (advance_clock(6) for _ in range(99))
    _, record = train_task(ScriptedTask(scores, lambda: advance_clock(0.1), patience=99), tmp_path, minutes=2)
    assert len(record.history) <= 4
    assert record.steps > 700


@pytest.mark.parametrize("seconds_per_step", [0.1, 2])
def test_time_budget_is_used_but_not_exceeded(tmp_path, monkeypatch, seconds_per_step):
    elapsed_seconds = 0.0
    monkeypatch.setattr(time, "monotonic", lambda: elapsed_seconds)

    def advance_clock():
        nonlocal elapsed_seconds
        elapsed_seconds += seconds_per_step

    train_task(ScriptedTask(np.linspace(0.1, 0.9, 99), advance_clock), tmp_path, minutes=2)
    assert 105 < elapsed_seconds < 118


def test_time_budget_without_time_for_training_is_rejected(tmp_path):
    with pytest.raises(UsageError, match="too short"):
        train_task(ScriptedTask([]), tmp_path, minutes=0.01)


def test_device_depends_on_cuda_availability_and_the_device_setting(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    assert str(Hardware.from_device_name("auto")) == "cuda float16"
    assert Hardware.from_device_name("cpu").device.type == "cpu"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UsageError, match="no CUDA device"):
        Hardware.from_device_name("cuda")
