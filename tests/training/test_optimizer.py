"""The Muon optimizer."""

import pytest
import torch

from waferlens.training.optimizer import Muon


@pytest.mark.parametrize(("filter_count", "block_size"), [(48, 48), (64, 64), (256, 64)])
def test_update_of_each_block_of_filters_is_nearly_orthogonal(filter_count, block_size):
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.ones(filter_count, 32, 3, 3) / 288**0.5)
    initial_weight = 0.9 * weight.detach()  # after weight decay
    weight.grad = torch.randn_like(weight) * torch.linspace(0.2, 2, filter_count)[:, None, None, None]
    Muon([weight], 1, torch.float32).step()
    singular_values = torch.linalg.svdvals((initial_weight - weight).reshape(-1, block_size, 288))
    assert singular_values.min() > 0.6
    assert singular_values.max() < 1.3
