"""The download of a backbone, against a mock of the model hub on the loopback interface."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

SCRIPT = "from waferlens.nn.backbones import find_backbone; print(find_backbone('resnet18.a1_in1k').weights_path)"


class MockHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.path, self.headers["User-Agent"]))
        self.send_response(200)
        for name, value in (("X-Repo-Commit", "0" * 40), ("ETag", '"abc"'), ("Content-Length", "2")):
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"{}")

    def do_CONNECT(self):
        self.send_error(407)


@pytest.fixture
def hub():
    with HTTPServer(("127.0.0.1", 0), MockHub) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def download_backbone(cache_directory, **variables):
    inherited_variables = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    environment = inherited_variables | {"HF_HOME": str(cache_directory)} | variables
    return subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)


def test_download_requests_only_the_weights_and_sends_no_telemetry(hub, tmp_path):
    process = download_backbone(tmp_path, HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}")
    assert process.stdout.strip().endswith("model.safetensors"), process.stderr
    assert {path for path, _ in hub.requests} == {"/timm/resnet18.a1_in1k/resolve/main/model.safetensors"}
    assert not any("torch" in user_agent or "agent/" in user_agent for _, user_agent in hub.requests)


def test_download_error_names_its_cause(hub, tmp_path):
    address = f"127.0.0.1:{hub.server_port}"
    process = download_backbone(tmp_path, HF_ENDPOINT=f"https://{address}", HTTPS_PROXY=f"http://{address}")
    message = process.stderr.splitlines()[-1]
    assert "407" in message
    assert "--backbone DIRECTORY" in message
