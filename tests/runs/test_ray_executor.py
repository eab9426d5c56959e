"""A Ray cluster gives the same results as a local run."""

import json
import signal
import socket
import threading
import time
from contextlib import suppress

import psutil
import pytest

import waferlens
from tests.builders.lots import write_lot
from tests.builders.scenes import write_text_file
from waferlens import UsageError
from waferlens.runs import ray_executor

ray = pytest.importorskip("ray", reason="needs the extra `cluster`")

# While a worker runs a task, Ray names its process after the remote function.
WORKER_PROCESS_TITLE = f"ray::{ray_executor._run_task.__name__}"


@pytest.fixture(scope="module")
def cluster_address():
    context = ray_executor.initialize_ray("local", object_store_memory=2**27, _node_ip_address="127.0.0.1")
    yield context.address_info["address"]
    ray.shutdown()


@pytest.fixture
def fast_settings(backbone):
    return {"epochs": 1, "scale": 0.33, "precision": "f32", "backbone": backbone}


def test_local_cluster_has_no_process_that_queries_cloud_metadata(cluster_address):
    commands = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            commands.append(" ".join(process.cmdline()))
    assert any("gcs_server" in command for command in commands)
    assert not any("dashboard.py" in command or "UsageStatsHead" in command for command in commands)


def test_killed_worker_does_not_change_the_results(cluster_address, classifier, tmp_path):
    klarf_path = write_lot(tmp_path, [*range(30)] * 30)
    cluster_directory = tmp_path / "cluster"
    local_directory = tmp_path / "local"
    killed_pids = []

    def kill_one_worker():
        while not (cluster_directory / "lot.001").exists():
            time.sleep(0.005)
            if not (cluster_directory / "masks").exists():
                continue
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    if " ".join(child.cmdline()).startswith(WORKER_PROCESS_TITLE):
                        child.send_signal(signal.SIGKILL)
                        killed_pids.append(child.pid)
                        return

    threading.Thread(target=kill_one_worker, daemon=True).start()
    for output_directory, cluster in ((cluster_directory, cluster_address), (local_directory, None)):
        waferlens.inspect(classifier, klarf_path, output_directory, cluster=cluster, report=False, progress=False)
    assert killed_pids
    for name in ("results.jsonl", "defects.csv", "lot.001", "masks/01_page7.png"):
        assert (cluster_directory / name).read_bytes() == (local_directory / name).read_bytes()


def test_study_gives_the_same_metrics_and_weights_as_locally(cluster_address, tiny_data, fast_settings, tmp_path):
    setting_lines = "".join(f"{name} = {value!r}\n" for name, value in fast_settings.items())
    study_path = write_text_file(tmp_path / "study.toml", f"seeds = [0]\n[base]\n{setting_lines}")
    local_study = waferlens.study(study_path, tmp_path / "local", data=tiny_data, progress=False)
    cluster_study = waferlens.study(
        study_path, tmp_path / "cluster", data=tiny_data, cluster=cluster_address, progress=False
    )
    assert cluster_study == local_study
    weights_file = f"{local_study['runs'][0]['model']}/weights.safetensors"
    assert (tmp_path / "cluster" / weights_file).read_bytes() == (tmp_path / "local" / weights_file).read_bytes()


@pytest.mark.slow
def test_tune_runs_the_same_trials_as_locally(cluster_address, tiny_data, fast_settings, tmp_path):
    for name, cluster in (("local", None), ("cluster", cluster_address)):
        waferlens.tune("detect", tiny_data, tmp_path / name, trials=5, cluster=cluster, progress=False, **fast_settings)
    local_search = json.loads((tmp_path / "local/trials.json").read_text())
    cluster_search = json.loads((tmp_path / "cluster/trials.json").read_text())
    assert cluster_search == local_search
    assert len(local_search["trials"]) == 5


def test_wrong_address_fails_immediately(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    klarf_path = write_lot(tmp_path, [0])
    with socket.socket() as bound_socket:  # reserves a port on which nothing listens
        bound_socket.bind(("127.0.0.1", 0))
        _, port = bound_socket.getsockname()
        with pytest.raises(UsageError, match="Cannot connect to a Ray cluster"):
            waferlens.inspect(classifier, klarf_path, tmp_path / "out", cluster=f"127.0.0.1:{port}")
