"""The table of other libraries' names is true of the installed versions, and has all that outsan uses."""

import ast
import importlib
import importlib.util
import re
import warnings
from pathlib import Path

import pytest
import transformers

import outsan
from outsan.gate import upstream
from tests.gate.runs import run_of
from tests.gate.wrapped import wrapped_names

LISTED = list(upstream.names())


def imported(module):
    try:
        return importlib.import_module(module)
    except ImportError:
        return None


def unresolved():
    expected = [each for each in LISTED if imported(each.module.partition(".")[0]) and each.is_expected()]
    assert len(expected) > 250
    return [each for each in expected if not (imported(each.module) and each.resolves())]


def test_every_name_resolves():
    assert unresolved() == []


@pytest.mark.filterwarnings("error")
def test_looking_for_missing_names_warns_of_nothing():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        unresolved()  # It imports every module.
    upstream._attributes_used.cache_clear()
    assert upstream.missing() == []


def test_every_wrapped_name_is_listed(monkeypatch, tmp_path):
    with monkeypatch.context() as spying:
        wrapped = wrapped_names(spying, tmp_path)
    unlisted = wrapped - {each[:2] for each in LISTED}
    assert len(wrapped) > 300
    # Some tables pair every verb with every format, and not all of those pairs exist.
    assert [
        each for each in unlisted if imported(each[0]) and upstream.UpstreamName(*each, "").resolves()
    ] == []


@pytest.mark.newest
def test_every_private_name_is_listed():
    nodes = [
        n
        for file in Path(outsan.__file__).parent.rglob("*.py")
        for n in ast.walk(ast.parse(file.read_text()))
    ]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if getattr(node.value, "id", "") in ("self", "cls")}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {
        node.target.id
        for node in nodes
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)
    }
    # Those of a named tuple are public, the parser's only annotates, and the last is put on outsan's errors.
    own |= {"_asdict", "_fields", "_make", "_replace", "_SubParsersAction", "_exit", "_is_shared"}
    calls = [
        node
        for node in nodes
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("attr", ".wrap"))
    ]
    strings = {each.value for call in calls for each in call.args[1:2] if isinstance(each, ast.Constant)}
    private = {
        name for name in {*(node.attr for node in attributes), *strings} if re.match("_[A-Za-z]", name)
    }
    assert private - own - {part for each in LISTED for part in each.name.split(".")} == set()


@pytest.mark.newest
@pytest.mark.parametrize(
    ("name", "verdict"), [("_load_best_model", "inconclusive"), ("call_model_init", "passed")]
)
def test_a_missing_name_is_reported(monkeypatch, name, verdict):
    monkeypatch.delattr(transformers.Trainer, name)
    report = outsan.rehearse(run_of)
    assert report.verdict == verdict
    assert f"This version of transformers.trainer has no Trainer.{name}, which outsan uses." in report.notes
