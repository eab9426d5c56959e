"""Run `waferlens serve` in a subprocess."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx

STARTUP_TIMEOUT_SECONDS = 60


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_server(workspace, *options):
    """Yield an HTTP client for a server on `workspace`, once it answers."""
    port = find_free_port()
    command = [sys.executable, "-m", "waferlens", "serve", str(workspace), "--port", str(port), *map(str, options)]
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    with (
        subprocess.Popen(command) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=STARTUP_TIMEOUT_SECONDS, trust_env=False) as client,
    ):
        try:
            while not is_responding(client):
                assert process.poll() is None, f"the server exited with status {process.returncode}"
                assert time.monotonic() < deadline, f"the server did not start in {STARTUP_TIMEOUT_SECONDS} s"
                time.sleep(0.05)
            yield client
        finally:
            process.terminate()


def is_responding(client):
    try:
        client.get("/health")
    except httpx.TransportError:
        return False
    return True


def get_json(client, route):
    return client.get(route).raise_for_status().json()


def post_json(client, route, **body):
    return client.post(route, json=body).raise_for_status().json()
