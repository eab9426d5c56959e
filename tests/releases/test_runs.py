"""Runs and workspaces that earlier releases wrote can be resumed and served."""

import csv
import json
import shutil
from collections import Counter

import pytest

import waferlens
from tests.releases.archives import (
    VERSIONS,
    WORKSPACE_VERSIONS,
    extract_release,
    read_json,
    read_manifest,
    read_results,
)
from tests.releases.comparison import assert_matches, assert_runs_match
from tests.releases.server import get_json, post_json, run_server

# These differ between server processes, or hold prose or styling.
VOLATILE_KEYS = ("start", "user", "notes", "facts", "colour")


def clear_unjudged_prediction(responses):
    """Apply the migration to database format 2: the one image that the gate rejected no longer predicts `pass`."""
    (item,) = [
        item for item in responses["/api/items"]["items"] if (item["verdict"], item["class"]) == ("review", "pass")
    ]
    item.update({"class": "", "predicted": "", "score": None})
    responses[f"/api/items/{item['id']}"]["class"] = ""
    (pass_class,) = [entry for entry in responses["/api/state"]["classes"] if entry["name"] == "pass"]
    pass_class["count"] -= 1


def truncate_run(run_directory, line_count):
    """Leave what a kill leaves: `line_count` whole results, a partial one, and none of the final files."""
    lines = (run_directory / "results.jsonl").read_bytes().splitlines(keepends=True)
    for result in read_results(run_directory)[line_count:]:
        if result["mask"]:
            (run_directory / result["mask"]).unlink()
    (run_directory / "results.jsonl").write_bytes(b"".join(lines[:line_count]) + lines[line_count][:40])
    (run_directory / "run.json").write_text(json.dumps(read_json(run_directory / "run.json") | {"finished": False}))
    for name in ("defects.csv", "wafers.csv", "lot.001"):
        (run_directory / name).unlink(missing_ok=True)


def read_defect_labels(run_directory):
    with (run_directory / "defects.csv").open(encoding="utf-8-sig", newline="") as file:
        return [(row["image"], row["page"], row["verdict"], row["label"]) for row in csv.DictReader(file)]


@pytest.mark.parametrize("line_count", [3, None], ids=["interrupted", "finished"])
@pytest.mark.parametrize("name", ["slim_detector", "recipe", "lot"])
@pytest.mark.parametrize("version", WORKSPACE_VERSIONS)
def test_run_resumes(version, name, line_count, get_release_directory, tmp_path, monkeypatch):
    release_directory = get_release_directory(version)
    monkeypatch.chdir(release_directory)
    stored_run = release_directory / "runs" / name
    run_directory = shutil.copytree(stored_run, tmp_path / "run")
    if line_count:
        truncate_run(run_directory, line_count)

    summary = waferlens.inspect(out=run_directory, resume=True, progress=False, **read_manifest(version)["runs"][name])

    assert_runs_match(run_directory, stored_run)
    assert read_defect_labels(run_directory) == read_defect_labels(stored_run)
    assert Counter(summary.verdicts) == Counter(result["verdict"] for result in read_results(stored_run))
    assert read_json(run_directory / "run.json")["finished"]


def test_server_lists_the_runs_of_every_release(get_release_directory, tmp_path, monkeypatch):
    # Runs before 0.4.0 record no working directory. Every archive has the same images under the same relative paths.
    monkeypatch.chdir(get_release_directory(VERSIONS[0]))
    expected_verdicts = Counter()
    for version in VERSIONS:
        runs_directory = shutil.copytree(get_release_directory(version) / "runs", tmp_path / version)
        for run_directory in runs_directory.iterdir():
            expected_verdicts.update(result["verdict"] for result in read_results(run_directory))

    with run_server(tmp_path) as client:
        assert client.get("/health").status_code == 200
        items = get_json(client, "/api/items?limit=1000")["items"]
        assert Counter(item["verdict"] for item in items) == expected_verdicts
        for item in items:
            if item["name"] == "900.png":
                assert client.get(f"/api/items/{item['id']}/thumbnail").status_code == 200


@pytest.mark.parametrize("version", WORKSPACE_VERSIONS)
def test_workspace_opens_with_its_decisions_and_promoted_model(version, tmp_path):
    release_directory = extract_release(version, tmp_path)
    stored = read_json(release_directory / "workspace.json")
    image = (release_directory / "images" / "900.png").read_bytes()
    if version == "0.4.0":  # 0.5.0 gave format 4 models a new identity; the old one is still accepted
        del stored["get"]["/api/models"]["current"]["identity"], stored["inspect"]["model"]
    clear_unjudged_prediction(stored["get"])

    with run_server(release_directory / "workspace") as client:
        assert client.get("/health").status_code == 200
        for route, expected in stored["get"].items():
            assert_matches(get_json(client, route), expected, (route,), VOLATILE_KEYS)
        assert_matches(client.post("/api/inspect", content=image).json(), stored["inspect"])

        (undone_item_id,) = post_json(client, "/api/undo", author="Bo")["items"]
        assert client.get(f"/api/items/{undone_item_id}/picture").status_code == 200
        current_model = post_json(client, "/api/rollback", author="Ada")["current"]
        assert current_model["path"] == str(release_directory / "workspace" / "models" / "version_1")


@pytest.mark.parametrize("version", WORKSPACE_VERSIONS)
def test_restart_with_the_original_model_keeps_the_promotion(version, tmp_path):
    release_directory = extract_release(version, tmp_path)
    expected = read_json(release_directory / "workspace.json")["get"]["/api/models"]

    with run_server(release_directory / "workspace", "--model", tmp_path / "models" / "frozen_classifier") as client:
        models = get_json(client, "/api/models")

    assert models["current"]["path"] == expected["current"]["path"]
    assert len(models["promotions"]) == len(expected["promotions"])
