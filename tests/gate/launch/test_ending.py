"""What ended a script, against the status that Python gives the same lines by themselves."""

import subprocess
import sys

import pytest

WATCH = """\
from outsan.gate.launch.ending import on_ending
on_ending(lambda error, status: print(type(error).__name__, status))
"""
HANDLED = "try:\n    1 / 0\nexcept ArithmeticError as error:\n    "


def run(source):
    command = [sys.executable, "-c", "import pickle, sys, threading\n" + source]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("pass", "NoneType"),
        ("1 / 0", "ZeroDivisionError"),
        ("sys.exit()", "NoneType"),
        ("sys.exit(3)", "NoneType"),
        ("exit(3)", "NoneType"),
        ("raise SystemExit", "NoneType"),
        ("raise SystemExit(3)", "NoneType"),
        ("raise SystemExit('no data')", "NoneType"),
        ("class Stop(SystemExit): ...\nraise Stop(3)", "NoneType"),
        ("raise pickle.loads(pickle.dumps(SystemExit(3)))", "NoneType"),
        (HANDLED + "sys.exit(0)", "NoneType"),
        (HANDLED + "sys.exit(2)", "ZeroDivisionError"),
        (HANDLED + "raise SystemExit(2) from error", "ZeroDivisionError"),
        (HANDLED + "raise SystemExit(2) from None", "NoneType"),
        (HANDLED + "try: sys.exit(2)\n    except SystemExit: pass", "NoneType"),
        ("try: sys.exit(2)\nexcept SystemExit as stop: assert stop.code == 2", "NoneType"),
        ("threading.Thread(target=sys.exit, args=[3]).start()", "NoneType"),
    ],
)
def test_the_exception_and_the_status_are_reported(source, error):
    plain, watched = run(source), run(WATCH + source)
    assert (watched.returncode, watched.stdout.strip()) == (plain.returncode, f"{error} {plain.returncode}")
    assert bool(watched.stderr) == bool(plain.stderr)
