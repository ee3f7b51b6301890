"""A real `medcss serve` process on loopback, and MONAI Label's own client for it."""

import http.client
import json
import os
import queue
import shutil
import signal
import subprocess
import sys
import threading
import time
import warnings
from contextlib import closing
from pathlib import Path
from urllib.parse import urlparse

import nibabel
import numpy as np
import pytest

from medcss.phantom import patient

MEDCSS = shutil.which("medcss", path=Path(sys.executable).parent)
PATIENCE_SECONDS = 600
"""Only so that a fault cannot hang the suite."""


class Served:
    """The process, with its standard output and error as one log."""

    def __init__(self, site, folder, *options, wrapper=()):
        self.site, self.folder = Path(site), folder
        (folder / "temp").mkdir(parents=True)
        self.process = subprocess.Popen(
            [*wrapper, MEDCSS, "serve", str(site), "--port", "0", *map(str, options)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd=folder,
            env=os.environ | {"TMPDIR": str(folder / "temp"), "PYTHONDONTWRITEBYTECODE": "1"},
            start_new_session=True,
        )
        self.log, self._lines = "", queue.Queue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        self.url = self.wait_for("Serving ").split()[-1]
        self.address = urlparse(self.url).hostname, urlparse(self.url).port

    def _read(self):
        for line in self.process.stdout:
            self.log += line
            self._lines.put(line)
        self._lines.put(None)

    def wait_for(self, text):
        while (line := self._lines.get(timeout=PATIENCE_SECONDS)) is not None:
            if text in line:
                return line
        raise AssertionError(self.log)

    def client(self, client_id="user-xyz"):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # It imports cgi.
            reason = "MONAI Label's client needs Python 3.12 or older, and: pip install --no-deps monailabel"
            module = pytest.importorskip("monailabel.client", reason=reason, exc_type=ImportError)
        return module.MONAILabelClient(self.url, str(self.folder.parent / "downloads"), client_id)

    def request(self, method, path, body=None, headers={}):  # noqa: B006
        """For what that client cannot send. Returns the status and the JSON."""
        with closing(http.client.HTTPConnection(*self.address, timeout=PATIENCE_SECONDS)) as connection:
            connection.request(method, path, body, headers)
            reply = connection.getresponse()
            return reply.status, json.loads(reply.read())

    def signal(self, number):
        """To all its processes, as a terminal or systemd does."""
        os.killpg(self.process.pid, number)

    def wait(self):
        code = self.process.wait(PATIENCE_SECONDS)
        self._reader.join()
        return code

    def close(self):
        if self.process.poll() is None:
            self.signal(signal.SIGKILL)
        self.wait()


@pytest.fixture
def serve(tmp_path):
    if sys.platform == "win32":
        pytest.skip("needs process groups")
    started = []

    def start(site, *options, **more):
        started.append(Served(site, tmp_path / f"server-{len(started)}", *options, **more))
        return started[-1]

    yield start
    for server in started:
        server.close()


@pytest.fixture(scope="session")
def server(taught, tmp_path_factory):
    """One for all the tests that leave the site as it is."""
    if sys.platform == "win32":
        pytest.skip("needs process groups")
    with closing(Served(taught.store.path, tmp_path_factory.mktemp("served") / "server", "--upload", 3)) as served:
        yield served


def write_scan(path, seed):
    image, _ = patient(seed)
    nibabel.Nifti1Image(image.array[0], image.affine).to_filename(path)
    return str(path)


def write_label(path, seed, names):
    """As Slicer submits it. A name that the phantom lacks is an empty segment. Returns the file and the params."""
    image, masks = patient(seed)
    labels = np.zeros(image.shape, np.uint8)
    for value, name in enumerate(names, start=1):
        labels[masks.get(name, False)] = value
    nibabel.Nifti1Image(labels, image.affine).to_filename(path)
    # Slicer counts the segments that it leaves out, such as its scribbles, in idx.
    return str(path), {"label_info": [{"name": name, "idx": n + 3} for n, name in enumerate(names)]}


def submit(client, folder, seed, names, image_id=None):
    image_id = image_id or f"case-{seed}"
    client.upload_image(write_scan(folder / f"scan-{seed}.nii.gz", seed), image_id)
    label, params = write_label(folder / f"label-{seed}.nii.gz", seed, names)
    return client.save_label(image_id, label, params=params)


def refusal(call, *arguments, **options):
    """The text that Slicer would show."""
    with pytest.raises(Exception, match="Status: ") as caught:
        call(*arguments, **options)
    return caught.value.msg


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def finished(client):
    wait_until(lambda: not client.train_status(check_if_running=True))
    return client.train_status()
