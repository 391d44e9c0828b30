"""`CheckedIndices` refuses exactly what the CPU refuses, and before the kernel runs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import outsan
from outsan.trainer.bounds import CheckedIndices, checked_indices
from tests.predictions.test_values import seeded
from tests.trainers import make_trainer, texts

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
    "index_fill": lambda at: TABLE.index_fill(1, at, 0.0),
    "index_put_": lambda at: TABLE[0].clone().index_put_((at,), torch.tensor(0.0)),
    "take": lambda at: torch.take(TABLE[0, :, 0], at),
    "masked_scatter": lambda at: TABLE[0].masked_scatter(torch.arange(5)[:, None] < at[1], torch.ones(12)),
    "binary_cross_entropy": lambda at: functional.binary_cross_entropy(at / 4, torch.ones(2)),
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
        except (IndexError, RuntimeError) as error:
            refused += 1
            with kernels, CheckedIndices(), pytest.raises((IndexError, type(error))):
                CALLS[name](indices)
        else:
            with kernels, CheckedIndices():
                torch.testing.assert_close(CALLS[name](indices), expected)
        assert not kernels.failed
    assert refused


@pytest.mark.newest
def test_indices_are_checked_in_the_threads_of_data_parallel():
    def run_replica():
        with FailingKernels() as kernels, pytest.raises(IndexError):
            replica(torch.tensor([5]))
        return len(kernels.failed), torch._C._len_torch_function_stack()

    model = torch.nn.Embedding(5, 2)
    with ThreadPoolExecutor(1) as thread:
        replica = model._replicate_for_data_parallel()
        replica.weight = model.weight
        with CheckedIndices():
            assert thread.submit(run_replica).result() == (1, 0)
        with checked_indices(model):
            assert thread.submit(run_replica).result() == (0, 0)


@pytest.mark.newest
@pytest.mark.parametrize("fault", ["token", "length"])
def test_the_gate_runs_no_kernel_on_a_bad_index_if_the_model_is_on_a_gpu(fault):
    class OnGpu(torch.nn.Parameter):
        is_cpu = False

    def failed_kernels(kind):
        model, data = seeded("gpt2", n_positions=8), texts([4] * 6 + [9 if fault == "length" else 4])
        data[-1]["input_ids"][0] += 1000 * (fault == "token")
        model.unused = kind(torch.ones(1), requires_grad=False)
        with FailingKernels() as kernels:
            assert not outsan.check(make_trainer(model, data)).ok
        return kernels.failed

    assert failed_kernels(torch.nn.Parameter)
    assert not failed_kernels(OnGpu)
