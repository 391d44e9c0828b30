"""A folder of predictions: a manifest, and shards that appear whole or not at all."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from outsan.errors import FolderError, OutsanTypeError, OutsanValueError
from outsan.predictions.shards import POSITIONS, Shard

FORMAT = 1
# The first folders of this format do not say this about what they were made from.
LATER_DIGESTS = ("adapters", "offloaded or packed weights")
_MANIFEST, _LOCK, _UNFINISHED = "predictions.json", ".outsan-lock", ".outsan-unfinished"
_SHARD = re.compile(r"shard-\d+-[0-9a-f]+\.safetensors")
# What file systems and file browsers put in any folder.
_HARMLESS = re.compile(r"\.DS_Store|Thumbs\.db|desktop\.ini|lost\+found|\.nfs\w+|\._.*")


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise OutsanTypeError(f"folder is {path!r}. Pass the path of a folder.")
        self.path = Path(path).expanduser().absolute()

    def manifest(self) -> dict[str, Any]:
        try:
            manifest = dict(json.loads((self.path / _MANIFEST).read_bytes()))
            version, _, _ = manifest["format"], int(manifest["examples"]), dict(manifest["made_from"])
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise FolderError(
                f"{self.path} is no folder of predictions: cannot read its {_MANIFEST} ({error!r}). Pass a "
                "folder that outsan.predict has written, and that every rank can see."
            ) from None
        if version != FORMAT:
            raise FolderError(f"{self.path} has format {version!r}. Upgrade outsan, which reads {FORMAT}.")
        return manifest

    def shards(self, manifest: Mapping[str, Any]) -> dict[str, Tensor]:
        """The positions in each shard, by the name of its file."""
        run, found = _digest(manifest), {}
        for name in sorted(filter(_SHARD.fullmatch, (path.name for path in self.path.iterdir()))):
            file = self._open(name)
            if (file.metadata() or {}).get("run") != run:
                raise FolderError(f"{self.path / name} belongs to other predictions. Move it elsewhere.")
            found[name] = file.get_tensor(POSITIONS).clone()
        return found

    def read(self, name: str) -> Shard:
        file = self._open(name)
        return Shard(file.keys(), file.get_tensor, file.metadata()["structures"])

    def _open(self, name: str) -> Any:
        from safetensors import SafetensorError, safe_open

        try:
            return safe_open(self.path / name, "pt")
        except (SafetensorError, OSError) as error:
            raise FolderError(
                f"The shard {self.path / name} is damaged or gone ({error}). Delete it, and call predict "
                "with this folder again to run its examples."
            ) from None

    def lock(self) -> Callable[[], None]:
        """Take the folder for one run, and return what releases it. The system does if the process dies."""
        from filelock import FileLock, Timeout  # torch requires it.

        try:
            self.path.mkdir(parents=True, exist_ok=True)
            names = {
                path.name for path in self.path.iterdir() if not path.name.startswith((_LOCK, _UNFINISHED))
            }
            started = _MANIFEST in names and self.manifest()
            ours = {_MANIFEST, *filter(_SHARD.fullmatch, names)} if started else set()
            if foreign := sorted(name for name in names - ours if not _HARMLESS.fullmatch(name)):
                raise OutsanValueError(
                    f"{self.path} holds {foreign[0]!r}, which is no part of these predictions. Pass a new or "
                    "empty folder."
                )
            lock = FileLock(self.path / _LOCK, timeout=0)
            lock.acquire()
        except Timeout:
            raise FolderError(
                f"Another run is writing to {self.path}. Wait for it, or pass another folder."
            ) from None
        except FolderError:
            raise
        except OSError as error:
            raise FolderError(
                f"Cannot write to {self.path}: {error.strerror}. Pass a writable folder."
            ) from None
        return lock.release

    def require_made_from(self, made_from: Mapping[str, Any]) -> None:
        """If the folder has a manifest, make sure that it agrees with `made_from` in all that it records."""
        for left_by_a_kill in self.path.glob(f"{_UNFINISHED}*"):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
        given = json.loads(json.dumps(made_from))
        stored = self.manifest()["made_from"] if self.started else given
        recorded = (name for name in given if name in stored or name not in LATER_DIGESTS)
        if others := [name for name in recorded if stored.get(name) != given[name]]:
            raise OutsanValueError(
                f"{self.path} was made with other {' and '.join(others)}. Pass a new folder, or use the same "
                "ones to resume. Nothing in it was changed."
            )

    @property
    def started(self) -> bool:
        return (self.path / _MANIFEST).exists()

    def start(self, examples: int, made_from: Mapping[str, Any], trial: Mapping[str, Any] | None) -> None:
        """Write the manifest of a folder that has no shard yet."""
        manifest = {"format": FORMAT, "examples": examples, "made_from": made_from, "trial": trial}
        self._write(_MANIFEST, lambda path: path.write_text(json.dumps(manifest, indent=2) + "\n"))

    def write(self, manifest: Mapping[str, Any], tensors: dict[str, Tensor], structures: str) -> None:
        from safetensors.torch import save_file

        metadata = {"run": _digest(manifest), "structures": structures}
        name = f"shard-{int(tensors[POSITIONS][0]):09}-{uuid.uuid4().hex[:8]}.safetensors"

        def save(path: Path) -> None:
            save_file(tensors, path, metadata)
            shutil.copymode(self.path / _MANIFEST, path)  # safetensors 0.8 lets only the owner read it.

        self._write(name, save)

    def _write(self, name: str, write: Callable[[Path], object]) -> None:
        from safetensors import SafetensorError

        try:
            # A folder per file, since safetensors makes a temporary file of its own, and ranks end apart.
            with tempfile.TemporaryDirectory(prefix=f"{_UNFINISHED}-", dir=self.path) as folder:
                write(unfinished := Path(folder, name))
                with unfinished.open("r+b") as file:
                    os.fsync(file.fileno())
                unfinished.replace(self.path / name)
        except (SafetensorError, OSError) as error:
            raise FolderError(
                f"Cannot write {name} to {self.path}: {error}. What is stored there is intact: free some "
                "space, and call predict with this folder again."
            ) from None


def _digest(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
