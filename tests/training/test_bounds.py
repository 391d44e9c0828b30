"""`CheckedIndices` refuses exactly what the CPU refuses, and before the kernel runs."""

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from outsan.training.bounds import CheckedIndices

TABLE = torch.ones(2, 5, 3)
MASK = torch.ones(2, 5, dtype=torch.bool)
CALLS = {
    "embedding": lambda at: functional.embedding(weight=TABLE[0], input=at),
    "embedding_bag": lambda at: functional.embedding_bag(at[None], TABLE[0]),
    "cross_entropy": lambda at: functional.cross_entropy(TABLE[..., 0], at),
    "nll_loss": lambda at: functional.nll_loss(TABLE[..., 0], at, ignore_index=5),
    "one_hot": lambda at: functional.one_hot(at, num_classes=5),
    "gather": lambda at: torch.gather(TABLE, dim=-2, index=at[None, :, None]),
    "index_select": lambda at: TABLE.index_select(1, at),
    "scatter_": lambda at: TABLE.clone().scatter_(1, at[None, :, None], 0.0),
    "subscript": lambda at: TABLE[None, :, at],
    "subscript after an ellipsis": lambda at: TABLE[..., at, :],
    "subscript after a mask": lambda at: torch.ones(2, 5, 5)[MASK.cumsum(1) == 1, at],
    "subscript by a list": lambda at: TABLE[0][at.tolist()],
    "assignment": lambda at: TABLE.clone().__setitem__((0, at), 0.0),
}


class FailingKernels(TorchDispatchMode):
    """Notes each kernel that raises. On a GPU, a bad index would have ended the process there."""

    def __init__(self):
        super().__init__()
        self.failed = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        try:
            return func(*args, **kwargs or {})
        except Exception:
            self.failed.append(func)
            raise


@pytest.mark.newest
@pytest.mark.parametrize("name", CALLS)
def test_an_index_is_judged_as_the_cpu_judges_it(name):
    refused = 0
    for index in (-100, -6, -5, -1, 0, 4, 5):
        indices, kernels = torch.tensor([1, index]), FailingKernels()
        try:
            expected = CALLS[name](indices)
        except (IndexError, RuntimeError):
            refused += 1
            with kernels, CheckedIndices(), pytest.raises(IndexError):
                CALLS[name](indices)
        else:
            with kernels, CheckedIndices():
                torch.testing.assert_close(CALLS[name](indices), expected)
        assert not kernels.failed
    assert refused
