"""Imports point up the layout only, and foreign libraries stay where they belong."""

import ast
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

pytestmark = pytest.mark.newest
SOURCE = Path(__file__).parent.parent / "src" / "outsan"
CORE = ["lazy", "errors", "paths", "registry", "undo", "caches", "plain", "collect", "trainer", "predictions"]
GATE = ["__init__", "upstream", "hooks", "callers", "sandbox", "failure", "journal", "launch"]
GATE += ["on_cpu", "jobs", "checks", "report", "drivers"]
LAYERS = [*CORE, "testing", *(f"gate.{name}" for name in GATE), "versions", "__init__", "cli"]
LAYERS += ["pytest_plugin", "__main__"]


def layer_of(names):
    """The layer of a dotted name inside outsan."""
    if names[:1] == ["gate"]:
        return f"gate.{names[1] if names[1:] else '__init__'}"
    return names[0] if names and names[0] in LAYERS else "__init__"


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "write the import in full"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("file", sorted(SOURCE.rglob("*.py")), ids=lambda file: str(file.relative_to(SOURCE)))
def test_imports(file):
    layer = layer_of(list(file.relative_to(SOURCE).with_suffix("").parts))
    module = ast.parse(file.read_text())
    for package, *inside in imports(ast.walk(module)):
        if package == "outsan":
            reached = layer_of(inside)
            assert LAYERS.index(reached) <= LAYERS.index(layer), f"{layer} imports {reached}"
        assert package != "packaging" or layer in ("testing", "versions"), f"{layer} compares versions"
    if file.name != "strategies.py":
        assert not {name[0] for name in imports(module.body)} & {
            "transformers",
            "accelerate",
            "hypothesis",
            "numpy",
        }


def test_no_class_name_has_two_meanings():
    modules = (ast.parse(file.read_text()) for file in SOURCE.rglob("*.py"))
    names = Counter(node.name for module in modules for node in module.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_rules_reports_and_the_childs_start_need_no_torch():
    code = "import sys, outsan.gate.drivers.command; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
