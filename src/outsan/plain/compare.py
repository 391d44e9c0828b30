"""`compare`: where two outputs differ, and by how much."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from outsan.errors import OutsanError, OutsanValueError, UnsupportedCacheError
from outsan.paths import Keys, dotted, place
from outsan.plain import limits
from outsan.plain.nodes import Array, Cached, Unknown, unfold

# Values are widened to be subtracted, this many at a time, so that large logits are never copied whole.
_CHUNK = 1 << 17


@dataclass(frozen=True)
class Difference:
    """One place at which two outputs differ.

    Attributes:
        path: Keys and positions joined by dots. Empty for the whole output.
        message: What differs there.
    """

    path: str
    message: str

    def __str__(self) -> str:
        return f"{self.path}: {self.message}" if self.path else self.message


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. Print it to read it.

    Attributes:
        differences: Each has a `path` and a `message`. They are in the order of the first output.
    """

    differences: tuple[Difference, ...]

    @property
    def ok(self) -> bool:
        """Whether the outputs agree."""
        return not self.differences

    def __bool__(self) -> bool:
        # Otherwise `assert compare(a, b)` would always pass.
        return self.ok

    def raise_if_failed(self) -> None:
        """Raise `OutsanError`, with the differences as its message, unless `ok`."""
        if not self.ok:
            raise OutsanError(f"The outputs differ.\n\n{self}")

    def __str__(self) -> str:
        return "\n".join(map(str, self.differences)) or "No differences."


def compare(a: Any, b: Any, *, rtol: float | None = None, atol: float | None = None) -> Comparison:
    """Compare two outputs by structure, shape, dtype and value. Neither is changed.

    Containers are read as `sanitize` reads them, and caches are compared in their legacy form. The device
    does not count, nor does tuple against list. Two values agree if `|a - b| <= atol + rtol * |b|`, or if
    both are NaN.

    Args:
        a: Any output: a `ModelOutput`, a cache, a tensor, an array, text, or containers of these.
        b: The output to compare it with.
        rtol: The relative tolerance. The default follows the less precise dtype: 1e-7 for float64, 1e-4 for
            float32, and four times the machine epsilon for narrower floats. Integers must always be equal.
        atol: The absolute tolerance, with the same defaults.

    Raises:
        UnsupportedValueError: A value is neither text nor convertible to a tensor.
        UnsupportedCacheError: A cache cannot be converted faithfully.
    """
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not (isinstance(value, Real) and value >= 0):
            raise OutsanValueError(f"{name} is {value!r}. Pass a number that is 0 or more, or None.")
    for output in (a, b):
        limits.enforce(output, into_caches=True)
    return Comparison(tuple(_differences(a, b, (), rtol, atol)))


def _differences(a: Any, b: Any, keys: Keys, rtol: float | None, atol: float | None) -> Iterator[Difference]:
    a, b, path = _node(a, keys), _node(b, keys), dotted(keys)
    if isinstance(a, dict) and isinstance(b, dict):
        for key in a | b:
            yield from _differences(a.get(key), b.get(key), (*keys, key), rtol, atol)
    elif isinstance(a, tuple | list) and isinstance(b, tuple | list):
        if len(a) != len(b):
            yield Difference(path, f"length {len(a)} against {len(b)}")
        for index, (left, right) in enumerate(zip(a, b, strict=False)):
            yield from _differences(left, right, (*keys, index), rtol, atol)
    elif isinstance(a, Tensor) and isinstance(b, Tensor):
        yield from (Difference(path, message) for message in _of_tensors(a, b, rtol, atol))
    elif not (_is_nothing(a) and _is_nothing(b)) and (type(a) is not type(b) or a != b):
        yield Difference(path, f"{_summary(a)} against {_summary(b)}")


def _is_nothing(node: Any) -> bool:
    # In a sequence, `sanitize` writes None as ().
    return node is None or (type(node) is tuple and not node)


def _node(value: Any, keys: Keys) -> Any:
    """`value` as a dense tensor, a dict, tuple or list of raw values, text, or None."""
    if isinstance(value, str | bytes):
        return str(value) if isinstance(value, str) else bytes(value)  # NumPy has subclasses of both.
    node = unfold(value)
    if isinstance(node, Cached):
        try:
            return _node(node.legacy(), keys)
        except UnsupportedCacheError as error:
            raise UnsupportedCacheError(f"Cannot convert the cache at {place(keys)}. {error}") from error
    if isinstance(node, Unknown):
        raise node.error(keys, "compare sanitize(output, cache='legacy', unknown='drop') instead")
    if isinstance(node, Array):
        return node.tensor()
    if isinstance(node, range):
        return torch.arange(len(node)) * node.step + node.start
    if not isinstance(node, Tensor):
        return node
    if node.is_meta:
        raise OutsanValueError(f"The tensor at {place(keys)} is on the meta device, so it has no values.")
    if node.is_nested:
        return node.unbind()
    return node.dequantize() if node.is_quantized else node.detach().to_dense()


def _summary(node: Any) -> str:
    if isinstance(node, Tensor):
        return f"a tensor of shape {list(node.shape)}"
    if isinstance(node, dict | tuple | list):
        return f"a {type(node).__name__} of {len(node)}"
    return "nothing" if node is None else reprlib.repr(node)


def _of_tensors(a: Tensor, b: Tensor, rtol: float | None, atol: float | None) -> Iterator[str]:
    if a.dtype != b.dtype:
        yield f"dtype {a.dtype} against {b.dtype}".replace("torch.", "")
    if a.shape != b.shape:
        yield f"shape {list(a.shape)} against {list(b.shape)}"
        return
    default = max(_tolerance(a.dtype), _tolerance(b.dtype))
    rtol, atol = default if rtol is None else rtol, default if atol is None else atol
    wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64

    count, worst, where = 0, -1.0, 0
    flat_a, flat_b = a.reshape(-1), b.reshape(-1)
    for start in range(0, len(flat_a), _CHUNK):
        x, y = flat_a[start : start + _CHUNK].cpu(), flat_b[start : start + _CHUNK].cpu()
        if default and _clearly_close(x, y, float(rtol), float(atol)):
            continue
        if default:
            wrong = ~torch.isclose(x.to(wide), y.to(wide), float(rtol), float(atol), equal_nan=True)
        else:  # float64 does not hold every int64.
            wrong = x.long() != y.long()
        if wrong.any():
            count += int(wrong.sum())
            gaps = (x.to(wide) - y.to(wide)).abs().nan_to_num(torch.inf, torch.inf)
            gaps = gaps if default else gaps.clamp(min=1)
            gap, index = gaps.masked_fill(~wrong, -1).max(dim=0)
            if gap > worst:
                worst, where = float(gap), start + int(index)
    if count:
        values = f"{_number(flat_a[where])} against {_number(flat_b[where])}"
        if not a.ndim:
            yield f"differs by {worst:.3g} ({values})"
        else:
            position = [int(index) for index in torch.unravel_index(torch.tensor(where), a.shape)]
            yield f"{count:,} of {a.numel():,} values differ, by up to {worst:.3g} at {position} ({values})"


def _clearly_close(x: Tensor, y: Tensor, rtol: float, atol: float) -> bool:
    """The usual case, decided in float32 at a tenth of the cost. The margin covers that rounding."""
    if x.dtype != torch.float32 or y.dtype != torch.float32:
        return False
    return float((x - y).abs_().sub_(y.abs(), alpha=0.99 * rtol).max()) <= 0.99 * atol


def _tolerance(dtype: torch.dtype) -> float:
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    # Two correct kernels for one float32 model disagree by about 1e-5, a hundred times the epsilon.
    precision = torch.finfo(dtype)
    return {64: 1e-7, 32: 1e-4}.get(precision.bits, 4 * precision.eps)


def _number(value: Tensor) -> str:
    number = value.item()
    return str(number) if isinstance(number, int) else f"{number:.7g}"
