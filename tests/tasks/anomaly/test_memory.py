"""Coreset sampling and threshold calibration."""

import numpy as np
import pytest
import torch

from waferlens.tasks.anomaly.networks import memory_bank
from waferlens.tasks.anomaly.trainer.calibration import fit_thresholds


def test_coreset_keeps_rare_points_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(memory_bank, "_MAX_POOL_SIZE", 2000)
    torch.manual_seed(0)
    rare_points = 20 * torch.eye(8)
    sampler = memory_bank.CoresetSampler(64, 0, torch.zeros(0, 8))
    sampler.add_points(rare_points)
    for _ in range(60):
        sampler.add_points(torch.randn(500, 8))
        assert sum(map(len, sampler._pool)) <= 2000
    selected_points = sampler.select_points()
    assert len(selected_points) <= 64
    assert torch.cdist(rare_points, selected_points).amin(dim=1).max() < 0.01


@pytest.mark.parametrize(("image_count", "requested_rate"), [(19, 0.05), (45, 0.05), (200, 0.01), (30, 0.2), (4, 0.05)])
def test_new_good_images_are_flagged_at_the_stated_rate(image_count, requested_rate):
    rng = np.random.default_rng(0)
    fits = [fit_thresholds(rng.random(image_count).tolist(), 0, requested_rate) for _ in range(300)]
    # Distances are uniform on [0, 1], so a new one exceeds a threshold with probability 1 - threshold.
    actual_rate = np.mean([1 - thresholds.threshold for thresholds, _ in fits])
    thresholds, notes = fits[0]
    assert actual_rate == pytest.approx(thresholds.false_call_rate, rel=0.2)
    has_too_few_images = image_count == 4
    assert (thresholds.false_call_rate > requested_rate) == has_too_few_images
    assert bool(notes) == has_too_few_images
