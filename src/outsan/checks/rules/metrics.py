"""Metrics that fail, or that are not there."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator

from outsan.checks import remedies
from outsan.checks.facts import Evaluated, MetricMissing, Raised, Stepped
from outsan.checks.journal import Journal, Skipped
from outsan.checks.remedies import Remedy
from outsan.checks.report import Finding
from outsan.checks.rules.rule import ON_A_PART, error, failed, in_doubt, rule, warning
from outsan.checks.weight_facts import Rows

_TIMINGS = ("runtime", "_per_second", "_time", "epoch")


@rule("metrics-step", "metrics", stage="metrics")
def metrics_step(raised: Raised, journal: Journal) -> Iterator[Finding]:
    """`compute_metrics` or its preprocessing raises."""
    diverged = any(each.outcome.non_finite(each.scaled) for each in journal.of(Stepped))
    if diverged and not raised.cure and re.search(r"\bnan\b", raised.failure.text.lower()):
        raise Skipped("the predictions are not finite")
    finding = failed(f"{raised.path} fails", raised.failure, raised.cure, raised.path)
    yield in_doubt(finding, "" if raised.confirmed else ON_A_PART)


@rule("best-metric", MetricMissing, stage="best-model")
def best_metric(missing: MetricMissing, journal: Journal) -> Iterator[Finding]:
    """`metric_for_best_model` is not among the metrics."""
    wanted, evaluated, confirmed = missing
    if evaluated is None:
        raise Skipped("evaluation or its metrics fail")
    names = [name for name in evaluated.metrics if not name.endswith(_TIMINGS)]
    message = (
        f"metric_for_best_model asks for {wanted!r}, and the metrics are: {', '.join(names) or 'none'}. "
        f"The run dies after its first evaluation: KeyError: {wanted!r}"
    )
    # A loss stands in only for a loss, as long as there is another choice.
    alike = [name for name in names if name.endswith("loss") == wanted.endswith("loss")] or names
    fix = "# Return that metric from compute_metrics."
    if no_loss := next(iter(missing_loss.find(evaluated, journal)), None):  # Its cause hides every metric.
        fix = no_loss.fix
    elif alike:
        (name,) = difflib.get_close_matches(wanted, alike, 1, 0)
        fix += (
            f" Or choose by another:\ntrainer.args.metric_for_best_model = {name!r}\n"
            f"trainer.args.greater_is_better = {not name.endswith('loss')}"
        )
    yield in_doubt(error("metric_for_best_model", message, fix), "" if confirmed else ON_A_PART)


@rule("missing-loss", Evaluated, stage="evaluate")
def missing_loss(evaluated: Evaluated, journal: Journal) -> Iterator[Finding]:
    """Evaluation has labels and reports no loss."""
    if labels := evaluated.labels_without_loss:
        message = f"The batches have {', '.join(labels)}, and evaluation reports no loss."
        fix = "# Return the loss from prediction_step."
        if set(evaluated.label_names) != set(labels):
            names = evaluated.label_names
            message += f" The trainer's label_names are {names}, so it never calls compute_metrics either."
            fix = f"trainer.label_names = {labels!r}  # Or pass label_names to TrainingArguments."
        yield warning("", message, fix)


@rule("rows-lost", Rows, stage="evaluate")
def rows_lost(rows: Rows, journal: Journal) -> Iterator[Finding]:
    """Evaluation hands the metric fewer rows than it has examples."""
    examples, labels, predictions, cut, drops_last = rows
    if cut:
        message = (
            f"Of {examples:,} examples, {cut:,} lose their prediction, and the others no longer line up with "
            "their labels. compute_loss returns a bare tensor beside the loss. Trainer takes that for a "
            "tuple that starts with the loss, and cuts the first row of every batch."
        )
        yield error("predictions", message, Remedy(remedies.return_outputs_by_name).text)
    elif drops_last and max(predictions, labels or 0) < examples:
        message = (
            f"Evaluation gives {predictions:,} rows for {examples:,} examples, "
            "because dataloader_drop_last applies to it too."
        )
        yield warning("predictions", message, "trainer.args.dataloader_drop_last = False")
