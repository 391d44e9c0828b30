"""The output of every module in one forward pass, and the first module that is to blame for a difference."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from outsan.paths import dotted
from outsan.plain.sanitize import sanitize
from outsan.plain.tree import nodes

# Relative to a value plus the root mean square of its tensor. Harmless differences reach about 1e-5.
TOLERANCE = 1e-4
# Each suspect costs a forward pass.
_SUSPECTS = 40

# A module's name, and how often it was called before.
Call = tuple[str, int]
_WHOLE: Call = ("", 0)


@dataclass
class Trace:
    """The model's outputs by path, and its modules' floating-point outputs in the order of the calls."""

    outputs: dict[str, Tensor]
    modules: dict[Call, list[Tensor]]


def flatten(value: Any) -> dict[str, Tensor]:
    """Copies of the tensors in `value` by path, without caches, whose layout varies between releases."""
    plain = sanitize(value, unknown="drop", device="cpu")
    return {dotted(keys): node for keys, node in nodes(plain) if isinstance(node, Tensor)}


def call(model: nn.Module, batch: Mapping[str, Any], seed: int = 0) -> Any:
    """Run the model on a copy of the batch. Some models draw random numbers even in evaluation mode."""
    torch.manual_seed(seed)
    return model(**copy.deepcopy(batch))


def trace(model: nn.Module, batch: Mapping[str, Any], substitute: Mapping[Call, list[Tensor]] = {}) -> Trace:
    """Run the model once. The calls in `substitute` return those tensors in place of their own."""
    names = {module: name for name, module in model.named_modules() if name}
    calls: Counter[str] = Counter()
    modules: dict[Call, list[Tensor]] = {}

    def after(module: nn.Module, arguments: Any, output: Any) -> Any:
        key = names[module], calls[names[module]]
        calls[names[module]] += 1
        if key in substitute:
            output = _replaced(output, substitute[key])
        modules[key] = [tensor.detach().to("cpu", copy=True) for tensor in _floats(output).values()]
        return output

    with ExitStack() as hooks, torch.no_grad():
        for module in names:
            if not isinstance(module, torch.jit.ScriptModule):  # These take no hooks.
                hooks.enter_context(module.register_forward_hook(after))
        return Trace(flatten(call(model, batch)), modules)


def _floats(output: Any) -> dict[Any, Tensor]:
    """A module's floating-point results. Nested ones, such as caches, have already left an inner module."""
    items = dict(output.items()) if isinstance(output, dict) else {0: output}
    items = dict(enumerate(output)) if isinstance(output, tuple | list) else items
    return {key: item for key, item in items.items() if isinstance(item, Tensor) and item.is_floating_point()}


def _replaced(output: Any, tensors: list[Tensor]) -> Any:
    pairs = zip(_floats(output).items(), tensors, strict=False)
    new = {key: other.to(own, copy=True) for (key, own), other in pairs if own.shape == other.shape}
    if isinstance(output, tuple | list):
        items = [new.get(index, item) for index, item in enumerate(output)]
        return getattr(output, "_make", type(output))(items)
    if isinstance(output, dict):
        for key, tensor in new.items():
            output[key] = tensor
        return output
    return new.get(0, output)


def unpadded(tensor: Tensor, batch: Mapping[str, Any]) -> Tensor:
    """`tensor` with zeros at padding, where attention kernels are free to disagree."""
    mask = batch.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2 or tensor.shape[:2] != mask.shape:
        return tensor
    return tensor.masked_fill(mask.cpu().reshape(*mask.shape, *[1] * (tensor.ndim - 2)) == 0, 0)


def typical(tensor: Tensor) -> float:
    """The root mean square, without the huge values that stand for a masked position."""
    return float(tensor.float().where(tensor.abs() < 1e4, 0).square().mean().sqrt().nan_to_num())


def first_module(
    model: nn.Module, batch: Mapping[str, Any], baseline: Trace, own: Trace, names: Mapping[str, str]
) -> str | None:
    """The first module whose output differs, and whose difference reaches the model's outputs.

    An output may differ harmlessly, as when a scale factor moves from the embedding's caller into the
    embedding. So each suspect is made to return the baseline's output. It is to blame if the model's outputs
    then change, and the first thing to change comes closer to the baseline.
    """

    def distance(first: list[Tensor], second: list[Tensor]) -> float:
        gaps = [0.0]
        for a, b in zip(first, second, strict=False):
            if a.shape == b.shape and a.numel() and not torch.equal(a, b):
                a, b = unpadded(a, batch).float(), unpadded(b, batch).float()
                gap = ((a - b).abs() / (a.abs() + typical(a))).nan_to_num(0, 0)
                gaps.append(float(gap.masked_fill(a.isfinite() != b.isfinite(), torch.inf).max()))
        return max(gaps)

    paths = [path for path in own.outputs if path in baseline.outputs]

    def steps(run: Trace, names: Mapping[str, str]) -> dict[Call, list[Tensor]]:
        """The run under the baseline's names, with the model itself as the last call."""
        renamed = {(names.get(name, name), count): tensors for (name, count), tensors in run.modules.items()}
        return renamed | {_WHOLE: [run.outputs[path] for path in paths if path in run.outputs]}

    expected, before = steps(baseline, {}), steps(own, names)
    shared = {key: (names.get(key[0], key[0]), key[1]) for key in own.modules}
    shared = {key: other for key, other in shared.items() if other in expected}
    order = [*shared.values(), _WHOLE]
    tried = 0
    for position, (key, other) in enumerate(shared.items()):
        if distance(expected[other], before[other]) <= TOLERANCE:
            continue
        if (tried := tried + 1) > _SUSPECTS:
            break
        try:
            after = steps(trace(model, batch, {key: expected[other]}), names)
        except Exception:  # The baseline's output means something else, which this release cannot use.
            continue
        changed = (k for k in order[position + 1 :] if distance(before[k], after.get(k, [])) > TOLERANCE)
        # A module that only passes the substitute on says nothing about it.
        following = next((k for k in changed if not _passes(after[k], expected[other])), _WHOLE)
        if distance(before[_WHOLE], after[_WHOLE]) <= TOLERANCE:
            continue
        if distance(expected[following], after[following]) < distance(expected[following], before[following]):
            return key[0]
    return None


def _passes(output: list[Tensor], substitute: list[Tensor]) -> bool:
    return bool(output) and torch.equal(output[0], substitute[0])
