"""A script that stops the run before it, and one that stops its own children."""

import signal
import subprocess

import pytest

pytestmark = pytest.mark.newest


@pytest.fixture
def earlier_run():
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as process:
        yield process
        process.kill()


@pytest.mark.parametrize(("function", "sign"), [("kill", ""), ("killpg", "-")])
def test_another_process_gets_no_signal_unless_that_is_allowed(project, net, earlier_run, function, sign):
    source = f"import os, signal; os.{function}({earlier_run.pid}, signal.SIGTERM)"
    assert project.run(source).programs == [f"kill -15 {sign}{earlier_run.pid}"]
    assert earlier_run.poll() is None
    assert project.run(source, allowed={"programs": ["kill"]}).programs == []
    assert earlier_run.wait() == -signal.SIGTERM


def test_a_process_that_has_ended_is_missing(project, earlier_run):
    earlier_run.kill()
    earlier_run.wait()
    result = project.run(f"import os; os.kill({earlier_run.pid}, 9)", status=1)
    assert "ProcessLookupError" in result.output


def test_its_own_processes_get_theirs(project, net):
    result = project.run("""
        import os, signal, subprocess, sys
        waiting = [sys.executable, "-c", "import time; time.sleep(600)"]
        child = subprocess.Popen(waiting, start_new_session=True)
        os.killpg(child.pid, signal.SIGTERM)
        assert child.wait() == -signal.SIGTERM

        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        if not os.fork():
            os.kill(os.getppid(), signal.SIGUSR1)
            os._exit(0)
        assert signal.sigtimedwait([signal.SIGUSR1], 60)
    """)
    assert result.programs == []
