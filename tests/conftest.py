import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings
from medcss.cli.main import main

from medcss import Site
from medcss.phantom import write_cohort

settings.register_profile("medcss", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("medcss")


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def medcss(capsys):
    """Run the command line in this process. An error that would show a traceback fails the test."""

    def run(*arguments, code=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        result = Result(stop.value.code or 0, *capsys.readouterr())
        assert result.code == code, result
        return result

    return run


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MEDCSS_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def real_data():
    if "MEDCSS_DATA" not in os.environ:
        pytest.skip("MEDCSS_DATA does not name the folder of public data sets")
    return Path(os.environ["MEDCSS_DATA"])


@pytest.fixture(scope="session")
def cohorts(tmp_path_factory):
    """Datalists of generated patients, no two of which share one."""
    folder = tmp_path_factory.mktemp("phantom")
    seeds = {"test": range(2), "a": range(10, 21), "b": range(30, 36), "c": range(40, 43)}
    return {name: write_cohort(folder / f"{name}.json", seeds[name]) for name in seeds}


@pytest.fixture(scope="session")
def taught(cohorts, tmp_path_factory):
    """A `branch` site that learned the liver, and then both kidneys from other patients. Do not change it."""
    site = Site.create(tmp_path_factory.mktemp("taught") / "site")
    site.add(cohorts["a"], "liver", iterations=60)
    site.add(cohorts["b"], "right_kidney,left_kidney", iterations=120)
    return site


@pytest.fixture
def site(taught, tmp_path):
    """A copy of that site."""
    return Site.open(shutil.copytree(taught.store.path, tmp_path / "site"))
