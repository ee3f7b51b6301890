"""The encoder's download, from a hub of the test's own on loopback."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from medcss.config import PRESETS, Architecture
from medcss.models.hub import PINS
from medcss.records import read_toml

PINNED, LATER, WEIGHTS = "a" * 40, "b" * 40, b"the weights"
SCRIPT = f"""
from huggingface_hub import constants
from medcss.models import hub
hub.PINS["net"] = hub.Pin("{PINNED}", "{hashlib.sha256(WEIGHTS).hexdigest()}")
print(hub.download_weights("net").read_text())
assert not constants.HF_HUB_DISABLE_TELEMETRY
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.path, str(self.headers).lower()))
        revision = self.path.split("/")[-2]
        data = self.server.files.get(revision, b"")
        self.send_response(200 if data else 404)
        if data:
            self.send_header("X-Repo-Commit", LATER if revision == "main" else revision)
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def download(hub, home):
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "DO_NOT", "DISABLE"))}
    variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "NO_PROXY": "127.0.0.1"}
    variables |= {"HF_HOME": str(home), "HF_TOKEN": "hf_made_up"}
    return subprocess.run([sys.executable, "-c", SCRIPT], env=variables, capture_output=True, text=True)


def test_the_pinned_revision_comes_once_with_no_token_and_no_telemetry(hub, tmp_path):
    hub.files = {PINNED: WEIGHTS, "main": b"retrained"}
    done = download(hub, tmp_path)
    assert (done.returncode, done.stdout) == (0, "the weights\n")
    assert {path for path, _ in hub.requests} == {f"/timm/net/resolve/{PINNED}/model.safetensors"}
    assert not any(word in headers for _, headers in hub.requests for word in ("authorization", "made_up", "torch"))
    hub.requests.clear()
    assert download(hub, tmp_path).stdout == "the weights\n" and not hub.requests


def test_without_that_revision_only_the_same_bytes_will_do(hub, tmp_path):
    hub.files = {"main": WEIGHTS, LATER: WEIGHTS}
    assert download(hub, tmp_path / "same").stdout == "the weights\n"
    hub.files = {"main": b"retrained", LATER: b"retrained"}
    assert "published weights have changed" in download(hub, tmp_path / "other").stderr


def test_the_encoder_of_every_site_and_small_preset_is_pinned():
    presets = [read_toml(file) for file in PRESETS.glob("*.toml") if not file.name.startswith("paper")]
    assert {preset.get("model", {}).get("encoder", Architecture().encoder) for preset in presets} <= PINS.keys()
