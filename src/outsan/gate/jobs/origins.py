"""The call of `from_pretrained` that made each model, so that a fresh base can be loaded in the same way.

This module does not import torch, since a script that is tried has to be the first to do that.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from outsan.gate.hooks import wrapping


class Origin(NamedTuple):
    cls: Any
    name: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


ORIGINS = WeakKeyDictionary[Any, Origin]()


def recording() -> AbstractContextManager[None]:
    """Within this context, each model that is loaded gets its entry in `ORIGINS`."""
    return wrapping("transformers.modeling_utils", "PreTrainedModel.from_pretrained", _load)


def _load(original: Callable[..., Any], cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    kept = kwargs | {"config": copy.deepcopy(kwargs.get("config"))}  # Resizing the embeddings changes it.
    name, *others = args or [kept.pop("pretrained_model_name_or_path", None)]
    result = original(cls, *args, **kwargs)
    ORIGINS[result[0] if isinstance(result, tuple) else result] = Origin(cls, name, tuple(others), kept)
    return result
