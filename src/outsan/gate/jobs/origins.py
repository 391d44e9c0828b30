"""Watching `from_pretrained`: the call that made each model, so that a fresh base can be loaded alike.

This module does not import torch, since a script that is tried has to be the first to do that.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from outsan.gate.hooks import wrapping


class Origin(NamedTuple):
    cls: Any
    name: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


ORIGINS = WeakKeyDictionary[Any, Origin]()
# Gets a model that has been loaded, and transformers' account of the weights that were not.
OnLoad = Callable[[Any, Any], object]


def recording(on_load: OnLoad | None = None) -> AbstractContextManager[None]:
    """Within this context, each model that is loaded gets its entry in `ORIGINS`, and goes to `on_load`."""
    return wrapping("transformers.modeling_utils", "PreTrainedModel.from_pretrained", partial(_load, on_load))


def _load(on_load: OnLoad | None, original: Any, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    kept = kwargs | {"config": copy.deepcopy(kwargs.get("config"))}  # Resizing the embeddings changes it.
    name, *others = args or [kept.pop("pretrained_model_name_or_path", None)]
    if on_load is None:
        result = original(cls, *args, **kwargs)
    else:
        import torch

        # Releases draw different amounts of random numbers here, which would change the script's later data.
        with torch.random.fork_rng(devices=[]):
            model, loading_info = original(cls, *args, **kwargs | {"output_loading_info": True})
        on_load(model, loading_info)
        result = (model, loading_info) if kwargs.get("output_loading_info") else model
    ORIGINS[result[0] if isinstance(result, tuple) else result] = Origin(cls, name, tuple(others), kept)
    return result
