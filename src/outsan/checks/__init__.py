"""Finding in seconds what would crash a run hours in.

`trial` runs the model on a few batches, records what happens, and undoes it. Each module named after a
finding's code judges those records, and `run` puts them together as `check`. `rehearsal` starts with the
same trials and rules, and goes on to what cannot be undone.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from outsan.checks.report import Finding, Report

if TYPE_CHECKING:
    from outsan.checks.rehearsal.run import rehearse
    from outsan.checks.run import check
else:
    # The command reads the codes from this package to answer --help, and must not wait for torch.
    _HOMES = {"check": "run", "rehearse": "rehearsal.run"}

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_import_module(f"{__name__}.{_HOMES[name]}"), name)


__all__ = ["Finding", "Report", "check", "rehearse"]
