"""`best-metric`: `metric_for_best_model` is not among the metrics."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any

from outsan.checks.report import Finding

CODE, PATH = "best-metric", "metric_for_best_model"
_TIMINGS = ("runtime", "_per_second", "_time", "epoch")


def key(trainer: Any) -> str | None:
    """The key that the trainer looks up."""
    name: str | None = trainer.args.metric_for_best_model
    return name if name is None or name.startswith("eval_") else f"eval_{name}"


def finding(trainer: Any, metrics: Mapping[str, Any], no_loss: Finding | None) -> Finding:
    """`no_loss` is the `missing-loss` finding, if there is one. Its cause hides every metric."""
    wanted, names = str(key(trainer)), [name for name in metrics if not name.endswith(_TIMINGS)]
    message = (
        f"metric_for_best_model asks for {wanted!r}, and the metrics are: {', '.join(names) or 'none'}. "
        f"The run dies after its first evaluation: KeyError: {wanted!r}"
    )
    # A loss stands in only for a loss, as long as there is another choice.
    alike = [name for name in names if name.endswith("loss") == wanted.endswith("loss")] or names
    fix = no_loss.fix if no_loss else "# Return that metric from compute_metrics."
    if alike and not no_loss:
        (name,) = difflib.get_close_matches(wanted, alike, 1, 0)
        fix += (
            f" Or choose by another:\ntrainer.args.metric_for_best_model = {name!r}\n"
            f"trainer.args.greater_is_better = {not name.endswith('loss')}"
        )
    return Finding(CODE, "error", PATH, message, fix)
