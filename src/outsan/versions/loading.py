"""Watching a script's calls of `from_pretrained`."""

from __future__ import annotations

import dataclasses
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from outsan.gate.hooks import wrapping
from outsan.versions import weights
from outsan.versions.weights import Load


class Loads:
    """What a script has loaded, in order. With `tiny`, its models are random twins and nothing was read."""

    def __init__(self, tiny: bool = False) -> None:
        self.tiny = tiny
        self._loads: list[Load] = []
        # For each weight that is still alive, the number of its load and its names there.
        self._origins: Any = WeakIdKeyDictionary()

    def watching(self) -> AbstractContextManager[None]:
        return wrapping("transformers.modeling_utils", "PreTrainedModel.from_pretrained", self._load)

    def _load(self, original: Any, /, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        # Releases draw different amounts of random numbers here, which would change the script's later data.
        with torch.random.fork_rng(devices=[]):
            model, loading_info = original(*args, output_loading_info=True, **kwargs)
        load = Load.of(model, loading_info)
        if self.tiny:
            weights.redraw(model)
            load = dataclasses.replace(load, checksums={}, new=frozenset())
        for name, weight in weights.state(model).items():
            self._origins.setdefault(weight, (len(self._loads), []))[1].append(name)
        self._loads.append(load)
        return (model, loading_info) if output_loading_info else model

    def so_far(self) -> list[Load]:
        return list(self._loads)

    def dtypes(self) -> list[dict[str, str]]:
        """For each load, the dtypes that its weights have by now. The script may have cast them."""
        alive: list[dict[str, Tensor]] = [{} for _ in self._loads]
        for weight, (index, names) in self._origins.items():
            alive[index][names[0]] = weight
        return [weights.dtypes(each) for each in alive]

    def origin(self, weight: Tensor) -> tuple[int, str] | None:
        """The number of the load that made a weight, and its name there."""
        index, names = self._origins.get(weight, (0, []))
        return (index, names[0]) if names else None

    def was_read(self, weight: Tensor) -> bool:
        """Whether a weight came from a checkpoint."""
        origin = self.origin(weight)
        return origin is not None and origin[1] in self._loads[origin[0]].checksums
