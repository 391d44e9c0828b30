import numpy as np
import pytest
import torch

from matrix import oracle


def test_batches_join_with_padding_and_without_caches():
    batches = [
        {"aux": 1.5, "x": (torch.ones(1, 1, 2), None), "past_key_values": (torch.ones(1),)},
        {"aux": 2.5, "x": (torch.zeros(1, 2, 1), None), "past_key_values": (torch.ones(1),)},
        {"aux": 3.5, "x": (torch.zeros(3, 9, 9), None), "past_key_values": (torch.ones(3),)},
    ]
    assert {path: array.tolist() for path, array in oracle.leaves(oracle.joined(batches[:2], "any"))} == {
        "aux": [1.5, 2.5],
        "x.0": [[[1, 1], [-100, -100]], [[0, -100], [0, -100]]],
    }


def test_only_a_declared_list_holds_examples():
    assert oracle.joined([{"labels": [1, 2]}, {"labels": [3]}], "any") == {"labels": [1, 2, 3]}
    with pytest.raises(AssertionError, match="boxes changes its length"):
        oracle.joined([{"boxes": [1, 2]}, {"boxes": [3]}], "any")


@pytest.mark.parametrize(
    ("found", "message"),
    [
        ([np.array([1.0])], "shape"),
        ([np.array([1, 2])], "dtype"),
        ([np.array([1.0, 2.0 + 1e-12])], "other values"),
        ([], "0 arrays, not 1"),
    ],
)
def test_any_difference_is_wrong(found, message):
    expected = oracle.leaves([np.array([1.0, 2.0])])
    with pytest.raises(oracle.Wrong, match=message):
        oracle.assert_same(oracle.leaves(found), expected)
    with pytest.raises(oracle.Wrong, match="missing or altered"):
        oracle.assert_among(oracle.leaves(found), expected)
