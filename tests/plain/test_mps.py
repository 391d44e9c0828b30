"""Apple's MPS has no double precision. Elsewhere, the meta device stands in for it, with that one rule."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import outsan
from tests.same import assert_same

pytestmark = [pytest.mark.newest, pytest.mark.parametrize("copy", [True, False])]


class ImitatedMps(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.to and args[1] == torch.device("mps"):
            if args[0].dtype in (torch.float64, torch.complex128):
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
            args = (args[0], "meta")
        return function(*args, **kwargs or {})


@pytest.fixture
def device_type():
    if torch.backends.mps.is_available():
        yield "mps"
    else:
        with ImitatedMps():
            yield "meta"


def test_python_floats_keep_their_digits_on_the_cpu(device_type, copy):
    plain = outsan.sanitize([torch.ones(2), 3, 0.1, 0.1j], device="mps", copy=copy)
    assert [leaf.device.type for leaf in plain] == [device_type, device_type, "cpu", "cpu"]
    assert_same([leaf.item() for leaf in plain[2:]], [0.1, 0.1j])


@pytest.mark.usefixtures("device_type")
def test_a_float64_array_is_named(copy):
    with pytest.raises(outsan.UnsupportedValueError, match=r"'scores' is torch\.float64.*device='cpu'"):
        outsan.sanitize({"loss": 0.1, "scores": np.zeros(2)}, device="mps", copy=copy)
