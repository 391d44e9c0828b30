"""`metrics-step`: `compute_metrics` or its preprocessing raises."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

from outsan.checks.rehearsal.attempt import Attempt
from outsan.checks.trial.failure import Failure, staged
from outsan.checks.wording import paste

CODE = "metrics-step"
METRICS, PREPROCESS = "compute_metrics", "preprocess_logits_for_metrics"
_FIRST_LOGITS = (
    "# The model returns more than its logits.\n"
    f"def preprocess(logits, labels, original=trainer.{PREPROCESS}):\n"
    "    return original(logits[0], labels)\n"
    f"trainer.{PREPROCESS} = preprocess"
)


class Metrics:
    """Guards both functions. After a failure it tries the usual fixes, on the same arguments.

    Attributes:
        fixed: The functions whose failure a fix has ended, which shows that a short set did not cause it.
        broken: Whether `compute_metrics` has failed in spite of them, so that its metrics are missing.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self.fixed: set[str] = set()
        self.broken = False
        for name in (METRICS, PREPROCESS):
            attempt.guard(attempt.trainer, name, partial(staged, CODE, self._call, name))

    def _call(self, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._attempt.results.tried.update(["metrics"] * (name == METRICS))
        try:
            result = original(*args, **kwargs)
            # Under `batch_eval_metrics`, only the last call has to return anything.
            if name == METRICS and kwargs.get("compute_result", True) and not isinstance(result, Mapping):
                raise TypeError(f"it returns {type(result).__name__}, and Trainer needs a dict of metrics")
            return result
        except Exception as error:
            failure = Failure.of(error)
            fixes = _metric_fixes(self._attempt.trainer) if name == METRICS else [_FIRST_LOGITS]
            for fix in fixes:
                holder = SimpleNamespace(**{name: original})
                paste(fix, holder)
                try:
                    result = getattr(holder, name)(*args, **kwargs)
                except Exception:
                    continue
                if result is None and kwargs.get("compute_result", True):
                    continue
                self._attempt.fail(CODE, f"{name} fails", failure, fix, name)
                self.fixed.add(name)
                return result
            if re.search(r"\bnan\b", failure.text.lower()) and self._attempt.failed("non-finite-loss"):
                self._attempt.results.skipped[CODE] = "the predictions are not finite"
            else:
                self._attempt.fail(CODE, f"{name} fails", failure, path=name)
            if name == METRICS:
                self.broken = True
                return {}
            raise  # There is nothing to go on with, so evaluation ends here.


def _metric_fixes(trainer: Any) -> Iterator[str]:
    tokenizer = vars(trainer).get("processing_class") or vars(trainer).get("tokenizer")
    holders = (
        tokenizer,
        getattr(trainer.data_collator, "tokenizer", None),
        getattr(trainer.model, "config", None),
    )
    pad = next(
        (token for holder in holders if type(token := getattr(holder, "pad_token_id", None)) is int), 0
    )
    first = "predictions = predictions[0] if isinstance(predictions, tuple) else predictions  # The logits."
    unmask = f"predictions, labels = (numpy.where(ids == -100, {pad}, ids) for ids in (predictions, labels))"
    for edits in ([first], [unmask], [first, unmask]):
        lines = [
            "predictions, labels = evaluation.predictions, evaluation.label_ids",
            *edits,
            "return original(type(evaluation)(predictions, labels), **options)",
        ]
        yield (
            f"# A tokenizer cannot decode -100. Its padding token is {pad}.\nimport numpy\n"
            * (unmask in edits)
            + "def compute_metrics(evaluation, original=trainer.compute_metrics, **options):\n"
            + "".join(f"    {line}\n" for line in lines)
            + "trainer.compute_metrics = compute_metrics"
        )
