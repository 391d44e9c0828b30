"""Evaluation on two batches of each set, and on the whole set where that is needed to confirm a failure."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sized
from functools import partial
from itertools import islice
from typing import Any

from outsan.checks.rehearsal import best_metric, missing_loss
from outsan.checks.rehearsal.attempt import Attempt, in_doubt
from outsan.checks.rehearsal.metrics import Metrics
from outsan.checks.rehearsal.sources import Source
from outsan.checks.report import Finding
from outsan.checks.trial.failure import Failure
from outsan.checks.trial.sandbox import forget_loaders
from outsan.checks.trial.subsets import Stream, is_stream, select

_BEST_METRIC = (best_metric.CODE, best_metric.PATH)
_UNCONFIRMED = (
    "This happened on a part of the evaluation set, which may be the cause. "
    "The whole set would take more time or memory than there is."
)


class _OutOfTime(BaseException):
    """Ends an evaluation. It is no `Exception`, so that no handler takes it for a failure."""


class Evaluating:
    """Guards `evaluate`, and reports `best-metric` and `missing-loss`."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._trainer = attempt, attempt.trainer
        self._metrics = Metrics(attempt)
        self._whole = self._trainer.eval_dataset
        self._batches = 0.0  # Of all the whole sets, where they have lengths.
        self._shortened = False
        for source in Source.all_of(self._trainer):
            if not source.trains:
                source.set(self._trainer, self._shorten(source.get(self._trainer)))
        self._running = self.done = False
        self._keys: list[str] = []  # Of a batch.
        self._cleared: set[tuple[str, str]] = set()  # The codes and paths that the whole set does not have.
        self._ticks: list[float] | None = None  # When each batch of a whole set began.
        attempt.guard(self._trainer, "evaluate", self._evaluate)
        attempt.guard(self._trainer, "prediction_step", self._step)

    def _shorten(self, dataset: Any) -> Any:
        """A full batch, and one as large as the real last batch, from all over the dataset."""
        size = self._trainer.args.eval_batch_size
        self._batches += len(dataset) / size if isinstance(dataset, Sized) else 0
        if is_stream(dataset):
            self._shortened = True
            return (
                dataset.take(2 * size)
                if hasattr(dataset, "take")
                else Stream(partial(islice, dataset, 2 * size))
            )
        count = size + (len(dataset) % size or size)
        if count >= len(dataset):
            return dataset
        self._shortened = True
        return select(dataset, [row * len(dataset) // count for row in range(count)])

    def _step(
        self, original: Callable[..., Any], model: Any, inputs: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if isinstance(inputs, Mapping):
            self._keys = list(inputs)
        if (ticks := self._ticks) is not None:
            ticks.append(time.monotonic())
            spent, done = ticks[-1] - ticks[0], len(ticks) - 1
            hopeless = done >= 4 and spent > 1 and spent / done * self._batches > 2 * self._attempt.seconds
            if hopeless or spent >= self._attempt.seconds:
                raise _OutOfTime
        return original(model, inputs, *args, **kwargs)

    def _evaluate(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # `evaluate` calls itself for each of several sets, and a callback may call it on a set of its own.
        if self._running or args or kwargs.get("eval_dataset") is not None:
            return original(*args, **kwargs)
        attempt, self.done = self._attempt, True
        attempt.results.tried.add("evaluate")
        evaluate = partial(original, **kwargs)
        metrics, found = self._once(evaluate)
        suspects = {(f.code, f.path) for f in found if f.path not in self._metrics.fixed}
        suspects |= {_BEST_METRIC} if self._may_lack_examples(metrics) else set()
        doubted: set[tuple[str, str]] = set()
        if self._shortened and suspects - self._cleared:
            try:
                metrics, found = self._on_the_whole_set(evaluate)
                self._cleared |= suspects - {(f.code, f.path) for f in found}
                self._cleared -= {_BEST_METRIC} if self._may_lack_examples(metrics) else set()
            except _OutOfTime:
                doubted = suspects

        def report(finding: Finding) -> None:
            if (key := (finding.code, finding.path)) not in self._cleared:
                attempt.findings.append(in_doubt(finding, _UNCONFIRMED) if key in doubted else finding)

        def look_up() -> None:
            """The trainer has asked for the best-model metric, and would have died for lack of it."""
            if metrics is None or self._metrics.broken:
                attempt.results.skipped[best_metric.CODE] = "evaluation or its metrics fail"
            elif not attempt.failed(best_metric.CODE):
                attempt.results.tried.add("best-model")
                report(best_metric.finding(self._trainer, metrics, no_loss))

        no_loss = None if metrics is None else missing_loss.finding(self._trainer, metrics, self._keys)
        for finding in filter(None, [*found, no_loss]):
            report(finding)
        return _Metrics(metrics or {}, best_metric.key(self._trainer), look_up)

    def _once(self, evaluate: Callable[[], Any]) -> tuple[dict[str, Any] | None, list[Finding]]:
        """The metrics, or None if evaluation fails, and the findings of this evaluation alone."""
        findings, metrics = self._attempt.findings, None
        start, self._running, self._metrics.broken = len(findings), True, False
        forget_loaders(self._trainer)
        try:
            metrics = evaluate()
        except Exception as error:
            if "metrics-step" not in (failure := Failure.of(error)).stages:
                self._attempt.fail("eval-step", "Evaluation fails", failure)
        finally:
            found, findings[start:], self._running = findings[start:], [], False
        return metrics, found

    def _on_the_whole_set(self, evaluate: Callable[[], Any]) -> tuple[dict[str, Any] | None, list[Finding]]:
        if self._attempt.failed("eval-memory"):
            raise _OutOfTime
        short, self._trainer.eval_dataset, self._ticks = self._trainer.eval_dataset, self._whole, []
        start = time.monotonic()
        try:
            result = self._once(evaluate)
        finally:
            self._attempt.seconds -= time.monotonic() - start
            self._trainer.eval_dataset, self._ticks = short, None
        self._attempt.results.notes.append(
            "The whole evaluation set was run, since a part of it was not enough."
        )
        return result

    def _may_lack_examples(self, metrics: Mapping[str, Any] | None) -> bool:
        """Whether the best-model metric is absent in a way that more examples may change."""
        wanted, sets = best_metric.key(self._trainer), self._whole
        if metrics is None or wanted is None or wanted in metrics or self._metrics.broken:
            return False
        prefixes = [f"eval_{name}_" for name in sets] if isinstance(sets, dict) else ["eval_"]
        possible = any(wanted.startswith(prefix) and wanted != f"{prefix}loss" for prefix in prefixes)
        return possible and self._trainer.compute_metrics is not None


class _Metrics(dict[str, Any]):
    """Metrics that report a look-up of the missing best-model metric, and answer it with 0.

    Whether and where Trainer looks it up depends on the release, the save strategy and the scheduler.
    """

    def __init__(self, metrics: Mapping[str, Any], wanted: str | None, report: Callable[[], None]) -> None:
        super().__init__(metrics)
        self._wanted, self._report = wanted, report

    def __missing__(self, key: str) -> float:
        if key != self._wanted:
            raise KeyError(key)
        self._report()
        return 0.0
