"""`ddp-buffer`: a buffer that DDP rewrites before each forward is saved for backward."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from outsan.checks.report import Finding, Severity, Skipped
from outsan.checks.trial.batches import copied
from outsan.checks.trial.leaves import address
from outsan.checks.trial.training import Training
from outsan.checks.wording import subject
from outsan.training.ddp import broadcast_buffers, constants

CODE = "ddp-buffer"
_NO_BROADCAST = "trainer.args.ddp_broadcast_buffers = False  # Each rank then keeps its own statistics."


def find(training: Training) -> Iterator[Finding]:
    trainer = training.trainer
    if not broadcast_buffers(training.model) or (trainer and trainer.args.ddp_broadcast_buffers is False):
        return
    if training.failure:
        raise Skipped("the training step fails")
    if trainer is not None and training.forwards < 2:
        return

    overwritten = _overwritten(training)
    severity: Severity = "warning"
    if trainer is None:
        effect = "A loss that runs two forwards before one backward fails there on older torch"
    elif _tolerated():
        effect = "This step runs several forwards, which this torch tolerates. Older ones, such as 2.5, fail"
    else:
        severity, effect = "error", "This step runs several forwards, so on more than one process it fails"
    constant = constants(training.model)
    model = "model" if trainer is None else "trainer.model"
    fixes = {
        f"outsan.ddp_safe({model})": [name for name in overwritten if name in constant],
        # A model by itself is not warned of its state: that would be every model with a BatchNorm.
        _NO_BROADCAST: [name for name in overwritten if name not in constant and trainer is not None],
    }
    for fix, names in fixes.items():
        if names:
            message = (
                f"{subject(names)} is saved for backward, and DDP rewrites it before each forward. {effect}: "
                "one of the variables needed for gradient computation has been modified by an inplace "
                "operation."
            )
            yield Finding(CODE, severity, names[0], message, fix)


def _overwritten(training: Training) -> list[str]:
    """Take one more step, and list the buffers that backward reads after a later forward has begun.

    It is a step of its own because autograd stops checking for in-place edits while these hooks are set.
    """
    forwards = 0
    names: dict[int, str] = {}
    overwritten = set()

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

    try:
        with training.stepping() as step, copied(training.batches[-1], {}) as inputs:
            training.model.register_forward_pre_hook(begin_forward)
            with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
                step(inputs)
    except Exception as error:  # `torch.func` refuses to run under the hooks.
        raise Skipped(f"the step cannot be watched: {error}") from error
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
