"""Puts the parts of the confinement together, in this process or in a new one."""

from __future__ import annotations

import json
import os
import pkgutil
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from outsan.scripts.confinement import nets, open_files
from outsan.scripts.confinement.files import Files, rebind_captured
from outsan.scripts.confinement.journal import Journal, Refused, real
from outsan.scripts.confinement.natives import Natives
from outsan.scripts.confinement.network import TRACKERS_OFF, Network, hub_caches
from outsan.scripts.confinement.overlay import Overlay, is_within
from outsan.scripts.confinement.programs import Programs
from outsan.scripts.hooks import Wrapper, wrap_everywhere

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
        with ExitStack() as undo:
            if not _current:
                undo.callback(real.chdir, real.getcwd())
                self._confine(undo, Overlay(self.folder, self._journal), divert=True)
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
        others = [
            path for path in given.get("PYTHONPATH", "").split(os.pathsep) if path not in ("", _STARTUP)
        ]
        start = {"PYTHONPATH": os.pathsep.join([_STARTUP, *others]), "OUTSAN_SANDBOX": json.dumps(settings)}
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

    def _confine(self, undo: ExitStack, overlay: Overlay, divert: bool = False) -> None:
        for name, value in self._redirections().items():
            before = os.environ.get(name)
            undo.callback(os.environ.pop, name, None) if before is None else None
            undo.callback(os.environ.update, {} if before is None else {name: before})
            os.environ[name] = value
        for owner, name, setting in (
            (tempfile, "tempdir", os.environ["TMPDIR"]),
            (sys, "dont_write_bytecode", True),
        ):
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, setting)
        if divert:
            open_files.divert(overlay, undo)
        network = Network(overlay, self._settings["caches"], self.folder / "training")
        programs = Programs(overlay, self._settings["allowed"], partial(self._variables, self._settings))
        table: dict[str, dict[str, Wrapper]] = {}
        for part in (Files(overlay, self._has_net()), Natives(overlay), programs, network):
            for module, wrappers in part.table().items():
                for name, wrapper in wrappers.items():
                    unless = wrapper if part is network else partial(_unless_suspended, overlay, wrapper)
                    table.setdefault(module, {})[name] = unless
        wrap_everywhere(table, undo)
        rebind_captured(undo)
        checks = {
            **nets.file_checks(overlay),
            **dict.fromkeys(("socket.connect", "socket.sendto", "socket.sendmsg"), network.check_connection),
            "socket.getaddrinfo": network.check_lookup,
            # Python works out `sys.path[0]` from the real working folder, after it has run sitecustomize.
            **{
                f"cpython.run_{what}": lambda *_: os.chdir(".")
                for what in ("file", "module", "command", "stdin")
            },
        }
        nets.audit(checks, undo)
        _current.append(self)
        undo.callback(_current.clear)

    def _has_net(self) -> bool:
        return "landlock" in self._settings["packages"]


def join(settings: dict[str, Any]) -> None:
    """Confine this process for good, as `Sandbox.environment` describes, and call its setup function."""
    sandbox = Sandbox(Path(settings["folder"]))
    sandbox._settings = settings
    if sandbox._has_net():
        if not settings.get("restricted"):  # Descendants inherit it, and the kernel stacks only 16.
            nets.restrict([str(sandbox.folder.parent), *settings["caches"]])
            sandbox._journal.note("net", "Landlock")
        settings["restricted"] = True
    sandbox._confine(ExitStack(), Overlay(sandbox.folder, sandbox._journal))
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
        # The kernel's refusal reaches Python in a native library's own words.
        name = getattr(one, "filename", None)
        by_net = has_net and "permission denied" in str(one).lower() and not _is_protected(name)
        if isinstance(one, Refused) or by_net:
            return True
        linked = (one.__cause__, one.__context__, *one.args, *getattr(one, "exceptions", ()))
        errors += [
            e for e in linked if isinstance(e, BaseException) and all(e is not seen for seen in errors)
        ]
        # A data loader's worker sends its error as text.
        if "outsan does not let a script" in str(one):
            return True
    return False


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
