"""The defects here are extra pads, identical to the regular ones, so they are detectable only with a reference."""

import cv2
import numpy as np
import pytest

import waferlens
from tests.builders.scenes import save_image, write_text_file
from waferlens import UsageError
from waferlens.station.retraining import run_retraining
from waferlens.station.station import Station
from waferlens.station.training_jobs import RetrainingRequest


def create_image_pair(seed, defective=True):
    rng = np.random.default_rng(seed)
    reference_pads = rng.random((7, 7)) < 0.4
    row, column = rng.integers(2, 5, 2)
    reference_pads[row, column] = False
    image_pads = reference_pads.copy()
    image_pads[row, column] = defective
    x, y = rng.integers(4, 12, 2)
    image, reference = (
        cv2.GaussianBlur(np.kron(pads, np.pad(np.ones((10, 10)), 3)), (0, 0), 1) * 100 + rng.normal(70, 4, (112, 112))
        for pads in (image_pads, reference_pads)
    )
    mask = np.kron(image_pads & ~reference_pads, np.pad(np.full((10, 10), 255), 3))
    crops = (image[y:, x:][:96, :96], reference[8:104, 8:104], mask[y:, x:][:96, :96])
    return [crop.astype(np.uint8) for crop in crops]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    root = tmp_path_factory.mktemp("pairs")
    for seed in range(60):
        name = f"{'test' if seed >= 48 else 'train'}/{'extra' if seed % 3 else 'good'}/{seed}"
        image, reference, mask = create_image_pair(seed, seed % 3 > 0)
        for directory, pixels in (("images", image), ("references", reference), ("masks", mask)):
            save_image(root / directory / f"{name}.png", pixels)
        x, y, _, _ = cv2.boundingRect(mask)
        label_text = f"0 {(x + 5) / 96} {(y + 5) / 96} 0.15 0.15" if mask.any() else ""
        write_text_file(root / "labels" / f"{name}.txt", label_text)
    return root


def train_with_references(task, pairs, output_directory, backbone, **settings):
    fast_settings = {"backbone": backbone, "precision": "f32", "progress": False}
    return waferlens.train(task, pairs, output_directory, references=pairs / "references", **fast_settings | settings)


@pytest.fixture(scope="module")
def detector(pairs, backbone, tmp_path_factory):
    return train_with_references(
        "detect", pairs, tmp_path_factory.mktemp("paired") / "m", backbone, epochs=4, batch_size=16, scale=0.5
    )


def test_detector_learns_defects_visible_only_against_the_reference(detector, pairs):
    metrics = waferlens.evaluate(detector.path, pairs, references=pairs / "references")
    assert metrics["mAP50"] > 0.9
    assert metrics["verdicts"]["defective"]["pass"] == 0


def test_detector_is_retrained_with_the_references_of_its_runs(detector, pairs, tmp_path):
    waferlens.inspect(detector, pairs / "images/test", tmp_path / "ws", report=False, progress=False)
    station = Station(tmp_path / "ws", references=pairs / "references")
    station.ingest_runs()
    items = station.items.get_items(list(range(1, 13)))
    station.decisions.record_decisions(items, "a", None, None, [], station.clean_classes)
    fast_settings = {"epochs": 1, "precision": "f32", "progress": False}
    images = station.list_reviewed_images()
    request = RetrainingRequest(tmp_path / "job", detector.path, {}, None, images, station.clean_classes, fast_settings)
    outcome = run_retraining(request)
    assert outcome["old"]["images"] == outcome["new"]["images"] == 3
    assert outcome["new"]["escapes"]["count"] == 0


def test_segmenter_learns_from_references(pairs, backbone, tmp_path):
    model = train_with_references("segment", pairs, tmp_path, backbone, epochs=3, batch_size=8, scale=0.5)
    assert waferlens.evaluate(model, pairs)["IoU"]["per_image"] > 0.6


def test_classifier_learns_from_references(pairs, backbone, tmp_path):
    model = train_with_references("classify", pairs, tmp_path, backbone, arch="fast", epochs=6, size=64)
    assert waferlens.evaluate(model, pairs)["accuracy"] > 0.9


def test_references_are_required_if_and_only_if_used_in_training(detector, model, pairs, backbone, tmp_path):
    image = pairs / "images/test/extra/49.png"
    references = pairs / "references"
    for call, message in (
        (lambda: waferlens.inspect(detector.path, image, tmp_path / "run"), "give --references"),
        (lambda: waferlens.evaluate(detector.path, pairs), "give --references"),
        (lambda: model.inspect(image, references=references), "without references"),
        (
            lambda: train_with_references("detect", pairs, tmp_path / "m", None, from_model=model),
            "leave out --references",
        ),
        (lambda: waferlens.train("anomaly", pairs, tmp_path / "m", references=references), "compare"),
    ):
        with pytest.raises(UsageError, match=message):
            call()
    assert not any(tmp_path.iterdir())


def test_missing_reference_is_an_error_and_unrelated_reference_goes_to_review(detector, tmp_path):
    image, reference, _ = create_image_pair(100)
    assert detector.inspect(image, references=reference).verdict == "defect"
    assert detector.inspect(save_image(tmp_path / "new.png", image)).verdict == "error"
    result = detector.inspect(image, references=np.random.default_rng(0).integers(0, 255, (96, 96), np.uint8))
    assert result.verdict == "review"
    assert "aligned" in result.reason
