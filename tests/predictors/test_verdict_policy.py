"""The pass rule and the quality gate, with trained models of every task."""

import json

import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

import waferlens
from tests.builders.scenes import (
    create_classified_scene,
    create_detection_scene,
    create_die_image,
    create_striped_scene,
    save_image,
)
from waferlens.cli.main import app
from waferlens.core.reasons import UNJUDGED_IMAGE_CODES, ReasonCode

SCENE_FACTORIES = {
    "model": lambda seed: create_detection_scene(seed)[0],
    "segmenter": lambda seed: create_detection_scene(seed)[0],
    "classifier": lambda seed: create_classified_scene(seed)[0],
    "screen": lambda seed: create_striped_scene(seed, spot_center=(30, 40) if seed % 2 else None)[0],
}


def blank_half(pixels, rng):
    pixels = pixels.copy()
    pixels[48:] = rng.normal(30, 2, (48, 96))
    return pixels


FAULTS = {
    "other layer": lambda _, rng: create_die_image(int(rng.integers(100)))[0],
    "noise": lambda pixels, rng: rng.integers(0, 256, pixels.shape, np.uint8),
    "half blank": blank_half,
    "blur": lambda pixels, _: cv2.GaussianBlur(pixels, (0, 0), 4),
    "smaller image": lambda pixels, _: cv2.resize(pixels, (24, 24), interpolation=cv2.INTER_AREA),
    "wider field": lambda pixels, _: cv2.resize(np.tile(pixels, (4, 4)), (96, 96), interpolation=cv2.INTER_AREA),
}


@pytest.mark.parametrize("fixture_name", SCENE_FACTORIES)
def test_gate_rejects_every_fault_and_few_ordinary_images(fixture_name, request):
    predictor = request.getfixturevalue(fixture_name)
    images = [SCENE_FACTORIES[fixture_name](seed) for seed in range(700, 760)]
    rng = np.random.default_rng(0)
    assert sum(result.reason_code in UNJUDGED_IMAGE_CODES for result in predictor.inspect_many(images)) <= 2
    for fault_name, apply_fault in FAULTS.items():
        results = predictor.inspect_many([apply_fault(pixels, rng) for pixels in images[:8]])
        assert {result.verdict for result in results} == {"review"}, fault_name


@pytest.mark.parametrize("fixture_name", ["model", "segmenter"])
def test_kind_of_defect_that_training_never_saw_rarely_passes(fixture_name, request):
    predictor = request.getfixturevalue(fixture_name)
    clean_images = [create_detection_scene(seed, defects=[])[0] for seed in range(800, 820)]
    assert sum(result.verdict == "pass" for result in predictor.inspect_many(clean_images)) >= 18
    for pixels in clean_images:
        pixels[24:44, 50:70] = pixels[24:44, 50:70].T  # the lines run the wrong way, at the usual brightness
    results = list(predictor.inspect_many(clean_images))
    assert sum(result.verdict == "pass" for result in results) <= 0.2 * len(results)
    if fixture_name == "model":  # the segmenter has learned from distorted defects, and calls this one itself
        assert ReasonCode.POSSIBLE_DEFECT in {result.reason_code for result in results}


def test_detector_that_captures_nothing_passes_few_defective_images(train_briefly, data):
    untrained = train_briefly(data=data, learning_rate=1e-9, max_clean_review=0)
    images = [create_detection_scene(seed)[0] for seed in range(900, 980) if seed % 4]
    assert untrained.card.metrics["capture_rate"] == 0
    assert untrained.card.pass_rule.missing_defects == 0
    assert sum(result.verdict == "pass" for result in untrained.inspect_many(images)) <= 0.1 * len(images)


def test_model_from_few_defects_passes_nothing_and_says_how_many_are_missing(train_briefly):
    clean = create_detection_scene(0)[0]
    few = train_briefly("few", learning_rate=1e-9)
    missing_count = few.card.pass_rule.missing_defects
    assert missing_count >= 14
    assert f"Label {missing_count} more" in " ".join(few.card.notes)
    assert few.inspect(clean).reason.endswith(f"more labelled defects to pass images: {missing_count}")
    assert train_briefly("lenient", escape_rate=0.3).card.pass_rule.missing_defects == 0


def test_rates_and_bounds_are_stated_by_info_inspect_and_the_reports(model, data, tmp_path):
    card = json.loads((model.path / "model.json").read_text())
    escapes = card["metrics"]["escapes"]
    assert escapes["of"] == card["pass_rule"]["held_out_defects"]
    expected = (
        f"0 of {escapes['of']} distinct held-out defects, 0.0% (at most {escapes['bounds'][1]:.1%} with 95% confidence)"
    )

    output = (
        CliRunner()
        .invoke(app, ["inspect", str(model.path), str(data / "images/test"), "--out", str(tmp_path / "run")])
        .output
    )
    waferlens.evaluate(model, data, tmp_path / "figures", progress=False)

    for text in (output, (tmp_path / "run/report.html").read_text(), str(waferlens.info(model.path))):
        assert expected in text
        assert "of 32 held-out images" in text
        assert "wrong model" not in text
    page = (tmp_path / "figures/evaluation.html").read_text()
    assert "Escapes: defective, but passed" in page
    assert "at most 22.1%" in page  # 0 of 12


def test_run_of_another_layer_says_once_that_the_model_is_wrong(model, tmp_path):
    for seed in range(5):
        save_image(tmp_path / f"in/{seed}.png", create_die_image(seed)[0])
    output = (
        CliRunner()
        .invoke(app, ["inspect", str(model.path), str(tmp_path / "in"), "--out", str(tmp_path / "run")])
        .output
    )
    for text in (output, (tmp_path / "run/report.html").read_text()):
        assert text.count("probably the wrong model, layer or magnification") == 1
