"""What the user lets a script reach."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from outsan.errors import OutsanTypeError, OutsanValueError

Option = Literal["program", "host", "write"]


class Allowed(NamedTuple):
    """Exceptions to the confinement.

    Attributes:
        programs: Names of programs.
        hosts: Each is a host, a host and a port as in a URL, or the absolute path of a Unix socket.
        writes: Files and folders that exist, as absolute paths without links.
        by_keyword: Whether the user gives them as keywords in Python, and not as options of the command.
    """

    programs: Sequence[str] = ()
    hosts: Sequence[str] = ()
    writes: Sequence[str] = ()
    by_keyword: bool = False

    @classmethod
    def of(
        cls, programs: Iterable[str], hosts: Iterable[str], writes: Iterable[str], by_keyword: bool = False
    ) -> Allowed:
        """From the values as the user gave them."""
        programs, hosts, writes = map(_listed, (programs, hosts, writes))
        names = [Path(program).name for program in programs]
        return cls(names, list(map(_host, hosts)), list(map(_path, writes)), by_keyword)

    def option(self, kind: Option, value: str) -> str:
        """What to pass in order to allow `value`."""
        return f"allow_{kind}=[{value!r}]" if self.by_keyword else f"--allow-{kind} {shlex.quote(value)}"


def _listed(values: object) -> list[str]:
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if wrong := [value for value in listed if not isinstance(value, str | Path)]:
        raise OutsanTypeError(f"{wrong[0]!r} cannot be allowed. Pass names of programs, hosts or paths.")
    return list(map(str, listed))


def _host(text: str) -> str:
    if text.startswith(("/", ".", "~")):
        return str(Path(text).expanduser().resolve())
    is_bare_ipv6 = text.count(":") > 1 and "[" not in text and "/" not in text
    try:
        address = urlsplit(text if "://" in text else f"//[{text}]" if is_bare_ipv6 else f"//{text.strip()}")
        host, port = address.hostname, address.port
    except ValueError:
        host = port = None
    if not host or set(host) & set("*, "):
        raise OutsanValueError(
            f"the allowed host {text!r} is no host. Give one name or address, such as db.example.org:5432"
        )
    return spelled(host, port)


def spelled(host: str, port: int | None = None) -> str:
    """A host and its port, as in a URL."""
    host = f"[{host}]" if ":" in host else host
    return host if port is None else f"{host}:{port}"


def _path(text: str) -> str:
    if not (text and (path := Path(text).expanduser().resolve()).exists()):
        raise OutsanValueError(
            f"the allowed path {text!r} does not exist. Create it, or name the folder that it will be in"
        )
    if path == path.parent:
        raise OutsanValueError(f"the allowed path {text!r} would let the script change every file")
    return str(path)
