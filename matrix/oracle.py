"""What results should be, worked out from a model's own outputs. It shares no code with outsan."""

import re
from collections.abc import Mapping

import numpy as np
import torch

CACHE_FIELDS = {"past_key_values", "cache", "cache_params", "mems", "state", "past_buckets_states"}

# outsan measures how a value divides among examples. Here that is declared, from reading the models' source.
# These lists have one entry per example or image: detection labels, and what vision towers split by image.
BY_EXAMPLE = re.compile(r"labels|.*\.(pooler_output|deepstack_features\.\d+)|image_outputs\.attentions\.\d+")
# By model type, the values that have their examples along dimension 1.
ALONG_ONE = {
    "gemma3n_text": r"hidden_states\.\d+",
    **dict.fromkeys(["d_fine", "deimv2"], "intermediate_hidden_states"),
    **dict.fromkeys(["lw_detr", "rf_detr"], "intermediate_(hidden_states|reference_points)"),
}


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


def joined(batches, model_type, path=""):
    """The batches as one, padded with -100 in every dimension but that of the examples."""
    first = batches[0]

    def below(key):
        return joined([batch[key] for batch in batches], model_type, f"{path}.{key}".lstrip("."))

    if isinstance(first, Mapping):
        return {key: below(key) for key in first if key not in CACHE_FIELDS}
    if isinstance(first, (tuple, list)):
        if BY_EXAMPLE.fullmatch(path):
            return [item for batch in batches for item in batch]
        assert len(set(map(len, batches))) == 1, (
            f"{path} changes its length, but is not declared in BY_EXAMPLE"
        )
        return [below(position) for position in range(len(first))]
    axis = int(bool(re.fullmatch(ALONG_ONE.get(model_type, "$^"), path)))
    arrays = [np.atleast_1d(array).swapaxes(0, axis) for _, array in leaves(batches)]
    if not arrays:
        return None
    shape = np.max([array.shape for array in arrays], axis=0)
    fill = 0 if arrays[0].dtype.kind in "bu" else -100
    widths = ([(0, 0), *((0, more) for more in (shape - array.shape)[1:])] for array in arrays)
    padded = [np.pad(*pair, constant_values=fill) for pair in zip(arrays, widths, strict=True)]
    return np.concatenate(padded).swapaxes(0, axis)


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
