"""Uploads, access control, exports and durability of the HTTP API."""

import io
import random
import resource
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest
from fastapi.testclient import TestClient

import waferlens
from tests.builders.lots import write_lot, write_tiff_stack
from tests.builders.scenes import create_classified_scene, save_image
from waferlens import UsageError
from waferlens.server.app import create_app
from waferlens.station.station import Station

TOKEN = "sixteen letters!"


@pytest.fixture
def workspace(classifier, tmp_path):
    klarf_path = write_lot(tmp_path / "in", range(300, 312))
    waferlens.inspect(classifier, klarf_path, tmp_path / "ws", report=False, progress=False)
    return tmp_path / "ws"


@pytest.fixture
def station(workspace):
    station = Station(workspace)
    station.ingest_runs()
    return station


def create_client(station, **options):
    return TestClient(create_app(station, **options), "http://localhost")


def download_export(client, export_type):
    """Return the export's directory on the server, and its ZIP archive."""
    export = client.post("/api/exports", json={"kind": export_type}).json()
    return export["folder"], zipfile.ZipFile(io.BytesIO(client.get(export["download"]).content))


def test_uploads_match_file_inspection_and_are_counted_in_metrics(station, classifier, tmp_path):
    client = create_client(station)
    image_path = save_image(tmp_path / "a.png", create_classified_scene(300)[0])
    response = client.post("/api/inspect?masks=true", files={"file": ("../../x.png", image_path.read_bytes())})
    result = response.json()["results"][0]
    assert result["image"] == "../../x.png"
    assert result["label"] == "spot"
    assert result["mask_png"]
    assert result["score"] == pytest.approx(classifier.inspect(image_path).score, abs=1e-3)

    stack_path = write_tiff_stack(tmp_path / "s.tif", [300, 301])
    results = client.post("/api/inspect", content=stack_path.read_bytes()).json()["results"]
    assert [(result["page"], result["label"]) for result in results] == [(0, "spot"), (1, "pit")]
    assert client.post("/api/inspect", content=b"nonsense").json()["results"][0]["verdict"] == "error"

    metrics = client.get("/metrics").text
    assert 'waferlens_uploaded_images_total{verdict="defect"} 3.0' in metrics
    assert 'waferlens_items{state="items"} 12.0' in metrics
    assert "/api/inspect" in client.get("/openapi.json").json()["paths"]
    assert client.get("/health").json()["healthy"]


def test_invalid_or_oversized_upload_is_rejected(station):
    client = create_client(station, upload_mb=0.05)
    assert client.post("/api/inspect?pixel_size=big", content=b"").status_code == 400
    assert client.post("/api/inspect", files={"other": b"1"}).status_code == 400
    assert client.post("/api/inspect", content=bytes(60000)).status_code == 413
    chunked_body = iter([bytes(30000)] * 2)  # sent without Content-Length
    assert client.post("/api/inspect", content=chunked_body).status_code == 413
    assert client.get("/health").json()["healthy"]


def test_upload_without_a_model_returns_503(tmp_path):
    client = create_client(Station(tmp_path))
    assert client.post("/api/inspect", content=b"").status_code == 503


def test_full_queue_returns_429(station, monkeypatch):
    client = create_client(station, queue_size=2)
    release_event = threading.Event()
    create_pipeline = station.model.create_pipeline

    def create_pipeline_after_release(*arguments, **options):
        assert release_event.wait(30)
        return create_pipeline(*arguments, **options)

    monkeypatch.setattr(station.model, "create_pipeline", create_pipeline_after_release)
    with client, ThreadPoolExecutor(5) as executor:
        futures = [executor.submit(client.post, "/api/inspect", content=b"x") for _ in range(5)]
        while sum(future.done() for future in futures) < 3:
            time.sleep(0.01)
        release_event.set()
        assert sorted(future.result().status_code for future in futures) == [200, 200, 429, 429, 429]
        assert client.post("/api/inspect", content=b"x").status_code == 200


def test_cross_site_requests_are_rejected(station):
    client = create_client(station)
    for headers in (
        {"origin": "http://other.example"},
        {"origin": "null"},
        {"origin": "http://localhost:9"},
        {"sec-fetch-site": "cross-site"},
        {"host": "other.example"},
    ):
        assert client.post("/api/undo", json={"author": "a"}, headers=headers).status_code == 403
        assert client.get("/api/state", headers=headers).status_code == 403
    page_response = client.get("/", headers={"sec-fetch-site": "cross-site"})
    assert "frame-ancestors 'none'" in page_response.headers["content-security-policy"]


def test_token_is_required_as_bearer_header_or_cookie(station):
    client = create_client(station, token=TOKEN)
    for path in ("/", "/?token=wrong", "/api/state", "/metrics", "/static/main.js"):
        assert client.get(path).status_code == 401
    assert client.get("/api/state", headers={"authorization": f"Bearer {TOKEN}", "host": "fab-pc"}).is_success
    assert client.get("/", params={"token": TOKEN}).is_success  # sets the cookie
    assert client.get("/api/state").is_success


@pytest.mark.parametrize("token", [None, "short"])
def test_non_loopback_host_requires_a_long_token(tmp_path, token):
    with pytest.raises(UsageError, match="token"):
        waferlens.serve(tmp_path, host="0.0.0.0", token=token)


def test_special_characters_in_labels_are_escaped_in_exports(station):
    client = create_client(station)
    for item_id, label in enumerate(("=1+1", "../../up", "a\"b;'); DROP TABLE items"), 1):
        assert client.post("/api/decisions", json={"author": "@me", "items": [item_id], "label": label}).is_success
    assert client.get("/api/items", params={"label": "../../up", "status": "all"}).json()["total"] == 1

    _, decisions_archive = download_export(client, "decisions")
    assert b"'@me,'=1+1" in decisions_archive.read("decisions.csv")

    dataset_directory, dataset_archive = download_export(client, "training_set")
    assert not any("up" in name for name in dataset_archive.namelist())
    assert "=1+1" in waferlens.info(dataset_directory)["classes"]

    klarf_directory, klarf_archive = download_export(client, "klarf")
    assert klarf_archive.namelist() == ["lot.001"]
    assert "a'b;'); DROP TABLE items" in waferlens.info(f"{klarf_directory}/lot.001")["wafers"][0]["classes"]


def test_invalid_decisions_and_export_names_are_rejected(station):
    client = create_client(station)
    for invalid_fields in (
        {"items": [99]},
        {"label": " "},
        {"label": "Review"},
        {"boxes": [{"label": "a", "box": [5, 5, 1, 1]}]},
    ):
        response = client.post("/api/decisions", json={"author": "a", "items": [1]} | invalid_fields)
        assert response.status_code in (400, 422)
    assert client.get("/api/exports/..%2Freview.zip").status_code in (404, 422)


def test_acknowledged_labels_survive_a_kill_and_a_full_disk(workspace, run_server):
    acknowledged_labels = []
    rng = random.Random(0)

    def post_random_label(client):
        item_id = rng.randint(1, 12)
        label = f"c{rng.random()}"
        response = client.post("/api/decisions", json={"author": "a", "items": [item_id], "label": label})
        if response.is_success:
            acknowledged_labels.append(label)
        return response

    with run_server(workspace) as (url, process), suppress(httpx.TransportError), httpx.Client(base_url=url) as client:
        threading.Timer(0.7, process.kill).start()
        while True:
            post_random_label(client)

    with run_server(workspace) as (url, process), httpx.Client(base_url=url) as client:
        client.get("/health")
        # A file size limit simulates a full disk.
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
        response = post_random_label(client)
        assert response.status_code == 507
        assert "disk" in response.json()["detail"]
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        assert post_random_label(client).is_success

    station = Station(workspace)
    assert len(acknowledged_labels) > 1
    assert set(acknowledged_labels) <= set(station.decisions.list_labels())
    assert station.database.fetch_rows("PRAGMA integrity_check")[0][0] == "ok"
