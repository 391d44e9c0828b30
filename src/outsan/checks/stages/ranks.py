"""The `ranks` stage: keeping the ranks in step, and sampling what each has learnt."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from outsan.checks.facts import Replica
from outsan.checks.journal import Entered, Journal

Result = TypeVar("Result")
_SAMPLED = 128


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def gathered(value: Result) -> list[Result]:
    """The value of each rank."""
    values = [value] * count()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def on_main_rank(journal: Journal, stages: Callable[[], Result]) -> Result:
    """Run dry stages on rank 0, as if it were alone. Every rank gets their facts and their result.

    How many steps they take depends on the clock, and under FSDP only rank 0 may hold the weights.
    """
    if count() == 1:
        return stages()
    alone, world, seen, result = dist.new_group([0]), dist.group.WORLD, len(journal), None
    if is_main := dist.get_rank() == 0:
        try:
            dist.group.WORLD = alone  # For a loss that gathers from the other ranks.
            result = stages()
        finally:
            dist.group.WORLD = world
    shared: Result
    shared, facts = gathered((result, [fact for fact in journal[seen:] if not isinstance(fact, Entered)]))[0]  # type: ignore[assignment]
    for fact in () if is_main else facts:
        journal.add(fact)
    return shared


def sample_replica(trainer: Any, journal: Journal) -> None:
    """Record some values of each trainable weight that every rank holds whole."""
    if count() == 1:
        return
    own = getattr(trainer.model, "_ddp_params_and_buffers_to_ignore", ())
    samples = {}
    for name, weight in trainer.model.named_parameters():
        # FSDP2 holds a DTensor, and FSDP1 a view of a shard. DeepSpeed marks ZeRO-3's weights and experts.
        split = any(
            hasattr(weight, mark) for mark in ("placements", "_fsdp_flattened", "_is_flat_param", "ds_id")
        )
        if weight.requires_grad and not (split or name in own or getattr(weight, "allreduce", True) is False):
            values = weight.detach().flatten()
            samples[name] = values[:: len(values) // _SAMPLED | 1].to("cpu", torch.float32).tolist()
    journal.add(Replica(trainer.state.global_step, samples))
