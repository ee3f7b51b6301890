"""The installed command in a shell: version, completion, colours, start-up, and a machine without internet."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from medcss import Site
from medcss.models.hub import download_weights
from tests.helpers import linux, new_site

MEDCSS = shutil.which("medcss", path=Path(sys.executable).parent)
COLOUR = re.compile(r"\x1b\[[\d;]*3\dm")


def shell(*arguments, **variables):
    inherited = {name: value for name, value in os.environ.items() if "COLOR" not in name}
    return subprocess.run([MEDCSS, *map(str, arguments)], capture_output=True, text=True, env=inherited | variables)


def test_version():
    assert shell("--version").stdout == f"medcss {version('medcss')}\n"


@pytest.mark.parametrize(
    ("typed", "offered"), [("medcss e", {"evaluate", "export"}), ("medcss add --mi", {"--minutes"})]
)
def test_bash_completes_commands_and_options(typed, offered):
    done = shell(_MEDCSS_COMPLETE="complete_bash", COMP_WORDS=typed, COMP_CWORD=str(typed.count(" ")))
    assert set(done.stdout.split()) == offered


@linux
def test_colours_show_on_a_terminal_only_and_yield_to_no_color(tmp_path):
    def error(**variables):
        return shell("status", tmp_path / "nowhere", TERM="xterm", **variables).stderr

    assert COLOUR.search(error(TTY_COMPATIBLE="1"))
    assert not COLOUR.search(text := error(TTY_COMPATIBLE="1", NO_COLOR="1")) and "nowhere" in text
    assert "\x1b" not in error()


@pytest.mark.parametrize("command", ["--help", "status", "audit"])
def test_reports_start_without_torch(taught, command):
    done = shell(command, taught.store.path, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "typer" in imported and not imported & {"torch", "scipy", "matplotlib"}


def test_without_internet_add_names_the_file_to_bring_and_then_works_from_it(taught, cohorts, tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    task = (cohorts["test"], "--structures", "liver", "--iterations", 1)
    done = shell("add", new_site(tmp_path / "online").store.path, *task, **offline)
    assert done.returncode == 1 and done.stderr.startswith(
        "error: the encoder resnet18.a1_in1k could not be downloaded"
    )

    shutil.copy(download_weights("resnet18.a1_in1k"), tmp_path)
    site = new_site(tmp_path / "offline", settings='weights = "model.safetensors"')
    assert shell("add", site.store.path, *task, **offline).returncode == 0
    assert Site.open(site.store.path).store.steps[0].record.encoder_hash == taught.store.steps[0].record.encoder_hash
