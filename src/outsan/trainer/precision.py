"""What mixed precision breaks in evaluation: generation, and caches that look like tensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

from torch import Tensor, nn

from outsan.caches import is_cache
from outsan.undo import Overrides


@contextmanager
def generation_autocast(trainer: Any, model: nn.Module, inputs: Iterable[Any]) -> Iterator[None]:
    """The trainer's autocast, if `model` needs one to generate from `inputs`.

    accelerate puts only the outermost `forward` under autocast, and `generate` goes round that for an encoder
    and for PEFT. Where all dtypes agree this does no harm, and autocast would only change the tokens.
    """
    tensors = chain(model.parameters(), (value for value in inputs if isinstance(value, Tensor)))
    if len({tensor.dtype for tensor in tensors if tensor.is_floating_point()}) < 2:
        yield
        return
    autocast = trainer.accelerator.autocast()
    autocast.__enter__()
    try:
        with trainer.autocast_smart_context_manager():  # In 4.x the trainer has its own, for the CPU.
            yield
    finally:
        # Shown an exception, accelerate 0.26 would never leave autocast.
        autocast.__exit__(None, None, None)


def spare_caches_from_casting(model: nn.Module, overrides: Overrides) -> None:
    """Let a cache pass accelerate, which calls `.float()` on whatever in the output has a 16-bit `dtype`.

    Caches such as MambaCache on 4.47 have one. The call is made inside `forward`, where no hook can reach.
    """
    caster, wrapper = None, vars(model).get("forward")
    while wrapper is not None:  # Each `prepare` adds one, and the innermost sees the output first.
        caster = wrapper if type(wrapper).__name__ == "ConvertOutputsToFp32" else caster
        wrapper = getattr(wrapper, "__wrapped__", None)
    # A compiled model would be compiled anew for each stand-in.
    if caster is None or hasattr(model, "_orig_mod") or model._compiled_call_impl is not None:
        return
    inner = caster.model_forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        output = inner(*args, **kwargs)
        values = output.values() if isinstance(output, Mapping) else output if type(output) is tuple else ()
        for value in values:
            if is_cache(value) and "dtype" in getattr(value, "__dict__", ()) and not hasattr(value, "float"):
                overrides.set(value, float=lambda cache=value: cache)
        return output

    overrides.set(caster, model_forward=forward)
