"""The switch from threads to worker processes, and the fallback for failed workers."""

import os
import time
from functools import partial
from itertools import islice

import pytest

import waferlens
from tests.builders.lots import write_lot
from tests.builders.scenes import create_detection_scene, save_image, write_text_file
from waferlens.core.concurrency import map_in_executor
from waferlens.runs import worker
from waferlens.runs.process_executor import ProcessExecutor, iterate_until_gil_bound


def map_in_processes(function, items, process_count):
    executor = ProcessExecutor(process_count, fallback=lambda item: ("fallback", item))
    return list(map_in_executor(executor, function, items, 4, yield_eagerly=True))


@pytest.mark.parametrize(
    ("seconds_per_item", "busy_cores", "item_count", "expect_early_stop"),
    [(0.004, 1.2, 5000, True), (0.004, 1.9, 5000, False), (0.004, 1.2, 900, False), (0.1, 0.2, 5000, False)],
)
def test_iteration_stops_early_only_for_many_fast_items_with_idle_cores(
    seconds_per_item, busy_cores, item_count, expect_early_stop, monkeypatch
):
    items = iter(range(item_count))
    consumed_items = []
    prefetched_items = []
    monkeypatch.setattr(time, "monotonic", lambda: len(consumed_items) * seconds_per_item)
    monkeypatch.setattr(time, "process_time", lambda: len(consumed_items) * seconds_per_item * busy_cores)
    for item in iterate_until_gil_bound(items, 2, prefetched_items):
        consumed_items.append(item)
    assert bool(prefetched_items) == expect_early_stop
    assert [*consumed_items, *prefetched_items, *items] == list(range(item_count))


def test_item_that_fails_in_a_worker_runs_in_the_fallback():
    assert map_in_processes(partial(divmod, 6), [2, 0, 3], 2) == [(3, 0), ("fallback", 0), (2, 0)]
    assert map_in_processes(os._exit, [1, 2], 1) == [("fallback", 1), ("fallback", 2)]
    assert map_in_processes(partial(os.write, 1), [b"?", b"??"], 1) == [("fallback", b"?"), ("fallback", b"??")]


def test_worker_processes_write_the_same_files_as_threads(classifier, tmp_path, monkeypatch):
    input_directory = tmp_path / "in"
    write_lot(input_directory, range(300, 312))
    save_image(input_directory / "large.png", create_detection_scene(1, 200, 200)[0])
    write_text_file(input_directory / "broken.png", "no")
    fallback_batches = []

    def inspect_and_read_files(output_directory):
        options = {"report": False, "progress": False, "threads": 2, "device": "cpu"}
        waferlens.inspect(classifier, input_directory, output_directory, **options)
        return {path.relative_to(output_directory): path.read_bytes() for path in output_directory.rglob("*.*")}

    def stop_iteration_immediately(pages, _core_count, prefetched_pages):
        prefetched_pages.extend(islice(pages, 2))
        return []

    def create_executor(process_count, fallback):
        def record_fallback(batch):
            fallback_batches.append(batch)
            return fallback(batch)

        return ProcessExecutor(process_count, record_fallback)

    expected_files = inspect_and_read_files(tmp_path / "threads")
    monkeypatch.setattr(worker, "iterate_until_gil_bound", stop_iteration_immediately)
    monkeypatch.setattr(worker, "ProcessExecutor", create_executor)
    monkeypatch.setattr(worker, "_IMAGES_PER_BATCH", 4)
    monkeypatch.setattr(worker, "MAX_SHARED_PIXELS", 2 * 100**2)  # too few for large.png in a worker
    assert inspect_and_read_files(tmp_path / "processes") == expected_files
    assert len(fallback_batches) == 1
