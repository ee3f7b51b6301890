"""Imports point down only, and the lowest layers never need torch."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "medcss"
LAYERS = [
    {"cli"},
    {"server"},
    {"site", "protocols"},
    {"steps"},
    {"training", "inference", "evaluation"},
    {"privacy", "methods"},
    {"store"},
    {"models", "memory"},
    {"preprocessing"},
    {"config", "method_settings", "phantom"},
    {"io", "pictures", "configs"},
    {"records", "kinds", "progress"},
    {"errors"},
]
HEIGHT = {name: -depth for depth, layer in enumerate(LAYERS) for name in layer}
WITHOUT_TORCH = {
    "io",
    "pictures",
    "memory",
    "privacy",
    "store",
    "kinds",
    "config",
    "method_settings",
    "records",
    "errors",
}
CONVERTS_TENSORS = PACKAGE / "io" / "interop.py"
"""It may import torch and MONAI within the functions that convert to and from their types."""


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("part", sorted(HEIGHT.keys() - {"cli", "configs"}))
def test_imports_point_down(part):
    files = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    assert files
    for file in files:
        module = ast.parse(file.read_text(encoding="utf-8"))
        for top, *rest in imports(ast.walk(module)):
            assert top != "medcss" or HEIGHT[rest[0]] <= HEIGHT[part], file
        running = [node for node in module.body if not ast.unparse(node).startswith("if TYPE_CHECKING:")]
        for top, *_ in imports(running if file == CONVERTS_TENSORS else ast.walk(ast.Module(running, []))):
            assert part not in WITHOUT_TORCH or top not in ("torch", "monai", "timm"), file
