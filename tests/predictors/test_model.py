import csv
import json
import shutil
import threading
from itertools import count, islice

import cv2
import numpy as np
import pytest
import tifffile

import waferlens
from tests.builders.scenes import append_data_bar, create_detection_scene, read_results, save_image
from waferlens import UsageError
from waferlens.core.boxes import compute_iou
from waferlens.formats.pages import Page
from waferlens.inference import pipeline

DEFECTS = [(25, 30, 0), (70, 66, 1)]
PIXELS, EXPECTED_BOXES = create_detection_scene(500, defects=DEFECTS)
CLEAN = create_detection_scene(501, defects=[])[0]


def assert_defects_match(result, expected_boxes):
    assert (result.verdict, len(result.defects)) == ("defect", len(expected_boxes))
    ious = compute_iou(np.array([defect.box for defect in result.defects])[:, None], expected_boxes.corners)
    assert (ious.max(axis=0) > 0.5).all()
    expected_labels = [("spot", "pit")[index] for index in expected_boxes.classes[ious.argmax(axis=1)]]
    assert [defect.label for defect in result.defects] == expected_labels


def test_defects_are_detected_and_clean_images_pass(model):
    assert_defects_match(model.inspect(PIXELS), EXPECTED_BOXES)
    clean = model.inspect(CLEAN)
    assert (clean.verdict, clean.label, clean.defects) == ("pass", None, [])
    assert clean.score > 0.5


def test_result_is_independent_of_bit_depth(model, tmp_path):
    tifffile.imwrite(tmp_path / "float.tif", PIXELS.astype(np.float32) / 255)
    for name, factor in (("8.png", np.uint8(1)), ("12.png", np.uint16(16)), ("16.tif", np.uint16(257))):
        save_image(tmp_path / name, PIXELS * factor)
    results = list(model.inspect_many(tmp_path))
    assert len(results) == 4
    for result in results:
        assert_defects_match(result, EXPECTED_BOXES)
        assert result.score == pytest.approx(model.inspect(PIXELS).score, abs=0.02)


def test_all_validated_precisions_agree(model):
    scores = [model.inspect(PIXELS, precision=precision).score for precision in model.card.precisions]
    assert len(set(scores)) == len(scores)
    assert np.ptp(scores) < 0.05


@pytest.mark.parametrize(("width", "height"), [(77, 75), (1025, 67), (2111, 1301)])
def test_each_defect_is_reported_once_at_any_image_size(model, width, height):
    x_positions = range(20, width - 15, 37)
    defects = [(x, 18 + (index * 53) % max(1, height - 36), index % 2) for index, x in enumerate(x_positions)]
    pixels, expected_boxes = create_detection_scene(7, width, height, defects)
    result = model.inspect(pixels)
    assert (result.width, result.height, result.inspected_box) == (width, height, (0, 0, width, height))
    assert_defects_match(result, expected_boxes)


def test_defect_is_listed_in_an_image_that_it_dominates(model):
    pixels, expected_boxes = create_detection_scene(7, 45, 43, [(20, 18, 0)])
    result = model.inspect(pixels)
    assert result.verdict != "pass"
    assert [defect.label for defect in result.defects] == ["spot"]
    assert compute_iou(np.array(result.defects[0].box), expected_boxes.corners[0]) > 0.5


def test_data_bar_is_not_inspected(model):
    pixels, expected_boxes = create_detection_scene(9, 400, 200, DEFECTS)
    pixels_with_bar = append_data_bar(pixels)
    result = model.inspect(pixels_with_bar)
    assert (result.height, result.inspected_box) == (240, (0, 0, 400, 200))
    assert_defects_match(result, expected_boxes)
    assert model.inspect(pixels_with_bar, data_bar_height=0).inspected_box == (0, 0, 400, 240)


def test_min_score_lists_candidates_without_changing_the_result(model):
    for pixels in (PIXELS, CLEAN):
        baseline = model.inspect(pixels)
        with_candidates = model.inspect(pixels, min_score=0.001)
        assert (with_candidates.verdict, with_candidates.score) == (baseline.verdict, baseline.score)
        assert with_candidates.accepted_defects == baseline.defects
        assert len(with_candidates.defects) > len(baseline.defects)
    assert model.inspect(PIXELS, min_score=1).defects == model.inspect(PIXELS).defects


def test_unsure_defect_goes_to_review(model, tmp_path):
    model_path = shutil.copytree(model.path, tmp_path / "strict")
    card = json.loads((model_path / "model.json").read_text())
    card["thresholds"] = {"defect": {"spot": 1, "pit": 1}, "review": 0.3}
    (model_path / "model.json").write_text(json.dumps(card))
    result = waferlens.load(model_path).inspect(PIXELS)
    assert (result.verdict, result.reason) == ("review", "unsure")
    assert [defect.unsure for defect in result.defects] == [True, True]


@pytest.mark.parametrize(
    "pixels", [np.zeros_like(CLEAN), np.full_like(CLEAN, 255), cv2.GaussianBlur(CLEAN, (0, 0), 3), CLEAN[:1, :1]]
)
def test_degraded_image_goes_to_review(model, pixels):
    assert model.inspect(pixels).verdict == "review"


def test_blank_image_has_no_defects(model):
    result = model.inspect(np.zeros_like(CLEAN), min_score=0.001)
    assert (result.verdict, result.reason, result.defects) == ("review", "the image is blank", [])


def test_quality_gate_overrides_a_defect_verdict_and_keeps_the_defects(model):
    partly_blank = PIXELS.copy()
    partly_blank[45:] = 120
    result = model.inspect(partly_blank)
    assert result.verdict == "review"
    assert "partly blank" in result.reason
    assert "spot" in [defect.label for defect in result.accepted_defects]


def test_other_pixel_size_is_resampled_or_sent_to_review(model):
    def upscale_image(pixels, factor):
        return cv2.resize(pixels, None, fx=factor, fy=factor, interpolation=cv2.INTER_NEAREST)

    assert_defects_match(model.inspect(upscale_image(PIXELS, 2), pixel_size="5nm"), EXPECTED_BOXES.scale_corners(2, 2))
    assert model.inspect(upscale_image(CLEAN, 2), pixel_size="5nm").verdict == "pass"
    result = model.inspect(upscale_image(CLEAN, 5), pixel_size="2nm")
    assert (result.verdict, result.reason) == (
        "review",
        "pixel size 2 nm is far from the 10 nm of the training images",
    )


def test_tiff_pages_are_inspected_separately(model, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([CLEAN, PIXELS]), photometric="minisblack")
    results = model.inspect_many([tmp_path / "a.tif"])
    assert [(result.page, result.verdict) for result in results] == [(0, "pass"), (1, "defect")]
    assert model.inspect(tmp_path / "a.tif", page=1).verdict == "defect"
    with pytest.raises(UsageError, match="several images"):
        model.inspect(tmp_path / "a.tif")
    with pytest.raises(UsageError, match="no image with page = 2"):
        model.inspect(tmp_path / "a.tif", page=2)


def test_results_stream_in_order_from_infinite_input(model):
    counter = count()
    inputs = ((PIXELS, CLEAN)[next(counter) % 2] for _ in count())
    assert [result.verdict for result in islice(model.inspect_many(inputs, threads=2), 6)] == ["defect", "pass"] * 3
    assert next(counter) <= 6 + 16


def test_input_generator_may_reuse_its_buffer(model):
    def generate_frames(buffer):
        for frame in (PIXELS, CLEAN) * 10:
            buffer[:] = frame
            yield buffer

    results = model.inspect_many(generate_frames(CLEAN.copy()))
    assert [result.verdict for result in results] == ["defect", "pass"] * 10


@pytest.mark.parametrize("shape", [(1, 40_000), (40_000, 3), (13, 13), (65, 70, 2), (70, 65, 4)])
@pytest.mark.parametrize("dtype", [bool, np.int8, np.int16, np.uint32, np.float16, np.float64])
def test_array_of_any_shape_and_dtype_gets_a_verdict(model, shape, dtype):
    pixels = np.random.default_rng(0).integers(0, 100, shape).astype(dtype)
    result = model.inspect(pixels, pixel_size="15nm")
    assert result.verdict in ("defect", "review")
    assert json.dumps(result.to_dict(), allow_nan=False)


def test_threads_setting_determines_worker_count(model):
    assert [model.create_pipeline({"threads": threads}).worker_count for threads in (1, 3)] == [2, 6]
    assert model.inspect(PIXELS, threads=1).verdict == "defect"


def test_large_images_are_processed_one_at_a_time(model, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_SHARED_PIXELS", PIXELS.size)
    lock = threading.Lock()

    def try_exclusive_lock(source, image):
        acquired = lock.acquire(blocking=False)
        if acquired:
            threading.Event().wait(0.01)
            lock.release()
        return acquired

    pages = [Page(str(save_image(tmp_path / "a.png", PIXELS)))] * 8
    assert list(pipeline.Pipeline(try_exclusive_lock, None, model.settings, False, 4).stream(pages)) == [True] * 8


def test_run_outputs_escape_file_names(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["=cmd()/<img src=x onerror=alert(1)>.png", "웨이퍼/a.png", "晶圆/a.png"]
    for name in names:
        save_image(name, PIXELS)
    summary = waferlens.inspect(model, names, "out/run", pixel_size="10nm")
    assert (summary.images, summary.confident_counts) == (3, {"spot": 3, "pit": 3})
    assert [result["image"] for result in read_results(tmp_path / "out/run")] == names
    with open("out/run/defects.csv", encoding="utf-8-sig") as table:
        rows = list(csv.DictReader(table))
    assert [row["image"] for row in rows[::2]] == [f"'{names[0]}", *names[1:]]
    assert float(rows[0]["width_nm"]) == pytest.approx(10 * float(rows[0]["width_px"]))
    html = (tmp_path / "out/run/report.html").read_text(encoding="utf-8")
    assert "<img src=x" not in html
    assert "&lt;img src=x" in html
    assert "晶圆" in html
    assert "http" not in html.replace("http-equiv", "")


def test_plot_draws_the_defects(model, tmp_path):
    drawing = np.array(model.inspect(PIXELS).plot(tmp_path / "plot.png"))
    assert drawing.shape == (96, 96, 3)
    assert np.ptp(drawing, axis=2).max() > 100
    assert (tmp_path / "plot.png").exists()
    assert np.ptp(np.array(model.inspect(CLEAN).plot()), axis=2).max() == 0


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("network.onnx", "cut", "damaged"),
        ("model.json", "{", "damaged"),
        ("model.json", '{"format_version": 1}', "damaged"),
        ("model.json", '{"format_version": 99}', "upgrade WaferLens"),
    ],
)
def test_damaged_or_newer_model_is_rejected(model, tmp_path, name, content, message):
    model_path = shutil.copytree(model.path, tmp_path / "model")
    (model_path / name).write_text(content)
    with pytest.raises(UsageError, match=message):
        waferlens.load(model_path)
