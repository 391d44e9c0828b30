"""What results should be, worked out from a model's own outputs. It shares no code with outsan."""

from collections.abc import Mapping

import numpy as np
import torch

CACHE_FIELDS = {"past_key_values", "cache", "cache_params", "mems", "state", "past_buckets_states"}


class Wrong(AssertionError):
    """A result came without an error, and differs from the model's."""


def leaves(value, path=""):
    """Every number in `value` outside caches, as (path, array) in order."""
    if isinstance(value, Mapping):
        items = [(key, item) for key, item in value.items() if key not in CACHE_FIELDS]
    elif isinstance(value, (tuple, list)):
        items = enumerate(value)
    elif value is None or type(value).__name__.endswith("Cache"):
        return []
    else:
        return [(path, np.array(value.detach().numpy() if torch.is_tensor(value) else value))]
    return [leaf for key, item in items for leaf in leaves(item, f"{path}.{key}" if path else str(key))]


def joined(batches, rows, count=None):
    """The first `count` batches of so many `rows` as one, padded with -100 in every later dimension.

    Not all may have as many rows, or a sequence of layers could pass for one of examples.
    """
    assert len(set(rows)) > 1
    first = batches[0]
    if isinstance(first, Mapping):
        keys = [key for key in first if key not in CACHE_FIELDS]
        return {key: joined([batch[key] for batch in batches], rows, count) for key in keys}
    if isinstance(first, (tuple, list)):
        if list(map(len, batches)) == rows:  # An item for each example, such as detection labels.
            return [item for batch in batches[:count] for item in batch]
        return [joined(same, rows, count) for same in zip(*batches, strict=True)]
    arrays = [np.atleast_1d(array) for _, array in leaves(batches[:count])]
    if not arrays:
        return None
    shape = np.max([array.shape for array in arrays], axis=0)
    fill = 0 if arrays[0].dtype.kind in "bu" else -100
    widths = ([(0, 0), *((0, more) for more in (shape - array.shape)[1:])] for array in arrays)
    return np.concatenate([np.pad(*pair, constant_values=fill) for pair in zip(arrays, widths, strict=True)])


def _difference(found, expected):
    if found.shape != expected.shape:
        return f"has shape {found.shape}, not {expected.shape}"
    if found.dtype != expected.dtype:
        return f"has dtype {found.dtype}, not {expected.dtype}"
    return None if np.array_equal(found, expected, equal_nan=True) else "has other values"


def assert_same(found, expected):
    """The two lists of leaves hold the same arrays, bit for bit, in the same order."""
    for (_, array), (path, right) in zip(found, expected, strict=False):
        if difference := _difference(array, right):
            raise Wrong(f"{path} {difference}")
    if len(found) != len(expected):
        raise Wrong(f"{len(found)} arrays, not {len(expected)}")


def assert_among(found, expected):
    """Each expected array is among those found. Stock gets this easier test, as it may deliver caches too."""
    for path, right in expected:
        if all(_difference(array, right) for _, array in found):
            raise Wrong(f"{path} is missing or altered")
