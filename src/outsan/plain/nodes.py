"""Classifies the values of an output, one level at a time. Every walk over an output calls `unfold`."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from outsan import caches, registry
from outsan.caches import CACHE_FIELD, CACHE_SPELLINGS
from outsan.caches.entries import compiling
from outsan.errors import UnsupportedValueError
from outsan.paths import Keys, place

MAX_DEPTH = 200


class Cached:
    """A cache, known by its class or by the name of its field."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def legacy(self) -> Any:
        """The cache in the legacy format, not copied. A tuple or list is returned as it is."""
        return caches.read(self.value) if caches.is_cache(self.value) else self.value


class Array:
    """A NumPy array that can become a tensor of type `dtype`. Converting may copy it, so that is put off."""

    def __init__(self, value: Any, dtype: torch.dtype) -> None:
        self.value = value
        self.dtype = dtype

    def tensor(self) -> torch.Tensor:
        # torch accepts neither a foreign byte order, negative strides nor read-only memory.
        array = sys.modules["numpy"].require(self.value, _native(self.value.dtype), ["C", "W", "A", "E"])
        return torch.from_numpy(array.copy() if min(array.strides, default=0) < 0 else array)


class Unknown:
    """A value that cannot be converted to a tensor."""

    def __init__(self, value: Any, advice: str = "") -> None:
        self.value = value
        self.advice = advice or f"Convert it with outsan.register({type(value).__name__}, convert)"

    def error(self, keys: Keys, otherwise: str) -> UnsupportedValueError:
        return UnsupportedValueError(
            f"Found a value of type {type(self.value).__name__} at {place(keys)}, which cannot be converted "
            f"to a tensor. {self.advice}, or {otherwise}."
        )


# How to unfold the instances of each class met so far.
_unfolders: dict[type, Callable[[Any], Any]] = {}
registry.memos.append(_unfolders)


def unfold(value: Any) -> Any:
    """Classify `value` without converting its children.

    The result is a tensor, an exact dict, tuple or list of unconverted values, a range, None, `Array`,
    `Cached` or `Unknown`. It may be `value` itself, so it must not be changed.
    """
    cls = type(value)
    unfolder = _unfolders.get(cls)
    if unfolder is None:
        unfolder = _choose(cls)
        # Under torch.compile, a write would invalidate the graph that is being traced.
        if not compiling():
            if len(_unfolders) > 1024:  # Classes that are made at run time must not pile up.
                _unfolders.clear()
            _unfolders[cls] = unfolder
    return unfolder(value)


def _choose(cls: type) -> Callable[[Any], Any]:
    if cls in (torch.Tensor, tuple, list, type(None), Array, Cached, Unknown):
        return _same
    if registry.lookup(cls) is not None:
        return _registered
    if issubclass(cls, torch.Tensor):
        return _tensor_subclass
    if issubclass(cls, Mapping):
        if any(base.__name__ == "ModelOutput" for base in cls.__mro__):
            return partial(_model_output, caches.cache_fields(cls))
        return _mapping
    if issubclass(cls, tuple):
        # Named tuples have `_fields`. Structure sequences, such as `torch.return_types`, have the other.
        fields = getattr(cls, "_fields", None) or getattr(cls, "__match_args__", None)
        return partial(_named_tuple, fields) if fields else tuple
    return list if issubclass(cls, list) else _other


def _same(value: Any) -> Any:
    return value


def _registered(value: Any) -> Any:
    for _ in range(MAX_DEPTH):
        registration = registry.lookup(type(value))
        if registration is None:
            return unfold(value)
        if registration.cache:
            return Cached(value)
        value = registration.convert(value)
    return Unknown(value, "Its converter keeps returning registered types; make it return tensors")


def _tensor_subclass(value: Any) -> Any:
    cls = type(value)
    if cls.__module__.startswith("torch._subclasses"):  # The fake tensors that torch.export traces with.
        return value
    if hasattr(cls, "full_tensor"):  # DTensor
        return unfold(value.full_tensor())
    if cls.__name__ == "AsyncCollectiveTensor":
        return unfold(value.trigger_wait())
    if cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        # Jagged, masked and quantized wrappers: their storage is not their value.
        return Unknown(value, "Pass tensor.unbind()" if value.is_nested else "")
    return value.view_as(value) if cls is torch.nn.Parameter else value.as_subclass(torch.Tensor)


def _model_output(cache_fields: frozenset[str], output: Any) -> dict[Any, Any]:
    # Only `items` is safe: 5.27 warns when the cache is looked up under an old name.
    fields = {}
    for name, value in output.items():
        if name in cache_fields and value is not None:
            value = _named_cache(value)
            if name in CACHE_SPELLINGS and CACHE_FIELD not in output.keys():  # noqa: SIM118
                name = CACHE_FIELD
        fields[name] = value
    return fields


def _named_cache(value: Any) -> Any:
    registration = registry.lookup(type(value))
    return Cached(value) if registration is None or registration.cache else value


def _mapping(mapping: Any) -> dict[Any, Any]:
    fields: dict[Any, Any] = mapping if type(mapping) is dict else dict(mapping.items())
    if isinstance(fields.get(CACHE_FIELD), (tuple, list)):
        return {**fields, CACHE_FIELD: _named_cache(fields[CACHE_FIELD])}
    return fields


def _named_tuple(fields: tuple[str, ...], value: Any) -> Any:
    return _mapping(dict(zip(fields, value, strict=True))) if len(fields) == len(value) else tuple(value)


def _other(value: Any) -> Any:
    if isinstance(value, range):
        return value if _fit_int64(value.start, value.stop, value.step) else _too_large(value)
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, (numpy.ndarray, numpy.generic)):
        return _array(numpy, value)
    if isinstance(value, bool):
        return torch.tensor(value, device="cpu")
    if isinstance(value, int):
        return torch.tensor(value, device="cpu") if _fit_int64(value) else _too_large(value)
    if isinstance(value, (float, complex)):
        dtype = torch.float64 if isinstance(value, float) else torch.complex128
        return torch.tensor(value, dtype=dtype, device="cpu")
    if caches.is_cache(value):
        return Cached(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _mapping({field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)})
    return Unknown(value)


def _fit_int64(*numbers: int) -> bool:
    return all(-(2**63) <= number < 2**63 for number in numbers)


def _too_large(value: int | range) -> Unknown:
    return Unknown(value, "Keep it within int64")


def _array(numpy: Any, value: Any) -> Any:
    if hasattr(value, "mask"):
        return Unknown(value, "Pass its data and its mask separately")
    if value.dtype.kind in "biufc":
        with suppress(TypeError):  # Extended precision, and on torch 2.2 unsigned integers wider than a byte.
            return Array(value, torch.from_numpy(numpy.empty(0, _native(value.dtype))).dtype)
    return Unknown(value, f"torch has no {value.dtype}, so cast it")


def _native(dtype: Any) -> str:
    return f"={dtype.kind}{dtype.itemsize}"
