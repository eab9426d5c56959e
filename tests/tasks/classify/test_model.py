"""Inspection and evaluation with a trained classifier."""

import subprocess
import sys

import cv2
import numpy as np
import pytest

import waferlens
from tests.builders.scenes import (
    append_data_bar,
    create_classified_scene,
    create_detection_scene,
    read_results,
    save_image,
    write_class_dataset,
    write_text_file,
)
from waferlens import UsageError
from waferlens.core.reasons import UNJUDGED_IMAGE_CODES
from waferlens.tasks.classify import postprocess


def test_image_level_labels_suffice_to_classify_and_localize_defects(classifier):
    review_count = 0
    for seed in range(600, 630):
        pixels, class_name, (x, y) = create_classified_scene(seed)
        result = classifier.inspect(pixels)
        expected_verdict = "pass" if class_name == "good" else "defect"
        assert result.label == class_name
        assert result.verdict in (expected_verdict, "review")
        if result.verdict == "review":
            review_count += 1
        if result.verdict == "pass":
            assert not result.defects
            assert not result.mask_pixels().any()
        elif class_name != "good":
            x1, y1, x2, y2 = result.defects[0].box
            assert x1 <= x <= x2
            assert y1 <= y <= y2
            assert result.mask_pixels()[y, x] == 255
            assert result.mask_pixels().mean() < 0.25 * 255
    assert review_count <= 4


def test_score_is_independent_of_bit_depth(classifier):
    pixels = create_classified_scene(600)[0]
    variants = (pixels, pixels.astype(np.uint16) * 16, pixels / 255)
    scores = [classifier.inspect(variant).score for variant in variants]
    assert scores == pytest.approx([scores[0]] * 3, abs=2e-3)


def test_blank_and_out_of_distribution_images_go_to_review(classifier):
    checkerboard = (np.indices((96, 96)) // 6).sum(axis=0) % 2 * 200
    for pixels in (np.zeros((96, 96)), np.full((96, 96), 255), checkerboard):
        result = classifier.inspect(pixels.astype(np.uint8))
        assert result.verdict == "review"
        assert result.reason_code in UNJUDGED_IMAGE_CODES
        assert result.label in classifier.classes
    blank_result = classifier.inspect(np.zeros((96, 96), np.uint8))
    assert not blank_result.heat_map().any()
    assert not blank_result.mask_pixels().any()


def test_blurred_clean_image_does_not_pass(classifier):
    blurred = cv2.GaussianBlur(create_classified_scene(602)[0], (0, 0), 3)
    assert classifier.inspect(blurred).verdict != "pass"


def test_tiling_finds_a_small_defect_in_a_large_image_up_to_the_tile_limit(classifier, monkeypatch):
    pixels = create_detection_scene(7, 1200, 900, [(1000, 333, 1)])[0]
    result = classifier.inspect(pixels)
    assert result.label == "pit"
    assert np.hypot(*np.subtract(result.defects[0].peak, (1000, 333))) < 16
    monkeypatch.setattr(postprocess, "MAX_TILES", 20)
    assert "size limit" in classifier.inspect(pixels).reason


def test_mask_excludes_the_data_bar(classifier):
    pixels = create_detection_scene(1, 320, 128, [(60, 100, 0)])[0]
    result = classifier.inspect(append_data_bar(pixels))
    mask = result.mask_pixels()
    assert result.inspected_box == (0, 0, 320, 128)
    assert mask.shape == (168, 320)
    assert mask[100, 60]
    assert not mask[128:].any()


def test_lower_error_rate_sends_a_defect_to_review(classifier, model):
    pixels = create_classified_scene(600)[0]
    strict_result = classifier.inspect(pixels, error_rate=1e-6)
    assert classifier.inspect(pixels).verdict == "defect"
    assert (strict_result.verdict, strict_result.reason, strict_result.label) == ("review", "unsure", "spot")
    assert strict_result.defects[0].unsure
    with pytest.raises(UsageError, match="only for classifiers"):
        model.inspect(pixels, error_rate=0.1)


def test_min_score_lists_other_classes_without_changing_the_verdict(classifier):
    pixels = create_classified_scene(600)[0]
    default_result = classifier.inspect(pixels, min_score=None)
    result = classifier.inspect(pixels, min_score=0)
    assert result.verdict == default_result.verdict
    assert result.accepted_defects == default_result.defects
    assert {defect.label for defect in result.defects if not defect.accepted} == {"pit"}


def test_run_writes_one_mask_per_image_and_overwrites_only_its_own_files(classifier, tmp_path):
    for directory, seed in (("a", 600), ("b", 602)):
        save_image(tmp_path / "lot" / directory / "site.png", create_classified_scene(seed)[0])
    write_text_file(tmp_path / "lot/broken.png", "no image")
    output_directory = tmp_path / "run"
    waferlens.inspect(classifier, tmp_path / "lot", output_directory, heat_maps=True)
    result_by_verdict = {result["verdict"]: result for result in read_results(output_directory)}
    for verdict, expected_max in (("defect", 255), ("pass", 0)):
        mask = cv2.imread(str(output_directory / result_by_verdict[verdict]["mask"]), cv2.IMREAD_UNCHANGED)
        assert mask.shape == (96, 96)
        assert mask.max() == expected_max
    assert result_by_verdict["error"]["mask"] is None
    assert len(list((output_directory / "heat_maps").iterdir())) == 2
    assert "Images by class" in (output_directory / "report.html").read_text()

    write_text_file(output_directory / "masks/custom.png", "kept")
    waferlens.inspect(classifier, tmp_path / "lot/a", output_directory, overwrite=True)
    assert sorted(path.name for path in output_directory.glob("*/*.png")) == ["custom.png", "site.png"]


def test_evaluate_returns_metrics_and_writes_a_report(classifier, class_data, tmp_path):
    metrics = waferlens.evaluate(classifier, class_data, tmp_path)
    assert (metrics["split"], metrics["images"], metrics["macro"]["F1"]) == ("test", 45, 1)
    assert metrics["confusion"] == (15 * np.eye(3)).tolist()
    assert metrics["escapes"] == {"count": 0, "of": 30, "rate": 0, "bounds": [0, pytest.approx(0.0950, abs=1e-4)]}
    assert (tmp_path / "curves.png").exists()
    assert "Confusion" in (tmp_path / "evaluation.html").read_text()


def test_evaluate_lists_escapes_first_and_html_escapes_class_names(classifier, tmp_path):
    def create_mislabelled_scene(seed):
        pixels, class_name, _ = create_classified_scene(seed)
        return pixels, {600: "good", 602: "<b>new"}.get(seed, class_name), None

    data_path = write_class_dataset(tmp_path / "data", {"": range(600, 606)}, create_mislabelled_scene)
    metrics = waferlens.evaluate(classifier, data_path, tmp_path / "out")
    assert [case["decision"] for case in metrics["worst_mistakes"]] == ["pass", "defect"]
    assert (metrics["escapes"]["count"], metrics["overkill"]["count"], metrics["errors"]["count"]) == (1, 1, 2)
    assert "<b>new" not in (tmp_path / "out/evaluation.html").read_text()


def test_inspection_does_not_import_torch(classifier, class_data, tmp_path):
    script = "import sys, waferlens; waferlens.inspect(*sys.argv[1:]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, classifier.path, class_data / "test", tmp_path], check=True)
