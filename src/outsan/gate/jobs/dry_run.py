"""A dry run: the trainer works alone and unobserved, and is put back afterwards."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from outsan.errors import OutsanWarning
from outsan.gate.failure import MODULE, is_out_of_memory
from outsan.gate.jobs import gpu
from outsan.gate.jobs.snapshot import restored
from outsan.gate.journal import Sharded, Skipped
from outsan.trainer.bounds import checked_indices
from outsan.trainer.patch import options
from outsan.undo import Overrides

_SHARDED = ("FSDPModule", "FullyShardedDataParallel")


@contextmanager
def of_model(model: nn.Module, *others: object, moves: bool = False) -> Iterator[None]:
    """Within this context the model can be run freely. It `moves` if it will be sent to a GPU there."""
    if any(map(nn.parameter.is_lazy, chain(model.parameters(), model.buffers()))):
        raise Skipped("running the model would initialise its lazy modules; run one forward first")
    if any(cls.__name__ in _SHARDED for module in model.modules() for cls in type(module).__mro__):
        raise Sharded("FSDP keeps state that cannot be put back; check the model before it is sharded")
    if any(hasattr(weight, "ds_id") for weight in model.parameters()):
        raise Sharded("ZeRO-3 has sharded the model; run the check in one process")
    on_gpu = moves or not all(weight.is_cpu for weight in model.parameters())
    with (
        restored(model, *others),
        uncompiled(model),
        _locating(model),
        checked_indices(model) if on_gpu else nullcontext(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise gpu.out_of_memory(error) from None


@contextmanager
def of_trainer(trainer: Any, dataset: object) -> Iterator[None]:
    """Within this context the trainer's steps and loops can be run freely, and its attributes set."""
    accelerator, args = trainer.accelerator, trainer.args
    kind = accelerator.distributed_type
    # FSDP and DeepSpeed take hold of the model only when training starts.
    if not kind.name.startswith(("NO", "MULTI_", "FSDP", "DEEPSPEED")) or getattr(trainer, "deepspeed", None):
        raise Skipped(f"{kind.name} keeps state that cannot be put back; run the check in one process")
    states = [state for state in (accelerator.state, args.distributed_state) if state is not None]
    parts = [accelerator, accelerator.gradient_state, trainer.callback_handler, trainer.data_collator]
    parts += [trainer, options(trainer), dataset, *states]
    with (
        gpu.within_the_jobs_memory(trainer),
        of_model(trainer.model, *parts, moves=gpu.is_used(trainer)),
        warnings.catch_warnings(),
        TemporaryDirectory() as scratch,
    ):
        # `patch` gives each warning once. That is for the real run, and its record of them is put back.
        warnings.simplefilter("ignore", OutsanWarning)
        gpu.place_model(trainer)
        # Each rank tries by itself. Otherwise a failure on one, or a call from one, would hang the others.
        for state in states:
            vars(state).update(distributed_type=type(kind).NO, num_processes=1, process_index=0)
        trainer.is_fsdp_enabled = trainer.is_deepspeed_enabled = False
        dynamo = accelerator.state.dynamo_plugin
        dynamo.backend = type(dynamo.backend).NO  # Or preparing the model would compile it.
        args.output_dir = scratch  # A subclass's own loop may save what it sees.
        trainer.callback_handler.callbacks = []  # They draw progress bars, write logs and count steps.
        forget_loaders(trainer)
        yield


def forget_loaders(trainer: Any) -> None:
    """With persistent workers, a trainer hands back its first evaluation loader for any dataset."""
    for name in ("_eval_dataloader", "_eval_dataloaders"):
        vars(trainer).pop(name, None)


@contextmanager
def uncompiled(model: nn.Module) -> Iterator[None]:
    """Compiling takes minutes, and would leave graphs behind that are guarded on the state of a short run."""
    if hasattr(torch.compiler, "set_stance") and "torch._dynamo" in sys.modules:  # From torch 2.6.
        with torch.compiler.set_stance("force_eager"):
            yield
        return
    # Disabling dynamo for a while would mark each function that ran as never to be compiled.
    for module in model.modules():
        vars(module).pop("_compiled_call_impl", None)
        if "_orig_mod" in module._modules:
            vars(module)["forward"] = module._orig_mod
    yield


@contextmanager
def _locating(model: nn.Module) -> Iterator[None]:
    """The `Failure` of what this context raises names the part of `model` that was running."""
    running: list[nn.Module] = []

    def leave(module: nn.Module, *_: object) -> None:
        while running and running.pop() is not module:
            pass

    paths = {module: path for path, module in model.named_modules()}
    with Overrides() as undo:
        for module in paths:
            if not isinstance(module, torch.jit.ScriptModule):
                undo.hook(module, lambda module, *_: running.append(module), leave)
        try:
            yield
        except Exception as error:
            if running and running[-1] in paths:
                vars(error).setdefault(MODULE, (paths[running[-1]], type(running[-1]).__name__))
            raise
