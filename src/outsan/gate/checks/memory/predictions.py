"""The memory that a whole set's predictions would take, and the memory that there is."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator, Sized
from pathlib import Path
from typing import Any

import torch

from outsan.gate.checks.evaluation.facts import Evaluation
from outsan.gate.checks.memory.facts import Memory
from outsan.gate.journal import Skipped
from outsan.trainer.patch import options


def project(trainer: Any, dataset: object, evaluation: Evaluation, per_example: float) -> Memory:
    """Scale the bytes of one example's predictions to the dataset, and find where they would be kept."""
    if evaluation.incurable:
        raise Skipped("evaluation fails")
    if not isinstance(dataset, Sized):
        raise Skipped("the dataset has no length")
    args, patched, ranks = trainer.args, options(trainer), _local_ranks()
    spill = Path(patched.spill) if patched and patched.spill else None
    if spill:
        free, where = _free_on_disk(spill), f"in {spill}"
    elif args.device.type == "cuda" and not patched and args.eval_accumulation_steps is None:
        free, where = _free_on_gpu(args.device), f"on {args.device}"
    else:
        free = free_on_host() // ranks
        where = "on this machine" if ranks == 1 else f"for each of the {ranks} ranks on this machine"
    total = int(per_example * len(dataset))
    # Trainer joins by copying, so for a moment it holds everything twice.
    peak = total if patched or not evaluation.joins else 2 * total
    on_disk = None if spill else _free_on_disk(Path())
    return Memory(len(dataset), total, peak, free, where, on_disk, evaluation.hidden)


def _free_on_disk(folder: Path) -> int:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return shutil.disk_usage(existing).free


def _free_on_gpu(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def free_on_host(root: Path = Path("/")) -> int:
    """The bytes free for all the ranks on this host. `root` is where /proc and /sys are."""
    import psutil  # type: ignore[import-untyped]  # accelerate requires it.

    # psutil sees the whole machine, and a container or a job is killed at its own limit.
    used = psutil.Process().memory_info().rss * _local_ranks()
    free: int = min([psutil.virtual_memory().available, *(limit - used for limit in _limits(root))])
    return max(free, 0)


def _local_ranks() -> int:
    """The number of ranks on this host, each of which gathers every prediction."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _limits(root: Path) -> Iterator[int]:
    """The memory limits of this process's control groups, and of the groups that contain them."""
    try:
        groups = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, group in groups:
        if controllers and "memory" not in controllers.split(","):
            continue
        # Version 2 has one hierarchy, which names no controller.
        mount, file = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        inside = Path(group.lstrip("/"))
        for folder in (inside, *inside.parents):
            with contextlib.suppress(OSError, ValueError):  # Not mounted in this container, or "max".
                yield int((root / "sys/fs/cgroup" / mount / folder / file).read_text())
