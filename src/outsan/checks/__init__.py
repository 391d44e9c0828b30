"""Finding in seconds what would crash a run hours in.

`trial` runs the model on a few batches and records what happens. Each module named after a finding's code
reads those records, and `run` puts them together.
"""

from typing import TYPE_CHECKING

from outsan.checks.report import Finding, Report

if TYPE_CHECKING:
    from outsan.checks.run import check
else:
    # The command reads the codes from this package to answer --help, and must not wait for torch.
    def __getattr__(name):
        if name != "check":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from outsan.checks.run import check

        return check


__all__ = ["Finding", "Report", "check"]
