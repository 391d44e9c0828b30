"""`eval-memory`: the predictions for the whole dataset would exceed free memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sized
from pathlib import Path

import torch

from outsan.checks.report import Finding, Skipped
from outsan.checks.trial.evaluation import Evaluation
from outsan.plain.describe import size
from outsan.training.patch import options

CODE = "eval-memory"
_FIX = 'outsan.patch(trainer, spill="predictions")  # Or reduce logits in preprocess_logits_for_metrics.'


def find(evaluation: Evaluation) -> Iterator[Finding]:
    trainer, request = evaluation.trainer, evaluation.request
    if trainer is None:
        raise Skipped("needs a trainer, which has the dataset")
    args, patched = trainer.args, options(trainer)
    if (patched and patched.spill) or (getattr(args, "batch_eval_metrics", False) and not request.predicting):
        return
    if evaluation.incurable:
        raise Skipped("evaluation fails")
    if not isinstance(request.dataset, Sized):
        raise Skipped("the dataset has no length")

    examples = len(request.dataset)
    total = evaluation.nbytes * examples // sum(batch.rows or 1 for batch in evaluation.batches)
    on_gpu = args.device.type == "cuda" and not patched and args.eval_accumulation_steps is None
    free = _free_on(args.device) if on_gpu else _free_on_host()
    # Stock joins by copying, so for a moment it holds everything twice.
    peak = total if patched or not evaluation.joins else 2 * total
    if peak > free:
        message = (
            f"The predictions for {examples:,} examples come to {size(total)}"
            f"{'' if peak == total else ', twice that while they are joined'}, "
            f"and {size(free)} are free on {args.device if on_gpu else 'this machine'}."
        )
        if evaluation.hidden_from_evaluate:
            message += " Without compute_metrics, only predict collects them."
        certain = total > free and not evaluation.hidden_from_evaluate
        yield Finding(CODE, "error" if certain else "warning", "", message, _FIX)


def _free_on(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _free_on_host() -> int:
    import psutil  # type: ignore[import-untyped]  # accelerate requires it.

    free: int = psutil.virtual_memory().available
    # psutil sees the whole machine, and a container is killed at its own limit.
    with contextlib.suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return free
