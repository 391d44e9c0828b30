"""The one way to undo: changes are noted as they are made, and taken back in reverse.

This module does not import torch, since a script that is tried has to be the first to do that.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import torch
    from torch import nn

Result = TypeVar("Result")


class Overrides:
    """Notes how to undo each change before making it, and undoing twice does no harm."""

    def __init__(self) -> None:
        self.in_use = True
        self._undo: list[Callable[[], object]] = []

    def __enter__(self) -> Overrides:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def set(self, instance: object, **values: Any) -> None:
        """Give `instance` these attributes. One that someone else then sets or removes stays that way."""
        # Not setattr, which a compiled module passes on to the module inside it.
        self.set_items(vars(instance), values)

    def set_items(self, mapping: MutableMapping[str, Any], values: Mapping[str, Any]) -> None:
        """The same for the entries of a mapping."""
        self.on_exit(
            partial(_restore, mapping, values, {key: mapping[key] for key in values if key in mapping})
        )
        mapping.update(values)

    def wrap(self, instance: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Send calls of a method to `wrapper(original, *args, **kwargs)`, if the instance has that method."""
        if (original := getattr(instance, name, None)) is not None:
            self.set(instance, **{name: update_wrapper(partial(wrapper, original), original, updated=())})

    def preserve(self, instance: object) -> None:
        """Give `instance` back the attributes that it has now, whoever changes them."""
        self.on_exit(partial(_reset, vars(instance), dict(vars(instance))))

    def hook(self, module: nn.Module, before: Callable[..., Any], after: Callable[..., Any]) -> None:
        """Register a forward pre-hook, which gets the keyword arguments too, and a forward hook."""
        self.on_exit(partial(_unhook, module, (before, after)))
        module.register_forward_pre_hook(before, with_kwargs=True)
        module.register_forward_hook(after)

    def on_exit(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def undo(self) -> None:
        while self._undo:
            self._undo[-1]()
            self._undo.pop()


# A KeyboardInterrupt can arrive while changes are being undone. They then stay here until the next call.
_pending: list[Overrides] = []


def restore_on_exit(action: Callable[[Overrides], Result]) -> Result:
    """Call `action`, and then undo the changes that it made through its argument.

    This is no context manager, because an interrupt can keep `__exit__` from running at all.
    """
    finish_restoring()
    overrides = Overrides()
    try:
        _pending.append(overrides)
        result = action(overrides)
        overrides.in_use = False
    finally:
        overrides.in_use = False
        finish_restoring()
    return result


def finish_restoring() -> None:
    """Undo the changes of every call that has ended."""
    for overrides in _pending[::-1]:
        if not overrides.in_use:
            overrides.undo()
            if overrides in _pending:
                _pending.remove(overrides)


def preserve_random_state(on_exit: Callable[[Any], object], devices: Iterable[torch.device] = ()) -> None:
    """Have `on_exit` put back the global generators of Python, NumPy, torch's CPU and these `devices`."""
    import torch

    on_exit(partial(random.setstate, random.getstate()))
    if numpy := sys.modules.get("numpy.random"):
        on_exit(partial(numpy.set_state, numpy.get_state()))
    on_exit(partial(torch.set_rng_state, torch.get_rng_state()))
    for device in devices:
        backend: Any = getattr(torch, device.type, None)
        if hasattr(backend, "get_rng_state") and (device.type == "mps" or backend.is_available()):
            which = () if device.type == "mps" else (device,)  # In torch 2.2, MPS's functions take none.
            on_exit(partial(backend.set_rng_state, backend.get_rng_state(*which), *which))


def _restore(mapping: MutableMapping[str, Any], values: Mapping[str, Any], before: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if key in mapping and mapping[key] is value:
            if key in before:
                mapping[key] = before[key]
            else:
                del mapping[key]


def _reset(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    attributes.update(before)
    for key in attributes.keys() - before.keys():
        del attributes[key]


def _unhook(module: nn.Module, ours: tuple[object, ...]) -> None:
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if hook in ours]:
            module._forward_pre_hooks_with_kwargs.pop(key, None)
            del hooks[key]
