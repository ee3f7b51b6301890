import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from medcss.cli.main import main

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
