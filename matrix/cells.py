"""The cells of the compatibility matrix, read from cells.toml, and how one is installed."""

import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import nox

from outsan.versions import pins

ROOT = Path(__file__).parent.parent
TABLE = ROOT / "matrix" / "cells.toml"


@dataclass(frozen=True)
class Cell:
    name: str
    torch: str
    transformers: str
    accelerate: str
    peft: str
    python: str | None = None
    also: list[str] = field(default_factory=list)

    @property
    def pins(self):
        return [f"{package}=={getattr(self, package)}" for package in ("transformers", "accelerate", "peft")]


def read_cells():
    data = nox.project.load_toml(TABLE)
    cells = {}
    for name, fields in data["cells"].items():
        _, accelerate, *others = pins(fields["transformers"])
        defaults = data["defaults"] | {"accelerate": accelerate.removeprefix("accelerate==")}
        cells[name] = Cell(name, **defaults | fields | {"also": [*others, *fields.get("also", ())]})
    return cells


def _ask(python, expression):
    code = f"import sys, sysconfig; print({expression})"
    return subprocess.check_output([python, "-c", code], text=True).strip()


def link_torch(session, version):
    """Make torch importable in the session from one folder that all sessions share: it is gigabytes."""
    python = Path(session.bin, "python")
    shared = ROOT / ".nox" / f"torch-{version}-{_ask(python, 'sys.implementation.cache_tag')}"
    if not (shared / "installed").exists():
        # pip, as it follows the user's pip settings, which is how a CPU build gets chosen. The session's
        # own, as an older one may not run on its Python.
        session.install("-q", "pip")
        command = ["python", "-m", "pip", "install", "-q", "--upgrade", "--target", os.fspath(shared)]
        session.run_install(*command, f"torch=={version}")
        (shared / "installed").touch()
    Path(_ask(python, "sysconfig.get_path('purelib')"), "shared-torch.pth").write_text(f"{shared}\n")


def install(session, torch, *requirements):
    """Install outsan, the test tools and `requirements` beside the shared torch."""
    link_torch(session, torch)
    excludes = Path(session.create_tmp(), "excludes.txt")
    excludes.write_text("torch\n")
    session.install(
        "-q", "--excludes", excludes.absolute().as_uri(), "--group", "test", "-e", ".", *requirements
    )
