"""What `predict` must do on a GPU, shown with the same arithmetic or a stand-in for the device."""

import collections
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten

import outsan
from tests.predictions.test_generation import AS_DICT, ENDING, generated_alone, setup
from tests.predictions.test_padding import watched
from tests.predictions.test_values import alone, assert_close, on_the_left
from tests.trainers import llama, make_trainer, texts

pytestmark = pytest.mark.newest


class Device(TorchFunctionMode):
    """Takes the weights, the prepared inputs and all that is computed from them to be on another device.

    Attributes:
        copies: How often a tensor of each shape has been copied to the host.
    """

    def __init__(self, trainer):
        super().__init__()
        self.copies, self._storages = collections.Counter(), {}
        self._put([*trainer.model.parameters(), *trainer.model.buffers()])
        prepare = trainer._prepare_input
        trainer._prepare_input = lambda value: (
            self._put(value.clone()) if torch.is_tensor(value) and not self.holds(value) else prepare(value)
        )

    def holds(self, tensor):
        return tensor.untyped_storage()._cdata in self._storages

    def _put(self, value):
        for tensor in filter(torch.is_tensor, tree_flatten(value)[0]):
            self._storages[tensor.untyped_storage()._cdata] = (
                tensor  # Kept, so that its address is not reused.
            )
        return value

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not any(map(self.holds, filter(torch.is_tensor, tree_flatten((args, kwargs))[0]))):
            return func(*args, **kwargs)
        if func == torch.Tensor.is_cpu.__get__:
            return False
        # The model names its device by an object, and outsan names the host by a string.
        if func is torch.Tensor.cpu or (func is torch.Tensor.to and any(type(each) is str for each in args)):
            self.copies[tuple(args[0].shape)] += 1
            return args[0].clone()
        return self._put(func(*args, **kwargs))


def test_each_value_leaves_the_device_once():
    data = texts([3, 9, 5, 7] * 3)
    trainer = make_trainer(llama(), data, data_collator=on_the_left, args={"per_device_eval_batch_size": 4})
    with Device(trainer) as device:
        found = outsan.predict(trainer)
    assert not any(device.holds(value) for value in found.column("logits"))
    # Besides the three batches, single examples are run to measure and check.
    assert {shape: n for shape, n in device.copies.items() if shape[-1:] == (32,) and shape[0] > 1} == {
        (4, 9, 32): 3
    }
    assert_close(found.column("logits"), [alone(trainer.model, each).logits[0] for each in data])


def test_generated_scores_leave_the_device_once():
    trainer, options = setup("seq2seq"), ENDING | AS_DICT | {"output_scores": True}
    with Device(trainer) as device:
        found = outsan.predict(trainer, texts()[:6], keep="scores", **options)
    assert sum(n for shape, n in device.copies.items() if len(shape) == 3 and shape[0] == 3) == 2
    direct = generated_alone(trainer.model, **options)[:6]
    assert_close(found.column("scores"), [torch.cat(each.scores) for each in direct])


class TF32(TorchFunctionMode):
    """Rounds the operands of a product to 10 bits, up or down by the batch's shape as other kernels would."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.linear:
            carry = 0x1000 if len(args[0]) > 1 else 0
            args = (
                *((each.view(torch.int32) + carry & -0x2000).view(torch.float32) for each in args[:2]),
                *args[2:],
            )
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("allowed", [False, True])
def test_tf32_counts_as_rounding_where_it_is_allowed(allowed, monkeypatch, request):
    model, sizes = watched(llama(hidden_size=64))
    trainer = make_trainer(model, texts([13, 40, 15, 27] * 3), args={"per_device_eval_batch_size": 4})
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32" if allowed else "ieee"
    with FakeTensorMode():  # One of the model's weights is on a GPU.
        model.unused = torch.nn.Parameter(torch.empty(1, device="cuda"), requires_grad=False)
    monkeypatch.setattr(model, "to", lambda *_, **__: model)
    with TF32():
        outsan.predict(trainer)
    assert sizes.count(4) == (3 if allowed else 1)
