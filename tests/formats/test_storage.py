from contextlib import ExitStack

import pytest
from filelock import FileLock

from waferlens import UsageError
from waferlens.formats.storage import lock_directory, write_atomically


def test_lock_acquired_immediately_after_a_release_is_exclusive(tmp_path, monkeypatch):
    original_release = FileLock.release
    with ExitStack() as second_command:

        def release_and_reacquire_lock(self, *args, **kwargs):
            monkeypatch.undo()
            original_release(self, *args, **kwargs)
            second_command.enter_context(lock_directory(tmp_path))

        with lock_directory(tmp_path):
            monkeypatch.setattr(FileLock, "release", release_and_reacquire_lock)
        with pytest.raises(UsageError, match="Another"), lock_directory(tmp_path):
            pass
    assert not list(tmp_path.iterdir())


def test_write_atomically_accepts_a_file_name_of_maximum_length(tmp_path):
    path = tmp_path / ("x" * 255)
    write_atomically(path, b"content")
    assert path.read_bytes() == b"content"
