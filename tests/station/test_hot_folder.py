"""When the hot folder inspects a file, and how it recovers from failures."""

import os
import shutil

import pytest

import waferlens
from tests.builders.lots import write_lot, write_tiff_stack
from tests.builders.scenes import create_classified_scene, save_image, write_text_file
from waferlens import UsageError
from waferlens.station import file_watcher, hot_folder
from waferlens.station.file_watcher import DEBOUNCE_SECONDS, INCOMPLETE_TIMEOUT_SECONDS, KLARF_WAIT_SECONDS
from waferlens.station.gallery import ItemFilter
from waferlens.station.station import Station


class HotFolderHarness:
    """A station with a watched directory and a fake clock."""

    def __init__(self, root, model_path):
        self.directory = root / "hot"
        self.directory.mkdir()
        self.workspace = root / "ws"
        self.model_path = model_path
        self.clock_seconds = 0
        self.restart_station()

    def restart_station(self, **options):
        self.station = Station(self.workspace, model=self.model_path, watch=self.directory, **options)

    def poll_once(self):
        self.station.hot_folder.poll(self.station.model)

    def poll_for(self, seconds=DEBOUNCE_SECONDS):
        """Poll, advance the clock by `seconds`, poll again, and return the names of all items."""
        self.poll_once()
        self.clock_seconds += seconds
        self.poll_once()
        return self.list_item_names()

    def list_item_names(self, **filter_fields):
        cards = self.station.gallery.get_page(ItemFilter(**filter_fields), 0, 99)["items"]
        return sorted(card["name"] for card in cards)


@pytest.fixture
def harness(classifier, tmp_path, monkeypatch):
    harness = HotFolderHarness(tmp_path, classifier.path)
    monkeypatch.setattr(file_watcher, "monotonic", lambda: harness.clock_seconds)
    return harness


def save_scene(path, seed=0):
    return save_image(path, create_classified_scene(seed)[0])


def test_image_is_inspected_once_when_complete_and_again_when_changed(harness):
    path = save_scene(harness.directory / "a.png")
    content = path.read_bytes()
    path.write_bytes(content[:-200])
    assert harness.poll_for(100) == []
    assert harness.station.hot_folder.file_watcher.pending_file_count == 1

    path.write_bytes(content)
    assert harness.poll_for(1) == []
    assert harness.poll_for() == ["a.png"]

    os.utime(path, (5, 5))
    harness.restart_station()
    assert harness.poll_for() == ["a.png"]

    save_scene(path, seed=1)
    write_text_file(harness.directory / "incomplete.png", "half")
    assert harness.poll_for() == ["a.png", "a.png"]
    assert harness.poll_for(INCOMPLETE_TIMEOUT_SECONDS)[-1] == "incomplete.png"
    old_item, new_item = harness.station.items.get_items([1, 2])
    assert old_item.get_page(str(path), 0).problem
    assert not new_item.get_page(str(path), 0).problem


@pytest.mark.parametrize("delayed_file_name", ["lot.001", "01.tif"])
def test_lot_is_inspected_when_all_its_files_are_complete(harness, delayed_file_name):
    write_lot(harness.directory, [0, 1, 2])
    delayed_path = harness.directory / delayed_file_name
    content = delayed_path.read_bytes()
    delayed_path.unlink()
    assert harness.poll_for(10) == []

    delayed_path.write_bytes(content[: len(content) // 2])
    assert harness.poll_for(100) == []

    delayed_path.write_bytes(content)
    expected_names = ["01 · 1", "01 · 2", "01 · 3"]
    assert harness.poll_for() == expected_names
    harness.restart_station()
    assert harness.poll_for(INCOMPLETE_TIMEOUT_SECONDS) == expected_names
    assert (harness.workspace / "hot" / "000001" / "lot.001").exists()


def test_tiff_stack_without_klarf_is_delayed_or_ignored_with_only_klarf(harness):
    write_tiff_stack(harness.directory / "s.tif", [0, 1])

    harness.restart_station(only_klarf=True)
    assert harness.poll_for(999) == []

    harness.restart_station()
    assert harness.poll_for() == []
    assert len(harness.poll_for(KLARF_WAIT_SECONDS)) == 2


@pytest.mark.parametrize(
    "interrupted_function",
    ["waferlens.runs.runner.build_image_rows", "waferlens.station.drift.DriftMonitor.record_results"],
)
def test_interrupted_batch_is_finished_after_restart(harness, monkeypatch, interrupted_function):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    names = [save_scene(harness.directory / f"{seed}.png", seed).name for seed in range(4)]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(interrupted_function, raise_interrupt)
        harness.poll_for()

    harness.restart_station()
    assert harness.poll_for() == names


def test_failing_file_gets_an_error_verdict_and_is_retried_after_restart(harness, monkeypatch):
    def inspect_or_raise(model, inputs, *arguments, **options):
        if any(path.endswith("b.png") for path in inputs):
            raise UsageError("needs a reference")
        return waferlens.inspect(model, inputs, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(hot_folder, "inspect", inspect_or_raise)
        for name in ("a.png", "b.png", "c.png"):
            save_scene(harness.directory / name)
        assert harness.poll_for() == ["a.png", "b.png", "c.png"]
        assert harness.list_item_names(verdict="error") == ["b.png"]

        save_scene(harness.directory / "d.png")
        harness.restart_station()
        assert len(harness.poll_for()) == 4
        assert harness.list_item_names(verdict="error") == ["b.png"]

    harness.restart_station()
    assert len(harness.poll_for()) == 4
    assert harness.list_item_names(verdict="error") == []


def test_unwritable_batch_is_retried_without_blocking_later_batches(harness):
    # A directory in place of the lock file makes the first batch fail with an OSError.
    lock_path = harness.workspace / "hot" / "000001" / ".lock"
    write_text_file(lock_path / "file", "")
    save_scene(harness.directory / "a.png")
    with pytest.raises(OSError):
        harness.poll_for()

    save_scene(harness.directory / "b.png")
    for _ in range(2):
        harness.clock_seconds += DEBOUNCE_SECONDS
        with pytest.raises(OSError):
            harness.poll_once()
    assert harness.list_item_names() == ["b.png"]

    shutil.rmtree(lock_path)
    assert harness.poll_for() == ["a.png", "b.png"]


def test_klarf_file_with_a_long_name_is_inspected(harness):
    write_lot(harness.directory, [0, 1], file_name="x" * 246 + ".001")
    assert harness.poll_for() == ["01 · 1", "01 · 2"]
