import os
import sys

import pytest

from outsan import OutsanError
from outsan.gate.launch import commands
from outsan.gate.sandbox.interpreters import confined
from outsan.gate.sandbox.main_module import START

pytestmark = pytest.mark.newest


@pytest.fixture
def install(project, tmp_path, monkeypatch):
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(folder))
    (folder / "python3").symlink_to(sys.executable)

    def install(text):
        (folder / "tool").write_text(text)
        (folder / "tool").chmod(0o755)
        return folder

    return install


def test_a_script_runs_on_this_interpreter(project):
    for name in ("train.py", "train"):
        (project.folder / name).write_text("print()")
        assert commands.resolve([name, "a b", "-c"]) == [sys.executable, name, "a b", "-c"]


@pytest.mark.parametrize("rest", [["-m", "pkg.train", "x"], ["-uW", "error", "runs.log"], ["-Bc", "pass"]])
def test_python_is_found_on_the_path(install, rest):
    assert commands.resolve(["python3", *rest]) == [f"{install('')}/python3", *rest]


@pytest.mark.parametrize(
    ("head", "interpreter"),
    [
        ("#!/env/bin/python3.11", ["/env/bin/python3.11"]),
        ("#!/usr/bin/env -S python3 -u", ["@/python3", "-u"]),
        ("#!/bin/sh\n'''exec' \"/my env/bin/python\" \"$0\" \"$@\"\n' '''", ["/my env/bin/python"]),
        (
            '#!/bin/sh\n\'\'\'exec\' "$(dirname -- "$(realpath -- "$0")")"/\'python3\' "$0" "$@"',
            ["@/python3"],
        ),
    ],
)
def test_a_console_script_runs_on_its_own_interpreter(install, head, interpreter):
    folder = install(f"{head}\nimport tool\n")
    expected = [word.replace("@", str(folder)) for word in [*interpreter, "@/tool", "sft"]]
    assert commands.resolve(["tool", "sft"]) == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "no script or command"),
        (["missing.py"], "no file 'missing.py'"),
        (["python3", "-X", "dev", "missing.py"], "no file 'missing.py'"),
        (["missing"], "no file or command 'missing'"),
        (["tool"], "not a Python program"),
        ([os.path.realpath("/bin/sh"), "train.sh"], "not a Python program"),
    ],
)
def test_bad_commands(install, words, message):
    install("#!/bin/sh\npython train.py\n")
    with pytest.raises(OutsanError, match=message):
        commands.resolve(words)


def test_only_the_interpreters_own_options_are_changed():
    assert confined(["python", "-IS", "-WE", "x.py", "-I"])[1:] == ["-sB", "-WE", "-c", START, "x.py", "-I"]
    assert confined(["python", "-EmSITE", "-I"])[1:] == ["-BB", "-c", START, "-m", "SITE", "-I"]
