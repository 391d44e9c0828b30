"""Files that the process had opened for writing before it was confined."""

from __future__ import annotations

import gc
import io
import logging
import os
import stat
import sys
from contextlib import suppress
from functools import partial
from typing import Any

from outsan.gate.sandbox.ledger import real
from outsan.gate.sandbox.overlay import LARGEST_COPY, Overlay, is_within, path_of
from outsan.undo import Overrides

if sys.platform != "win32":
    import fcntl

_STREAMS = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO}


def divert(overlay: Overlay, undo: Overrides) -> None:
    """Until `undo` is done, their descriptors lead to copies in the overlay."""
    undo.on_exit(partial(_release_logs, overlay))
    descriptors = [n for n in map(int, real.listdir("/dev/fd")) if _writes_real_file(n, overlay)]
    streams: dict[int, list[Any]] = {descriptor: [] for descriptor in descriptors}
    database = getattr(sys.modules.get("sqlite3"), "Connection", None)
    for item in gc.get_objects() if descriptors else ():
        if type(item) in _STREAMS:
            with suppress(ValueError, OSError):  # It is closed, or in memory.
                streams.get(item.fileno(), []).append(item)
        elif type(item) is database:
            _make_read_only(item, undo)
    for descriptor, owners in streams.items():
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR | os.O_APPEND)
        # Native code that also reads, such as a database, would damage a file that changed under it.
        if owners or flags & os.O_WRONLY:
            _flush(owners)
            with overlay.changing():
                is_small = os.fstat(descriptor).st_size <= LARGEST_COPY
                path = overlay.own(overlay.find(path_of(descriptor))) if is_small else overlay.spare_path()
            copy = real.open(path, flags | os.O_CREAT, 0o600)
            os.lseek(copy, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            undo.on_exit(partial(_restore, descriptor, os.dup(descriptor), copy, owners))
            os.dup2(copy, descriptor, os.get_inheritable(descriptor))


def _writes_real_file(descriptor: int, overlay: Overlay) -> bool:
    try:
        status = os.fstat(descriptor)
        return (
            stat.S_ISREG(status.st_mode)
            and status.st_nlink > 0  # pytest captures output in files without a name.
            and bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR))
            and not any(os.path.sameopenfile(descriptor, standard) for standard in (1, 2))
            and not overlay.is_direct(path_of(descriptor))
        )
    except OSError:  # The descriptor that listed the others.
        return False


def _make_read_only(connection: Any, undo: Overrides) -> None:
    def ask(query: str) -> Any:
        with suppress(connection.Error):  # It is closed, or belongs to another thread.
            return connection.execute(query).fetchone()

    if ask("SELECT 1 FROM pragma_database_list, pragma_query_only WHERE file != '' AND NOT query_only"):
        ask("PRAGMA query_only = ON")
        undo.on_exit(partial(ask, "PRAGMA query_only = OFF"))


def _flush(streams: list[Any]) -> None:
    for stream in streams:
        with suppress(ValueError):
            stream.flush()


def _restore(descriptor: int, original: int, copy: int, streams: list[Any]) -> None:
    _flush(streams)
    with suppress(OSError):  # The script may have closed it, and the number may be another file's by now.
        if descriptor not in (original, copy) and os.path.sameopenfile(descriptor, copy):
            os.dup2(original, descriptor, os.get_inheritable(descriptor))
            for stream in streams:  # A buffer remembers its position.
                with suppress(ValueError):
                    stream.seek(os.lseek(descriptor, 0, os.SEEK_CUR))
    os.close(original)
    os.close(copy)


def _release_logs(overlay: Overlay) -> None:
    """A handler that opened its file meanwhile has to open it again, or the real run's log is lost."""
    for reference in list(vars(logging)["_handlerList"]):
        handler = reference()
        stream = handler.stream if isinstance(handler, logging.FileHandler) else None
        if stream and not stream.closed and is_within(path_of(stream.fileno()), overlay.root):
            stream.close()
            vars(handler)["stream"] = None
