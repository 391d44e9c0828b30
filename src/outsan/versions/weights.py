"""What `from_pretrained` loaded, and giving a model the baseline's weights, whose names may have changed."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from outsan.versions.results import Discrepancy, Result

_NOT_LOADED = "newly initialised, not loaded"


@dataclass(frozen=True)
class Load:
    """A call of `from_pretrained`: the checksum and dtype of each weight read, and the others' names."""

    model: str
    checksums: dict[str, tuple[int, ...]]
    dtypes: dict[str, str]
    new: frozenset[str]

    @classmethod
    def of(cls, model: nn.Module, loading_info: Mapping[str, Any]) -> Load:
        weights = state(model)
        # A mismatched key comes with its shapes in most releases, and alone in some.
        mismatched = [key if isinstance(key, str) else key[0] for key in loading_info["mismatched_keys"]]
        unread = {id(weights[key]) for key in [*loading_info["missing_keys"], *mismatched] if key in weights}
        read = {name: weight for name, weight in weights.items() if id(weight) not in unread}
        return cls(
            type(model).__name__,
            {name: checksum(weight) for name, weight in read.items()},
            dtypes(read),
            frozenset(weights.keys() - read.keys()),
        )


class Loads:
    """What a script has loaded, in order. With `tiny`, its models are random twins and nothing was read."""

    def __init__(self, tiny: bool = False) -> None:
        self.tiny = tiny
        self.calls: list[Load] = []
        # For each weight that is still alive, the number of its load and its first name there.
        self.origins: Any = WeakIdKeyDictionary()

    def add(self, model: nn.Module, loading_info: Mapping[str, Any]) -> None:
        load = Load.of(model, loading_info)
        if self.tiny:
            redraw(model)
            load = replace(load, checksums={}, new=frozenset())
        for name, weight in state(model).items():
            self.origins.setdefault(weight, (len(self.calls), name))
        self.calls.append(load)

    def dtypes(self) -> list[dict[str, str]]:
        """For each load, the dtypes that its weights have by now. The script may have cast them."""
        alive: list[dict[str, Tensor]] = [{} for _ in self.calls]
        for weight, (index, name) in self.origins.items():
            alive[index][name] = weight
        return [dtypes(each) for each in alive]

    def was_read(self, weight: Tensor) -> bool:
        """Whether a weight came from a checkpoint."""
        origin = self.origins.get(weight)
        return origin is not None and origin[1] in self.calls[origin[0]].checksums


def state(model: nn.Module) -> dict[str, Tensor]:
    """The model's own parameters and persistent buffers, by name."""
    found = model.state_dict(keep_vars=True)
    return {name: value for name, value in found.items() if isinstance(value, Tensor) and not value.is_meta}


def checksum(weight: Tensor) -> tuple[int, ...]:
    """Equal for equal values, whatever their dtype."""
    return (zlib.crc32(weight.detach().to("cpu", torch.float32).contiguous().numpy().data), *weight.shape)


def dtypes(weights: Mapping[str, Tensor]) -> dict[str, str]:
    return {name: str(w.dtype).removeprefix("torch.") for name, w in weights.items() if w.is_floating_point()}


def of_dtypes(
    expected: Mapping[str, str], found: Mapping[str, str], owner: str, cause: str
) -> list[Discrepancy]:
    """One difference for all the weights that have another dtype than in the baseline."""
    names = [name for name, dtype in found.items() if expected.get(name, dtype) != dtype]
    if not names:
        return []
    change = f"{found[names[0]]}, not {expected[names[0]]}"
    return [Discrepancy("dtype", names[0], f"{change}, in {_count(names)} of {owner}", f"{cause} {change}")]


def loaded_differently(baseline: Load, own: Load) -> tuple[list[Discrepancy], set[str]]:
    """How the values of a load differ from the baseline's, and the names of those weights."""
    # Another dtype rounds the values, and with another shape they may be laid out in another way.
    alike = [
        name
        for name, found in own.checksums.items()
        if found[1:] == baseline.checksums.get(name, (0, -1))[1:]
        and own.dtypes.get(name) == baseline.dtypes.get(name)
    ]
    groups = {
        "loaded with other values": [
            name for name in alike if own.checksums[name] != baseline.checksums[name]
        ],
        "loaded, not newly initialised": sorted(baseline.new & own.checksums.keys()),
        # If the baseline read every weight, a new one has no counterpart there under any name.
        _NOT_LOADED: sorted(own.new & baseline.checksums.keys() if baseline.new else own.new),
    }
    found = [
        Discrepancy("weight", names[0], f"{what}: {_count(names)} of {own.model}", f"{names[0]} is {what}")
        for what, names in groups.items()
        if names
    ]
    return found, {name for names in groups.values() for name in names}


def judge_unloaded(result: Result) -> None:
    """A weight that is left random is a failure to load if the results change, or else a note."""
    for unloaded in [each for each in result.differences if each.message.startswith(_NOT_LOADED)]:
        if any(each.kind not in ("weight", "dtype", "data") for each in result.differences):
            result.reason = f"the checkpoint no longer loads whole: {unloaded.cause}"
        else:
            result.differences.remove(unloaded)
            result.notes.append(f"{unloaded.cause}, with no effect on this batch.")


def _count(names: list[str]) -> str:
    return "1 weight" if len(names) == 1 else f"{len(names)} weights"


def adopt(weights: Mapping[str, Tensor], source: Mapping[str, Tensor]) -> set[str]:
    """Copy into `weights` those of `source` that have the same name and shape, and return their names."""
    names = {name for name in weights.keys() & source.keys() if source[name].shape == weights[name].shape}
    for name in names:
        weights[name].data = source[name].to(weights[name], copy=True)
    return names


def baseline_names(model: nn.Module, baseline: Mapping[str, Tensor]) -> dict[str, str]:
    """The baseline's name for each weight and module that was renamed. Weights are known by their values."""
    own = state(model)
    candidates = defaultdict(list)
    for name in baseline.keys() - own.keys():
        candidates[checksum(baseline[name])].append(name)
    names = {}
    for name in own.keys() - baseline.keys():
        if len(matches := candidates[checksum(own[name])]) == 1:
            new, old = name.split("."), matches[0].split(".")
            names[name] = matches[0]
            while len(new) > 1 and len(old) > 1 and new.pop() == old.pop():
                names[".".join(new)] = ".".join(old)
    return names


def redraw(model: nn.Module) -> None:
    """Draw each matrix from N(0, 1/fan-in). With the usual small weights, most changes hardly show."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        # Experts are stacked matrices. A frozen matrix is a table that the model computes, such as sinusoids.
        if weight.requires_grad and weight.ndim >= 2 and (name.endswith("weight") or "experts" in name):
            fan_in = weight.shape[-1] if "experts" in name else weight.shape[1:].numel()
            values = torch.randn(weight.shape, generator=generator) / max(fan_in, 1) ** 0.5
            if "embed" in name:  # A padding token's embedding stays zero, as it is in pretrained models.
                values = values.where(weight.any(dim=-1, keepdim=True), 0)
            weight.data = values
