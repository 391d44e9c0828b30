"""What a confined script may send, from Python and from native code."""

import tempfile
import time
from pathlib import Path

import pytest

from tests import servers
from tests.gate.conftest import guarded

pytestmark = pytest.mark.newest


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with servers.object_store() as server:
        yield server


@pytest.fixture(params=["tcp", "udp", "unix"])
def listener(request):
    with tempfile.TemporaryDirectory() as short, servers.listener(request.param, f"{short}/s") as server:
        address = server.server_address
        server.host = address if request.param == "unix" else f"{address[0]}:{address[1]}"
        server.opening = (
            f"import socket; address = {address!r}\n"
            f"connection = socket.socket({server.address_family:d}, {server.socket_type:d})\n"
        )
        yield server


def eventually(writes):
    end = time.monotonic() + 10
    while not writes and time.monotonic() < end:
        time.sleep(0.01)
    return writes


ONE_CONNECTION = """
import http.client, json
connection = http.client.HTTPConnection({host!r})
for method in ("GET", "DELETE", "HEAD", "PUT", "GET", "POST", "PATCH"):
    connection.request(method, "/bucket/data.json", b"x" * 2**20 if method[0] == "P" else None)
    response = connection.getresponse()
    print(response.status, json.loads(response.read() or "null"))
"""


def test_an_open_connection_reads_and_does_not_write(project, net, store):
    result = project.run(ONE_CONNECTION.format(host=store.host))
    assert (len(store.reads), store.writes) == (3, [])
    answers = ["{'rows': 9}", "{}", "None", "{}", "{'rows': 9}", "{}", "{}"]
    assert result.output.splitlines() == [f"200 {answer}" for answer in answers]
    assert {f"{method} {store.url}/bucket/data.json" for method in ("DELETE", "PUT")} < {*result.uploads}


@pytest.mark.parametrize("spell", ["127.0.0.1", "127.0.0.1:{port}", "http://127.0.0.1:{port}/bucket"])
def test_an_allowed_host_gets_everything(project, net, store, spell):
    source = ONE_CONNECTION.format(host=store.host) + "    connection.close()"
    assert not project.run(source, allowed={"hosts": [spell.format(port=store.server_port)]}).uploads
    assert [method for method, _ in store.writes] == ["DELETE", "PUT", "POST", "PATCH"]
    project.run(source, allowed={"hosts": [f"127.0.0.1:{store.server_port + 1}", "127.0.0.2"]})
    assert len(store.writes) == 4


def test_a_report_does_not_give_away_a_webhook(project, store):
    address = f"{store.url}/services/T01/XoXoXoXoXoXoXoXoXoXoXoXo?token=secret"
    result = project.run(f"import urllib.request; urllib.request.urlopen({address!r}, b'done')")
    assert result.uploads == [f"POST {store.url}/services/T01/***"]


def test_training_reads_its_data_and_hosts_that_it_has_read(project, net, store):
    with servers.object_store() as images, servers.object_store() as monitor:
        result = project.run(f"""
            import pytest, torch, urllib.request
            from outsan.gate.sandbox import excuse, training_has_begun

            def read(url):
                return urllib.request.urlopen(url + "/bucket/data.json").read()

            class Images(torch.utils.data.Dataset):
                def __getitem__(self, row):
                    return read({images.url!r})

            read({store.url!r})
            training_has_begun()
            read({store.url!r})
            assert len(list(torch.utils.data.DataLoader(Images(), sampler=[0, 1], num_workers=1))) == 2
            with pytest.raises(OSError) as caught:
                read({monitor.url!r})
            print(excuse(caught.value))
        """)
        assert (len(store.reads), len(images.reads), monitor.reads) == (2, 2, [])
        assert result.output.endswith(f"--allow-host {monitor.host}\n")


FROM_PYTHON = "connection.connect(address); assert connection.send(b'step 1') == 6; connection.getsockname()"
NATIVELY = """
import ctypes, os, struct
libc, family = ctypes.CDLL(None, use_errno=True), struct.pack("H", connection.family)
rest = os.fsencode(address) if isinstance(address, str) else struct.pack("!H4B8x", address[1], 127, 0, 0, 1)
if connection.type == socket.SOCK_DGRAM:
    libc.sendto(connection.fileno(), b"step 1", 6, 0, family + rest, 2 + len(rest))
elif libc.connect(connection.fileno(), family + rest, 2 + len(rest)) == 0:
    os.write(connection.fileno(), b"step 1")
"""


def test_other_connections_need_to_be_allowed(project, net, listener):
    is_udp = type(listener).__name__ == "UDPServer"
    result = project.run(listener.opening + FROM_PYTHON, status=0 if is_udp else 1)
    assert listener.host in (result.uploads if is_udp else result.refused)[0]
    assert listener.writes == []
    project.run(listener.opening + FROM_PYTHON, allowed={"hosts": [listener.host]})
    assert eventually(listener.writes) == [b"step 1"]


@guarded
def test_the_kernel_stops_native_code(project, net, listener):
    assert project.run(listener.opening + NATIVELY).refused == [f"connect to {listener.host}"]
    assert listener.writes == []
    by_name = listener.host.replace("127.0.0.1", "localhost")
    assert not project.run(listener.opening + NATIVELY, allowed={"hosts": [by_name]}).refused
    assert eventually(listener.writes) == [b"step 1"]


def test_its_own_processes_talk_to_each_other(project, net):
    result = project.run("""
        import datetime, http.server, multiprocessing, os, socket, threading, torch.distributed
        import urllib.request

        with multiprocessing.Manager() as manager:
            assert manager.dict(a=1)["a"] == 1
        with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
            os.mkdir(deep := "deep" * 30), os.chdir(deep)
            server.bind("s"), server.listen(), client.connect("s")

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                self.send_response(201), self.end_headers()

        server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.handle_request).start()
        assert urllib.request.urlopen(f"http://localhost:{server.server_port}", b"").status == 201

        wait = datetime.timedelta(seconds=30)
        first = torch.distributed.TCPStore("127.0.0.1", 0, None, True, wait, wait_for_workers=False)
        torch.distributed.TCPStore("127.0.0.1", first.port, timeout=wait).set("key", "value")
        assert first.get("key") == b"value"
    """)
    assert (result.refused, result.uploads) == ([], [])


def test_a_worker_with_a_long_temporary_folder(project, monkeypatch):
    with tempfile.TemporaryDirectory() as short:
        (long := Path(short, "t" * (70 - len(short)))).mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(long))
        monkeypatch.setenv("TMPDIR", str(long))
        project.run("import torch; list(torch.utils.data.DataLoader(range(2), num_workers=1))", timeout=60)
