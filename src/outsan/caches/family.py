"""Finds which form of cache a model accepts, from the names that the model's module defines."""

from __future__ import annotations

import importlib.util
import sys
from types import ModuleType
from typing import Any

# The mask builders that honour a window, from 4.53.
_WINDOW_MASKS = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")


def decoder_config(config: Any) -> Any:
    """The part of a composite config that describes the model whose cache this is."""
    for name in ("decoder", "decoder_config", "generator", "thinker_config", "text_config", "llm_config"):
        inner = getattr(config, name, None)
        # FSMT's `decoder` has a vocabulary and no layers.
        if getattr(inner, "model_type", "fsmt_decoder") != "fsmt_decoder":
            return decoder_config(inner)
    return config


class Family:
    """The modeling code that will receive the cache. If none is found, a generic cache is assumed."""

    def __init__(self, config: Any) -> None:
        self.config = decoder_config(config)
        self._whole = config
        self._outer = _modeling_module(config)
        self._module = _modeling_module(self.config) or self._outer
        self._names: dict[str, Any] = vars(self._module) if self._module else {}

    @property
    def is_remote(self) -> bool:
        return self._module is not None and not self._module.__name__.startswith("transformers.")

    @property
    def is_built_in(self) -> bool:
        """Whether the model is certain to be transformers' own. Remote code may reuse a built-in config."""
        remote = getattr(self._whole, "auto_map", None) or {}
        # Remote code that has its own config class was not loaded if this config is of a built-in one.
        unused = not remote or "AutoConfig" in remote
        return unused and type(self._whole).__module__.startswith("transformers.")

    @property
    def model_classes(self) -> list[Any]:
        """The models of transformers itself that are built from the decoder's config, simplest first."""
        from transformers import MODEL_MAPPING

        classes = [value for value in self._names.values() if isinstance(value, type)]
        own = [cls for cls in classes if getattr(cls, "config_class", None) is type(self.config)]
        # On 5.27 some types have only a config, and borrow the model of another type.
        found = own or [MODEL_MAPPING.get(type(self.config), None)]
        return [cls for cls in found if isinstance(cls, type) and cls.__module__.startswith("transformers.")]

    @property
    def local_class(self) -> type | None:
        """The model's own cache class, if it has one, as recurrent and mixed models did up to 5.0."""
        for name, value in self._names.items():
            if not (isinstance(value, type) and name.endswith("Cache")):
                continue
            # MambaCache was among the generic classes on 4.47 and 4.52.
            generic = value.__module__ == "transformers.cache_utils" and name != "MambaCache"
            # These names also end in "Cache": DeepSeek-V4's layers on 5.13, and the padding of audio models.
            if not (generic or hasattr(value, "lazy_initialization") or "Padding" in name):
                return value
        return None

    @property
    def preallocated_class(self) -> type | None:
        """Up to 4.52, Gemma2 and similar models rely on a preallocated cache to apply their window."""
        if any(name in self._names for name in _WINDOW_MASKS):
            return None
        if not str(getattr(self.config, "cache_implementation", None)).startswith("hybrid"):
            return None
        # On 4.42 only `generate` makes one, so the model's module does not name the class.
        names = self._names if self.is_remote else vars(importlib.import_module("transformers.cache_utils"))
        cls: type | None = self._names.get("HybridChunkedCache") or names.get("HybridCache")
        return cls

    @property
    def masks_its_window(self) -> bool:
        """Whether attention is certain to ignore a token that has left the window.

        Models that use neither the mask builders nor SlidingWindowCache look one token further back, or
        ignore the window, depending on the attention kernel.
        """
        return any(name in self._names for name in (*_WINDOW_MASKS, "SlidingWindowCache"))

    @property
    def takes_tuples(self) -> bool:
        from transformers import cache_utils

        if self.local_class or self.preallocated_class:
            return False
        if not _takes_objects(self._module):
            return True
        # Up to 4.41 all take tuples, and `generate` takes an object only if the outer model does too.
        return not _takes_objects(self._outer) and not hasattr(cache_utils, "EncoderDecoderCache")


def _takes_objects(module: ModuleType | None) -> bool:
    if module is None:
        return True
    names = vars(module)
    # Up to 4.53 a model has a flag for it. Later, all take objects unless they import no cache class.
    flags = [getattr(cls, "_supports_cache_class", None) for cls in names.values() if isinstance(cls, type)]
    if any(flag is not None for flag in flags):
        return any(flags)
    return any(name in names for name in ("Cache", "DynamicCache", "EncoderDecoderCache"))


def _modeling_module(config: Any) -> ModuleType | None:
    for cls in type(config).__mro__:
        package, _, file = cls.__module__.rpartition(".")
        name = cls.__module__.removesuffix(file) + file.replace("configuration_", "modeling_")
        if not file.startswith("configuration_") or package == "transformers":
            continue
        # Remote code is never imported here: a model that can take the cache has been imported already.
        if name in sys.modules:
            return sys.modules[name]
        if package.startswith("transformers.models.") and importlib.util.find_spec(name):
            return importlib.import_module(name)
    return None
