"""Buffers that DDP rewrites before each forward, and that are saved for backward."""

from __future__ import annotations

from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from outsan.gate.checks.step.dry_training import DryTraining
from outsan.gate.checks.step.facts import SavedBuffers
from outsan.gate.jobs import faults
from outsan.gate.jobs.batches import Copy
from outsan.gate.jobs.job import Job
from outsan.gate.journal import Journal, Skipped
from outsan.trainer.ddp import broadcast_buffers, constants
from outsan.trainer.leaves import address


@faults.own()
def watch(training: DryTraining, journal: Journal) -> None:
    job, has_loss = training.job, training.fact.by_trainer
    if not (job.broadcasts_buffers and broadcast_buffers(job.model)):
        return
    if training.fact.failure:
        raise Skipped("the training step fails")
    if not has_loss or training.fact.forwards > 1:
        saved, constant = _overwritten(job, training.batches[-1].inputs, has_loss), constants(job.model)
        fixed, changing = [n for n in saved if n in constant], [n for n in saved if n not in constant]
        journal.add(SavedBuffers(fixed, changing, has_loss, _tolerated()))


def _overwritten(job: Job, batch: Any, has_loss: bool) -> list[str]:
    """Take one more step, and list the buffers that backward reads after a later forward has begun.

    It is a step of its own because autograd stops checking for in-place edits while these hooks are set.
    """
    forwards = 0
    names: dict[int, str] = {}
    overwritten = set()

    @faults.own()
    def begin_forward(*_: object) -> None:
        nonlocal forwards, names
        forwards += 1
        names = {address(buffer): name for name, buffer in broadcast_buffers(job.model).items()}
        names.pop(0, None)

    def pack(tensor: torch.Tensor) -> tuple[torch.Tensor, str | None, int]:
        return tensor.detach(), names.get(address(tensor)), forwards

    def unpack(packed: tuple[torch.Tensor, str | None, int]) -> torch.Tensor:
        tensor, name, saved_in = packed
        if saved_in < forwards or not has_loss:  # An unknown loss may run several forwards.
            overwritten.add(name)
        return tensor

    with job.dry_run():
        step, inputs = job.stepper(), Copy(batch).inputs
        job.model.register_forward_pre_hook(begin_forward)
        # `torch.func` refuses to run under the hooks.
        with (
            faults.probe("the step cannot be watched"),
            torch.autograd.graph.saved_tensors_hooks(pack, unpack),
        ):
            step(inputs)
    return [name for name in broadcast_buffers(job.model) if name in overwritten]


def _tolerated() -> bool:
    """Whether DDP hides its write from autograd. A real one would take a process group, which is global."""
    buffer = torch.zeros(1)
    ddp: Any = SimpleNamespace(
        _join_config=SimpleNamespace(enable=False),
        modules_buffers=[buffer],
        _assign_modules_buffers=lambda: None,
        _sync_module_buffers=lambda rank: buffer.add_(1),
    )
    with suppress(AttributeError):  # A later torch, which needs more of the stand-in, tolerates it as well.
        DistributedDataParallel._sync_buffers(ddp)  # type: ignore[no-untyped-call]
    return buffer._version == 0
