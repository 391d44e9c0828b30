"""The dtype of a joined leaf, and the value that pads it."""

from __future__ import annotations

import math
from collections.abc import Collection
from functools import lru_cache

import torch

NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)
_WIDER = (
    torch.int16,
    torch.int32,
    torch.int64,
    torch.float32,
    torch.float64,
    torch.complex64,
    torch.complex128,
)


def promote(dtypes: Collection[torch.dtype]) -> torch.dtype | None:
    """The narrowest dtype that holds every value of `dtypes` exactly, if there is one.

    torch.promote_types will not do: it puts int64 into float16.
    """
    holders = (wide for wide in (*dtypes, *_WIDER) if all(_holds(wide, dtype) for dtype in dtypes))
    return next(holders, None)


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    if narrow in (wide, torch.bool):
        return True
    if wide == torch.bool or (narrow.is_complex and not wide.is_complex):
        return False
    if _is_integer(narrow):
        whole = torch.iinfo(narrow)
        if _is_integer(wide):
            return bool(torch.iinfo(wide).min <= whole.min and whole.max <= torch.iinfo(wide).max)
        return bool(max(whole.max, -whole.min) <= 2 / torch.finfo(wide).eps)
    if _is_integer(wide) or wide.itemsize == 1:  # The 8-bit floats disagree about infinity and zero.
        return False
    big, small = torch.finfo(wide), torch.finfo(narrow)
    return bool(big.eps <= small.eps and big.max >= small.max)


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


@lru_cache(maxsize=64)
def padding(pad: float, dtype: torch.dtype) -> float:
    """`pad` if `dtype` can hold it, and otherwise 0."""
    if dtype == torch.bool:
        fits = pad == 1
    elif _is_integer(dtype):
        fits = torch.iinfo(dtype).min <= pad <= torch.iinfo(dtype).max and pad == int(pad)
    elif dtype.itemsize == 1:  # Rounding is too coarse to pass here: it makes -96 of -100.
        held = torch.tensor(float(pad), device="cpu").to(dtype).item()
        fits = held == pad or (math.isnan(held) and math.isnan(pad))
    else:
        fits = not math.isfinite(pad) or abs(pad) <= torch.finfo(dtype).max
    return pad if fits else 0
