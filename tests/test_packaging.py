"""pyproject.toml says what the code needs, and ships all of the code."""

import ast
import re
import sys
import tomllib
from fnmatch import fnmatch
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parent.parent
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
PROJECT, SETUPTOOLS = PYPROJECT["project"], PYPROJECT["tool"]["setuptools"]
FOLDERS = {package: ROOT / folder for package, folder in SETUPTOOLS["package-dir"].items()}


def name_of(requirement):
    return re.sub(r"[_.]", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def imported(folders):
    """The top-level modules of other people that the code imports, also within functions."""
    modules = set()
    for file in (file for folder in folders for file in folder.rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                modules |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    return {module.partition(".")[0] for module in modules} - {*sys.stdlib_module_names, "medcss", "tests"}


def undeclared(modules, requirements):
    declared, providers = set(map(name_of, requirements)), packages_distributions()
    return {module for module in modules if declared.isdisjoint(map(name_of, providers.get(module, [module])))}


def shipped_files():
    """Each file of the package, with the name of the package that holds it."""
    for package, folder in FOLDERS.items():
        for file in folder.rglob("*"):
            if file.is_file() and "__pycache__" not in file.parts and not file.name.startswith("."):
                yield ".".join([package, *file.relative_to(folder).parent.parts]), file


def test_all_that_the_package_imports_is_declared():
    modules = imported(FOLDERS.values())
    assert "torch" in modules and undeclared(modules, PROJECT["dependencies"]) == set()


def test_all_that_the_tests_import_is_declared():
    requirements = PROJECT["dependencies"] + PROJECT["optional-dependencies"]["dev"]
    assert undeclared(imported([ROOT / "tests"]), requirements) == set()


def test_each_dependency_has_a_lowest_version_for_ci_to_try():
    assert [line for line in PROJECT["dependencies"] if not re.fullmatch(r"[\w-]+>=[\d.]+", line)] == []


def test_every_package_is_listed():
    assert sorted(SETUPTOOLS["packages"]) == sorted({package for package, _ in shipped_files()})


def test_every_file_that_is_not_code_is_package_data():
    patterns = ["*.py", *SETUPTOOLS["package-data"]["*"]]
    assert [file for _, file in shipped_files() if not any(fnmatch(file.name, each) for each in patterns)] == []


def test_the_tests_for_the_lowest_versions_exist():
    for line in (ROOT / ".ci/lowest-tests.txt").read_text().splitlines():
        file, _, name = line.partition("::")
        assert line.startswith("#") or f"def {name}" in (ROOT / file).read_text(encoding="utf-8"), line
