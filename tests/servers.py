"""Servers on loopback that keep what they are sent."""

import socketserver
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

OBJECTS = {"/bucket/data.json": b'{"rows": 9}', "/bucket/model.bin": b"the real model"}


@contextmanager
def serving(server):
    server.daemon_threads, server.block_on_close, server.writes = True, False, []
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


class _Store(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # It keeps a connection open.

    def read(self):
        self.server.reads.append(self.path)
        self.answer(self.server.objects.get(urlsplit(self.path).path))

    def write(self):
        self.server.writes.append((self.command, self.path))
        self.close_connection = True
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.answer(b"")

    def answer(self, body):
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("Last-Modified", self.date_time_string(0))
        self.send_header("ETag", '"1"')
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body or b"")

    do_GET = do_HEAD = read
    do_POST = do_PUT = do_PATCH = do_DELETE = write

    def log_message(self, *_):
        pass


@contextmanager
def object_store():
    """An HTTP server with `objects`. It lists its `reads` and `writes`."""
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), _Store)) as server:
        server.objects, server.reads, server.host = dict(OBJECTS), [], f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        yield server


class _Stream(socketserver.BaseRequestHandler):
    def handle(self):
        while data := self.request.recv(2**16):
            self.server.writes.append(data)
            self.request.sendall(b"ok")


class _Datagram(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.writes.append(self.request[0])


def listener(kind, path=None):
    """A "tcp", "udp" or "unix" server, which lists its `writes`."""
    if kind == "unix":
        return serving(socketserver.ThreadingUnixStreamServer(str(path), _Stream))
    cls, handler = {
        "tcp": (socketserver.ThreadingTCPServer, _Stream),
        "udp": (socketserver.UDPServer, _Datagram),
    }[kind]
    return serving(cls(("127.0.0.1", 0), handler))
