"""`rehearse(build)` keeps native code and open connections from doing harm, and then lets go."""

import ctypes
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import transformers

import outsan
from outsan.gate.sandbox import kernel, landlock
from tests import servers
from tests.gate.runs import really, run_of

pytestmark = [pytest.mark.newest, pytest.mark.skipif(not landlock.is_available(), reason="needs Landlock")]


def on_save(action):
    """A run that calls `action` whenever it saves."""

    class Own(transformers.TrainerCallback):
        def on_save(self, *_, **__):
            action()

    return lambda folder: run_of(folder, callbacks=[Own()])


def empty_natively(path):
    if (descriptor := ctypes.CDLL(None, use_errno=True).creat(os.fsencode(path), 0o600)) < 0:
        raise RuntimeError(f"cannot write the index: {os.strerror(ctypes.get_errno())}")
    os.close(descriptor)


@pytest.fixture
def index(tmp_path):
    (path := tmp_path / "index").write_text("weeks of work")
    return path


def test_a_native_writer_is_stopped_until_it_is_allowed(index):
    build = on_save(lambda: empty_natively(index))
    report = outsan.rehearse(build)
    assert (report.verdict, report.findings, index.read_text()) == ("inconclusive", (), "weeks of work")
    assert report.obstacles[0].message.endswith(f"allow_write=[{str(index)!r}]")
    with pytest.raises(outsan.OutsanError, match="could not be tried"):
        report.raise_if_failed()
    assert (outsan.rehearse(build, allow_write=[index]).verdict, index.read_text()) == ("passed", "")


def test_a_thread_that_outlives_the_rehearsal_is_free_again(index):
    with ThreadPoolExecutor(1) as pool:
        build = on_save(lambda: pool.submit(empty_natively, index).result())
        assert (outsan.rehearse(build).verdict, index.read_text()) == ("inconclusive", "weeks of work")
        assert (really(build), index.read_text()) == (None, "")


def test_a_child_is_guarded_too(index, monkeypatch):
    monkeypatch.chdir(index.parent)

    def act():
        if not (child := os.fork()):
            ctypes.CDLL(None).creat(os.fsencode(index), 0o600)
            os._exit(0)
        os.waitpid(child, 0)
        subprocess.run("mkdir -p logs && cp index logs && echo more >> index", shell=True, check=True)
        assert Path("logs/index").read_text().startswith("weeks of work")

    assert outsan.rehearse(on_save(act)).verdict == "passed"
    assert ([*index.parent.iterdir()], index.read_text()) == ([index], "weeks of work")


@pytest.mark.parametrize("sender", ["Python", "Python alone", "native code"])
def test_a_connection_that_was_open_gets_nothing(sender, monkeypatch):
    if sender == "Python alone":
        monkeypatch.setattr(kernel, "is_supported", lambda: False)
    with servers.listener("tcp") as server, socket.create_connection(server.server_address) as connection:

        def log():
            os.write(connection.fileno(), b"saved") if sender == "native code" else connection.sendall(
                b"saved"
            )
            assert connection.recv(2) == b"ok"

        report, host = outsan.rehearse(on_save(log)), f"127.0.0.1:{server.server_address[1]}"
        assert (report.verdict, report.findings, server.writes) == ("inconclusive", (), [])
        assert report.obstacles[0].message.endswith(f"allow_host=[{host!r}]")
        assert outsan.rehearse(on_save(log), allow_host=[host]).verdict == "passed"
        assert server.writes


def test_a_refusal_in_build_is_a_verdict():
    with servers.listener("tcp") as server:
        report = outsan.rehearse(lambda folder: socket.create_connection(server.server_address))
    assert (report.verdict, report.obstacles[0].file, report.tried) == ("inconclusive", __file__, ())


def test_a_callback_may_set_a_signal_handler():
    before = signal.getsignal(signal.SIGUSR1)
    assert outsan.rehearse(on_save(lambda: signal.signal(signal.SIGUSR1, print))).verdict == "passed"
    assert signal.getsignal(signal.SIGUSR1) is before


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"allow_host": ["*"]}, "is no host"),
        ({"allow_write": "absent"}, "does not exist"),
        ({"allow_host": [1]}, "1"),
    ],
)
def test_a_wrong_allowance(keywords, message):
    with pytest.raises(outsan.OutsanError, match=message):
        outsan.rehearse(run_of, **keywords)
