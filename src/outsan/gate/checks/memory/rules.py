"""What does not fit in memory."""

from __future__ import annotations

from collections.abc import Iterator

from outsan.gate.checks.finding import Finding
from outsan.gate.checks.memory.facts import Memory
from outsan.gate.checks.rule import error, rule, warning
from outsan.gate.journal import Journal
from outsan.plain.sizes import size

_SPILL = 'outsan.patch(trainer, spill="predictions")  # Or reduce logits in preprocess_logits_for_metrics.'
_REDUCE = "# Reduce the logits in preprocess_logits_for_metrics, or spill them to a larger disk."


@rule("eval-memory", Memory)
def eval_memory(memory: Memory, journal: Journal) -> Iterator[Finding]:
    """The predictions for the whole dataset would exceed free memory."""
    if memory.peak > memory.free:
        message = (
            f"The predictions for {memory.examples:,} examples come to {size(memory.total)}"
            f"{'' if memory.peak == memory.total else ', twice that while they are joined'}, "
            f"and {size(memory.free)} are free {memory.where}."
        )
        if memory.hidden:
            message += " Without compute_metrics, only predict collects them."
        certain = memory.total > memory.free and not memory.hidden
        fix = _SPILL if memory.total < (memory.free_on_disk or 0) else _REDUCE
        yield (error if certain else warning)("", message, fix)
