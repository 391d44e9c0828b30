"""Evaluation on two batches of each set, and on the whole set where that is needed to confirm a failure."""

from __future__ import annotations

import difflib
import time
from collections.abc import Callable, Mapping, Sized
from functools import partial
from itertools import islice
from typing import Any

from outsan.checks.rehearsal.attempt import Attempt, in_doubt
from outsan.checks.rehearsal.examples import Source
from outsan.checks.rehearsal.metrics import Metrics
from outsan.checks.report import Finding
from outsan.checks.trial.failure import Failure
from outsan.checks.trial.sandbox import forget_loaders
from outsan.checks.trial.subsets import Stream, is_stream, select

_TIMINGS = ("runtime", "_per_second", "_time", "epoch")
_UNCONFIRMED = "This happened on a part of the evaluation set, which may be the cause. The whole set {}."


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
        self._labels: list[str] = []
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
            self._labels = [key for key in inputs if "label" in key or key.endswith("_positions")]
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
        attempt, first, self.done = self._attempt, not self.done, True
        attempt.results.tried.add("evaluate")
        evaluate = partial(original, **kwargs)
        metrics, found = self._once(evaluate)
        doubt = None
        suspect = any(finding.path not in self._metrics.fixed for finding in found)
        if first and self._shortened and (suspect or (metrics is not None and self._lacking(metrics))):
            try:
                metrics, found = self._on_the_whole_set(evaluate)
            except _OutOfTime:
                doubt = _UNCONFIRMED.format("would take more time or memory than there is")
        if first or not self._shortened:
            fixed = self._metrics.fixed
            attempt.findings += [in_doubt(f, doubt) if doubt and f.path not in fixed else f for f in found]
        if (
            first
            and metrics is not None
            and self._labels
            and not any(key.endswith("_loss") for key in metrics)
        ):
            attempt.findings.append(self._missing_loss())
        unknown = metrics is None or any(
            f.code == "metrics-step" and f.path not in self._metrics.fixed for f in found
        )
        unknown |= "metrics-step" in attempt.results.skipped
        return _Metrics(
            metrics or {}, self._wanted(), partial(self._look_up, metrics or {}, unknown, doubt, first)
        )

    def _once(self, evaluate: Callable[[], Any]) -> tuple[dict[str, Any] | None, list[Finding]]:
        """The metrics, or None if evaluation fails, and the findings of this evaluation alone."""
        findings, metrics = self._attempt.findings, None
        start, self._running = len(findings), True
        forget_loaders(self._trainer)
        try:
            metrics = evaluate()
        except Exception as error:
            self._attempt.fail("eval-step", "Evaluation fails", Failure.of(error))
        finally:
            found, findings[start:], self._running = findings[start:], [], False
        return metrics, found

    def _on_the_whole_set(self, evaluate: Callable[[], Any]) -> tuple[dict[str, Any] | None, list[Finding]]:
        if self._attempt.failed("eval-memory"):
            raise _OutOfTime
        short, self._trainer.eval_dataset, self._ticks = self._trainer.eval_dataset, self._whole, []
        try:
            result = self._once(evaluate)
        finally:
            self._trainer.eval_dataset, self._ticks = short, None
        self._attempt.results.notes.append(
            "The whole evaluation set was run, since a part of it was not enough."
        )
        return result

    def _wanted(self) -> str | None:
        name = self._trainer.args.metric_for_best_model
        return name if name is None or name.startswith("eval_") else f"eval_{name}"

    def _lacking(self, metrics: Mapping[str, Any]) -> bool:
        """Whether the best-model metric is absent in a way that more examples may change."""
        has_own = self._trainer.compute_metrics is not None
        wanted = self._wanted()
        return wanted is not None and wanted not in metrics and has_own and wanted != "eval_loss"

    def _look_up(self, metrics: Mapping[str, Any], unknown: bool, doubt: str | None, first: bool) -> None:
        """The trainer has asked for the best-model metric, and would have died for lack of it."""
        attempt, wanted = self._attempt, str(self._wanted())
        if unknown:
            attempt.results.skipped["best-metric"] = "evaluation or its metrics fail"
            return
        attempt.results.tried.add("best-model")
        if not first or attempt.failed("best-metric"):
            return
        names = [name for name in metrics if not name.endswith(_TIMINGS)]
        message = (
            f"metric_for_best_model asks for {wanted!r}, and the metrics are: {', '.join(names) or 'none'}. "
            f"The run dies after its first evaluation: KeyError: {wanted!r}"
        )
        # A loss stands in only for a loss, as long as there is another choice.
        alike = [name for name in names if name.endswith("loss") == wanted.endswith("loss")] or names
        if attempt.failed("missing-loss"):
            fix = self._missing_loss().fix
        elif alike:
            (name,) = difflib.get_close_matches(wanted, alike, 1, 0)
            fix = (
                f"trainer.args.metric_for_best_model = {name!r}\n"
                f"trainer.args.greater_is_better = {not name.endswith('loss')}"
            )
        else:
            fix = "# Return that metric from compute_metrics."
        finding = Finding("best-metric", "error", "metric_for_best_model", message, fix)
        attempt.findings.append(in_doubt(finding, doubt) if doubt and self._lacking(metrics) else finding)

    def _missing_loss(self) -> Finding:
        names = self._trainer.label_names
        message = f"The batches have {', '.join(self._labels)}, and evaluation reports no loss."
        if set(names) == set(self._labels):
            return Finding("missing-loss", "warning", "", message, "# Return the loss from prediction_step.")
        message += (
            f" The trainer looks for the labels under {names}, so it never calls compute_metrics either."
        )
        fix = f"trainer.label_names = {self._labels!r}  # Or pass label_names to TrainingArguments."
        return Finding("missing-loss", "warning", "", message, fix)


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
