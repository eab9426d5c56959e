"""The YOLOv7 network, its anchor assignment and loss, and the decoding of anchor outputs."""

import numpy as np
import pytest
import torch
from torchvision.ops import complete_box_iou

from tests.builders.scenes import create_random_boxes
from waferlens.core.boxes import Boxes, compute_iou
from waferlens.inference.frames import Frame
from waferlens.inference.network_configs import AnchorConfig
from waferlens.tasks.detect.dataset import fit_anchor_shapes
from waferlens.tasks.detect.loss.anchor_targets import create_box_table
from waferlens.tasks.detect.loss.yolo import assign_anchors, compute_iou_and_ciou, find_candidate_anchors
from waferlens.tasks.detect.networks import DetectorRequest
from waferlens.tasks.detect.networks.yolo import YoloV7, build_detector
from waferlens.tasks.detect.networks.yolo_blocks import RepConv
from waferlens.tasks.detect.postprocess import anchors
from waferlens.tasks.detect.postprocess.anchors import create_anchor_table, find_anchor_based_boxes
from waferlens.tasks.detect.settings import DetectSettings
from waferlens.training.box_crops import CropLabels

LABELS = Boxes.from_labels([[10, 12, 30, 28], [40, 70, 47, 78], [60, 20, 120, 70], [4, 100, 124, 102]], [0, 1, 0, 1])
CROP_SIZE = 128
ANCHOR_COUNT = 3 * (16**2 + 8**2 + 4**2)  # of a crop, at strides 8, 16 and 32


def build_meta_detector(**values):
    """Build a detector on the meta device, which allocates no weights."""
    settings = DetectSettings.parse({"arch": "yolov7-tiny"} | values)
    with torch.device("meta"):
        return build_detector(DetectorRequest(LABELS, 1, 2, settings, None, None))


def compute_crop_loss(detector, outputs, boxes):
    crop_labels = CropLabels(boxes.corners, boxes.classes, np.empty((0, 4)), np.array([0, 0, CROP_SIZE, CROP_SIZE]), 0)
    (box_table,) = create_box_table([crop_labels], CROP_SIZE)
    loss, _ = detector.compute_loss(outputs, [torch.from_numpy(box_table)], CROP_SIZE)
    return loss


def create_random_outputs():
    return 0.3 * torch.randn(1, ANCHOR_COUNT, 7, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("arch", "expected_count"), [("yolov7-tiny", 6.2e6), ("yolov7", 36.9e6), ("yolov7-x", 71.3e6)])
def test_parameter_count_matches_paper(arch, expected_count):
    with torch.device("meta"):
        network = YoloV7(arch, 3, 80, 3)
        assert network(torch.zeros(2, 3, 64, 96)).shape == (2, 3 * (96 + 24 + 6), 85)
        parameter_count = sum(parameter.numel() for parameter in network.to_fused_module().parameters())
    assert parameter_count == pytest.approx(expected_count, rel=0.01)


def test_fused_network_matches_unfused_network():
    torch.manual_seed(0)
    network = YoloV7("yolov7-tiny", 1, 2, 3)
    images = torch.randn(4, 1, 64, 64)
    network.widening[0] = RepConv(64, 128)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            torch.nn.init.normal_(module.bias, 0, 0.3)
    with torch.no_grad():
        network(images)  # sets the batch norm statistics
        fused_network = network.to_fused_module()
        expected = network.eval()(images)
        assert expected[..., :4].std() > 0.01
        assert torch.allclose(fused_network(images), expected, atol=1e-3)
    assert not any(isinstance(module, torch.nn.BatchNorm2d | RepConv) for module in fused_network.modules())


def test_frozen_layers_uses_published_layer_numbering():
    detector = build_meta_detector(arch="yolov7", frozen_layers=25)
    expected = {*detector.network.stem.parameters(), *detector.network.stages[:2].parameters()}
    assert {parameter for layer in detector.frozen_modules for parameter in layer.parameters()} == expected
    assert len(detector.network.get_backbone_layers()) == 51
    assert not build_meta_detector().frozen_modules


def test_complete_iou_matches_torchvision():
    predicted_corners = torch.from_numpy(create_random_boxes(np.random.default_rng(0), 30, 40).corners)
    target_corners = torch.from_numpy(create_random_boxes(np.random.default_rng(1), 30, 40).corners)
    _, ciou = compute_iou_and_ciou(predicted_corners[:, None], target_corners)
    assert torch.allclose(ciou, complete_box_iou(predicted_corners, target_corners), atol=1e-4)


def test_anchor_shapes_fit_box_sides():
    box_sides = [[8, 8], [200, 6], [60, 70]]
    anchor_shapes = np.array(fit_anchor_shapes(np.array(box_sides * 5, float), 1, 0))
    np.testing.assert_allclose(anchor_shapes[:, 0], box_sides, rtol=0.05)
    assert [len(level_shapes) for level_shapes in build_meta_detector(anchors=9).network_config.shapes] == [9] * 3


def test_candidate_anchors_are_near_box_center_and_exist_for_thin_box():
    anchor_shapes = (((16, 16),), ((32, 32),), ((64, 64),))
    corners = torch.from_numpy(LABELS.corners).float()
    anchor_indices, candidate_mask = find_candidate_anchors(corners, anchor_shapes, CROP_SIZE, 4)
    candidates = create_anchor_table(anchor_shapes, CROP_SIZE, CROP_SIZE)[anchor_indices]
    box_centers = LABELS.corners.reshape(-1, 2, 2).mean(axis=1)
    is_within_stride = np.abs(candidates[..., :2] - box_centers[:, None]) <= candidates[..., 4:]
    assert is_within_stride[candidate_mask].all()
    assert candidate_mask.sum(dim=1).tolist() == [6, 3, 9, 3]


@pytest.mark.parametrize(
    ("iou_threshold", "expected"), [(0.2, [[0, 1, 0, 0], [1, 0, 0, 0]]), (0.75, [[0, 0, 0, 0], [1, 0, 0, 0]])]
)
def test_assignment_count_is_iou_sum_and_shared_anchor_goes_to_lowest_cost(iou_threshold, expected):
    is_positive = assign_anchors(
        anchor_indices=torch.tensor([[0, 1, 2, 3], [0, 4, 5, 6]]),
        candidate_mask=torch.ones(2, 4, dtype=bool),
        ious=torch.tensor([[0.8, 0.7, 0.6, 0.1], [0.9, 0.05, 0, 0]]),
        logits=torch.zeros(2, 4, 3),
        classes=torch.zeros(2, dtype=int),
        iou_threshold=iou_threshold,
    )
    assert is_positive.int().tolist() == expected


def test_each_loss_setting_changes_loss():
    outputs = create_random_outputs()
    variants = [
        {"seed": 0},  # the defaults
        {"anchor_threshold": 1.5},
        {"iou_threshold": 0.75},
        {"object_gain": 0.25},
        {"class_gain": 0.1},
        {"box_gain": 0.25},
        {"focal_gamma": 1.5},
    ]
    losses = {float(compute_crop_loss(build_meta_detector(**settings), outputs, LABELS)) for settings in variants}
    assert len(losses) == len(variants)


def test_loss_on_clean_crop_penalizes_false_positives():
    detector = build_meta_detector()
    outputs = create_random_outputs()
    low_score_loss = compute_crop_loss(detector, outputs - 5, LABELS[:0])
    high_score_loss = compute_crop_loss(detector, outputs, LABELS[:0])
    assert 0 < low_score_loss < high_score_loss


@pytest.mark.parametrize("combine", ["nms", "fusion"])
def test_outputs_that_minimize_loss_decode_to_labels(combine):
    detector = build_meta_detector(combine=combine)
    labels = LABELS[:3]
    offsets = torch.zeros(1, ANCHOR_COUNT, 7, requires_grad=True)
    prior_logits = torch.tensor([0, 0, 0, 0, -3.0, 0, 0])
    optimizer = torch.optim.Adam([offsets], 0.1, eps=1e-12)
    for _ in range(80):
        optimizer.zero_grad()
        compute_crop_loss(detector, offsets + prior_logits, labels).backward()
        optimizer.step()
    outputs = (offsets + prior_logits)[0].detach().numpy()
    frame = Frame(np.zeros((CROP_SIZE, CROP_SIZE), np.uint8), CROP_SIZE, CROP_SIZE, 0, 1)
    boxes = find_anchor_based_boxes(frame, lambda _: [outputs], detector.network_config, 0.3)
    boxes = boxes[boxes.scores > 0.3]
    ious = compute_iou(labels.corners[:, None], boxes.corners)
    assert len(boxes) == 3
    assert ious.max(axis=1).min() > 0.8
    assert boxes.classes[ious.argmax(axis=1)].tolist() == [0, 1, 0]


def test_defect_on_tile_seam_is_reported_once(monkeypatch):
    monkeypatch.setattr(anchors, "DEFAULT_TILE_SIDE", 256)
    config = AnchorConfig(coding="retinanet", backbone=None, shapes=[[(16, 16)]] * 3, crop=128, combine="nms")
    pixels = np.zeros((500, 700), np.uint8)
    pixels[4::24, 4::24] = 1

    def detect_marked_pixels(tile):
        anchor_table = create_anchor_table(config.shapes, *tile.shape[1:])
        x, y, _, _, strides = anchor_table.astype(int).T
        is_defect = (tile[0, y, x] > 0) & (strides == 8)
        box_offsets = np.zeros((len(anchor_table), 4))
        return [np.column_stack([box_offsets, np.where(is_defect, 5, -9)])]

    boxes = find_anchor_based_boxes(Frame(pixels, 700, 500, 0, 1), detect_marked_pixels, config, 0.5)
    assert len(boxes) == pixels.sum()
