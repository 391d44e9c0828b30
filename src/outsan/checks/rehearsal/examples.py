"""`bad-example`: the extreme rows of each dataset go through the real collator and model."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from torch.utils.data import DataLoader

from outsan.checks.rehearsal.bounds import CheckedIndices
from outsan.checks.rehearsal.scan import Scan, scan
from outsan.checks.report import Finding, Skipped
from outsan.checks.results import Results
from outsan.checks.trial import sandbox
from outsan.checks.trial.batches import is_one_shot, same
from outsan.checks.trial.failure import Failure
from outsan.checks.trial.leaves import tensors
from outsan.checks.trial.restore import same_random_state
from outsan.checks.trial.subsets import Stream, is_arrow, is_stream, select
from outsan.checks.trial.training import Training

CODE = "bad-example"
_CANDIDATES = 8
_LISTED = 20

# An exception, a sentence on what is not finite, or None where all is well.
Problem = Failure | str | None


@dataclass(frozen=True)
class Source:
    """One of a trainer's datasets: the attribute that holds it, and its key if that holds a dict."""

    attribute: str
    key: Any = None

    @classmethod
    def all_of(cls, trainer: Any) -> Iterator[Source]:
        """Evaluation comes first. It is the smaller, and leaves its spare time to the rest."""
        for attribute in ("eval_dataset", "train_dataset"):
            if (held := getattr(trainer, attribute)) is not None:
                yield from (cls(attribute, key) for key in (held if isinstance(held, dict) else [None]))

    @property
    def trains(self) -> bool:
        return self.attribute == "train_dataset"

    def __str__(self) -> str:
        return self.attribute if self.key is None else f"{self.attribute}[{self.key!r}]"

    def get(self, trainer: Any) -> Any:
        held = getattr(trainer, self.attribute)
        return held if self.key is None else held[self.key]

    def set(self, trainer: Any, dataset: Any) -> None:
        held = getattr(trainer, self.attribute)
        if self.key is not None:
            held = copy.copy(held)
            held[self.key] = dataset
        setattr(trainer, self.attribute, dataset if self.key is None else held)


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
            loader = _loader(trainer, source)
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
            with _probing(trainer, source, loader, scanned) as probe:
                results.add(CODE, list(_find(probe, source, source.get(trainer), examples, end)))
    return examples


def _loader(trainer: Any, source: Source) -> Any:
    """The trainer's own loader. Its dataset has only the columns in use, and its collator is the real one."""
    dataset = source.get(trainer)
    if is_stream(dataset) and is_one_shot(dataset):
        raise Skipped(f"{source} holds an iterator or a queue, which reading would use up")
    try:
        with sandbox.of_trainer(trainer, None):
            if source.trains and source.key is not None:
                trainer.train_dataset = type(trainer.train_dataset)({source.key: dataset})
            loader = trainer.get_train_dataloader() if source.trains else trainer.get_eval_dataloader(dataset)
    except Skipped:
        raise
    except Exception as error:
        raise Skipped(f"no loader can be made for {source}: {Failure.of(error).text}") from error
    if not isinstance(loader, DataLoader):
        raise Skipped(f"the loader of {source} is not a DataLoader")
    return loader


class _Probe:
    """Runs rows through the collator and the model, in batches of the run's own size."""

    def __init__(self, scanned: Scan, loader: Any, size: int, run: Callable[[Any], Problem]) -> None:
        self.scan, self._loader, self._run = scanned, loader, run
        # Without a batch sampler, each of the dataset's items is a whole batch.
        self._batched = getattr(loader, "base_dataloader", loader).batch_sampler is not None
        self.size = size if self._batched else 1
        self.good = 0
        self.problems: dict[int, Problem] = {}

    def collate(self, rows: list[int]) -> Any:
        # Copies, since a collator or a model may edit what it gets.
        examples = [copy.deepcopy(self.scan.example(row)) for row in rows]
        return self._loader.collate_fn(examples if self._batched else examples[0])

    def of_batch(self, rows: list[int]) -> Problem:
        """Try the rows together, with copies of the good row to fill the batch."""
        try:
            return self._run(self.collate([self.good] * (self.size - len(rows)) + rows))
        except Exception as error:
            return Failure.of(error)

    def of_row(self, row: int) -> Problem:
        if row not in self.problems:
            self.problems[row] = self.of_batch([row])
        return self.problems[row]


@contextmanager
def _probing(trainer: Any, source: Source, loader: Any, scanned: Scan) -> Iterator[_Probe]:
    training = Training(trainer.model, trainer)
    with (
        training.stepping() as step,
        nullcontext() if trainer.args.device.type == "cpu" else CheckedIndices(),
    ):

        def train(inputs: Any) -> Problem:
            return step(inputs).non_finite(training.scales_gradients)

        def evaluate(inputs: Any) -> Problem:
            # A batch without labels that count has a loss of NaN too, and does no harm.
            finite = all(tensor.isfinite().all() for tensor in tensors(inputs).values())
            loss = trainer.prediction_step(trainer.model.eval(), inputs, True)[0]
            return None if finite or loss is None or math.isfinite(loss) else f"the loss is {float(loss)}"

        size = trainer._train_batch_size if source.trains else trainer.args.eval_batch_size
        yield _Probe(scanned, loader, min(size, scanned.read), train if source.trains else evaluate)


def _find(probe: _Probe, source: Source, dataset: Any, examples: Examples, end: float) -> Iterator[Finding]:
    scanned = probe.scan
    rankings = {measure: (rows.tolist(), best.tolist()) for measure, (rows, best) in scanned.rankings.items()}
    extremes = list(dict.fromkeys(rows[0] for rows, _ in rankings.values()))
    groups = [extremes[start : start + probe.size] for start in range(0, len(extremes), max(probe.size, 1))]
    probe.good = next(iter(extremes), 0)
    failing = [group for group in groups if probe.of_batch(group)]
    if failing:
        _choose_good_row(probe, source, extremes)
    if source.trains and extremes:
        one, other = (tensors(probe.collate([probe.good] * probe.size)) for _ in range(2))
        examples.random |= one.keys() != other.keys() or not all(same(one[key], other[key]) for key in one)

    suspects = {row for group in failing for row in group if probe.of_row(row)}
    runs = {
        m: _failing_run(probe, *ranking, end) for m, ranking in rankings.items() if ranking[0][0] in suspects
    }
    bad: set[int] = set()
    for rows, _ in sorted(runs.values(), key=lambda run: (not run[1], -len(run[0]))):
        if new := [row for row in rows if row not in bad and (row == rows[0] or rows[0] not in bad)]:
            bad.update(new)
            reasons = {m.phrase: m for m, run in reversed(runs.items()) if run == (rows, True)}
            # A row of another type is also the longest and the shortest of that type.
            telling = [m for m in reasons.values() if "{value}" not in m.phrase] or list(reasons.values())
            traits = [m.describe(rankings[m][1][0]) for m in reversed(telling)]
            whole = scanned.complete and len(rows) < scanned.depth
            yield _finding(source, dataset, new, probe.of_row(rows[0]), traits[:3], whole)
    examples.failures += [problem for problem in probe.problems.values() if isinstance(problem, Failure)]
    if scanned.broken:
        examples.failures.append(scanned.broken)
        what = f"Reading row {scanned.read} of {source} fails"
        yield scanned.broken.finding(CODE, what, "# Correct or skip that row.", f"{source}.{scanned.read}")
    if bad or scanned.broken:
        examples.repairs[source] = _repair(bad, probe.good, scanned)


def _choose_good_row(probe: _Probe, source: Source, extremes: list[int]) -> None:
    """Find a row that works. A fault that every row has is not the data's."""
    read = probe.scan.read
    spread = [] if is_stream(probe.scan.dataset) else [read // 2, read // 3, read - 1]
    for probe.good in islice(dict.fromkeys(chain(spread, extremes)), _CANDIDATES):
        if probe.of_batch([probe.good]) is None:
            return
    raise Skipped(f"every row of {source} that was tried fails, so the fault is not in single rows")


def _failing_run(probe: _Probe, rows: list[int], numbers: list[float], end: float) -> tuple[list[int], bool]:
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


def _finding(
    source: Source, dataset: Any, rows: list[int], problem: Problem, traits: list[str], whole: bool
) -> Finding:
    what = f"Row {rows[0]} of {source}" + (f" has {' and '.join(traits)}, and" if traits else "") + " fails"
    if len(rows) > 1:
        more = ", ".join(map(str, rows[1:6])) + (", ..." if len(rows) > 6 else "")
        what += f", as do {'' if whole else 'at least '}{len(rows) - 1:,} more like it ({more})"
    fix = "# Correct or filter out such rows where the dataset is made."
    if whole and len(rows) <= _LISTED and not is_stream(dataset):
        held, kept = (
            f"trainer.{source}",
            "data.select(rows)" if is_arrow(dataset) else "torch.utils.data.Subset(data, rows)",
        )
        fix += (
            f" To leave {'it' if len(rows) == 1 else 'them'} out:\n"
            + ("" if is_arrow(dataset) else "import torch\n")
            + f"data = {held}\n"
            f"rows = [row for row in range(len(data)) if row not in {sorted(rows)}]\n"
            f"{held} = {kept}"
        )
    path = f"{source}.{rows[0]}"
    if isinstance(problem, Failure):
        return problem.finding(CODE, what, fix, path)
    return Finding(CODE, "error", path, f"{what}: {problem}.", fix)


def _repair(bad: set[int], good: int, scanned: Scan) -> Callable[[Any], Any]:
    """The length stays the same, for a sampler or a metric that depends on it."""
    if not is_stream(scanned.dataset):
        return lambda dataset: select(dataset, [good if row in bad else row for row in range(len(dataset))])
    example, readable = scanned.examples.get(good), scanned.read if scanned.broken else None
    return lambda dataset: Stream(
        lambda: (example if row in bad else each for row, each in enumerate(islice(dataset, readable)))
    )
