"""What ended a script, against the status that Python gives the same lines by themselves."""

import subprocess
import sys

import pytest

from outsan.gate.sandbox.interpreters import confined

pytestmark = pytest.mark.newest

WATCH = """\
from outsan.gate.launch.ending import on_ending
on_ending(lambda error, status: print(type(error).__name__, status))
"""
HANDLED = "try:\n    1 / 0\nexcept ArithmeticError as error:\n    "


def run(source, script, change=list):
    script.write_text("import pickle, sys, threading\n" + source)
    return subprocess.run(change([sys.executable, str(script)]), capture_output=True, text=True, check=False)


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
def test_the_exception_and_the_status_are_reported(source, error, tmp_path):
    plain, watched = run(source, tmp_path / "a.py"), run(WATCH + source, tmp_path / "b.py", confined)
    assert (watched.returncode, watched.stdout.strip()) == (plain.returncode, f"{error} {plain.returncode}")
    assert bool(watched.stderr) == bool(plain.stderr)


@pytest.mark.parametrize(
    "words",
    [["a/b.py"], ["-u", "--", "link.py"], ["-m", "a.b"], ["-uma.b"], ["-W", "error", "-Bm", "a"], ["a"]],
)
def test_the_script_starts_as_under_python(tmp_path, words):
    source = (
        "import sys; print(sys.argv, sys.path[0], __file__, __name__, __package__ or '', sys.warnoptions)"
    )
    (tmp_path / "a").mkdir()
    for name in ("b.py", "__main__.py"):
        (tmp_path / "a" / name).write_text(source)
    (tmp_path / "link.py").symlink_to("a/b.py")
    command = [sys.executable, *words, "-m", "--", "x y"]
    plain, through = (subprocess.check_output(each, cwd=tmp_path) for each in (command, confined(command)))
    assert through == plain
