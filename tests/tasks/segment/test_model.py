"""Training, inference and augmentation of the segmenters."""

import csv
import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch

import waferlens
from tests.builders.scenes import append_data_bar, create_masked_scene, read_results, save_image, write_mask_dataset
from waferlens import UsageError
from waferlens.core.boxes import Boxes
from waferlens.datasets.samples import Sample
from waferlens.metrics.overlap import MaskOverlap
from waferlens.tasks.segment import postprocess
from waferlens.tasks.segment.dataset import choose_crop_size, choose_scale
from waferlens.tasks.segment.dataset.paste import paste_defects, paste_distorted_defects
from waferlens.tasks.segment.loss import compute_loss
from waferlens.tasks.segment.networks import LightUNet


def read_weights(model):
    return (model.model_directory.path / "weights.safetensors").read_bytes()


@pytest.fixture
def train_segmenter(backbone, tmp_path):
    """A function that trains a segmenter for a few steps on small images."""
    default_data = write_mask_dataset(tmp_path / "tiny", {"": range(10)})

    def train_model(name="model", data=default_data, **settings):
        defaults = {"epochs": 1, "scale": 0.33, "batch_size": 32, "precision": "f32", "progress": False}
        network_settings = {"width": 2} if settings.get("arch") == "unet" else {"backbone": backbone}
        return waferlens.train("segment", data, tmp_path / name, **defaults | network_settings | settings)

    return train_model


def test_model_segments_each_class_and_passes_clean_images(segmenter, mask_data, tmp_path):
    metrics = waferlens.evaluate(segmenter, mask_data, tmp_path)
    assert (metrics["split"], metrics["images"], metrics["defects_found"]["rate"]) == ("test", 16, 1)
    assert metrics["IoU"]["per_image"] > 0.8
    assert metrics["clean_flagged"]["count"] == 0
    assert min(row["IoU"] for row in metrics["masks_by_class"].values()) > 0.8
    assert (tmp_path / "masks.png").exists()
    assert "side by side" in (tmp_path / "evaluation.html").read_text()
    preview_paths = list(segmenter.model_directory.path.glob("previews/*.png"))
    assert len(preview_paths) == len(segmenter.card.training.history)


def test_measurements_are_written_to_results_csv_and_report(segmenter, tmp_path):
    pixels, expected_mask = create_masked_scene(1, 131, 77, [(30, 40, 0), (100, 20, 1)])
    run_directory = tmp_path / "run"
    waferlens.inspect(segmenter, save_image(tmp_path / "a.png", pixels), run_directory, pixel_size="10nm")
    (result,) = read_results(run_directory)
    mask = cv2.imread(str(run_directory / result["mask"]), cv2.IMREAD_UNCHANGED)
    assert mask.shape == (77, 131)
    assert (mask[40, 30], mask[20, 100]) == (1, 2)
    assert MaskOverlap.from_masks(mask, expected_mask).iou > 0.8
    assert result["coverage"] == pytest.approx((mask > 0).mean(), rel=1e-4)

    with (run_directory / "defects.csv").open(encoding="utf-8-sig") as csv_file:
        rows = {row["label"]: row for row in csv.DictReader(csv_file)}
    assert float(rows["spot"]["area_nm2"]) == 100 * int(rows["spot"]["area_px"]) == 100 * (mask == 1).sum()
    assert float(rows["spot"]["contrast"]) > 0 > float(rows["pit"]["contrast"])
    assert [float(rows["pit"][name]) for name in ("centroid_x", "centroid_y")] == pytest.approx([100.5, 20.5], abs=0.6)
    assert [float(rows["pit"][name]) for name in ("length_nm", "defect_width_nm")] == pytest.approx([110, 110], abs=20)
    assert "nm²" in (run_directory / "report.html").read_text()


def test_tiled_inference_matches_untiled_inference(segmenter, monkeypatch):
    defects = [(x, y, x % 2) for x in range(20, 700, 41) for y in range(20, 500, 43)]
    pixels, _ = create_masked_scene(3, 701, 503, defects)
    untiled_result = segmenter.inspect(pixels)
    monkeypatch.setattr(postprocess, "_TILE_SIDE", 352)
    tiled_result = segmenter.inspect(pixels)
    assert len(tiled_result.defects) == len(defects)
    assert MaskOverlap.from_masks(tiled_result.mask_pixels(), untiled_result.mask_pixels()).iou > 0.995


@pytest.mark.parametrize("shape", [(1, 1), (3, 200), (45, 43), (2100, 17)])
def test_output_shape_equals_input_shape(segmenter, shape):
    result = segmenter.inspect(np.random.default_rng(0).integers(0, 255, shape, np.uint8))
    assert result.mask_pixels().shape == result.heat_map().shape == shape
    assert result.verdict != "pass"


def test_blank_image_gets_empty_mask_and_review_verdict(segmenter):
    result = segmenter.inspect(np.zeros((96, 96), np.uint8))
    assert result.verdict == "review"
    assert result.coverage == 0
    assert not result.mask_pixels().any()


def test_mask_excludes_data_bar(segmenter):
    pixels, _ = create_masked_scene(1, 320, 128, [(60, 100, 0)])
    mask = segmenter.inspect(append_data_bar(pixels)).mask_pixels()
    assert mask.shape == (168, 320)
    assert mask[100, 60]
    assert not mask[128:].any()


def test_min_score_does_not_change_verdict_or_mask(segmenter):
    pixels, _ = create_masked_scene(203)
    expected = segmenter.inspect(pixels, min_score=None)
    actual = segmenter.inspect(pixels, min_score=0)
    assert actual.verdict == expected.verdict
    assert actual.accepted_defects == expected.defects
    assert (actual.mask_pixels() == expected.mask_pixels()).all()


def test_evaluate_compares_classifier_and_segmenter(classifier, segmenter, mask_data, tmp_path):
    classifier_metrics, segmenter_metrics = waferlens.evaluate([classifier, segmenter], mask_data, tmp_path)
    assert 0 < classifier_metrics["IoU"]["per_image"] < segmenter_metrics["IoU"]["per_image"]
    assert (tmp_path / "masks.png").exists()


def test_inference_does_not_import_torch(segmenter, mask_data):
    call = f"waferlens.evaluate({str(segmenter.model_directory.path)!r}, {str(mask_data)!r})"
    subprocess.run([sys.executable, "-c", f"import sys, waferlens; {call}; exit('torch' in sys.modules)"], check=True)


def test_plain_unet_trains_without_clean_images(train_segmenter, tmp_path):
    data = write_mask_dataset(tmp_path / "data", {"": [seed for seed in range(24) if seed % 4]})
    model = train_segmenter(data=data, arch="unet", width=4, scale=0.5, epochs=5, batch_size=8, learning_rate=0.01)
    pixels, expected_mask = create_masked_scene(203)
    assert model.card.network.width == 4
    assert MaskOverlap.from_masks(model.inspect(pixels).mask_pixels(), expected_mask).iou > 0.7


def test_each_setting_changes_weights(train_segmenter):
    variants = [
        {},
        {"loss": "dice"},
        {"loss": "cross_entropy"},
        {"augment": {"rotation": 9}},
        {"augment": {"shear": 9}},
        {"augment": {"paste": 1}},
        {"augment": {"paste": 1, "distort": 0}},
    ]
    distinct_weights = {
        read_weights(train_segmenter(str(index), arch="unet", **settings)) for index, settings in enumerate(variants)
    }
    assert len(distinct_weights) == len(variants)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"arch": "unt"}, "Did you mean 'unet'"),
        ({"width": 8}, "takes no width"),
        ({"arch": "unet", "slim": False}, "takes no slim"),
        ({"loss": "focal"}, "loss"),
    ],
)
def test_invalid_settings_are_rejected(train_segmenter, settings, message):
    with pytest.raises(UsageError, match=message):
        train_segmenter(**settings)


def test_interrupted_training_resumes_to_identical_weights(train_segmenter, killed_at):
    uninterrupted = train_segmenter("uninterrupted", epochs=4)
    with killed_at(28):
        train_segmenter(epochs=4)
    assert read_weights(train_segmenter(epochs=4, resume=True)) == read_weights(uninterrupted)


def test_warm_start_maps_class_weights_by_name(train_segmenter, segmenter, tmp_path):
    def create_renumbered_scene(seed):
        pixels, mask = create_masked_scene(seed)
        return pixels, np.array([0, 3, 1], np.uint8)[mask]

    classes = ["Pit", "unused", "spot"]
    data = write_mask_dataset(tmp_path / "data", {"": range(300, 312)}, create_renumbered_scene, classes)
    fine_tuned = train_segmenter(data=data, from_model=segmenter, backbone=None, scale=None, learning_rate=1e-5)
    pixels, _ = create_masked_scene(0, defects=[(40, 40, 1)])
    result = fine_tuned.inspect(pixels)
    assert fine_tuned.classes == ["Pit", "spot"]
    assert (result.label, result.mask_pixels()[40, 40]) == ("Pit", 1)


def test_transposed_pattern_does_not_pass_after_training_on_one_orientation(segmenter):
    clean_pixels, _ = create_masked_scene(200)
    assert not segmenter.card.training.settings["augment"]["transpose"]
    assert segmenter.inspect(clean_pixels).verdict == "pass"
    assert segmenter.inspect(clean_pixels.T).verdict != "pass"


def test_flip_averaging_preserves_output_of_equivariant_network():
    def run_equivariant_network(tile):
        blocks = tile[0].reshape(3, 4, 2, 4).transpose(1, 3, 0, 2).reshape(16, 3, 2)
        return [np.concatenate([blocks, blocks.mean(axis=0, keepdims=True)])]

    tile = np.random.default_rng(0).random((1, 12, 8))
    run_with_flip_averaging = postprocess.wrap_with_flip_averaging(run_equivariant_network)
    np.testing.assert_allclose(run_with_flip_averaging(tile)[0], run_equivariant_network(tile)[0])


@pytest.mark.parametrize(("thicknesses", "expected_size"), [([4, 6, 9], 64), ([4, 6, 60], 80), ([4, 50, 60], 128)])
def test_crop_size_grows_with_the_thickness_of_the_defects(thicknesses, expected_size):
    assert choose_crop_size(np.array(thicknesses)) == expected_size


def test_slim_network_has_fewer_weights_and_the_same_output_shape():
    slim_network, full_network = (LightUNet("resnet18", 1, 2, slim) for slim in (True, False))
    slim_count, full_count = (sum(map(torch.numel, network.parameters())) for network in (slim_network, full_network))
    assert slim_count < 0.7 * full_count
    assert slim_network(torch.zeros(2, 1, 32, 48)).shape == (2, 16 + 2, 8, 12)


def test_paste_copies_label_and_matches_background_brightness():
    pixels = np.full((1, 40, 40), 0.5)
    mask_planes = np.zeros((2, 40, 40))
    source_pixels = np.zeros((1, 40, 40))
    source_pixels[0, 18:22, 10:30] = -1
    source_mask_planes = np.zeros((2, 40, 40))
    source_mask_planes[:, 18:22, 10:30] = 255
    paste_defects(pixels, mask_planes, source_pixels, source_mask_planes)
    expected_mask = source_pixels[0] < 0
    assert ((mask_planes[0] > 127) == expected_mask).all()
    assert ((pixels[0] < 0.49) == expected_mask).all()


@pytest.mark.parametrize("rotate", [False, True])
def test_distorted_paste_varies_the_defect_and_labels_exactly_its_pixels_without_a_class(rotate):
    source_mask_planes = np.zeros((2, 96, 96), np.float32)
    source_mask_planes[:, 44:52, 28:68] = 255
    areas, contrasts, is_upright = [], [], []
    for seed in range(40):
        pixels, mask_planes = np.zeros((1, 96, 96), np.float32), np.zeros((2, 96, 96), np.float32)
        rng = np.random.default_rng(seed)
        paste_distorted_defects(pixels, mask_planes, source_mask_planes[:1] / 255, source_mask_planes, rotate, rng)
        is_labelled = mask_planes[0] > 127
        is_changed = np.abs(pixels[0]) > np.abs(pixels).max() / 2
        assert (is_labelled & is_changed).sum() > 0.9 * (is_labelled | is_changed).sum()
        assert not mask_planes[1].any()
        areas.append(is_labelled.sum())
        contrasts.append(pixels[0, is_labelled].mean())
        is_upright.append(is_labelled.any(axis=1).sum() > is_labelled.any(axis=0).sum())
    assert max(areas) > 8 * min(areas)
    assert min(contrasts) < 0 < max(contrasts)
    assert any(is_upright) == rotate


def test_defect_without_a_class_trains_the_mask_but_not_the_classes():
    outputs = torch.zeros(1, 16 + 3, 2, 2, requires_grad=True)
    compute_loss(outputs, torch.ones(1, 16, 2, 2), torch.full((1, 2, 2), -1), "both")[0].backward()
    assert (outputs.grad[:, :16] < 0).all()
    assert not outputs.grad[:, 16:].any()


@pytest.mark.parametrize(("length", "expected_scale"), [(10, 1 / 2), (200, 5 / 8)])
def test_line_is_downscaled_less_than_blob_of_same_thickness(length, expected_scale):
    mask = np.pad(np.ones((10, length), np.uint8), 5)
    sample = Sample(None, 1000, 1000, Boxes.from_labels([0, 0, 1, 1], [0]), None, lambda: mask)
    scale, _ = choose_scale([sample])
    assert scale == expected_scale
