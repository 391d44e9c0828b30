import json
import subprocess
import sys
from pathlib import Path

import pytest

from matrix import results

pytest.importorskip("resource", reason="the sweep forks, and limits memory")
pytestmark = pytest.mark.newest

# In a process of its own, since the driver sets the environment and freezes the collector.
SWEEP = """
import os, pathlib, sys
from matrix import driver, results
results.FOLDER = pathlib.Path(sys.argv[1])
run, warmed = results.Run("cell", 4, versions={"torch": "2.2"}), []
def examine(name):
    print("noise")
    warmed.append(name)
    return os._exit(3) if name == "crashes" else warmed
def store(name, entry):
    run.add({name: entry})
    if name == "last":
        os._exit(0)
due = ["first", "crashes", "last", "interrupted"]
driver.sweep(examine, due, warm_up=lambda: examine("warm"), lost=lambda *given: given, store=store)
"""


def test_each_type_starts_from_the_warm_process_and_is_stored_before_the_next(tmp_path):
    command = [sys.executable, "-u", "-c", SWEEP, tmp_path]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[2]) == b""
    assert json.loads((tmp_path / "cell.json").read_text()) == {
        "versions": {"torch": "2.2"},
        "available": 4,
        "entries": {
            "first": ["warm", "first"],
            "crashes": ["crashes", "exit status 3"],
            "last": ["warm", "last"],
        },
    }


def test_a_run_resumes_only_under_the_conditions_that_it_was_stored_with(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "FOLDER", tmp_path)
    stored = {"versions": {"torch": "2.2"}, "entries": {"llama": 1}, "available": 9}
    (tmp_path / "cell.json").write_text(json.dumps(stored))
    assert results.Run("cell", 9, versions={"torch": "2.5"}).entries == {}
    assert results.Run("cell", 9, versions={"torch": "2.2"}, columns=["save"]).entries == {}
    results.Run("cell", 9, versions={"torch": "2.2"}).add({"t5": 2})
    assert results.load("cell") == stored | {"entries": {"llama": 1, "t5": 2}}
