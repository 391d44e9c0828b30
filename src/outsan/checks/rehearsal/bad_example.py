"""`bad-example`: the extreme rows of each dataset go through the real collator and model."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple

from outsan.checks.rehearsal.probing import Probe, Problem, loader_of, probing
from outsan.checks.rehearsal.scan import Scan, scan
from outsan.checks.rehearsal.sources import Source
from outsan.checks.report import Finding, Skipped
from outsan.checks.results import Results
from outsan.checks.trial.failure import Failure
from outsan.checks.trial.restore import same_random_state
from outsan.checks.trial.subsets import Stream, is_arrow, is_stream, select

CODE = "bad-example"
_CANDIDATES = 8
_LISTED = 20
_BY_HAND = "# Correct or filter out such rows where the dataset is made."


@dataclass
class Examples:
    """What the data stage leaves for the later ones.

    Attributes:
        repairs: For each dataset with bad rows, a function that puts a good row in their places.
        failures: The exceptions that those rows caused.
        random: Whether the same training rows give another batch each time, as with masking or augmentation.
    """

    repairs: dict[Source, Callable[[Any], Any]] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)
    random: bool = False

    def repair(self, trainer: Any) -> None:
        for source, repair in self.repairs.items():
            source.set(trainer, repair(source.get(trainer)))


def examine(trainer: Any, seconds: float, results: Results) -> Examples:
    """Scan each of the trainer's datasets, and try its extreme rows."""
    examples, sources, end = Examples(), list(Source.all_of(trainer)), time.monotonic() + seconds
    for position, source in enumerate(sources):
        with results.skipping(CODE), same_random_state():
            loader = loader_of(trainer, source)
            args, now = trainer.args, time.monotonic()
            per_step = (args.train_batch_size * args.gradient_accumulation_steps) if source.trains else 0
            limit = max(args.max_steps, 0) * per_step or None
            scanned = scan(loader.dataset, str(source), now + (end - now) / (len(sources) - position), limit)
            results.tried.add("data")
            total = f" of the {len(loader.dataset):,}" if isinstance(loader.dataset, Sized) else ""
            results.notes.append(f"Read {scanned.read:,}{total} rows of {source}.")
            if not scanned.complete:
                results.skipped[CODE] = (
                    f"time ran out after {scanned.read:,} rows of {source}; allow more seconds"
                )
            with probing(trainer, source, loader, scanned) as probe:
                results.add(CODE, list(_find(probe, source, source.get(trainer), examples, end)))
    return examples


def _find(probe: Probe, source: Source, dataset: Any, examples: Examples, end: float) -> Iterator[Finding]:
    scanned = probe.scan
    extremes = list(dict.fromkeys(int(rows[0]) for rows, _ in scanned.rankings.values()))
    batches = [extremes[start : start + probe.size] for start in range(0, len(extremes), max(probe.size, 1))]
    probe.good = next(iter(extremes), 0)
    failing = [batch for batch in batches if probe.of_batch(batch)]
    if failing:
        _choose_good_row(probe, source, extremes)
    examples.random |= source.trains and bool(extremes) and probe.is_random()

    groups = list(_groups(probe, {row for batch in failing for row in batch if probe.of_row(row)}, end))
    bad = {row for group in groups for row in group.rows}
    # One fix covers the whole dataset, since leaving rows out moves the later ones.
    listed = all(group.whole for group in groups) and len(bad) <= _LISTED and not is_stream(dataset)
    for group in groups:
        fix = _leave_out(source, dataset, bad) if listed and group is groups[0] else _BY_HAND
        yield _finding(source, group, probe.of_row(group.rows[0]), fix)
    examples.failures += [problem for problem in probe.problems.values() if isinstance(problem, Failure)]
    if scanned.broken:
        examples.failures.append(scanned.broken)
        what = f"Reading row {scanned.read} of {source} fails"
        yield scanned.broken.finding(CODE, what, _BY_HAND, f"{source}.{scanned.read}")
    if bad or scanned.broken:
        examples.repairs[source] = _repair(bad, probe.good, scanned)
    elif failing:
        raise Skipped(f"rows {failing[0]} of {source} fail together, and none fails by itself")


class _Group(NamedTuple):
    """Rows that fail alike, what sets the first one apart, and whether no others are like them."""

    rows: list[int]
    traits: list[str]
    whole: bool


def _groups(probe: Probe, suspects: set[int], end: float) -> Iterator[_Group]:
    """Follow each ranking that begins with one of the failing rows in `suspects`."""
    scanned, seen = probe.scan, set[int]()
    runs = {
        measure: _failing_run(probe, rows.tolist(), numbers.tolist(), end)
        for measure, (rows, numbers) in scanned.rankings.items()
        if int(rows[0]) in suspects
    }
    for rows, _ in sorted(runs.values(), key=lambda run: (not run[1], -len(run[0]))):
        if rows[0] not in seen:
            # Of the columns that are extreme in the same way, the first is named.
            reasons = [*{m.phrase: m for m, run in reversed(runs.items()) if run == (rows, True)}.values()]
            # A row of another type is also the longest and the shortest of that type.
            reasons = [measure for measure in reasons if "{value}" not in measure.phrase] or reasons
            traits = [
                measure.describe(float(scanned.rankings[measure][1][0])) for measure in reversed(reasons)
            ]
            whole = (
                scanned.complete and len(rows) < scanned.depth and (len(rows) == 1 or time.monotonic() < end)
            )
            yield _Group([row for row in rows if row not in seen], traits[:3], whole)
            seen.update(rows)


def _choose_good_row(probe: Probe, source: Source, extremes: list[int]) -> None:
    """Find a row that works. A fault that every row has is not the data's."""
    read = probe.scan.read
    spread = [] if is_stream(probe.scan.dataset) else [read // 2, read // 3, read - 1]
    for probe.good in islice(dict.fromkeys(chain(spread, extremes)), _CANDIDATES):
        if probe.of_batch([probe.good]) is None:
            return
    raise Skipped(f"every row of {source} that was tried fails, so the fault is not in single rows")


def _failing_run(probe: Probe, rows: list[int], numbers: list[float], end: float) -> tuple[list[int], bool]:
    """The rows at the head of a ranking that fail, and whether the measure is what sets them apart.

    It doubles and then halves the distance, so a row between two that fail is taken to fail too.
    """
    failing, passing = 0, len(rows)
    while failing + 1 < passing:
        if failing and time.monotonic() > end:
            return rows[: failing + 1], numbers[failing] != numbers[-1]
        position = min(2 * failing + 1, (failing + passing) // 2)
        failing, passing = (position, passing) if probe.of_row(rows[position]) else (failing, position)
    if probe.good not in rows[:passing] and (passing == len(rows) or numbers[passing] != numbers[failing]):
        return rows[:passing], True
    return [row for row in rows[:passing] if probe.problems.get(row)], False


def _finding(source: Source, group: _Group, problem: Problem, fix: str) -> Finding:
    (first, *others), path = group.rows, f"{source}.{group.rows[0]}"
    traits = f" has {' and '.join(group.traits)}, and" if group.traits else ""
    what = f"Row {first} of {source}{traits} fails"
    if others:
        some = ", ".join(map(str, others[:5])) + (", ..." if len(others) > 5 else "")
        what += f", along with {'' if group.whole else 'at least '}{len(others):,} more like it ({some})"
    if isinstance(problem, Failure):
        return problem.finding(CODE, what, fix, path)
    return Finding(CODE, "error", path, f"{what}: {problem}.", fix)


def _leave_out(source: Source, dataset: Any, bad: set[int]) -> str:
    held = f"trainer.{source}"
    rows = f"good_rows = [row for row in range(len({held})) if row not in {sorted(bad)}]"
    lines = ["import torch", rows, f"{held} = torch.utils.data.Subset({held}, good_rows)"]
    if is_arrow(dataset):
        lines = [rows, f"{held} = {held}.select(good_rows)"]
    return "\n".join([f"{_BY_HAND} To leave them all out:", *lines])


def _repair(bad: set[int], good: int, scanned: Scan) -> Callable[[Any], Any]:
    """The length stays the same, for a sampler or a metric that depends on it."""
    if not is_stream(scanned.dataset):
        return lambda dataset: select(dataset, [good if row in bad else row for row in range(len(dataset))])
    example, readable = scanned.examples.get(good), scanned.read if scanned.broken else None
    return lambda dataset: Stream(
        lambda: (example if row in bad else each for row, each in enumerate(islice(dataset, readable)))
    )
