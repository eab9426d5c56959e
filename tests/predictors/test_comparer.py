import subprocess
import sys

import cv2
import numpy as np
import pytest

import waferlens
from tests.builders.scenes import append_data_bar, create_die_image, read_results, save_image
from waferlens import Comparer, UsageError
from waferlens.simulation.pairs import generate_die_pair

REFERENCE = create_die_image(0, side=256)[0]


def create_shifted_die(shift=(12.4, -7.7), defects=()):
    return create_die_image(1, shift, defects, side=256)[0]


def test_defects_are_outlined_and_measured_in_image_coordinates():
    result = Comparer(REFERENCE, pixel_size="2nm").inspect(create_shifted_die(defects=[(60, 80, 0), (200, 190, 1)]))
    assert (result.verdict, result.label, result.inspected_box) == ("defect", "difference", (0, 8, 244, 256))
    measurements = [defect.measurements for defect in result.defects]
    bright, dark = sorted(measurements, key=lambda measurement: measurement.centroid)
    assert (*bright.centroid, *dark.centroid) == pytest.approx((60.5, 80.5, 200.5, 190.5), abs=1)
    assert [bright.area_nm2, dark.area_nm2] == pytest.approx([4 * 81] * 2, rel=0.25)
    assert bright.contrast > 0
    assert result.coverage == pytest.approx((result.mask_pixels() > 0).sum() / (244 * 248), rel=1e-4)


def test_clean_die_passes_at_any_bit_depth_brightness_and_size():
    comparer = Comparer(REFERENCE)
    clean = create_shifted_die()
    variants = [
        clean,
        clean.astype(np.uint16) * 16,
        clean / 255.0,
        (clean * 0.6 + 70).astype(np.uint8),
        clean[:200, :230],
    ]
    variants += [np.dstack([clean] * 3), REFERENCE, append_data_bar(clean)]
    assert {comparer.inspect(variant).verdict for variant in variants} == {"pass"}


def test_unaligned_or_degraded_image_never_passes():
    half_flipped = create_shifted_die((0, 0))
    half_flipped[:, 150:] = half_flipped[::-1, 150:]
    images_by_reason = {
        "aligned": REFERENCE[::-1],
        "could not": np.zeros_like(REFERENCE),
        "overlaps too little": create_shifted_die((35, 35)),
    }
    for reason, image in images_by_reason.items():
        result = Comparer(REFERENCE).inspect(image)
        assert (result.verdict, result.defects) == ("review", [])
        assert reason in result.reason
    for image in (
        half_flipped,
        cv2.GaussianBlur(create_shifted_die(), (0, 0), 3),
        np.minimum(create_shifted_die(), 95),
    ):
        assert Comparer(REFERENCE).inspect(image).verdict != "pass"


def test_simulated_dies_with_rough_edges_give_few_false_calls():
    is_detected = []
    false_call_count = 0
    for seed in range(20):
        pair = generate_die_pair(256, np.random.default_rng(seed))
        result = Comparer(pair.reference).inspect(pair.scene.pixels)
        mask = result.mask_pixels()
        is_detected += [mask[y1:y2, x1:x2].any() for x1, y1, x2, y2 in pair.scene.boxes.corners.astype(int)]
        false_call_count += sum(not pair.scene.mask[defect.patch.slices].any() for defect in result.defects)
    assert np.mean(is_detected) > 0.8
    assert false_call_count <= 5


def test_defect_on_a_tile_seam_is_reported_once(monkeypatch):
    monkeypatch.setattr("waferlens.predictors.comparer._TILE_SIDE", 150)
    assert len(Comparer(REFERENCE).inspect(create_shifted_die((0, 0), [(128, 128, 0), (128, 40, 1)])).defects) == 2


def test_min_score_lists_candidates_and_threshold_changes_the_verdict():
    image = create_shifted_die(defects=[(60, 80, 0)])
    comparer = Comparer(REFERENCE)
    baseline = comparer.inspect(image)
    with_candidates = comparer.inspect(image, min_score=0.1)
    assert with_candidates.accepted_defects == baseline.defects
    assert len(with_candidates.defects) > 1
    assert comparer.inspect(image, threshold=100).verdict == "pass"
    with pytest.raises(UsageError, match="--references"):
        Comparer().inspect(image)


def test_compare_command_pairs_directories_and_reports_missing_references(tmp_path):
    clean = create_shifted_die()
    defective = create_shifted_die(defects=[(60, 80, 0)])
    for name, image in (("a.png", clean), ("b.png", defective), ("c.png", clean), ("d.png", clean)):
        save_image(tmp_path / "lot" / name, image)
        save_image(tmp_path / "lot/golden" / name.replace("c.", "e."), REFERENCE)
    (tmp_path / "lot/golden/d.png").write_bytes(b"cut")
    command = [sys.executable, "-X", "importtime", "-m", "waferlens", "compare", "lot", "lot/golden", "--out", "run"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    results = read_results(tmp_path / "run")
    assert process.returncode == 1
    assert [result["verdict"] for result in results] == ["pass", "defect", "error", "error"]
    assert "no reference" in results[2]["reason"]
    assert "golden/d.png" in results[3]["reason"]
    assert "torch" not in process.stderr
    assert cv2.imread(str(tmp_path / "run" / results[1]["mask"]), 0)[80, 60] == 255
    assert "difference" in (tmp_path / "run/report.html").read_text()
    summary = waferlens.compare(tmp_path / "lot/b.png", tmp_path / "lot/golden/a.png", tmp_path / "one", report=False)
    assert summary.verdicts == {"defect": 1}
