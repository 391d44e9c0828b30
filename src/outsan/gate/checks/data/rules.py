"""Rows that the collator or the model cannot take."""

from __future__ import annotations

from collections.abc import Iterator

from outsan.gate.checks.data.facts import BadRows
from outsan.gate.checks.finding import Finding
from outsan.gate.checks.rule import error, failed, rule
from outsan.gate.failure import Failure
from outsan.gate.journal import Journal

_LISTED = 20
_BY_HAND = "# Correct or filter out such rows where the dataset is made."


@rule("bad-example", BadRows, stage="data")
def bad_example(bad: BadRows, journal: Journal) -> Iterator[Finding]:
    first, *others = bad.rows
    traits = f" has {' and '.join(bad.traits)}, and" if bad.traits else ""
    path, what = f"{bad.dataset}.{first}", f"Row {first} of {bad.dataset}{traits} fails"
    if others:
        some = ", ".join(map(str, others[:5])) + (", ..." if len(others) > 5 else "")
        what += f", along with {'' if bad.whole else 'at least '}{len(others):,} more like it ({some})"
    if isinstance(bad.problem, Failure):
        yield failed(what, bad.problem, _fix(bad), path)
    else:
        yield error(path, f"{what}: {bad.problem}.", _fix(bad))


def _fix(bad: BadRows) -> str:
    """One fix covers the whole dataset, since leaving rows out moves the later ones."""
    if not bad.all_bad or len(bad.all_bad) > _LISTED:
        return _BY_HAND
    held = f"trainer.{bad.dataset}"
    rows = f"good_rows = [row for row in range(len({held})) if row not in {bad.all_bad}]"
    lines = ["import torch", rows, f"{held} = torch.utils.data.Subset({held}, good_rows)"]
    if bad.arrow:
        lines = [rows, f"{held} = {held}.select(good_rows)"]
    return "\n".join([f"{_BY_HAND} To leave them all out:", *lines])
