"""How much memory this process can still take."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch


def free_on(device: torch.device) -> int:
    """The bytes free on a GPU."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def free_on_host(root: Path = Path("/")) -> int:
    """The bytes free for all the ranks on this host. `root` is where /proc and /sys are."""
    import psutil  # type: ignore[import-untyped]  # accelerate requires it.

    # psutil sees the whole machine, and a container or a job is killed at its own limit.
    used = psutil.Process().memory_info().rss * local_ranks()
    free: int = min([psutil.virtual_memory().available, *(limit - used for limit in _limits(root))])
    return max(free, 0)


def local_ranks() -> int:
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
