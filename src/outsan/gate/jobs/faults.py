"""Whose fault an exception in a stage is.

The job's own calls, when they fail, give findings. A probe is a call that the job does not make, so the job
need not accept it, and its check is skipped. A failure of outsan's own code makes the check inconclusive.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from outsan.gate.failure import Failure, is_out_of_memory
from outsan.gate.jobs.gpu import out_of_memory
from outsan.gate.journal import Inconclusive, Skipped


def of_the_job(call: Callable[[], object]) -> Failure | None:
    """Make one of the job's own calls, and return what it raises."""
    try:
        call()
    except Skipped:
        raise
    except Exception as error:
        return Failure.of(error)
    return None


@contextmanager
def probe(what: str) -> Iterator[None]:
    """For a probe of the user's code. If it raises, the check is skipped, with `what` before the error."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Skipped) or is_out_of_memory(error):
            raise
        if (failure := Failure.of(error)).excuse:
            raise Inconclusive(failure.excuse, failure) from None
        raise Skipped(f"{what}: {failure.text}") from None


@contextmanager
def unless_refused() -> Iterator[None]:
    """For a probe that the check can do without."""
    try:
        yield
    except Inconclusive:
        raise
    except Skipped:
        return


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
        raise Inconclusive.for_crash(error) from error
