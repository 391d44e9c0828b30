"""From the tensors of a checkpoint to the weights of a model, by the rules of transformers itself.

`save_pretrained` writes many architectures as their first release stored them: under other names since 4.52,
and since 5.0 also split, joined or permuted. `from_pretrained` reverses that, and Trainer does not.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode


@dataclass
class Conversion:
    """Makes the weight `name`, and maybe others, of several tensors. `patterns` has the key of each."""

    name: str
    rule: Any
    patterns: dict[str, str] = field(default_factory=dict)

    def apply(self, model: Any, read: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        rule = copy.deepcopy(self.rule)  # It collects the tensors.
        for key, pattern in self.patterns.items():
            rule.add_tensor(self.name, key, pattern, read(key))
        made = rule.convert(self.name, model=model, config=model.config)
        made = made[0] if isinstance(made, tuple) else made  # 5.0 returns its errors too.
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


@dataclass
class ConversionPlan:
    """Where each tensor of a checkpoint goes, by its key. A key that is not here is the name of its weight.

    Attributes:
        names: The tensors that are a whole weight.
        parts: Those that are a part of one, each with that weight's name and a view of the part.
        conversions: Those that a weight is computed from.
    """

    names: dict[str, str] = field(default_factory=dict)
    parts: dict[str, tuple[str, torch.Tensor]] = field(default_factory=dict)
    conversions: dict[str, Conversion] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.parts or self.conversions or any(key != name for key, name in self.names.items()))


def uncompiled(model: nn.Module) -> Any:
    return getattr(model, "_orig_mod", model)


def named_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and the buffers. A tied weight has all its names."""
    return {
        f"{path}.{name}" if path else name: weight
        for path, module in model.named_modules(remove_duplicate=False)
        for name, weight in chain(module._parameters.items(), module._buffers.items())
        if weight is not None
    }


def plan_for(model: nn.Module, state: Mapping[str, Any], keys: Collection[str]) -> ConversionPlan:
    """How to load a checkpoint with these `keys` into `model`, whose state dict is `state`."""
    inner, is_native = uncompiled(model), state.keys() >= set(keys)
    if not hasattr(type(inner), "base_model_prefix") or getattr(inner, "_hf_peft_config_loaded", False):
        return ConversionPlan()
    if loading := sys.modules.get("transformers.core_model_loading"):
        saved = _as_saved(loading, inner, state)
        if is_native and not state.keys() >= saved.keys():  # Something else than `save_pretrained` wrote it.
            return ConversionPlan()
        plan = _undo_save(model, saved, set(keys))
        if len(plan.names) + len(plan.parts) < len(keys):
            _add_loading_rules(plan, loading, inner, state, keys)
        return plan
    if is_native or not hasattr(inner, "_get_key_renaming_mapping"):
        return ConversionPlan()
    prefix = "" if inner is model else "_orig_mod."
    rules = getattr(inner, "_checkpoint_conversion_mapping", None)
    names = inner._get_key_renaming_mapping([key.removeprefix(prefix) for key in keys], rules)
    return ConversionPlan(
        {prefix + key: prefix + name for key, name in names.items() if prefix + name in state}
    )


class _KeepViews(TorchFunctionMode):
    """The rules make each part contiguous, for the file's sake, which hides where it lay in its weight."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is torch.Tensor.contiguous else func(*args, **kwargs or {})


def _as_saved(loading: Any, model: Any, state: Mapping[str, Any]) -> dict[str, tuple[str, torch.Tensor]]:
    """What a save would hold, without data: each tensor, after the name of the weight that it views."""
    empty = {
        name: torch.empty(value.shape, dtype=value.dtype, device="meta")
        for name, value in state.items()
        if isinstance(value, torch.Tensor)
    }
    owners, saved = {id(tensor): name for name, tensor in empty.items()}, {}
    # A rule may need the values. The rules for loading then do all the work.
    with suppress(Exception), _KeepViews():
        saved = loading.revert_weight_conversion(model, dict(empty))
    return {key: (owners.get(id(t if t._base is None else t._base), ""), t) for key, t in saved.items()}


def _undo_save(
    model: nn.Module, saved: Mapping[str, tuple[str, torch.Tensor]], keys: set[str]
) -> ConversionPlan:
    """The weights that a save only renames or cuts up. Copying each part to its place needs no memory."""
    plan, by_weight = ConversionPlan(), dict[str, dict[str, torch.Tensor]]()
    for key in keys & saved.keys():
        name, view = saved[key]
        if name and view._base is None:
            plan.names[key] = name
        elif name:
            by_weight.setdefault(name, {})[key] = view
    weights = named_weights(model) if by_weight else {}
    for name, views in by_weight.items():
        weight = weights.get(name)
        if weight is None or type(weight) not in (torch.Tensor, nn.Parameter) or not weight.is_contiguous():
            continue
        if sum(view.numel() for view in views.values()) == weight.numel():
            for key, view in views.items():
                start = weight.storage_offset() + view.storage_offset()
                plan.parts[key] = name, weight.detach().as_strided(view.shape, view.stride(), start)
    return plan


def _add_loading_rules(
    plan: ConversionPlan, loading: Any, model: Any, state: Mapping[str, Any], keys: Collection[str]
) -> None:
    """Place the other keys as `from_pretrained` would."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = copy.deepcopy(get_model_conversion_mapping(model))  # A rule remembers what it has matched.
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    conversions: dict[str, Conversion] = {}
    for key in sorted(keys, key=loading.dot_natural_key):  # The order in which experts are stacked.
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if key in plan.names or key in plan.parts or name not in state:
            continue
        if pattern is None:
            plan.names[key] = name
        else:
            plan.conversions[key] = conversions.setdefault(name, Conversion(name, by_pattern[pattern]))
            plan.conversions[key].patterns[key] = pattern
