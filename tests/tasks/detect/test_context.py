"""The context branch: when it is used, its targets and decoding, the fusion, and a model's life cycle with it."""

import json
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch

import waferlens
from tests.builders.scenes import create_background, create_detection_scene, write_yolo_dataset
from waferlens import UsageError
from waferlens.core.boxes import Boxes, compute_iou
from waferlens.inference.engine import CpuEngine
from waferlens.inference.frames import Frame
from waferlens.inference.network_configs import ContextConfig, HeatmapConfig
from waferlens.tasks.detect.dataset import find_large_classes, needs_context, omit_context_boxes
from waferlens.tasks.detect.loss.context import compute_loss
from waferlens.tasks.detect.postprocess.context import find_context_boxes, fuse_branches
from waferlens.tasks.detect.postprocess.heatmap import average_with_rotated
from waferlens.tasks.detect.settings import HeatmapSettings
from waferlens.tasks.detect.trainer import context as context_trainer
from waferlens.tasks.detect.trainer.context_views import ContextBatchSampler, extract_views
from waferlens.tasks.detect.trainer.fusion import choose_context_weights
from waferlens.training.data import Example
from waferlens.training.settings import Augmentation

CONFIG = ContextConfig(backbone="", patch_size=2, cell_size=16, tile_cells=24, precision="f32", weights=[0.5])


def create_example(corners, classes, width=640, height=480):
    pixels = np.zeros((height, width), np.uint8)
    for left, top, right, bottom in corners:
        pixels[top:bottom, left:right] = 255
    frame = Frame(pixels, width, height, 0, 255)
    return Example(None, frame, Boxes.from_labels(corners, classes), None, None, 0, None)


def create_boxes(corners, classes, scores):
    return Boxes(np.array(corners, float).reshape(-1, 4), np.array(classes, int), np.array(scores, float))


def create_mixed_examples(large_side, image_side):
    return [
        create_example([(0, 0, 20, 20), (30, 30, 30 + large_side, 30 + large_side)], [0, 1], image_side, image_side)
    ]


@pytest.mark.parametrize(
    ("large_side", "image_side", "expected"),
    [(40, 640, False), (300, 640, True), (300, 5000, False), (1500, 5000, True)],
)
def test_branch_is_needed_for_defects_that_are_large_in_pixels_and_in_the_image(large_side, image_side, expected):
    assert needs_context(create_mixed_examples(large_side, image_side)) == expected


@pytest.mark.parametrize(
    ("stages", "is_learned", "expected_classes"), [(2, True, [0]), (2, False, [0, 1]), (3, True, [0, 1])]
)
def test_shallow_fine_branch_leaves_large_boxes_to_a_context_branch_that_finds_them(
    stages, is_learned, expected_classes
):
    config = HeatmapConfig(backbone="", stages=stages, levels=1)
    (example,), is_delegated = omit_context_boxes(create_mixed_examples(300, 640), config, np.full(2, is_learned))
    assert example.boxes.classes.tolist() == expected_classes
    assert is_delegated.tolist() == [False, 1 not in expected_classes]


@pytest.mark.parametrize(
    ("settings", "expected_note"),
    [
        ({"backbone": "resnet18"}, "context_backbone"),
        ({}, "context_backbone"),
        ({"minutes": 1}, "2 minutes"),
        ({"context": False}, ""),
    ],
)
def test_missing_transformer_or_short_budget_gives_a_note_and_no_error(monkeypatch, settings, expected_note):
    requested_names = []

    def fail_download(name):
        requested_names.append(name)
        raise UsageError("no network")

    monkeypatch.setattr(context_trainer, "find_backbone", fail_download)
    notes = []
    job = SimpleNamespace(settings=HeatmapSettings(**settings))
    assert context_trainer.find_context_backbone(create_mixed_examples(300, 640), job, notes) is None
    assert len(notes) == bool(expected_note)
    assert expected_note in "".join(notes)
    assert len(requested_names) == (not settings)


def predict_bright_regions(tile):
    """An ideal network: each bright cell predicts the bounding box of its region."""
    is_bright = (tile[0, :: CONFIG.patch_size, :: CONFIG.patch_size] > 0).view(np.uint8)
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(is_bright)
    left, top, width, height, _ = statistics[labels].transpose(2, 0, 1)
    y, x = np.indices(labels.shape) + 0.5
    distances = np.array([x - left, y - top, left + width - x, top + height - y]).clip(min=0)
    return [np.concatenate([np.where(is_bright, 2.0, -9.0)[None], np.log(distances + 0.5)])]


@pytest.mark.parametrize("seed", range(20))
def test_box_is_decoded_once_across_any_tiles(seed):
    rng = np.random.default_rng(seed)
    image_cells = rng.integers(8, 80, 2)
    start = rng.integers(0, image_cells - 4)
    corners = 16 * np.concatenate([start, rng.integers(start + 4, image_cells + 1)])
    frame = create_example([corners], [0], *(16 * image_cells).tolist()).frame
    boxes = find_context_boxes(frame, predict_bright_regions, CONFIG)
    assert len(boxes) == 1
    assert compute_iou(boxes.corners[0], corners) > 0.85


def test_outputs_that_minimize_the_loss_decode_to_the_labels():
    corners = torch.tensor([[[1, 1, 9, 6], [10.2, 7.1, 11.8, 7.9], [0, 0, 0, 0]]])
    outputs = torch.zeros(1, 6, 9, 12, requires_grad=True)
    optimizer = torch.optim.Adam([outputs], 0.1)
    for _ in range(200):
        optimizer.zero_grad()
        compute_loss(outputs, torch.ones(1, 9, 12, dtype=bool), corners, torch.tensor([[1, 0, 0]])).backward()
        optimizer.step()
    frame = create_example([], [], 192, 144).frame
    boxes = find_context_boxes(frame, lambda _: [outputs[0].detach().numpy()], CONFIG)
    boxes = boxes[boxes.scores > 0.5]
    boxes = boxes[np.argsort(-boxes.classes)]
    assert boxes.classes.tolist() == [1, 0]
    assert compute_iou(boxes.corners, 16 * corners[0, :2].numpy()).min() > 0.85


def test_loss_on_a_clean_image_penalizes_scores_inside_the_image_only():
    outputs = torch.zeros(1, 5, 2, 2, requires_grad=True)
    is_valid = torch.tensor([[[True, False], [True, False]]])
    compute_loss(outputs, is_valid, torch.zeros(1, 1, 4), torch.zeros(1, 1, dtype=int)).backward()
    assert torch.equal(outputs.grad[:, 0] > 0, is_valid)


def test_boxes_follow_their_pixels_through_zoom_crop_flips_and_transposition():
    examples = [create_example([(32, 64, 240, 160)], [0], 320, 240), create_example([(96, 16, 400, 96)], [0], 560, 160)]
    rng = np.random.default_rng(0)

    def pool_cells(tile):
        return cv2.resize(tile[0], None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)[..., None]

    sampler = ContextBatchSampler(
        extract_views(examples, pool_cells, CONFIG, Augmentation(), rng, np.inf), Augmentation()
    )
    for _ in range(10):
        features, _, corners, _ = sampler.sample_batch(rng)
        for cells, (box,) in zip(features[:, 0], corners, strict=True):
            rows, columns = np.nonzero(cells > 0)
            assert box == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=0.6)


def test_fusion_weights_scores_by_class():
    fine = create_boxes([(0, 0, 10, 10), (20, 0, 60, 40), (100, 0, 140, 40)], [0, 1, 1], [0.9, 0.8, 0.4])
    context = create_boxes([(0, 50, 10, 60), (20, 0, 60, 40)], [0, 1], [0.9, 0.4])
    fused = fuse_branches(fine, context, [0, 0.75])
    assert fused.scores == pytest.approx([0.9, 0.5, 0.1])
    assert fused.corners.tolist() == fine.corners.tolist()


def test_weight_is_positive_for_a_class_that_gains_or_has_too_few_defects_to_tell():
    labels = create_boxes([(0, 0, 10, 10), (20, 0, 60, 40), (70, 0, 80, 10)], [0, 1, 2], [0.9] * 3)
    weights = choose_context_weights([labels[0::2]], [labels[1:2]], [labels], np.array([20, 20, 19]))
    assert weights.tolist() == [0, 0.5, 0.5]


def test_class_of_small_defects_does_not_use_the_branch():
    assert find_large_classes(create_mixed_examples(300, 640), 16, 3).tolist() == [False, True, False]


def test_rotated_outputs_are_mapped_back():
    outputs = np.random.default_rng(0).random((6, 3, 4))
    left, top, right, bottom = outputs[2:, ::-1, ::-1]
    rotated_outputs = np.array([*outputs[:2, ::-1, ::-1], right, bottom, left, top])
    np.testing.assert_allclose(average_with_rotated(outputs, rotated_outputs), outputs)


def create_stained_scene(seed):
    """Return a scene with small defects or, for odd seeds, one large stain."""
    if seed % 2 == 0:
        return create_detection_scene(seed // 2, 160, 160)
    rng = np.random.default_rng(seed)
    pixels = create_background(rng, 160, 160)
    left, top, right, bottom = corners = np.concatenate([rng.integers(0, 20, 2), rng.integers(140, 160, 2)])
    pixels[top:bottom, left:right] = rng.normal(60, 5, (bottom - top, right - left))
    return pixels.astype(np.uint8), Boxes.from_labels(corners, [2])


@pytest.fixture(scope="module")
def stain_data(tmp_path_factory):
    splits = {"train": range(24), "val": range(100, 140)}
    return write_yolo_dataset(tmp_path_factory.mktemp("stains"), splits, create_stained_scene, ["spot", "pit", "stain"])


@pytest.fixture(scope="module")
def context_settings(backbone, transformer):
    return {"epochs": 2, "scale": 1, "precision": "f32", "backbone": backbone, "context_backbone": transformer}


@pytest.fixture(scope="module")
def context_model(train_once, stain_data, context_settings):
    return train_once("stains", "detect", stain_data, **context_settings)


def test_large_defect_is_found_with_the_validation_accuracy(context_model, stain_data):
    card = context_model.card
    assert (card.network.levels, card.network.both_ways) == (1, True)
    assert card.context.weights[:2] == [0, 0]
    assert card.context.weights[2] >= 0.5
    pixels, labels = create_stained_scene(501)
    stain = next(defect for defect in context_model.inspect(pixels).defects if defect.label == "stain")
    assert compute_iou(np.array(stain.box), labels.corners[0]) > 0.7
    metrics = waferlens.evaluate(context_model, stain_data, progress=False)
    assert metrics["classes"]["stain"]["AP50-95"] == pytest.approx(
        card.metrics["classes"]["stain"]["AP50-95"], abs=0.02
    )


@pytest.mark.parametrize("shape", [(9, 9), (33, 900)])
def test_image_of_any_size_is_inspected(context_model, shape):
    result = context_model.inspect(np.random.default_rng(0).integers(0, 255, shape, np.uint8))
    assert result.verdict == "review"


def test_export_writes_both_graphs(context_model, tmp_path):
    waferlens.export(context_model, tmp_path / "stains.onnx")
    assert ".context.onnx" in json.loads((tmp_path / "stains.json").read_text())["outputs"]
    patch_size = context_model.card.context.patch_size
    engine = CpuEngine((tmp_path / "stains.context.onnx").read_bytes(), "f32", 1)
    assert engine(np.zeros((1, 5 * patch_size, 6 * patch_size), np.float32))[0].shape == (3 + 4, 5, 6)


def test_warm_start_keeps_the_branch_without_its_backbone(context_model, stain_data, tmp_path):
    arguments = {"from_model": context_model, "epochs": 1, "scale": 1, "precision": "f32", "progress": False}
    with pytest.raises(UsageError, match="remove the settings context"):
        waferlens.train("detect", stain_data, tmp_path / "model", context=False, **arguments)
    model = waferlens.train("detect", stain_data, tmp_path / "model", both_ways=False, **arguments)
    assert (model.card.network.levels, model.card.network.both_ways) == (1, False)
    assert model.card.metrics["classes"]["stain"]["AP50"] > 0.9


def test_resumed_run_does_not_train_the_branch_again(
    stain_data, context_settings, context_model, tmp_path, monkeypatch
):
    def interrupt_training(progress, score):
        if progress > 0.6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        waferlens.train("detect", stain_data, tmp_path, watch=interrupt_training, progress=False, **context_settings)
    monkeypatch.delattr(context_trainer, "_fit_branch")
    waferlens.train("detect", stain_data, tmp_path, resume=True, progress=False, **context_settings)
    for name in ("context.safetensors", "weights.safetensors"):
        assert (tmp_path / name).read_bytes() == (context_model.path / name).read_bytes()
