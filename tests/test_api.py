"""The names at the top of the package: each has an example that runs, and none is imported before it is asked for."""

import doctest
import subprocess
import sys

import pytest

import medcss


@pytest.mark.parametrize("name", medcss.__all__)
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    public, runner = getattr(medcss, name), doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    assert ">>>" in public.__doc__
    for number, example in enumerate(doctest.DocTestFinder().find(public, name, globs={name: public})):
        (folder := tmp_path / str(number)).mkdir()
        monkeypatch.chdir(folder)
        assert not runner.run(example).failed


def test_names_are_imported_on_first_use():
    program = """
import sys, medcss
assert "numpy" not in sys.modules and "Site" in dir(medcss) and not hasattr(medcss, "Sight")
from medcss import MedcssError, Predictor, Segmentation, Site, Volume, audit, check, convert
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
