"""The script's view of the files, laid out on disk for native code that cannot be handed single paths.

A mirror has a folder for each one that is in use or changed, and a link for all else. What is made, moved or
removed there then goes into the view. Only the kernel's guard keeps a write from passing through a link.
"""

from __future__ import annotations

import os
import shutil
import stat

from outsan.gate.sandbox.ledger import real
from outsan.gate.sandbox.overlay import AS_ON_DISK, LARGEST_COPY, Node, Overlay, erase, is_within

# Of the folders inside a given one. Any further folder is one link, in which nothing can be changed.
_MOST_ENTRIES = 20_000
_DEVICES = ("/dev", "/proc", "/sys")
_Signature = tuple[int, int, int, int]


class Mirror:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay, self.root = overlay, overlay.spare_path()
        self._folders: dict[str, dict[str, _Signature]] = {}  # What was put in each, by name.
        real.mkdir(self.root)
        self._expand(overlay.find("/"))

    def show(self, path: str, whole: bool = False, copy: bool = False) -> str:
        """Lay out the way to an absolute path, which need not exist, and return its place in the mirror.

        With `whole`, the folders inside it are laid out too. With `copy`, a file there can be edited.
        """
        if any(is_within(os.path.normpath(path), device) for device in _DEVICES):
            return path
        known = path
        while not os.access(known, os.F_OK):
            known = os.path.dirname(known)  # noqa: PTH120
        node = self._overlay.find(known)
        if node.is_direct:
            return path
        for way in (self._overlay.find(known, follow=False), node):
            self._expand(self._overlay.parent(way))
        if stat.S_ISDIR(node.mode):
            folders = [node]
            for folder in folders:
                self._expand(folder)
                if whole and known == path and sum(map(len, self._folders.values())) < _MOST_ENTRIES:
                    folders += filter(_is_folder, self._children(folder))
        elif copy and stat.S_ISREG(node.mode):
            self._copy(node)
        return self.root + path

    def stand_in_for_files(self, place: str) -> None:
        """For a writer that reads nothing: put an empty file for each link under a place in the mirror."""
        for folder, entries in self._folders.items():
            for name in list(entries) if is_within(self.root + folder, place.rstrip("/")) else ():
                if stat.S_ISREG((node := self._overlay.find(f"{folder}/{name}", follow=False)).mode):
                    real.unlink(self.root + node.path)
                    os.close(real.open(self.root + node.path, os.O_WRONLY | os.O_CREAT, 0o666))
                    real.utime(self.root + node.path, ns=(0, 0))
                    self._remember(node)

    def _children(self, folder: Node) -> list[Node]:
        names = self._overlay.entries(folder)
        return [self._overlay.find(f"{folder.path}/{name}", follow=False) for name in names]

    def _expand(self, folder: Node) -> None:
        if folder.path in self._folders:
            return
        if folder.path:
            self._expand(self._overlay.parent(folder))
            if folder.path in self._folders:
                return
            real.unlink(self.root + folder.path)
            real.mkdir(self.root + folder.path, stat.S_IMODE(folder.mode) | 0o700)
        self._folders[folder.path], children = {}, self._children(folder)
        for child in (each for each in children if each.source):
            place = self.root + child.path
            if stat.S_ISLNK(child.mode):
                target = real.readlink(child.source)
                real.symlink(self.root + target if target.startswith("/") else target, place)
            elif stat.S_ISREG(child.mode) and not (child.is_real or child.is_direct):
                real.link(child.source, place)
            else:
                real.symlink(f"{AS_ON_DISK}{child.source}", place)
            self._remember(child)
        for child in children:
            if _is_folder(child) and not child.is_real:
                self._expand(child)

    def _remember(self, node: Node) -> None:
        folder, _, name = node.path.rpartition("/")
        self._folders[folder][name] = _signature(real.lstat(self.root + node.path))

    def _copy(self, node: Node) -> None:
        if real.stat(node.source).st_size > LARGEST_COPY:
            raise self._overlay.journal.refuse_write(node.path)
        real.unlink(place := self.root + node.path)
        with self._overlay.suspended():
            shutil.copy2(str(node.source), place)
        self._remember(node)

    def adopt(self) -> None:
        """Make the view what the mirror now is, and remove the mirror."""
        with self._overlay.changing():
            self._adopt("")
        self.discard()

    def discard(self) -> None:
        erase(self.root)

    def _adopt(self, folder: str) -> None:
        overlay, before = self._overlay, self._folders.get(folder, {})
        names = real.listdir(self.root + folder)
        for name in before.keys() - set(names):
            if (gone := overlay.find(f"{folder}/{name}", follow=False)).source:
                overlay.remove(gone)
        for name in names:
            status = real.lstat(place := f"{self.root}{folder}/{name}")
            if before.get(name) == _signature(status):
                continue
            node = overlay.find(f"{folder}/{name}", follow=False)
            target = real.readlink(place) if stat.S_ISLNK(status.st_mode) else ""
            if stat.S_ISDIR(status.st_mode):
                if not stat.S_ISDIR(node.mode):
                    real.mkdir(spare := overlay.spare_path(), stat.S_IMODE(status.st_mode) | 0o700)
                    overlay.place(spare, node)
                self._adopt(node.path)
            elif target.startswith(AS_ON_DISK):
                overlay.refer(overlay.find(target), node)
            else:
                if target.startswith(self.root):
                    real.symlink(target.removeprefix(self.root), place := overlay.spare_path())
                overlay.place(place, node)


def _is_folder(node: Node) -> bool:
    return stat.S_ISDIR(node.mode) and not node.is_direct and node.path not in _DEVICES


def _signature(status: os.stat_result) -> _Signature:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode
