"""Fixtures for other projects' tests. pytest loads this on every start, so it imports nothing heavy."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import pytest

import outsan


@pytest.fixture(scope="session")
def tiny_model() -> Callable[..., Any]:
    """`outsan.testing.tiny_model`: builds a tiny random model of any architecture, with no download."""
    from outsan.testing import tiny_model

    return tiny_model


@pytest.fixture(scope="session")
def example_batch() -> Callable[..., Any]:
    """`outsan.testing.example_batch`: makes valid inputs and labels for a model."""
    from outsan.testing import example_batch

    return example_batch


@pytest.fixture(scope="session")
def assert_clean() -> Callable[..., outsan.Report]:
    """`assert_clean(trainer_or_model, batch=None, *, strict=False, ignore=())`.

    Runs `outsan.check`, fails the test with the report unless it passes, and returns the report.
    `strict` fails on warnings too. `ignore` is a code, or several, to pass over.
    """

    def assert_clean(
        target: Any, batch: Any = None, *, strict: bool = False, ignore: str | Iterable[str] = ()
    ) -> outsan.Report:
        __tracebackhide__ = True
        ignored = _codes(ignore)
        return _judged("check", outsan.check(target, batch), strict, ignored)

    return assert_clean


@pytest.fixture(scope="session")
def assert_rehearses() -> Callable[..., outsan.Report]:
    """`assert_rehearses(build, *, strict=False, ignore=(), **options)`.

    Runs `outsan.rehearse` with the options, and treats its report as `assert_clean` does.
    """

    def assert_rehearses(
        build: Callable[[str], Any], *, strict: bool = False, ignore: str | Iterable[str] = (), **options: Any
    ) -> outsan.Report:
        __tracebackhide__ = True
        ignored = _codes(ignore)
        return _judged("rehearse", outsan.rehearse(build, **options), strict, ignored)

    return assert_rehearses


def _codes(ignore: str | Iterable[str]) -> set[str]:
    from outsan.errors import OutsanValueError
    from outsan.gate.checks.topics import CODES

    ignored = {ignore} if isinstance(ignore, str) else set(ignore)
    if unknown := ignored.difference(CODES):
        raise OutsanValueError(f"ignore has {unknown.pop()!r}, which is no code. Pass any of {CODES}.")
    return ignored


def _judged(verb: str, report: outsan.Report, strict: bool, ignored: set[str]) -> outsan.Report:
    from outsan.gate.report.verdict import ignoring

    __tracebackhide__ = True
    kept = ignoring(report, ignored)
    if not kept.ok or (strict and kept.findings):
        what = "inconclusive" if kept.verdict == "inconclusive" else "not clean"
        raise AssertionError(f"outsan.{verb} is {what}:\n\n{report}")
    return report
