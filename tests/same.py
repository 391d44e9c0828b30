"""Exact comparison of nested values."""

import numpy as np
import torch


def assert_same(actual, expected, path="value"):
    """The same containers, key order, dtypes, shapes and bits."""
    assert type(actual) is type(expected), f"{path}: {type(actual)} is not {type(expected)}"
    if isinstance(expected, dict):
        assert list(actual) == list(expected), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}.{key}")
    elif isinstance(expected, tuple | list):
        assert len(actual) == len(expected), f"{path}: length {len(actual)} is not {len(expected)}"
        for position, (one, other) in enumerate(zip(actual, expected, strict=True)):
            assert_same(one, other, f"{path}.{position}")
    elif isinstance(expected, torch.Tensor | np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        assert str(actual.tolist()) == str(expected.tolist()), path  # As text, so that NaN equals NaN.
    else:
        assert actual == expected, path


def flatten(value):
    """The tensors or arrays in nested dicts, tuples and lists."""
    if isinstance(value, dict):
        value = list(value.values())
    return [leaf for item in value for leaf in flatten(item)] if isinstance(value, tuple | list) else [value]
