"""HTTP requests that read go out. Any other is not sent, and gets an empty success.

Each client is wrapped where it still knows the method. `sockets` refuses one that is not listed here.
"""

from __future__ import annotations

import io
import os
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from outsan.gate.hooks import Table, Wrapper
from outsan.gate.sandbox.allowed import spelled
from outsan.gate.sandbox.ledger import Ledger, callers, frames, without_secrets
from outsan.gate.sandbox.peers import Peer, Peers
from outsan.gate.sandbox.sockets import approved

_HUB_CLIENTS = ("huggingface_hub.", "transformers.utils.hub")
_DATA_READERS = ("torch.utils.data.", "accelerate.data_loader", "datasets.", "fsspec.", "s3fs.", "gcsfs.")


class _Success(NamedTuple):
    """The least that a client accepts as an answer."""

    body: bytes
    kind: str

    @classmethod
    def for_request(cls, headers: Any) -> _Success:
        names = _names(headers)
        # S3's clients repeat a request whose answer is no XML, and send a large file under this id.
        if any(name.startswith("x-amz-") for name in names) and "x-amz-target" not in names:
            return cls(b"<Result><UploadId>0</UploadId></Result>", "application/xml")
        return cls(b"{}", "application/json")

    @property
    def headers(self) -> dict[str, str]:
        size = str(len(self.body))
        return {"Content-Type": self.kind, "Content-Length": size, "ETag": '"0"', "Connection": "close"}

    def serve(self, connect: Callable[[], socket.socket]) -> None:
        """Answer one connection in the background, and discard what arrives there."""
        head = "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())

        def answer() -> None:
            with suppress(OSError), connect() as connection:
                connection.recv(2**16)
                connection.sendall(f"HTTP/1.1 200 OK\r\n{head}\r\n".encode() + self.body)
                while connection.recv(2**20):
                    pass

        threading.Thread(target=answer, daemon=True).start()


class HttpClients:
    def __init__(self, journal: Ledger, peers: Peers) -> None:
        self._journal, self._peers = journal, peers

    def table(self) -> Table:
        transports = {
            "HTTPTransport.handle_request": self._httpx,
            "AsyncHTTPTransport.handle_async_request": self._httpx_async,
        }
        return {
            "http.client": {
                "HTTPConnection.putrequest": self._http_client,
                **{f"HTTPConnection.{name}": _approved for name in ("connect", "send")},
            },
            "urllib3.connectionpool": {"HTTPConnectionPool.urlopen": self._urllib3},  # requests and boto3.
            **dict.fromkeys(("httpx", "httpx2"), transports),
            "aiohttp.client": {"ClientSession._request": self._aiohttp},
        }

    def _goes_out(self, method: str, url: str, headers: Any = None) -> bool:
        """Judge a request. One that stays here is noted, or raises if no empty answer can stand for it."""
        address, method = urlsplit(url), method.upper()
        peer = Peer(
            address.hostname or "", address.port or (443 if address.scheme in ("https", "wss") else 80)
        )
        host = spelled(peer.host, address.port)
        if self._peers.is_named(peer) or self._peers.is_own(peer):
            return True
        text = f"{method} {address.scheme}://{host}{without_secrets(address.path)}"
        if "upgrade" in _names(headers):
            raise self._journal.refuse(f"open a WebSocket to {host}", ("host", host))
        modules = list(callers())
        is_hub = any(module.startswith(_HUB_CLIENTS) for module in modules)
        if method not in ("GET", "HEAD") and not (is_hub and "/paths-info/" in address.path):
            self._peers.mark("withheld", host, address.path)
            self._journal.leave_out("uploads", text, ("host", host))
            return False
        is_data = any(module.startswith(_DATA_READERS) for module in modules) or any(
            frame.f_code.co_name in ("__getitem__", "__iter__") for frame in frames()
        )
        if self._peers.is_marked("training") and not (
            is_hub or is_data or self._peers.is_marked("read", host)
        ):
            # Such a request usually tells a monitor or a chat that the job has got this far.
            raise self._journal.refuse(f"send {text} once training had begun", ("host", host))
        if self._peers.is_marked("withheld", host, address.path):  # It does not read what the script sent.
            self._journal.leave_out("uploads", f"what {text} reads back", ("host", host))
        self._peers.mark("read", host)
        return True

    def _http_client(
        self, original: Wrapper, /, connection: Any, method: str, url: str, *args: Any, **options: Any
    ) -> None:
        original(connection, method, url, *args, **options)
        if not self._goes_out(method, _url_of(connection, url)):
            if connection.sock is not None:
                connection.sock.close()
            connection.sock, other_end = socket.socketpair()
            _Success.for_request(None).serve(lambda: other_end)

    def _urllib3(
        self, original: Wrapper, /, pool: Any, method: str, url: str, *args: Any, **options: Any
    ) -> Any:
        headers = args[1] if len(args) > 1 else options.get("headers")
        whole = url if urlsplit(url).netloc else f"{pool.scheme}://{spelled(pool.host, pool.port)}{url}"
        if self._goes_out(method, whole, headers):
            return _approved(original, pool, method, url, *args, **options)
        success, preload = _Success.for_request(headers), options.get("preload_content", True)
        response = sys.modules["urllib3"].HTTPResponse
        return response(io.BytesIO(success.body), success.headers, 200, reason="OK", preload_content=preload)

    def _httpx(self, original: Wrapper, /, transport: Any, request: Any) -> Any:
        if self._goes_out(request.method, str(request.url), request.headers):
            return _approved(original, transport, request)
        return _httpx_response(request)

    async def _httpx_async(self, original: Wrapper, /, transport: Any, request: Any) -> Any:
        if not self._goes_out(request.method, str(request.url), request.headers):
            return _httpx_response(request)
        with approved():
            return await original(transport, request)

    async def _aiohttp(
        self, original: Wrapper, /, session: Any, method: str, str_or_url: Any, **options: Any
    ) -> Any:
        url = session._build_url(str_or_url)
        if not self._goes_out(method, str(url), options.get("headers")):
            # Only a connection makes one of aiohttp's responses, so this process answers itself.
            with socket.create_server(("127.0.0.1", 0)) as server, approved():
                _Success.for_request(options.get("headers")).serve(lambda: server.accept()[0])
                async with sys.modules["aiohttp"].ClientSession(
                    response_class=session._response_class
                ) as own:
                    response = await original(own, method, f"http://127.0.0.1:{server.getsockname()[1]}/")
                    while not response.content.is_eof():
                        await sys.modules["asyncio"].sleep(0.001)
                    return response
        with approved():
            return await original(session, method, str_or_url, **options)


def _names(headers: Any) -> set[str]:
    return {os.fsdecode(name).lower() for name in dict(headers or {})}


def _approved(original: Wrapper, /, *args: Any, **options: Any) -> Any:
    with approved():
        return original(*args, **options)


def _url_of(connection: Any, url: str) -> str:
    if urlsplit(url).netloc:  # It goes through a proxy.
        return url
    tunnel = connection._tunnel_host, connection._tunnel_port
    host, port = tunnel if tunnel[0] else (connection.host, connection.port)
    return f"{'https' if connection.default_port == 443 else 'http'}://{spelled(host, port)}{url}"


def _httpx_response(request: Any) -> Any:
    success, package = (
        _Success.for_request(request.headers),
        sys.modules[type(request).__module__.split(".")[0]],
    )
    return package.Response(200, headers=success.headers, stream=package.ByteStream(success.body))
