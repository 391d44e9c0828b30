"""Whose fault an exception in a stage is.

The job's own calls, when they fail, give findings. A probe is a call that the job does not make, so the job
need not accept it, and its check is skipped. A failure of outsan's own code makes the check inconclusive.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from outsan.checks.failure import Failure
from outsan.checks.journal import Inconclusive, Journal, Skipped
from outsan.checks.stages.gpu import is_out_of_memory, out_of_memory


@contextmanager
def probe(what: str) -> Iterator[None]:
    """For a probe of the user's code. If it raises, the check is skipped, with `what` before the error."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Skipped) or is_out_of_memory(error):
            raise
        raise Skipped(f"{what}: {Failure.of(error).text}") from None


@contextmanager
def own() -> Iterator[None]:
    """For outsan's own code. As a decorator, it marks what runs within a probe or one of the job's calls."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Skipped):
            raise
        if is_out_of_memory(error):
            raise out_of_memory(error) from None
        raise Inconclusive(
            f"outsan's own code raised {Failure.of(error).text}. Please report that; "
            "--ignore with this check's code gets past it"
        ) from error


def measuring(journal: Journal, *kinds: type) -> ExitStack:
    """Like `journal.recording`, for outsan's own code."""
    stack = journal.recording(*kinds)
    stack.enter_context(own())
    return stack
