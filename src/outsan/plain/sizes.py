"""Amounts of memory, for messages. This module does not import torch."""


def size(count: float) -> str:
    """A number of bytes as text, such as "1.5 MiB"."""
    units = ["B", "KiB", "MiB", "GiB", "TiB"]
    while count >= 1024 and len(units) > 1:
        count, units = count / 1024, units[1:]
    return f"{count:.0f} B" if units[0] == "B" else f"{count:.1f} {units[0]}"
