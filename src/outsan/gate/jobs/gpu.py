"""Keeping a rehearsal within the GPU memory that the job needs."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from outsan.gate.failure import NO_GPU_MEMORY, Failure
from outsan.gate.journal import Inconclusive, Skipped


class OutOfMemory(Inconclusive):
    """A stage has run out of memory. The job's machine may have more."""


def out_of_memory(error: BaseException) -> OutOfMemory:
    return OutOfMemory(NO_GPU_MEMORY, Failure.of(error))


def calls_for_smaller_batch(error: BaseException) -> bool:
    """Whether a job that finds its batch size would answer this error with a smaller one."""
    from accelerate.utils.memory import should_reduce_batch_size

    return bool(should_reduce_batch_size(error))


def is_used(trainer: Any) -> bool:
    """Whether the trainer's steps run on an accelerator. Its model may not have moved there yet."""
    return bool(trainer.args.device.type != "cpu")


def place_model(trainer: Any) -> None:
    """Move a model that stays on the CPU until training starts, under FSDP, DeepSpeed or `bf16_full_eval`."""
    args, model = trainer.args, trainer.model
    waits = _is_split(trainer) or args.bf16_full_eval or args.fp16_full_eval
    if waits and is_used(trainer) and all(weight.is_cpu for weight in model.parameters()):
        model.to(args.device)


@contextmanager
def within_the_jobs_memory(trainer: Any) -> Iterator[None]:
    """For a dry run. One that needs more memory than the job would, and does not get it, is skipped."""
    is_split = _is_split(trainer) and is_used(trainer)
    try:
        yield
    except OutOfMemory:
        if not is_split:
            raise
        reason = "the whole model's step does not fit on one GPU; the job splits it over its ranks"
        raise Skipped(reason) from None
    except Exception as error:
        if trainer.args.auto_find_batch_size and calls_for_smaller_batch(error):
            raise out_of_memory(error) from None
        raise
    finally:
        if is_split:  # NCCL cannot use what torch has cached.
            torch.cuda.empty_cache()


def apply_kernels(trainer: Any) -> None:
    """Apply Liger's kernels for good. Transformers 5 does so only in `train`, after the dry runs."""
    apply = getattr(sys.modules["transformers.trainer"], "apply_liger_kernel", None)
    if apply and trainer.args.use_liger_kernel:
        with suppress(Exception):  # `train` meets the same error.
            apply(trainer.model, trainer.args.liger_kernel_config)


def _is_split(trainer: Any) -> bool:
    return bool(trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)
