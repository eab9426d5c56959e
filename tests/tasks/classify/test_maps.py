"""Class activation maps, defect localization and tiling."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from waferlens.core.result import Defect
from waferlens.inference.card import InputSize
from waferlens.inference.frames import Frame
from waferlens.tasks.classify.networks import DenseHead
from waferlens.tasks.classify.postprocess import compute_tile_windows
from waferlens.tasks.classify.postprocess.activation_maps import localize_defect, normalize_activation_map

IMAGE_DEFECT = Defect("spot", 0.9, (0, 0, 200, 100))


@pytest.mark.parametrize(
    ("hidden_layers", "use_batch_norm"), [([], False), ([(16, 0.5)], False), ([(16, 0.5), (8, 0.3)], True)]
)
def test_closed_form_map_matches_autograd(hidden_layers, use_batch_norm):
    torch.manual_seed(0)
    head = DenseHead(12, [True, False, False], hidden_layers, use_batch_norm)
    head(3 * torch.randn(32, 12, 2, 2) + 1)  # updates the batch norm statistics
    features = torch.randn(1, 12, 4, 5, requires_grad=True)
    logits, maps = head.eval().compute_logits_and_maps(features)
    logit_margin = head(features)[0, 0, 0] @ torch.tensor([-1.0, 0, 1])
    (gradient,) = torch.autograd.grad(logit_margin, features)
    expected = (20 * gradient * features).sum(dim=1)[0]
    torch.testing.assert_close(logits, head(features))
    torch.testing.assert_close(maps[0, 0, 2], expected - expected.mean() + logit_margin)


@pytest.mark.parametrize("value", [-3.0, 0.0, 2.0])
def test_constant_map_gives_zero_heat_map_and_no_mask(value):
    heat_map = normalize_activation_map(np.full((5, 10), value))
    (defect,) = localize_defect(heat_map, (200, 100), IMAGE_DEFECT)
    assert defect == IMAGE_DEFECT
    assert defect.patch is None
    assert not heat_map.any()


def test_two_regions_give_two_boxes_by_descending_score():
    activation_map = np.full((5, 10), -1.0)
    activation_map[1, 1] = 4
    activation_map[3, 7] = 5
    first, second = localize_defect(normalize_activation_map(activation_map), (200, 100), IMAGE_DEFECT)
    assert first.box == pytest.approx((140, 60, 160, 80), abs=5)
    assert first.peak == pytest.approx((150, 70), abs=3)
    assert second.peak == pytest.approx((30, 30), abs=3)
    assert (first.score, second.score) == pytest.approx((0.9, 0.72))


@given(st.integers(1, 60), st.integers(1, 60), st.booleans())
def test_tiles_cover_the_frame_and_stay_inside_it(column_count, row_count, is_square):
    frame = Frame(np.zeros((1, 1)), 14 * column_count, 14 * row_count, 0, 1)
    input_size = InputSize(side=112, step=14, square=is_square, least_scale=1)
    is_covered = np.zeros((frame.height, frame.width), bool)
    for x, y, width, height in compute_tile_windows(frame, input_size):
        assert x + width <= frame.width
        assert y + height <= frame.height
        assert x % 14 == 0
        assert y % 14 == 0
        is_covered[y : y + height, x : x + width] = True
    assert is_covered.all()
