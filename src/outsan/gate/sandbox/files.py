"""Python's own file functions, on the overlay. `pathlib`, `shutil`, `glob` and imports are built on these."""

from __future__ import annotations

import errno
import glob
import logging
import os
import pathlib
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from outsan.gate.hooks import Table, Wrapper, set_until
from outsan.gate.sandbox.ledger import real
from outsan.gate.sandbox.overlay import WRITING, Node, Overlay, failure, is_within, mode_of, path_of
from outsan.undo import Overrides

# A larger real file is not copied for `shutil.copy`, nor for a change of its mode or times.
_SMALL = 2**20


class Files:
    """Each public method wraps the function of the same name, which it gets as its first argument."""

    def __init__(self, overlay: Overlay, real_cwd: bool) -> None:
        self._overlay, self._real_cwd = overlay, real_cwd

    def table(self) -> Table:
        readers = ("statvfs", "getxattr", "listxattr", "pathconf")
        setters = ("chmod", "chown", "chflags", "utime", "setxattr", "removexattr")
        names = ("access", "readlink", "listdir", "scandir", "chdir", "getcwd", "mkdir", "rmdir", "truncate")
        functions: dict[str, Wrapper] = {
            **dict.fromkeys(readers, self._read),
            **dict.fromkeys(setters, self._set),
            **{name: getattr(self, name) for name in (*names, "stat", "link", "symlink")},
            **dict.fromkeys(("mkfifo", "mknod"), self._make),
            "fchdir": lambda _, fd: self.chdir(real.chdir, fd),
            **dict.fromkeys(("unlink", "remove"), self.unlink),
            **dict.fromkeys(("rename", "replace"), self.rename),
            "lstat": lambda _, path, **options: self.stat(real.stat, path, follow_symlinks=False, **options),
            "getcwdb": lambda _: os.fsencode(self.getcwd(real.getcwd)),
            "open": self.open_descriptor,
        }
        return {
            "posix": functions,
            "posixpath": {"realpath": self.realpath},
            "_io": {"open": self.open, "open_code": self._read},
            "shutil": {"rmtree": self.rmtree, "copyfile": self.copyfile},
            "numpy.lib._datasource": {"_FileOpeners.__getitem__": _numpy_opener},
        }

    def _read(self, original: Wrapper, /, path: Any, *args: Any, **options: Any) -> Any:
        if not (isinstance(path, int) or self._overlay.untouched(path)):
            follow = options.get("follow_symlinks", True)
            path = self._overlay.existing(path, options.pop("dir_fd", None), follow).source
        return original(path, *args, **options)

    def _set(self, original: Wrapper, /, path: Any, *args: Any, **options: Any) -> None:
        if not isinstance(path, int):
            with self._overlay.changing():
                follow = options.get("follow_symlinks", True)
                node = self._overlay.existing(path, options.pop("dir_fd", None), follow)
                if _is_large(node) or (node.is_real and stat.S_ISCHR(node.mode)):
                    return
                path = self._overlay.own(node)
        original(path, *args, **options)

    def stat(self, original: Wrapper, /, path: Any, **options: Any) -> Any:
        return self._overlay.untouched(path) or self._read(original, path, **options)

    def realpath(self, original: Wrapper, /, filename: Any, **options: Any) -> Any:
        """The original asks for each folder on the way, and `inspect` calls it for every module."""
        return filename if self._overlay.untouched(filename) else original(filename, **options)

    def access(self, original: Wrapper, /, path: Any, mode: int, **options: Any) -> Any:
        try:
            return self._read(original, path, mode, **options)
        except OSError:
            return False

    def readlink(self, original: Wrapper, /, path: Any, *, dir_fd: int | None = None) -> Any:
        return _like(path, original(self._overlay.existing(path, dir_fd, follow=False).source))

    def open(self, original: Wrapper, /, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        reads = set(mode) <= set("rbt")
        if isinstance(file, int) or (reads and self._overlay.untouched(file)):
            return original(file, mode, *args, **options)
        name, opener = os.fspath(file), options.pop("opener", None)
        opener = opener or partial(self.open_descriptor, real.open, mode=0o666)
        # Python audits the name before it calls the opener, and the audit hook would refuse a real one.
        audited = name if reads else os.devnull
        opened = original(audited, mode, *args, **options, opener=lambda _, flags: opener(name, flags))
        buffer: Any = getattr(opened, "buffer", opened)
        getattr(buffer, "raw", buffer).name = name
        return opened

    def open_descriptor(
        self, original: Wrapper, /, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> Any:
        overlay = self._overlay
        if flags & WRITING:
            with overlay.changing():
                target = overlay.for_writing(path, flags, dir_fd)
                if stat.S_IFMT(mode_of(target)) in (0, stat.S_IFREG):
                    return original(target, flags, mode)
            return original(target, flags, mode)  # A pipe blocks until another process opens it.
        node = overlay.existing(path, dir_fd, follow=not flags & os.O_NOFOLLOW)
        if stat.S_ISDIR(node.mode) and node.is_real and node.source != node.path:
            with overlay.changing():  # A descriptor has to lead back to the folder's new name.
                return original(overlay.own(overlay.find(node.path or "/")), flags)
        return original(node.source, flags)

    def truncate(self, original: Wrapper, /, path: Any, length: int) -> None:
        if not isinstance(path, int):
            with self._overlay.changing():
                path = self._overlay.for_writing(path, os.O_WRONLY | (0 if length else os.O_TRUNC))
        original(path, length)

    def _folder(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Node:
        node = self._overlay.existing(path_of(path) if isinstance(path, int) else path, dir_fd, follow)
        if not (stat.S_ISDIR(node.mode) or is_within(node.path, "/proc")):
            raise failure(errno.ENOTDIR, path)
        return node

    def listdir(self, _: Wrapper, /, path: Any = None) -> list[Any]:
        path = "." if path is None else path
        names = list(self._overlay.entries(self._folder(path)))
        return names if isinstance(path, (int, str)) else [_like(path, name) for name in names]

    def scandir(self, _: Wrapper, /, path: Any = None) -> _Listing:
        path = "." if path is None else path
        node = self._folder(path)
        prefix = "" if isinstance(path, int) else os.fspath(path)
        return _Listing(_Entry(prefix, node.path, entry) for entry in self._overlay.entries(node).values())

    def getcwd(self, original: Wrapper, /) -> str:
        return self._overlay.seen(original())

    def chdir(self, original: Wrapper, /, path: Any) -> None:
        """Without the kernel's guard, native code's relative paths have to lead to the upper tree."""
        with self._overlay.changing():
            node = self._folder(path)
            original(
                node.path or "/" if self._real_cwd and node.base == node.path else self._overlay.own(node)
            )

    def _create(self, path: Any, dir_fd: int | None, make: Wrapper) -> None:
        with self._overlay.changing():
            node = self._overlay.find(path, dir_fd, follow=False)
            if node.source:
                raise failure(errno.EEXIST, os.fspath(path))
            make(spare := self._overlay.spare_path())
            self._overlay.place(spare, node)

    def mkdir(self, original: Wrapper, /, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        self._create(path, dir_fd, lambda spare: original(spare, mode | 0o700))

    def _make(
        self, original: Wrapper, /, path: Any, *args: Any, dir_fd: int | None = None, **options: Any
    ) -> None:
        self._create(path, dir_fd, lambda spare: original(spare, *args, **options))

    def symlink(self, original: Wrapper, /, src: Any, dst: Any, *_: Any, **options: Any) -> None:
        self._create(dst, options.get("dir_fd"), partial(original, src))

    def link(self, original: Wrapper, /, src: Any, dst: Any, **options: Any) -> None:
        with self._overlay.changing():
            source = self._overlay.existing(src, options.get("src_dir_fd"), follow=False)
            target = self._overlay.find(dst, options.get("dst_dir_fd"), follow=False)
            if _is_large(source) and not target.source:
                self._overlay.refer(source, target)
            else:
                make = partial(original, self._overlay.own(source), follow_symlinks=False)
                self._create(dst, options.get("dst_dir_fd"), make)

    def unlink(self, _: Wrapper, /, path: Any, *, dir_fd: int | None = None) -> None:
        with self._overlay.changing():
            node = self._overlay.existing(path, dir_fd, follow=False)
            if stat.S_ISDIR(node.mode):
                raise failure(errno.EISDIR, os.fspath(path))
            self._overlay.remove(node)

    def rmdir(self, _: Wrapper, /, path: Any, *, dir_fd: int | None = None) -> None:
        with self._overlay.changing():
            node = self._folder(path, dir_fd, follow=False)
            if self._overlay.entries(node):
                raise failure(errno.ENOTEMPTY, os.fspath(path))
            self._overlay.remove(node)

    def rename(
        self,
        _: Wrapper,
        /,
        src: Any,
        dst: Any,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
    ) -> None:
        with self._overlay.changing():
            source = self._overlay.find(src, src_dir_fd, follow=False)
            target = self._overlay.find(dst, dst_dir_fd, follow=False)
            if not source.source:
                raise failure(errno.ENOENT, os.fspath(src))
            if source.path == target.path:
                return
            is_folder = stat.S_ISDIR(source.mode)
            if is_within(target.path, source.path):
                raise failure(errno.EINVAL, os.fspath(src))
            if is_within(source.path, target.path):
                raise failure(errno.ENOTEMPTY, os.fspath(dst))
            if target.source and is_folder != stat.S_ISDIR(target.mode):
                raise failure(errno.ENOTDIR if is_folder else errno.EISDIR, os.fspath(dst))
            if target.source and is_folder and self._overlay.entries(target):
                raise failure(errno.ENOTEMPTY, os.fspath(dst))
            self._overlay.move(source, target)

    def rmtree(self, original: Wrapper, /, path: Any, *args: Any, **options: Any) -> None:
        """One marker, however much the folder holds. The original deals with every error."""
        with suppress(OSError), self._overlay.changing():
            node = self._folder(path, options.get("dir_fd"), follow=False)
            if not is_within(self.getcwd(real.getcwd), node.path):
                self._overlay.remove(node)
                return
        original(path, *args, **options)

    def copyfile(self, original: Wrapper, /, src: Any, dst: Any, *, follow_symlinks: bool = True) -> Any:
        with suppress(OSError), self._overlay.changing():
            source, target = self._overlay.existing(src, follow=follow_symlinks), self._overlay.find(dst)
            if _is_large(source) and source.path != target.path and not stat.S_ISDIR(target.mode):
                self._overlay.refer(source, target)
                return dst
        return original(src, dst, follow_symlinks=follow_symlinks)


def rebind_captured(undo: Overrides) -> None:
    """The standard library keeps some functions of `os` in objects, classes and default arguments."""
    swap = partial(set_until, undo)
    for owner in (getattr(pathlib, "_NormalAccessor", None), getattr(glob, "_StringGlobber", None)):
        for name, value in list(vars(owner).items() if owner else ()):
            function = getattr(value, "__func__", value)
            if (module := getattr(function, "__module__", None)) in ("posix", "io"):
                swap(owner, name, staticmethod(getattr(__import__(module), function.__name__)))
    for reference in list(vars(logging)["_handlerList"]):
        if isinstance(handler := reference(), logging.FileHandler):
            undo.set(handler, _builtin_open=open)
    for method in vars(vars(tempfile)["_TemporaryFileCloser"]).values():
        if real.unlink in (defaults := getattr(method, "__defaults__", None) or ()):
            swap(method, "__defaults__", tuple(os.unlink if v is real.unlink else v for v in defaults))


def _numpy_opener(original: Wrapper, /, openers: object, ending: str | None) -> Any:
    """NumPy keeps `open` in a dictionary."""
    return original(openers, ending) if ending else open


def _is_large(node: Node) -> bool:
    return node.is_real and stat.S_ISREG(node.mode) and real.stat(node.source).st_size > _SMALL


def _like(given: Any, text: str) -> Any:
    return os.fsencode(text) if isinstance(os.fspath(given), bytes) else text


class _Listing:
    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __iter__(self) -> _Listing:
        return self

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __enter__, __exit__ = __iter__, close


class _Entry:
    """An `os.DirEntry`. The entry on disk knows the type, unless it is a link or a marker."""

    __class__: Any = os.DirEntry  # For `isinstance`.

    def __init__(self, prefix: Any, folder: str, entry: os.DirEntry[str]) -> None:
        self.name = _like(prefix, entry.name)
        self.path = os.path.join(prefix, self.name)  # noqa: PTH118
        self._absolute, self._entry = f"{folder}/{entry.name}", entry

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)  # noqa: PTH116

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def _is(self, kind: int, follow: bool) -> bool:
        try:
            return stat.S_IFMT(self.stat(follow_symlinks=follow).st_mode) == kind
        except FileNotFoundError:
            return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_IFDIR, follow_symlinks) if self._entry.is_symlink() else self._entry.is_dir()

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_IFREG, follow_symlinks) if self._entry.is_symlink() else self._entry.is_file()

    def is_symlink(self) -> bool:
        return self._entry.is_symlink() and self._is(stat.S_IFLNK, False)

    def is_junction(self) -> bool:
        return False
