"""The child's start and end, in new interpreters."""

import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest

from outsan import OutsanError
from outsan.gate.launch import child
from outsan.gate.sandbox import Sandbox
from tests.gate.projects import snapshot

pytestmark = pytest.mark.newest

FRESH = (sys.executable, "-u")  # With an option, it is not forked.
DESTROY = "import shutil; shutil.rmtree('out'); open('runs.log', 'w').close()\n"
# It leaves a process in a session of its own, as torchrun does, whose parent is gone.
LINGER = f"""{DESTROY}
import os, time
if not os.fork():
    os.setsid()
    if os.fork():
        os._exit(0)
    print(os.getpid(), flush=True)
    time.sleep(100)
os.wait()
"""


def test_it_starts_as_python_would(project, net, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("open('site.txt', 'w').write('chained')")
    (project.folder / "module.py").write_text("")
    source = """
        import os, sys, module
        print(__file__, sys.path[:2], os.getcwd(), sys.argv, repr(sys.stdin.read()), open("site.txt").read())
        assert "torch" not in sys.modules
    """
    result = project.run(source, python=FRESH, env={"PYTHONPATH": str(tmp_path)}, setup="builtins:print")
    folder = str(project.folder)
    assert (
        result.output == f"x\n{folder}/train.py {[folder, str(tmp_path)]} {folder} ['train.py'] '' chained\n"
    )
    assert result.guard.files == (net or "")


def test_the_runs_of_one_command_compile_a_module_once(project, net, tmp_path, capfd):
    source = """if True:
        import sys
        sys.addaudithook(lambda event, args: event == "compile" and print("compiles", end=" "))
        import module
        print(module.VALUE)
    """
    for run, value in enumerate((1, 1, 2)):
        Path("module.py").write_text(f"VALUE = {value}")
        os.utime("module.py", (0, 0))  # Python's own cache would miss this change.
        (folder := tmp_path / "scratch" / str(run)).mkdir(parents=True)
        child.run([*FRESH, "-c", source], Sandbox(folder), setup="builtins:str", argument="")
    assert capfd.readouterr().out == "compiles 1\n1\ncompiles 2\n"
    assert not Path("__pycache__").exists()


def test_it_is_confined_to_the_end(project, net):
    source = """
        import atexit, os
        atexit.register(os.remove, "runs.log")
        class Late:
            def __del__(self, remove=os.remove, path=os.path.abspath("out/config.json")):
                remove(path)
        late = Late()
        try:
            raise KeyboardInterrupt
        finally:
            open("out/train.log", "w").close()
    """
    result = project.run(source, python=FRESH, status=-signal.SIGINT)
    assert result.overwrites == ["out/config.json", "out/train.log", "runs.log"]


@pytest.mark.parametrize("option", ["-I", "-E", "-uS"])
def test_no_option_of_python_skips_it(project, option):
    assert "runs.log" in project.run(DESTROY, python=(sys.executable, option)).overwrites


def test_a_script_that_cannot_be_confined_is_not_run(project, tmp_path):
    result = project.run(f"print('ran')\n{DESTROY}", python=FRESH, setup="missing:function", status=70)
    assert "could not confine" in result.output
    assert "ran\n" not in result.output
    (wrapper := tmp_path / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" -E "$@"\n')
    wrapper.chmod(0o755)
    with pytest.raises(OutsanError, match="ignores PYTHONPATH"):
        project.run(DESTROY, python=(str(wrapper),))
    assert Path("out").exists()


def test_another_environment_gets_outsan_and_nothing_else(project, net, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    source = f"{DESTROY}import outsan.paths, importlib.util; assert not importlib.util.find_spec('pytest')"
    result = project.run(source, python=(str(tmp_path / "env/bin/python"),), env={"PYTHONPATH": ""})
    assert result.guard.files == (net or "")


@pytest.mark.parametrize(
    ("last_line", "options", "status", "description"),
    [
        ("time.sleep(0.2); exit(3)", {}, 3, "exited with status 3"),
        ("time.sleep(0.2); os.kill(os.getpid(), 9)", {}, -9, "was killed by SIGKILL"),
        ("time.sleep(100)", {"timeout": 2}, -9, "ran out of time"),
    ],
)
def test_no_process_is_left(project, last_line, options, status, description):
    result = project.run(LINGER + last_line, python=FRESH, status=status, **options)
    assert result.ending.describe() == description
    assert not psutil.pid_exists(int(result.output))


def test_watch_ends_the_run(project):
    answers = iter([False, True])
    result = project.run("import time; time.sleep(100)", watch=lambda: next(answers), status=-9)
    assert result.ending == child.Ending(-9, timed_out=False, stopped=True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_is_left_when_the_parent_is_ended(project, tmp_path, number):
    Path("train.py").write_text(f"{LINGER}time.sleep(100)")
    parent = """if True:
        import signal, sys
        from outsan.gate.launch import child
        from tests.gate.projects import new_sandbox
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with new_sandbox() as sandbox:
            child.run([sys.executable, "train.py"], sandbox, setup="builtins:str", argument="")
    """
    (scratch := tmp_path / "scratch").mkdir()
    path = os.pathsep.join([str(Path(__file__).parents[3]), *sys.path])
    variables, before = {**os.environ, "PYTHONPATH": path, "TMPDIR": str(scratch)}, snapshot(project.folder)
    with subprocess.Popen([sys.executable, "-c", parent], env=variables, stdout=subprocess.PIPE) as process:
        lingering = int(process.stdout.readline())
        process.send_signal(number)
        process.stdout.read()  # It ends when the keeper, the last to hold the pipe, has gone.
    assert not psutil.pid_exists(lingering)
    assert snapshot(project.folder) == before
    assert not list(scratch.glob("*/*"))
