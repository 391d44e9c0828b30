"""`metrics-step`: `compute_metrics` or its preprocessing raises."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

from outsan.checks.rehearsal.attempt import Attempt
from outsan.checks.trial.failure import Failure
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
            attempt.guard(attempt.trainer, name, partial(self._call, name))

    def _call(self, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._attempt.results.tried.update(["metrics"] * (name == METRICS))
        try:
            return original(*args, **kwargs)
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
                self._attempt.fail(CODE, f"{name} raises", failure, fix, name)
                self.fixed.add(name)
                return result
            if "nan" in failure.text.lower().split() and self._attempt.failed("non-finite-loss"):
                self._attempt.results.skipped[CODE] = "the predictions are not finite"
            else:
                self._attempt.fail(CODE, f"{name} raises", failure, path=name)
            if name == METRICS:
                self.broken = True
                return {}
            self._attempt.known.add(failure.gist)  # There is nothing to go on with, so evaluation ends here.
            raise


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
    unmask = (
        f"predictions, labels = (each + (each == -100) * (100 + {pad}) for each in (predictions, labels))"
    )
    for edits in (
        [first],
        [f"# Tokenizers cannot decode -100. The padding token is {pad}.", unmask],
        [first, unmask],
    ):
        lines = [
            "predictions, labels = evaluation.predictions, evaluation.label_ids",
            *edits,
            "return original(type(evaluation)(predictions, labels), **options)",
        ]
        yield (
            "def compute_metrics(evaluation, original=trainer.compute_metrics, **options):\n"
            + "".join(f"    {line}\n" for line in lines)
            + "trainer.compute_metrics = compute_metrics"
        )
