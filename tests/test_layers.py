"""Imports point up the layout only, and foreign libraries stay where they belong."""

import ast
from pathlib import Path

import pytest

SOURCE = Path(__file__).parent.parent / "src" / "outsan"
LAYERS = ["lazy", "errors", "paths", "registry", "caches", "plain", "collect", "training", "predictions"]
LAYERS += ["testing", "scripts", "checks", "versions", "__init__", "cli", "pytest_plugin", "__main__"]


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "write the import in full"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("file", sorted(SOURCE.rglob("*.py")), ids=lambda file: str(file.relative_to(SOURCE)))
def test_imports(file):
    layer = file.relative_to(SOURCE).parts[0].removesuffix(".py")
    module = ast.parse(file.read_text())
    for package, *inside in imports(ast.walk(module)):
        if package == "outsan":
            reached = inside[0] if inside and inside[0] in LAYERS else "__init__"
            assert LAYERS.index(reached) <= LAYERS.index(layer), f"{layer} imports {reached}"
        assert package != "packaging" or layer in ("testing", "versions"), f"{layer} compares versions"
    if file.name != "strategies.py":
        assert not {name[0] for name in imports(module.body)} & {
            "transformers",
            "accelerate",
            "hypothesis",
            "numpy",
        }
