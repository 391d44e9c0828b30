"""Finding before a run what would kill it, or leave it with a wrong model.

Data goes one way. `stages` run the trainer and record `facts`, `rules` turn facts into findings, and
`judging` makes the report. `checking` and `rehearsing` are two lists of stages. `in_script` runs either
inside a script's process, and `of_script` starts that process and reads its facts.
"""

from typing import TYPE_CHECKING

from outsan.checks.report import Finding, Report
from outsan.lazy import on_first_use as _on_first_use

if TYPE_CHECKING:
    from outsan.checks.checking import check
    from outsan.checks.rehearsing import rehearse
else:
    # Only the stages import torch. The command does without it.
    _HOMES = {"check": "checking", "rehearse": "rehearsing"}
    __getattr__, __dir__ = _on_first_use(globals(), _HOMES)

__all__ = ["Finding", "Report", "check", "rehearse"]
