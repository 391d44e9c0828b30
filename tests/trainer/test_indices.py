import pytest
import torch

import outsan


@pytest.mark.parametrize(("dim", "expected"), [(0, [0, 1]), (1, [0, 1, 2]), (-1, [])])
def test_counts_along_the_dimension(dim, expected):
    result = outsan.indices(torch.zeros(2, 3, 0, dtype=torch.bfloat16), dim)
    assert result.tolist() == expected
    assert result.dtype == torch.int64


def test_follows_the_device():
    assert outsan.indices(torch.zeros(2, device="meta")).is_meta


def test_labels_an_in_batch_loss():
    scores = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
    loss = torch.nn.functional.cross_entropy(scores, outsan.indices(scores))
    torch.testing.assert_close(loss, -scores.log_softmax(1).diagonal().mean())


@pytest.mark.parametrize(
    ("like", "dim", "error", "message"),
    [
        ([1, 2], 0, TypeError, "not a list"),
        (torch.zeros(2), True, TypeError, "Pass an int"),
        (torch.zeros(2), 1, ValueError, r"shape \(2,\) has no dimension 1"),
        (torch.zeros(()), 0, ValueError, "has no dimension 0"),
    ],
)
def test_refuses_bad_input(like, dim, error, message):
    with pytest.raises(error, match=message) as caught:
        outsan.indices(like, dim)
    assert isinstance(caught.value, outsan.OutsanError)
