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
from outsan.gate.journal import Journal, Skipped
from outsan.trainer.ddp import broadcast_buffers, constants
from outsan.trainer.leaves import address


@faults.own()
def watch(training: DryTraining, journal: Journal) -> None:
    trainer = training.trainer
    if not broadcast_buffers(training.model) or (trainer and trainer.args.ddp_broadcast_buffers is False):
        return
    if training.fact.failure:
        raise Skipped("the training step fails")
    if trainer is None or training.fact.forwards > 1:
        saved, constant = _overwritten(training), constants(training.model)
        fixed, changing = ([name for name in saved if (name in constant) == side] for side in (True, False))
        journal.add(SavedBuffers(fixed, changing, trainer is not None, _tolerated()))


def _overwritten(training: DryTraining) -> list[str]:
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
        names = {address(buffer): name for name, buffer in broadcast_buffers(training.model).items()}
        names.pop(0, None)

    def pack(tensor: torch.Tensor) -> tuple[torch.Tensor, str | None, int]:
        return tensor.detach(), names.get(address(tensor)), forwards

    def unpack(packed: tuple[torch.Tensor, str | None, int]) -> torch.Tensor:
        tensor, name, saved_in = packed
        if saved_in < forwards or training.trainer is None:  # Without a trainer, the loss is unknown.
            overwritten.add(name)
        return tensor

    with training.stepping() as step:
        training.model.register_forward_pre_hook(begin_forward)
        inputs = Copy(training.batches[-1]).inputs
        # `torch.func` refuses to run under the hooks.
        with (
            faults.probe("the step cannot be watched"),
            torch.autograd.graph.saved_tensors_hooks(pack, unpack),
        ):
            step(inputs)
    return [name for name in broadcast_buffers(training.model) if name in overwritten]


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
