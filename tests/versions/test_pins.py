import json
import subprocess
import sys
from pathlib import Path

import pytest

import outsan
from outsan.versions import pins
from outsan.versions.releases import RELEASES, between

pytestmark = pytest.mark.newest


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("4.47", ["transformers==4.47.1", "accelerate==1.2.1"]),
        ("4.47.0", ["transformers==4.47.0", "accelerate==1.2.1"]),
        ("4.40", ["transformers==4.40.2", "accelerate==0.29.3", "numpy<2"]),
        ("5.1", ["transformers==5.1.0", "accelerate==1.12.0"]),
        ("5.10", ["transformers==5.10.4", "accelerate==1.13.0"]),
        ("5.0.0rc1", ["transformers==5.0.0rc1", "accelerate==1.12.0"]),
        ("9.1", ["transformers==9.1.*", f"accelerate>={RELEASES[-1].accelerate}"]),
        ("9.1.2", ["transformers==9.1.2", f"accelerate>={RELEASES[-1].accelerate}"]),
    ],
)
def test_pins(version, expected):
    assert pins(version) == expected


@pytest.mark.parametrize(
    ("version", "message"),
    [
        (4.50, "Pass a string"),
        ("4.5", "too old"),
        ("4.58", "There is no"),
        ("5", "Write it as"),
        (">=4.47", "Write it as"),
    ],
)
def test_a_wrong_version_is_explained(version, message):
    with pytest.raises(outsan.OutsanError, match=message):
        pins(version)


def test_the_releases_between_two():
    assert between("4.56.0", "5.1") == ["4.57.6", "5.0.0"]
    assert between("5.1", "4.56.0") == ["5.0.0", "4.57.6"]
    assert between("4.47.0", "4.47.1") == []
    major, minor, _ = map(int, RELEASES[-1].transformers.split("."))
    assert between(RELEASES[-1].transformers, f"{major}.{minor + 2}") == [f"{major}.{minor + 1}"]


def test_the_example_for_github_runs_without_torch():
    script = Path(__file__).parents[2] / "examples" / "pins" / "github_matrix.py"
    code = f"import runpy, sys; sys.modules['torch'] = None; runpy.run_path({str(script)!r})"
    name, _, value = subprocess.check_output([sys.executable, "-c", code], text=True).partition("=")
    assert name == "releases"
    assert {"version": "4.47", "pins": "transformers==4.47.1 accelerate==1.2.1"} in json.loads(value)
