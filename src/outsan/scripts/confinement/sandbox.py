"""Puts the parts of the confinement together, in this process or in a new one."""

from __future__ import annotations

import json
import os
import pkgutil
import re
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from outsan.errors import OutsanError
from outsan.scripts.confinement import bytecode, nets, open_files
from outsan.scripts.confinement.files import Files, rebind_captured
from outsan.scripts.confinement.journal import REFUSAL, Journal, real
from outsan.scripts.confinement.natives import Natives
from outsan.scripts.confinement.network import TRACKERS_OFF, Network, hub_caches
from outsan.scripts.confinement.overlay import Overlay, is_within
from outsan.scripts.confinement.programs import Programs
from outsan.scripts.hooks import Wrapper, wrap_everywhere
from outsan.training.overrides import Overrides

_STARTUP = str(Path(__file__).parents[1] / "startup")
# Compilers and other native code write in these folders.
_CACHES = ["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH"]
_CACHES += ["PYTORCH_KERNEL_CACHE_PATH", "NUMBA_CACHE_DIR"]
# The sandbox that confines this process, if any.
_current: list[Sandbox] = []


@dataclass(frozen=True)
class Record:
    """What a run was kept from doing.

    Attributes:
        overwrites: The existing files that it would have overwritten, moved or deleted, as absolute paths.
        programs: The commands that were not run.
        refused: What raised `Refused`, each as an action such as "connect to example.org:443".
        uploads: The uploads that were skipped, and the trackers that were not started.
        second_net: The operating system's mechanism that also confined it, if any.
    """

    overwrites: list[str]
    programs: list[str]
    refused: list[str]
    uploads: list[str]
    second_net: str | None


class Sandbox:
    """One view of the files, which any number of processes share.

    Args:
        folder: An empty folder that the caller removes afterwards. Everything under its parent is real and
            writable, so the parent must hold nothing of the user's.
        allowed_programs: The names of programs that are run although they are not Python.
    """

    def __init__(self, folder: Path, allowed_programs: Collection[str] = ()) -> None:
        if sys.platform == "win32":
            raise OutsanError(
                "On Windows, outsan cannot keep a script or a rehearsal from changing your files. "
                "Run it under WSL, or call outsan.check(trainer), which saves nothing."
            )
        self.folder = Path(folder).resolve()
        self._journal = Journal(self.folder / "journal")
        # What a new process needs to join this sandbox. sitecustomize.py reads "packages".
        self._settings: dict[str, Any] = {
            "folder": str(self.folder),
            "allowed": list(allowed_programs),
            "caches": hub_caches(os.environ),
            "packages": {"outsan": str(Path(__file__).parents[3])},
        }

    @contextmanager
    def active(self) -> Iterator[None]:
        """Within this context the process is confined. One that is confined already stays as it is."""
        import multiprocessing.util

        with Overrides() as undo:
            if not _current:
                undo.on_exit(partial(real.chdir, real.getcwd()))
                multiprocessing.util.get_temp_dir()  # It is chosen once, and must outlast the scratch place.
                open_files.divert(overlay := Overlay(self.folder, self._journal), undo)
                self._confine(undo, overlay)
                os.chdir(".")
            yield

    def environment(self, variables: Mapping[str, str], setup: str, argument: str) -> dict[str, str]:
        """The variables under which a new Python process joins the sandbox and calls `setup(argument)`."""
        settings = self._settings | {"setup": [setup, argument], "caches": hub_caches(variables)}
        if folder := nets.landlock_folder():
            settings["packages"] = self._settings["packages"] | {"landlock": folder}
            for cache in settings["caches"]:  # Landlock can allow only a folder that exists.
                with suppress(OSError):
                    Path(cache).mkdir(parents=True, exist_ok=True)
        return self._variables(settings, variables)

    def record(self) -> Record:
        """What the processes were kept from doing so far."""
        notes = self._journal.read()
        overlay = Overlay(self.folder, self._journal)
        lost = {file for path in notes.get("overwrites", []) for file in _lost_files(overlay, path)}
        # Libraries keep locks and caches of their own, which are nobody's results.
        homes = (f"{Path.home()}/.cache/", f"{Path(self._settings['caches'][1]).parent}/")
        caches = tuple(cache for cache in homes if not f"{Path.cwd()}/".startswith(cache))
        overwrites = sorted(file for file in lost if not (file.endswith(".lock") or file.startswith(caches)))
        programs, refused, uploads = (notes.get(kind, []) for kind in ("programs", "refused", "uploads"))
        return Record(overwrites, programs, refused, uploads, next(iter(notes.get("net", [])), None))

    def _variables(self, settings: dict[str, Any], given: Mapping[str, str]) -> dict[str, str]:
        given_path = given.get("PYTHONPATH", "").removeprefix(_STARTUP).removeprefix(os.pathsep)
        path = os.pathsep.join(filter(None, [_STARTUP, given_path]))
        start = {"PYTHONPATH": path, "OUTSAN_SANDBOX": json.dumps(settings)}
        return {**given, **self._redirections(), **start}

    def _redirections(self) -> dict[str, str]:
        # The name is short because data loaders put sockets there, whose paths are limited to 104 bytes.
        (temporary := self.folder / "t").mkdir(exist_ok=True)
        return {
            **TRACKERS_OFF,
            **{name: str(temporary / name.lower()) for name in _CACHES},
            "MLFLOW_TRACKING_URI": f"sqlite:///{temporary}/mlflow.db",
            "PYTHONDONTWRITEBYTECODE": "1",
            "TMPDIR": str(temporary),
        }

    def _confine(self, undo: Overrides, overlay: Overlay) -> None:
        for name, value in self._redirections().items():
            if name in os.environ:
                undo.on_exit(partial(os.environ.update, {name: os.environ[name]}))
            undo.on_exit(partial(os.environ.pop, name, None))
            os.environ[name] = value
        undo.set(tempfile, tempdir=os.environ["TMPDIR"])
        undo.set(sys, dont_write_bytecode=True)

        caches = self._settings["caches"] if self._has_net() else None
        network = Network(overlay, caches, self.folder / "training")
        programs = Programs(overlay, self._settings["allowed"], partial(self._variables, self._settings))
        table = {module: dict(wrappers) for module, wrappers in network.table().items()}
        for part in (Files(overlay, self._has_net()), Natives(overlay), programs):
            for module, wrappers in part.table().items():
                for name, wrapper in wrappers.items():
                    table.setdefault(module, {})[name] = partial(_unless_suspended, overlay, wrapper)
        wrap_everywhere(table, undo)
        rebind_captured(undo)

        starts = [f"cpython.run_{what}" for what in ("file", "module", "command", "stdin")]
        checks = {
            **nets.file_checks(overlay),
            **dict.fromkeys(("socket.connect", "socket.sendto", "socket.sendmsg"), network.check_connection),
            "socket.getaddrinfo": network.check_lookup,
            # Not earlier: after sitecustomize, Python works out `sys.path[0]` from the real working folder.
            **dict.fromkeys(starts, lambda *_: os.chdir(".")),
        }
        nets.audit(checks, undo)
        _current.append(self)
        undo.on_exit(_current.clear)

    def _has_net(self) -> bool:
        return "landlock" in self._settings["packages"]


def join(settings: dict[str, Any]) -> None:
    """Confine this process for good, as `Sandbox.environment` describes, and call its setup function."""
    sandbox = Sandbox(Path(settings["folder"]))
    sandbox._settings = settings
    if sandbox._has_net() and not settings.get("restricted"):  # It is inherited, and only 16 can be stacked.
        nets.restrict([str(sandbox.folder.parent), *settings["caches"]])
        sandbox._journal.note("net", "Landlock")
        settings["restricted"] = True
    sandbox._confine(Overrides(), Overlay(sandbox.folder, sandbox._journal))
    wrap_everywhere(bytecode.kept_in(sandbox.folder.parent / "bytecode"), Overrides())
    if "setup" in settings:
        function, argument = settings["setup"]
        pkgutil.resolve_name(function)(argument)


def training_has_begun() -> None:
    """From now on, the sandbox's processes open no connection other than to read from the Hub."""
    for sandbox in _current:
        (sandbox.folder / "training").touch()


def was_refused(error: BaseException) -> bool:
    """Whether the confinement caused an error, directly or not, so that the real run would not raise it."""
    errors, has_net = [error], any(sandbox._has_net() for sandbox in _current)
    for one in errors:
        # A data loader's worker sends its error as text, and a native library has words of its own.
        text = str(one).lower()
        by_net = has_net and "permission denied" in text and not _is_protected(getattr(one, "filename", None))
        by_overlay = "attempt to write a readonly database" in text or _names_a_redirected_file(str(one))
        if by_net or REFUSAL in text or (_current and by_overlay):
            return True
        linked = (one.__cause__, one.__context__, *one.args, *getattr(one, "exceptions", ()))
        errors += [other for other in linked if isinstance(other, BaseException) and other not in errors]
    return False


def _names_a_redirected_file(text: str) -> bool:
    """Whether the text calls a file missing which the script sees, and an unknown native reader does not."""
    says_missing = re.search("no such file|not exist", text, re.IGNORECASE)
    paths = re.findall(r"[\w./-]*[./][\w-]+", text) if says_missing else []
    return any(os.access(path, os.F_OK) and not real.access(path, os.F_OK) for path in paths)


def _is_protected(name: object) -> bool:
    """Whether the user could not write there in the real run either."""
    if not isinstance(name, (str, os.PathLike)):
        return False
    path = Path(name).absolute()
    return not real.access(next(p for p in (path, *path.parents) if real.access(p, os.F_OK)), os.W_OK)


def _unless_suspended(
    overlay: Overlay, wrapper: Wrapper, original: Wrapper, /, *args: Any, **kwargs: Any
) -> Any:
    return original(*args, **kwargs) if overlay.is_suspended() else wrapper(original, *args, **kwargs)


def _lost_files(overlay: Overlay, path: str) -> Iterator[str]:
    """The real files at or under `path`, unless the script has left it as it was."""
    with suppress(OSError):
        node, before = overlay.existing(path, follow=False), real.lstat(path)
        after = real.lstat(node.source)
        if node.base == path or (after.st_size, after.st_mtime_ns) == (before.st_size, before.st_mtime_ns):
            return
    pending = [path]
    for folder in pending:
        if is_within(folder, overlay.scratch):
            continue
        if Path(folder).is_symlink() or not Path(folder).is_dir():
            yield folder
            continue
        with overlay.suspended(), suppress(OSError):
            entries = list(real.scandir(folder))
            pending += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
            yield from (entry.path for entry in entries if not entry.is_dir(follow_symlinks=False))
