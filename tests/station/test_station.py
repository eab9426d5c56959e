"""Ingest, review decisions, image rendering, retraining and drift detection of a `Station`."""

import json
import shutil
import sqlite3
from pathlib import Path

import cv2
import numpy as np
import pytest

import waferlens
from tests.builders.lots import write_lot
from tests.builders.scenes import (
    create_classified_scene,
    create_detection_scene,
    create_die_image,
    create_striped_scene,
    save_image,
    write_text_file,
)
from waferlens import Result, UsageError
from waferlens.core.settings import ReadSettings
from waferlens.formats.pages import Page
from waferlens.station.drift import WINDOW_SIZE
from waferlens.station.exports import create_export
from waferlens.station.gallery import ItemFilter
from waferlens.station.item_images import list_available_layers, render_item_image, render_item_thumbnail
from waferlens.station.page_state import get_item_details, get_wafer_map
from waferlens.station.retraining import run_retraining
from waferlens.station.similarity import group_similar_items
from waferlens.station.station import Station
from waferlens.station.training_jobs import RetrainingRequest
from waferlens.station.training_set import LabelledImage, write_training_set
from waferlens.tasks.registry import get_task_spec

JPEG_SIGNATURE = b"\xff\xd8"


def open_station(workspace, **options):
    station = Station(workspace, **options)
    station.ingest_runs()
    assert not station.problems
    return station


def inspect_into_workspace(model, inputs, workspace, **options):
    waferlens.inspect(model, inputs, workspace / "runs" / "a", report=False, progress=False, overwrite=True, **options)
    return open_station(workspace)


def list_cards(station, **filter_fields):
    return station.gallery.get_page(ItemFilter(**filter_fields), 0, 1000)["items"]


def record_decisions(station, item_ids, label=None, author="a"):
    items = station.items.get_items(list(item_ids))
    known_classes = station.list_classes([])
    return station.decisions.record_decisions(items, author, label, None, known_classes, station.clean_classes)


def retrain_model(station, job_directory, data_path=None, **settings):
    request = RetrainingRequest(
        job_directory=job_directory,
        model_path=station.model.path if station.model else None,
        load_options={},
        data_path=data_path,
        images=station.list_reviewed_images(),
        clean_classes=station.clean_classes,
        settings={"epochs": 1, "precision": "f32", "progress": False} | settings,
    )
    return run_retraining(request)


def test_gallery_is_filtered_and_sorted_by_review_priority(classifier, tmp_path):
    klarf_path = write_lot(tmp_path / "in", range(300, 306))
    save_image(tmp_path / "in" / "blank.png", np.zeros((96, 96), np.uint8))
    write_text_file(tmp_path / "in" / "broken.png", "no")

    station = inspect_into_workspace(classifier, klarf_path.parent, tmp_path / "ws")

    blank_card, broken_card, *_ = list_cards(station)
    assert blank_card["name"] == "blank.png"
    assert broken_card["name"] == "broken.png"
    assert station.model.identity == classifier.identity
    assert len(list_cards(station, lot="A1", wafer="01")) == 6
    assert len(list_cards(station, label="pit", lot="A1")) == 2
    assert len(list_cards(station, verdict="error")) == 1
    assert get_wafer_map(station, ItemFilter())["pitch"] == (5000, 4000)
    assert record_decisions(station, [broken_card["id"]]) == 0


def test_undo_reverts_only_the_authors_decisions(classifier, tmp_path):
    station = inspect_into_workspace(classifier, write_lot(tmp_path, [300, 303]), tmp_path / "ws")
    record_decisions(station, [1, 2], "PIT", author="a")
    record_decisions(station, [1], "new", author="b")

    labels_after_undo = []
    for author in ("a", "a", "b"):
        station.decisions.undo_last_action(author)
        labels_after_undo.append([item.reviewed_label for item in station.items.get_items([1, 2])])

    assert labels_after_undo == [["new", None], ["new", None], [None, None]]
    assert len(list_cards(station, label="spot")) == 2
    history = [(row["author"], row["label"], bool(row["undone"])) for row in station.decisions.get_history(1)]
    assert history == [("a", "pit", True), ("b", "new", True)]


def test_growing_or_overwritten_run_duplicates_no_item_and_keeps_decisions(classifier, tmp_path):
    inspect_into_workspace(classifier, write_lot(tmp_path, range(6)), tmp_path / "first")
    finished_run = tmp_path / "first" / "runs" / "a"
    growing_run = shutil.copytree(finished_run, tmp_path / "ws" / "runs" / "a")
    record = json.loads((finished_run / "run.json").read_text())
    write_text_file(growing_run / "run.json", json.dumps(record | {"finished": False}))
    results_bytes = (finished_run / "results.jsonl").read_bytes()
    (growing_run / "results.jsonl").write_bytes(results_bytes[: len(results_bytes) * 3 // 4])

    station = open_station(tmp_path / "ws")
    assert 1 <= len(list_cards(station)) < 5
    record_decisions(station, [1], "kept")

    shutil.copytree(finished_run, growing_run, dirs_exist_ok=True)
    assert len(list_cards(open_station(tmp_path / "ws"), status="all")) == 6

    station = inspect_into_workspace(classifier, write_lot(tmp_path / "other", [1, 2]), tmp_path / "ws")
    assert len(list_cards(station)) == 2
    assert [item.reviewed_label for item in station.items.list_reviewed_items()] == ["kept"]


def test_label_is_not_applied_to_a_replaced_image_file(classifier, tmp_path):
    station = inspect_into_workspace(classifier, write_lot(tmp_path, [300, 301]), tmp_path / "ws")
    record_decisions(station, [1])

    write_lot(tmp_path, [300, 301])
    assert station.list_reviewed_images()[0].page.problem is None

    write_lot(tmp_path, [301, 302])
    _, notes = create_export(station, "training_set")
    assert "another image" in notes[0]


def test_run_of_the_first_release_is_ingested(tmp_path):
    save_image(tmp_path / "images" / "a.png", create_detection_scene(1)[0])
    result_fields = {
        "image": "images/a.png",
        "page": 0,
        "width": 96,
        "height": 96,
        "pixel_size_nm": None,
        "verdict": "defect",
        "reason": None,
        "label": "spot",
        "score": 0.9,
        "inspected_box": [0, 0, 96, 96],
        "mask": None,
        "defects": [{"label": "spot", "score": 0.9, "box": [1, 2, 30, 40], "accepted": True, "unsure": False}],
        "format_version": 1,
    }
    write_text_file(tmp_path / "old" / "results.jsonl", json.dumps(result_fields) + "\n")

    station = open_station(tmp_path / "ws", runs=[tmp_path / "old"])

    assert render_item_thumbnail(station.items.get_item(1)).startswith(JPEG_SIGNATURE)
    assert get_item_details(station, 1)["boxes"][0]["box"] == [1, 2, 30, 40]


def test_database_of_format_1_opens_and_a_newer_format_is_rejected(tmp_path):
    """Never regenerate format_1.sql: a later format must read it through a migration."""
    with sqlite3.connect(tmp_path / "review.db") as connection:
        connection.executescript(Path(__file__).with_name("format_1.sql").read_text())

    station = Station(tmp_path)

    (item,) = station.items.list_reviewed_items()
    assert item.reviewed_label == "pit"
    assert item.results[0].site.defect_id == 1
    assert item.run_record.finished is True
    assert station.decisions.get_history()[0]["author"] == "a"
    assert len(list_cards(station)) == 1

    station.database.fetch_rows("PRAGMA user_version = 99")
    with pytest.raises(UsageError, match="upgrade"):
        Station(tmp_path)


def test_every_image_layer_is_rendered(classifier, tmp_path):
    image_path = save_image(tmp_path / "0.png", create_detection_scene(1, defects=[(30, 60, 0)])[0])
    reference_path = save_image(tmp_path / "1.png", create_detection_scene(1, defects=[])[0])
    waferlens.compare(image_path, reference_path, tmp_path / "ws", report=False, progress=False)
    item = open_station(tmp_path / "ws").items.get_item(1)

    defect_colors = {}
    for layer in list_available_layers(item, item.merged_result, classifier):
        jpeg = render_item_image(item, item.merged_result, layer, (10, 40, 50, 80), 99, classifier)
        pixels = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)
        defect_colors[layer] = pixels[20, 20].astype(int)

    assert defect_colors["image"].min() > 200
    assert defect_colors["reference"].max() < 200
    assert np.ptp(defect_colors["outline"]) > 20
    assert np.ptp(defect_colors["heat"]) > 20


@pytest.mark.parametrize("model_fixture", ["classifier", "model"])
def test_similar_items_share_a_group(model_fixture, request, tmp_path):
    model = request.getfixturevalue(model_fixture)
    station = inspect_into_workspace(model, write_lot(tmp_path, range(300, 330)), tmp_path / "ws")

    groups = group_similar_items(station.items.get_items(list(range(1, 31))))

    assert len(groups) <= 6
    majority_counts = [np.bincount(np.array(group) % 3).max() for group in groups]  # an item's class is its index % 3
    assert sum(majority_counts) >= 29


def test_split_assignments_persist_when_more_items_are_reviewed(classifier, tmp_path):
    station = inspect_into_workspace(classifier, write_lot(tmp_path, range(300, 348)), tmp_path / "ws")

    def get_held_out_by_page():
        return {image.page.index: image.is_held_out for image in station.list_reviewed_images()}

    record_decisions(station, range(1, 25))
    first_assignments = get_held_out_by_page()
    record_decisions(station, range(25, 49))
    second_assignments = get_held_out_by_page()

    assert first_assignments.items() <= second_assignments.items()
    assert sum(first_assignments.values()) == 6
    assert sum(second_assignments.values()) == 12


@pytest.mark.parametrize(
    ("model_fixture", "data_fixture", "metric_name"), [("model", "tiny_data", "mAP50"), ("segmenter", None, "IoU")]
)
def test_detector_and_segmenter_retrain_on_confirmed_items(model_fixture, data_fixture, metric_name, request, tmp_path):
    old_model = request.getfixturevalue(model_fixture)
    klarf_path = write_lot(tmp_path, range(400, 424))
    station = inspect_into_workspace(old_model, klarf_path, tmp_path / "ws", pixel_size="10nm")
    record_decisions(station, range(1, 25))
    data_path = request.getfixturevalue(data_fixture) if data_fixture else None

    outcome = retrain_model(station, tmp_path / "job", data_path, batch_size=24)

    assert outcome["old"]["images"] == 6
    assert outcome["new"]["images"] == 6
    assert outcome["old"]["headline"]["name"] == metric_name
    assert outcome["old"]["headline"]["value"] > 0.9
    test_image_path = next((tmp_path / "job/data/images/test").iterdir())
    assert waferlens.info(test_image_path)["pixel_size_nm"] == 10


@pytest.mark.parametrize("task", ["detect", "segment"])
def test_training_set_preserves_box_coordinates_in_a_non_square_image(task, tmp_path):
    pixels, boxes = create_detection_scene(1, 200, 64, [(150, 20, 0)])
    box = boxes.corners[0].tolist()
    mask = np.ones_like(pixels)
    page = Page(str(save_image(tmp_path / "wide.png", pixels)))
    image = LabelledImage(page, ReadSettings(), "spot", False, [{"label": "spot", "box": box}], lambda: mask)
    spec = get_task_spec(task)

    write_training_set(tmp_path / "set", spec, [image], "good")

    (sample,) = spec.read_dataset(tmp_path / "set", True, None, None).samples
    assert sample.boxes.corners[0] == pytest.approx(box, abs=0.01)


def test_retrained_anomaly_model_passes_its_former_false_calls(screen, tmp_path):
    for seed in range(8):
        save_image(tmp_path / "in" / f"{seed}.png", create_striped_scene(900 + seed, spot_center=(40, 40))[0])
    station = inspect_into_workspace(screen, tmp_path / "in", tmp_path / "ws")
    record_decisions(station, range(1, 9), "pass")

    outcome = retrain_model(station, tmp_path / "job")

    assert outcome["old"]["overkill"]["count"] == 2
    assert outcome["new"]["overkill"]["count"] == 0


def test_station_without_a_model_trains_a_classifier(backbone, tmp_path):
    for index in range(8):
        pixels, _ = create_detection_scene(1, defects=[(20 + 7 * index, 40, index % 2)])
        save_image(tmp_path / "in" / f"{index}.png", pixels)
    reference_path = save_image(tmp_path / "good.png", create_detection_scene(1, defects=[])[0])
    waferlens.compare(tmp_path / "in", reference_path, tmp_path / "ws", report=False, progress=False)
    record_decisions(open_station(tmp_path / "ws"), [1, 3, 5, 7], "spot")
    station = open_station(tmp_path / "ws")
    record_decisions(station, [2, 4, 6, 8], "pit")

    outcome = retrain_model(station, tmp_path / "job", arch="fast", size=32, backbone=backbone)

    assert outcome["old"] is None
    assert outcome["new_classes"] == ["pit", "spot"]
    assert outcome["new"]["images"] == 2


def test_recipe_retrains_its_classifier_and_restart_keeps_the_promotion(classifier, model, tmp_path):
    recipe_path = write_text_file(
        tmp_path / "line.toml",
        f'screen = "{model.path}"\nclassify = "{classifier.path}"\n[limits]\nkiller_classes = ["pit"]',
    )
    station = inspect_into_workspace(recipe_path, write_lot(tmp_path, range(400, 424)), tmp_path / "ws")
    for offset in range(3):
        label = create_classified_scene(400 + offset)[1]
        record_decisions(station, range(offset + 1, 25, 3), label)
    outcome = retrain_model(station, tmp_path / "job")
    station.model_registry.promote_model(tmp_path / "job" / outcome["model"], "a")
    shutil.rmtree(tmp_path / "job")

    restarted_station = Station(tmp_path / "ws", model=recipe_path)

    assert restarted_station.model.identity == outcome["identity"]
    assert outcome["identity"] != outcome["compared_with"]
    assert restarted_station.model.recipe_file.limits.killer_classes == ["pit"]
    restarted_station.model_registry.roll_back("a")
    assert Station(tmp_path / "ws").model.identity == waferlens.load(recipe_path).identity


@pytest.mark.parametrize(
    ("mean_score", "review_share", "expected_drift"), [(0.9, 0.1, False), (0.7, 0.1, True), (0.9, 0.4, True)]
)
def test_drift_is_detected_in_score_or_review_share(tmp_path, mean_score, review_share, expected_drift):
    monitor = Station(tmp_path).drift_monitor
    rng = np.random.default_rng(0)

    def record_window(mean_score, review_share):
        """Return whether drift is reported after the window."""
        results = []
        for _ in range(WINDOW_SIZE):
            verdict = "review" if rng.random() < review_share else "pass"
            results.append(Result("", 0, verdict, score=rng.normal(mean_score, 0.05)))
        monitor.record_results("m", results)
        return monitor.get_status("m")["drifting"]

    assert not any(record_window(0.9, 0.1) for _ in range(30))
    drift_flags = [record_window(mean_score, review_share) for _ in range(40)]
    assert drift_flags[::13] == [expected_drift] * 4


def test_unjudged_image_has_no_prediction_to_confirm(tmp_path):
    reference = save_image(tmp_path / "reference.png", create_die_image(0)[0])
    save_image(tmp_path / "in/unaligned.png", np.random.default_rng(0).integers(0, 255, (96, 96), np.uint8))
    save_image(tmp_path / "in/clean.png", create_die_image(1)[0])
    waferlens.compare(tmp_path / "in", reference, tmp_path / "workspace/runs/a", report=False, progress=False)
    station = open_station(tmp_path / "workspace")

    unaligned, clean = list_cards(station)

    assert (unaligned["verdict"], unaligned["class"], unaligned["score"]) == ("review", "", None)
    assert record_decisions(station, [unaligned["id"], clean["id"]]) == 1
    assert [card["name"] for card in list_cards(station)] == ["unaligned.png"]
    assert record_decisions(station, [unaligned["id"]], "pass") == 1


def test_image_that_the_gate_rejects_cannot_be_confirmed_as_clean(model, classifier, tmp_path):
    blurred = cv2.GaussianBlur(create_detection_scene(1, defects=[])[0], (0, 0), 4)
    image_path = save_image(tmp_path / "blurred.png", blurred)
    for name, predictor in (("detector", model), ("classifier", classifier)):
        station = inspect_into_workspace(predictor, image_path, tmp_path / name)
        (card,) = list_cards(station)
        record_decisions(station, [card["id"]])
        assert not set(station.decisions.list_labels()) & set(station.clean_classes)
        assert card["class"] not in station.clean_classes
