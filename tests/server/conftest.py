import re
import subprocess
import sys
from contextlib import contextmanager

import pytest


@pytest.fixture
def run_server():
    """Return a context manager that runs `waferlens serve` on a free port, and yields its URL and process."""

    @contextmanager
    def run_server_process(*arguments):
        command = [sys.executable, "-m", "waferlens", "serve", *map(str, arguments), "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                first_line = process.stderr.readline()
                url_match = re.search(r"http://\S+(?=/)", first_line)
                if url_match is None:
                    pytest.fail(first_line + process.stderr.read())
                yield url_match[0], process
            finally:
                process.kill()

    return run_server_process
