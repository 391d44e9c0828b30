"""The order of work and the verdicts. The processes are real, but their worker only plays a release."""

import json
import math
import os
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

from outsan.versions import pins, runner
from outsan.versions.environments import BuildError
from outsan.versions.formats import FORMATS
from outsan.versions.releases import between

pytestmark = [
    pytest.mark.newest,
    pytest.mark.skipif(os.name == "nt", reason="it uses shell scripts and signals"),
]

WORKER = """
import json, os, pathlib, subprocess, sys, time
def differ(kind="output", path="loss"):
    result["differences"].append({"kind": kind, "path": path, "message": "a\\n::error::<b>", "cause": "x"})
def find(code):
    result["findings"].append({"code": code, "severity": "error", "path": "", "message": "m"})
def start(argument):
    global job
    job = json.loads(argument)
if __name__ == "__main__":
    from player import job
    role, answer = os.environ["OUTSAN_MATRIX_ROLE"], pathlib.Path(job["folder"], "result.json")
    result = json.loads(answer.read_text()) | {"verdict": "same", "compared": ["outputs"]}
    version = tuple(map(int, result["transformers"].split(".")[:2]))
    exec(job["arguments"][0])
    answer.write_text(json.dumps(result))
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "player.py").write_text(WORKER)
    (tmp_path / "job").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def run(versions, code, *, unbuildable=(), bisect=False, seconds=60, is_script=True):
        def build(self, version):
            if version in unbuildable:
                raise BuildError("no wheel")
            python = tmp_path / version
            pinned = pins(version)[0].removeprefix("transformers==")
            python.write_text(
                f'#!/bin/sh\n[ $# = 2 ] && printf "{pinned}\\n1.0\\n" || exec "{sys.executable}" "$@"'
            )
            python.chmod(0o755)
            return python

        monkeypatch.setattr(runner.MatrixRunner, "_build", build)
        target = str(tmp_path / "player.py") if is_script else "llama"
        job = runner.MatrixTask(target, str(tmp_path / "job"), is_script, [code])
        return runner.MatrixRunner(job, "player", packages=[], seconds=seconds, say=print).run(
            versions, bisect=bisect
        )

    return run


def verdicts(matrix):
    return [result.verdict for result in matrix.results]


def test_a_hang_a_crash_and_a_failed_build_do_not_stop_the_others(run, tmp_path):
    code = f"""
if version == (4, 48):
    if not os.fork():
        while True:
            print(file=open("{tmp_path}/job/alive", "a"), flush=True)
            time.sleep(0.02)
    time.sleep(600)
if version == (4, 49):
    os.kill(os.getpid(), 9)
"""
    matrix = run(["4.47", "4.48", "4.49", "4.50", "4.51"], code, unbuildable=["4.50"], seconds=2)
    assert verdicts(matrix) == ["same", "fails", "fails", "unknown", "same"]
    assert "no result after 2 seconds" in matrix.results[1].reason
    assert matrix.results[2].reason == "it was killed by SIGKILL"
    assert matrix.status == 1
    size = (tmp_path / "job" / "alive").stat().st_size
    time.sleep(0.1)
    assert (tmp_path / "job" / "alive").stat().st_size == size


def test_without_a_baseline_nothing_passes(run):
    matrix = run(["4.47", "4.48"], "if role == 'record': sys.exit(0)")
    assert (verdicts(matrix), matrix.status) == (["unknown", "unknown"], 2)


def test_only_an_error_that_the_baseline_lacks_fails(run):
    matrix = run(["4.47", "4.48", "4.49"], "find('ragged-output')\nif version == (4, 49): find('train-step')")
    assert verdicts(matrix) == ["same", "same", "fails"]
    assert "train-step" in matrix.results[2].reason


def test_data_that_changes_in_the_control_too_is_excused(run):
    code = "if role != 'record': differ('data', 'random')\nif version == (4, 49): differ('data', 'ids')"
    matrix = run(["4.47", "4.48", "4.49"], code)
    assert verdicts(matrix) == ["same", "same", "differs"]
    assert "not compared: random" in matrix.results[1].notes[0]


def test_the_oldest_release_that_can_saves_the_tiny_model(run, tmp_path):
    code = f"""
print(role, *version, file=open({str(tmp_path / "job" / "order")!r}, "a"))
if role == "twin" and version < (4, 48): result["reason"] = "no such model type"
"""
    run(["4.50", "4.49", "4.47", "4.48"], code, is_script=False)
    assert Path(tmp_path, "job", "order").read_text().splitlines()[:3] == [
        "twin 4 47",
        "twin 4 48",
        "record 4 50",
    ]


@pytest.mark.parametrize(
    ("ends", "change", "pair"),
    [
        (["4.37", "5.27"], ">= (5, 0)", ["4.57.6", "5.0.0"]),
        (["4.37", "5.27"], ">= (4, 38)", ["4.37.2", "4.38.2"]),
        (["5.27", "4.37"], "< (5, 10)", ["5.10.4", "5.9.0"]),
    ],
)
def test_bisection_takes_a_logarithmic_number_of_steps(run, ends, change, pair):
    matrix = run(ends, f"if version {change}: differ()", bisect=True)
    assert [[result.transformers for result in found] for found in matrix.changes] == [pair]
    assert len(matrix.results) - 2 <= math.ceil(math.log2(len(between(*ends)) + 1))


def test_bisection_names_the_releases_that_it_could_not_build(run):
    matrix = run(["4.47", "4.51"], "if version >= (4, 50): differ()", bisect=True, unbuildable=["4.49.0"])
    assert FORMATS["text"](matrix).endswith(
        "between 4.48.3 (same) and 4.50.3 (differs). The releases between them could not be compared: 4.49.0."
    )


def test_each_format_holds_every_verdict_and_keeps_text_as_text(run):
    matrix = run(["4.47", "4.48", "4.49"], "if role == 'compare': differ()", unbuildable=["4.49"])
    printed = {name: write(matrix) for name, write in FORMATS.items()}
    assert "\n4.48.3        1.0         differs   x\n" in printed["text"]
    assert "\n::" not in printed["text"]
    assert [line.split()[0] for line in printed["github"].splitlines()] == ["::notice", "::error", "::error"]
    cases = ElementTree.fromstring(printed["junit"]).iter("testcase")
    assert [case[0].tag for case in cases] == ["system-out", "failure", "error"]
    document = json.loads(printed["json"])
    assert (document["format"], document["ok"]) == (1, False)
    assert [
        (each["transformers"], each["verdict"], len(each["differences"]), each["findings"])
        for each in document["environments"]
    ] == [
        ("4.47.1", "same", 0, []),
        ("4.48.3", "differs", 1, []),
        ("4.49.0", "unknown", 0, []),
    ]
