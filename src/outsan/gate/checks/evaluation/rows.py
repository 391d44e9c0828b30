"""Counting the rows that an evaluation loop collects."""

from __future__ import annotations

from collections.abc import Callable, Sized
from typing import Any

import torch

from outsan.gate.checks.evaluation.facts import Rows
from outsan.gate.checks.guarded_run import GuardedRun
from outsan.trainer.leaves import leaves


class RowCounter:
    """Records `Rows` for each evaluation loop that joins its batches."""

    def __init__(self, run: GuardedRun) -> None:
        self._run, self._cut = run, 0
        self._bare: torch.Size | None = None  # The shape of a tensor that stood in for the model's outputs.
        run.undo.wrap(run.trainer, "evaluation_loop", self._loop)
        run.undo.wrap(run.trainer, "prediction_step", self._step)
        run.undo.wrap(run.trainer, "compute_loss", self._compute_loss)

    def _compute_loss(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if isinstance(result, tuple) and isinstance(result[-1], torch.Tensor):
            self._bare = result[-1].shape
        return result

    def _step(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._bare = None
        result = original(*args, **kwargs)
        if (shape := self._bare) and isinstance(kept := result[1], torch.Tensor):
            lacks_a_row = kept.numel() == (shape[0] - 1) * shape[1:].numel()
            self._cut += int(lacks_a_row)
        return result

    def _loop(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._cut = 0
        output = original(*args, **kwargs)
        with self._run.journal.recording(Rows):
            self._count(args[0] if args else kwargs.get("dataloader"), output)
        return output

    def _count(self, loader: object, output: Any) -> None:
        args, dataset = self._run.trainer.args, getattr(loader, "dataset", None)
        labels, predictions = (_rows(getattr(output, name, None)) for name in ("label_ids", "predictions"))
        if predictions is not None and getattr(args, "eval_do_concat_batches", True):
            examples = len(dataset) if isinstance(dataset, Sized) else output.num_samples
            self._run.journal.add(Rows(examples, labels, predictions, self._cut, args.dataloader_drop_last))


def _rows(value: object) -> int | None:
    return max((shape[0] for _, leaf in leaves(value) if (shape := getattr(leaf, "shape", ()))), default=None)
