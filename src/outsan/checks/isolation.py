"""What would let a rehearsal reach beyond its temporary folder. The command needs this before torch."""

from __future__ import annotations

from pathlib import Path
from tempfile import mkdtemp
from typing import Any


class RefusedWrite(PermissionError):
    """The command stopped a write to the real output folder. The real run would not fail there."""


def is_tracker(callback: object) -> bool:
    """Whether a callback, or a callback's class, is or derives from one of transformers' integrations."""
    cls = callback if isinstance(callback, type) else type(callback)
    return any(base.__module__.startswith("transformers.integrations") for base in cls.__mro__)


def isolated(args: Any, folder: Path, notes: list[str]) -> dict[str, Any]:
    """The training arguments to change, so that a run writes only within `folder`, and sends nothing."""
    changes: dict[str, Any] = {}
    if not Path(args.output_dir or "").is_relative_to(folder):
        changes["output_dir"] = mkdtemp(dir=folder)
    if vars(args).get("logging_dir"):
        changes["logging_dir"] = str(folder / "logs")
    for name, off in (("push_to_hub", False), ("report_to", [])):
        if getattr(args, name):
            notes.append(f"{name}={getattr(args, name)!r} was switched off.")
            changes[name] = off
    return changes
