"""`eval-memory`: the predictions for the whole dataset would exceed free memory."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sized
from pathlib import Path

from outsan.checks.report import Finding, Skipped
from outsan.checks.trial import memory
from outsan.checks.trial.evaluation import Evaluation
from outsan.plain.describe import size
from outsan.training.patch import options

CODE = "eval-memory"
_SPILL = 'outsan.patch(trainer, spill="predictions")  # Or reduce logits in preprocess_logits_for_metrics.'
_REDUCE = "# Reduce the logits in preprocess_logits_for_metrics, or spill them to a larger disk."


def find(evaluation: Evaluation) -> Iterator[Finding]:
    trainer, request = evaluation.trainer, evaluation.request
    if trainer is None:
        raise Skipped("needs a trainer, which has the dataset")
    args, patched = trainer.args, options(trainer)
    if getattr(args, "batch_eval_metrics", False) and not request.predicting:
        return
    if evaluation.incurable:
        raise Skipped("evaluation fails")
    if not isinstance(request.dataset, Sized):
        raise Skipped("the dataset has no length")

    examples = len(request.dataset)
    total = evaluation.nbytes * examples // sum(batch.rows or 1 for batch in evaluation.batches)
    spill = Path(patched.spill) if patched and patched.spill else None
    ranks = memory.local_ranks()
    if spill:
        free, where = _free_on_disk(spill), f"in {spill}"
    elif args.device.type == "cuda" and not patched and args.eval_accumulation_steps is None:
        free, where = memory.free_on(args.device), f"on {args.device}"
    else:
        free = memory.free_on_host() // ranks
        where = "on this machine" if ranks == 1 else f"for each of the {ranks} ranks on this machine"
    # Trainer joins by copying, so for a moment it holds everything twice.
    peak = total if patched or not evaluation.joins else 2 * total
    if peak > free:
        message = (
            f"The predictions for {examples:,} examples come to {size(total)}"
            f"{'' if peak == total else ', twice that while they are joined'}, "
            f"and {size(free)} are free {where}."
        )
        if evaluation.hidden_from_evaluate:
            message += " Without compute_metrics, only predict collects them."
        certain = total > free and not evaluation.hidden_from_evaluate
        fix = _SPILL if not spill and total < _free_on_disk(Path()) else _REDUCE
        yield Finding(CODE, "error" if certain else "warning", "", message, fix)


def _free_on_disk(folder: Path) -> int:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return shutil.disk_usage(existing).free
