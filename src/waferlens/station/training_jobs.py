"""Starting and monitoring retraining jobs. Each is a subprocess that reports through files in its job directory."""

import json
import pickle
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from waferlens.core.errors import UsageError
from waferlens.formats.storage import is_locked, write_atomically
from waferlens.station.database import get_utc_timestamp
from waferlens.station.training_set import LabelledImage

OUTCOME_FILE = "outcome.json"

_REQUEST_FILE = "request.json"
_LOG_FILE = "log.txt"


@dataclass(frozen=True)
class RetrainingRequest:
    """All inputs of a retraining job, captured before it starts."""

    job_directory: Path
    model_path: Path | None
    load_options: dict[str, Any]  # passed to `waferlens.load`
    data_path: Path | None  # --data: the base dataset, labelled outside the station
    images: list[LabelledImage]
    clean_classes: list[str]
    settings: dict[str, Any]


class RetrainingJobs:
    def __init__(self, workspace: Path) -> None:
        self._jobs_directory = workspace / "trainings"
        self._start_lock = threading.Lock()
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def start_job(self, author: str, **request_fields: Any) -> int:
        """Return the job's id. `request_fields` are the fields of `RetrainingRequest`, except `job_directory`."""
        with self._start_lock:
            if any(job["state"] == "running" for job in self.list_jobs()):
                raise UsageError("A retraining is already running. Wait until it has finished.")
            job_id = max(self._list_job_ids(), default=0) + 1
            job_directory = self._get_job_directory(job_id)
            job_directory.mkdir(parents=True)
            metadata = {
                "format_version": 1,
                "time": get_utc_timestamp(),
                "author": author,
                "started": time.time(),
                "minutes": request_fields["settings"].get("minutes"),
            }
            write_atomically(job_directory / _REQUEST_FILE, json.dumps(metadata).encode())
            command = [sys.executable, "-P", "-m", "waferlens.station.retraining"]
            with (job_directory / _LOG_FILE).open("wb") as log_file:
                process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log_file, stderr=log_file)
                self._processes[job_id] = process
            assert process.stdin
            with process.stdin:
                pickle.dump(RetrainingRequest(job_directory, **request_fields), process.stdin)
        return job_id

    def list_jobs(self) -> list[dict[str, Any]]:
        return [
            self.get_job_status(job_id)
            for job_id in self._list_job_ids()
            if (self._get_job_directory(job_id) / _REQUEST_FILE).exists()
        ]

    def get_job_status(self, job_id: int) -> dict[str, Any]:
        job_directory = self._get_job_directory(job_id)
        if not (job_directory / _REQUEST_FILE).exists():
            raise UsageError(f"Retraining {job_id} does not exist.")
        # A job outlives a killed server. The next server has no process handle, so it checks the directory lock.
        process = self._processes.get(job_id)
        is_running = process.poll() is None if process else is_locked(job_directory)
        status: dict[str, Any] = {"id": job_id} | json.loads((job_directory / _REQUEST_FILE).read_bytes())
        if (job_directory / OUTCOME_FILE).exists():
            status |= json.loads((job_directory / OUTCOME_FILE).read_bytes())
        elif is_running:
            status |= {"state": "running", "seconds": time.time() - status["started"]}
        else:
            status |= {
                "state": "failed",
                "problem": f"The retraining was interrupted; see {job_directory / _LOG_FILE}.",
            }
        return status

    def get_model_path(self, job_id: int) -> Path:
        status = self.get_job_status(job_id)
        if status["state"] != "done":
            raise UsageError(f"Retraining {job_id} has no model to promote: its state is '{status['state']}'.")
        return self._get_job_directory(job_id) / str(status["model"])

    def _get_job_directory(self, job_id: int) -> Path:
        return self._jobs_directory / str(job_id)

    def _list_job_ids(self) -> list[int]:
        return sorted(int(path.name) for path in self._jobs_directory.glob("[0-9]*") if path.name.isdecimal())
