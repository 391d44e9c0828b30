"""Cached environments, each with one release of transformers, around the torch that is already installed."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from outsan.errors import OutsanError
from outsan.versions.releases import lookup, pinned, pins

# The last two are compiled against one torch, so they are shared along with it where they are installed.
_SHARED = ("torch", "torchvision", "torchaudio")
_INSTALL_SECONDS = 1800


class BuildError(OutsanError):
    """An environment could not be built."""


def cache_folder() -> Path:
    """Where the environments are kept. It may be deleted at any time."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "outsan")
    return Path(os.environ.get("OUTSAN_CACHE") or default).absolute() / "environments"


def find_uv() -> str:
    """The uv beside this interpreter, or else the one on the PATH."""
    found = shutil.which("uv", path=sysconfig.get_path("scripts")) or shutil.which("uv")
    if found is None:
        raise BuildError("uv builds the environments, and is missing. Run: pip install uv")
    return found


class Environment:
    """The environment for a version of transformers and further packages, which may not be built yet."""

    def __init__(self, version: str, packages: Sequence[str] = ()) -> None:
        self.version, self.packages = version, sorted(packages)
        self._shared = _shared_distributions()
        # A package may be given as a relative path, which is another package in another folder.
        wanted = [os.fspath(Path(each).resolve()) if each[:1] == "." else each for each in self.packages]
        linked = {name: [each.version, str(each.locate_file(""))] for name, each in self._shared.items()}
        key = json.dumps([pins(version), wanted, linked, sys.version, sys.base_prefix], sort_keys=True)
        self.folder = cache_folder() / f"{pinned(version)}-{hashlib.sha256(key.encode()).hexdigest()[:12]}"
        self.python = self.folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

    @property
    def is_built(self) -> bool:
        return (self.folder / "complete").exists()

    def build(self) -> None:
        """Build the environment, unless another process has. One that was left unfinished is built anew."""
        from filelock import FileLock  # torch requires it.

        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{self.folder}.lock"):
            if self.is_built:
                return
            shutil.rmtree(self.folder, ignore_errors=True)
            _uv("venv", "--no-project", "--python", sys.executable, self.folder)
            self._link_torch()
            shared = [name for name in _SHARED if name in self._shared]
            install(self.python, pins(self.version), self.packages, self.version, shared=shared)
            (self.folder / "complete").touch()

    def _link_torch(self) -> None:
        """Make torch and what it requires importable, and nothing else of the user's environment.

        The links are outside site-packages, so no installer can uninstall through them.
        """
        links = self.folder / "shared"
        links.mkdir()
        for distribution in self._shared.values():
            for name in {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}:
                target = Path(str(distribution.locate_file(name)))
                if target.exists() and not (links / name).exists():
                    (links / name).symlink_to(target, target_is_directory=target.is_dir())
        [packages] = self.folder.glob("Lib/site-packages" if os.name == "nt" else "lib/*/site-packages")
        (packages / "shared-torch.pth").write_text(f"{os.path.relpath(links, packages)}\n")


def install(
    python: Path, requirements: Sequence[str], packages: Sequence[str], version: str, *, shared: Sequence[str]
) -> None:
    """Install `requirements`, and then `packages` as they were when `version` was the newest transformers.

    Libraries seldom declare which transformers they need, so the date is the better guide. The packages in
    `shared` are importable already, and are left out.
    """
    with TemporaryDirectory() as folder:
        excludes = Path(folder, "excludes.txt")
        excludes.write_text("\n".join(shared))
        # uv would split a path at its spaces.
        command = ["pip", "install", "--python", os.fspath(python), "--excludes", excludes.as_uri()]
        command += ["--compile-bytecode"]  # A confined script cannot leave any for the next run.
        _uv(*command, "--", *requirements)
        release = lookup(version)
        if packages and release and release.superseded:
            # This fails if a package, or the version of it that was asked for, is younger than the date.
            with contextlib.suppress(BuildError):
                _uv(*command, f"--exclude-newer={release.superseded}", "--", *requirements, *packages)
                return
        if packages:
            _uv(*command, "--", *requirements, *packages)


def _uv(*arguments: str | Path) -> None:
    try:
        subprocess.run(
            [find_uv(), "--quiet", "--color=never", *arguments],
            check=True,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_INSTALL_SECONDS,
        )
    except subprocess.CalledProcessError as error:
        raise BuildError(" ".join(error.stderr.split())) from error
    except subprocess.TimeoutExpired as error:
        raise BuildError(f"uv did not finish in {_INSTALL_SECONDS} seconds.") from error


def _shared_distributions() -> dict[str, importlib.metadata.Distribution]:
    """torch, its companions and all that they require, as far as these are installed."""
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    found: dict[str, importlib.metadata.Distribution] = {}
    pending, seen = [(name, "") for name in _SHARED], set()
    while pending:
        name, extra = pending.pop()
        distribution = next(iter(importlib.metadata.distributions(name=name)), None)
        if distribution is None or (name, extra) in seen:
            continue
        seen.add((name, extra))
        found[name] = distribution
        for required in map(Requirement, distribution.requires or ()):
            if required.marker is None or required.marker.evaluate({"extra": extra}):
                pending += [(canonicalize_name(required.name), each) for each in ("", *required.extras)]
    if "torch" not in found:
        raise BuildError("torch is not installed, so there is none to share. Install it first.")
    return found
