"""Throughput, latency and crash recovery of the review station, on a server that the benchmark starts."""

import http.client
import json
import random
import re
import shutil
import sqlite3
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import waferlens
from benchmarks.context import Context
from benchmarks.datasets import list_files
from benchmarks.measurement import WAFERLENS, Table, format_median, measure_rates, run_command, time_call

_INGEST_TIMEOUT = 600  # seconds


@dataclass(frozen=True)
class Server:
    port: int
    process: subprocess.Popen[str]

    def get_peak_megabytes(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) // 1024


class Client:
    """A minimal HTTP client, because it shares the processor with the server."""

    def __init__(self, server: Server) -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", server.port)

    def send_request(self, path: str, body: bytes | dict[str, Any] | None = None) -> tuple[int, bytes]:
        """Send a GET request, or a POST request if there is a `body`. Return the response's status and body."""
        if isinstance(body, dict):
            self._connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        else:
            self._connection.request("GET" if body is None else "POST", path, body)
        response = self._connection.getresponse()
        return response.status, response.read()


@contextmanager
def start_server(*arguments: object) -> Iterator[Server]:
    command = [*WAFERLENS, "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            first_line = process.stderr.readline()
            match = re.search(r":(\d+)/", first_line)
            if not match:
                raise SystemExit(f"`waferlens serve` printed no URL: {first_line}")
            yield Server(int(match[1]), process)
        finally:
            process.kill()


def upload_files(server: Server, files: Sequence[Path], client_count: int = 8, backoff: float = 0) -> Counter[int]:
    """Return the count of each HTTP status. A client waits for `backoff` seconds after a rejected request."""

    def run_client(client_index: int) -> Counter[int]:
        client = Client(server)
        status_counts: Counter[int] = Counter()
        for file in files[client_index::client_count]:
            status, _ = client.send_request("/api/inspect", file.read_bytes())
            status_counts[status] += 1
            if status != 200:
                time.sleep(backoff)
        return status_counts

    with ThreadPoolExecutor(client_count) as executor:
        return sum(executor.map(run_client, range(client_count)), Counter())


def measure_station(context: Context) -> Table:
    """The HTTP API under load, the gallery with 100,000 defects, and recovery from SIGKILL."""
    yield "Measure", "Figure"
    model = context.train_default_detector().load()
    run_directory = context.create_scratch_directory()
    yield from _measure_api(context, model, run_directory)
    yield from _measure_gallery(context, model, run_directory)
    yield from _measure_crash_recovery(context, model)


def _measure_api(context: Context, model: waferlens.Model, run_directory: Path) -> Table:
    files = list_files(context.get_data("deeppcb/images/test"))
    run_batch = partial(waferlens.inspect, model, files, run_directory, overwrite=True, report=False, progress=False)
    with start_server(context.create_scratch_directory(), "--model", model.path) as server:
        upload_files(server, files[:32])  # compiles the engine
        rates = measure_rates({"batch": run_batch, "api": partial(upload_files, server, files)}, len(files))
        yield "A batch run", f"{format_median(rates['batch'])} images per second"
        yield "The API with 8 clients", f"{format_median(rates['api'])} images per second"
        initial_megabytes = server.get_peak_megabytes()
        statuses = {status for _ in range(3) for status in upload_files(server, files * 8, 200, backoff=0.1)}
        yield f"200 clients, 3 × {8 * len(files):,} uploads: HTTP statuses", ", ".join(map(str, sorted(statuses)))
        yield "Peak memory before and after them", f"{initial_megabytes} MB, {server.get_peak_megabytes()} MB"


def _measure_gallery(context: Context, model: waferlens.Model, run_directory: Path) -> Table:
    item_count = context.scale_count(100_000, minimum=60)
    workspace = context.create_scratch_directory()
    _write_repeated_results(run_directory, item_count, workspace)
    label = model.classes[0]
    queries = ["", f"offset={max(0, item_count - 100)}", "verdict=review", "verdict=error", "status=reviewed"]
    queries += ["lot=L7", "wafer=W3", f"label={label}", f"label={label}&offset=9000"]
    queries += [f"label={label}&lot=L7&wafer=W3&verdict=pass"]
    start_time = time.perf_counter()
    with start_server(workspace) as server:
        yield f"Ingesting {item_count:,} defects", f"{time.perf_counter() - start_time:.0f} s"
        client = Client(server)

        def send_checked_request(path: str, body: dict[str, Any] | None) -> None:
            status, response_body = client.send_request(path, body)
            assert status == 200, f"{path} returned {status}: {response_body!r}"

        def measure_latency(paths: list[str], body: dict[str, Any] | None = None) -> float:
            return max(time_call(send_checked_request, path, body) for path in paths for _ in range(5))

        gallery_seconds = measure_latency([f"/api/items?{query}" for query in queries])
        yield "Ten gallery pages and filters, at worst", f"{1000 * gallery_seconds:.0f} ms"
        decision = {"author": "a", "items": list(range(1, 61)), "label": label}
        yield "A decision on 60 defects, at worst", f"{1000 * measure_latency(['/api/decisions'], decision):.0f} ms"
        yield "The map of all defects, at worst", f"{1000 * measure_latency(['/api/map']):.0f} ms"
        yield "Grouping 400 defects by their pixels, at worst", f"{measure_latency(['/api/groups']):.1f} s"


def _write_repeated_results(run_directory: Path, item_count: int, output_directory: Path) -> None:
    """Repeat the results of a run, spread over lots of 25 wafers with 200 defects each."""
    results = [json.loads(line) for line in (run_directory / "results.jsonl").read_text().splitlines()]
    rng = random.Random(0)
    with (output_directory / "results.jsonl").open("w") as file:
        for index in range(item_count):
            site = {
                "klarf": "a",
                "lot": f"L{index // 5000}",
                "wafer": f"W{index // 200 % 25}",
                "wafer_index": index // 200,
                "x_um": rng.uniform(-1e5, 1e5),
                "y_um": rng.uniform(-1e5, 1e5),
                "die_x": 0,
                "die_y": 0,
                "row": index,
                "defect_id": index,
            }
            verdict = rng.choice(["defect"] * 8 + ["review", "pass"])
            overrides = {"verdict": verdict, "reason": "unsure", "score": rng.random(), "site": site}
            print(json.dumps(results[index % len(results)] | overrides), file=file)


def _measure_crash_recovery(context: Context, model: waferlens.Model) -> Table:
    kill_count, image_count = context.scale_count(20, minimum=2), context.scale_count(600, minimum=20)
    lot = waferlens.simulate(context.create_scratch_directory(), kind="lot", images=image_count, progress=False)
    command = [*WAFERLENS, "inspect", str(model.path), str(lot), "--no-report", "--resume", "--out"]
    complete_run = context.create_scratch_directory()
    duration = run_command(*command, complete_run).seconds

    rng = random.Random(0)
    is_identical = True
    remaining_kills = kill_count
    output_directory = context.create_scratch_directory()
    while remaining_kills:
        with subprocess.Popen([*command, output_directory], stdout=subprocess.DEVNULL) as process:
            try:
                process.wait(rng.uniform(0.1, 0.5 * duration + 1))
            except subprocess.TimeoutExpired:
                process.kill()
                remaining_kills -= 1
        if process.returncode >= 0 or not remaining_kills:
            run_command(*command, output_directory)
            is_identical &= _read_directory(output_directory) == _read_directory(complete_run)
            output_directory = context.create_scratch_directory()
    yield f"{kill_count} kills of `inspect`: resumed runs are byte-identical", "yes" if is_identical else "no"

    workspace, watched_directory = context.create_scratch_directory(), context.create_scratch_directory()
    arguments = (workspace, "--model", model.path, "--watch", watched_directory, "--run", complete_run)
    acknowledged_authors: set[str] = set()
    for index in range(kill_count):
        if index % 2:
            shutil.copytree(lot, watched_directory / str(index))
        with start_server(*arguments) as server:
            threading.Timer(rng.uniform(0.1, 6), server.process.kill).start()
            acknowledged_authors |= _label_until_disconnected(server, image_count, rng)
    expected_count = image_count * (1 + kill_count // 2)
    with start_server(*arguments) as server:
        _wait_for_items(server, expected_count)
        time.sleep(8)  # so that the file watcher can add any duplicates
    with closing(sqlite3.connect(workspace / "review.db")) as database:
        rows = database.execute("SELECT author FROM actions JOIN decisions ON action = actions.id")
        stored_count = len(acknowledged_authors & {author for (author,) in rows})
        (item_count,) = database.execute("SELECT count(*) FROM items").fetchone()
    yield (
        f"{kill_count} kills of the server: acknowledged labels kept",
        f"{stored_count:,} of {len(acknowledged_authors):,}",
    )
    yield "Results stored after them", f"{item_count:,} of {expected_count:,}"


def _label_until_disconnected(server: Server, item_count: int, rng: random.Random) -> set[str]:
    """Return the authors of the acknowledged decisions. Each decision has a unique author."""
    client = Client(server)
    authors = set()
    with suppress(OSError, http.client.HTTPException):
        while True:
            author = str(rng.random())
            decision = {"author": author, "items": [rng.randint(1, item_count)], "label": "x"}
            if client.send_request("/api/decisions", decision)[0] == 200:
                authors.add(author)
            time.sleep(0.02)
    return authors


def _wait_for_items(server: Server, expected_count: int) -> None:
    client = Client(server)
    deadline = time.monotonic() + _INGEST_TIMEOUT
    while time.monotonic() < deadline:
        if json.loads(client.send_request("/api/state")[1])["counts"]["items"] >= expected_count:
            return
        time.sleep(0.5)


def _read_directory(directory: Path) -> dict[Path, bytes]:
    files = [path for path in list_files(directory) if not path.name.startswith(".")]
    return {path.relative_to(directory): path.read_bytes() for path in files}
