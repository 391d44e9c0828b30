import io

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from outsan import sanitize
from outsan.testing import assert_plain, strategies
from tests.same import assert_same, flatten

outputs = given(strategies.outputs(), st.sampled_from(["drop", "legacy"]))


def contents(value, into_caches):
    """The tensors and numbers in a generated output, found without outsan."""
    if isinstance(value, torch.Tensor | bool | int | float):
        return [value]
    if isinstance(value, dict):
        children = value.values()
    elif isinstance(value, tuple | list):
        children = value
    elif hasattr(value, "__dict__") and (into_caches or not isinstance(value, transformers.Cache)):
        children = vars(value).values()
    else:
        children = ()
    return [leaf for child in children for leaf in contents(child, into_caches)]


def tensors(output):
    return [leaf for leaf in contents(output, into_caches=True) if isinstance(leaf, torch.Tensor)]


@outputs
def test_the_result_is_plain_and_detached(output, cache):
    plain = sanitize(output, cache=cache)
    assert_plain(plain)
    assert all(leaf.is_contiguous() and not leaf.requires_grad for leaf in flatten(plain))


@given(strategies.outputs(), st.booleans())
def test_values_and_dtypes_are_kept(output, copy):
    results = flatten(sanitize(output, copy=copy))
    for result, source in zip(results, contents(output, into_caches=False), strict=True):
        if isinstance(source, torch.Tensor):
            assert_same(result, source.data)
        else:
            assert_same(result.item(), source)


@outputs
def test_sanitizing_twice_changes_nothing(output, cache):
    once = sanitize(output, cache=cache)
    assert_same(sanitize(once, cache=cache), once)


@outputs
def test_no_storage_is_shared(output, cache):
    def addresses(leaves):
        return [leaf.untyped_storage().data_ptr() for leaf in leaves if leaf.numel()]

    plain = sanitize([output, output], cache=cache)
    own = addresses(flatten(plain))
    assert len(set(own)) == len(own)
    assert set(own).isdisjoint(addresses(tensors(output)))


@outputs
def test_the_input_is_untouched(output, cache):
    def state():
        return repr(output), [(id(t), t.requires_grad, t.stride(), t.tolist()) for t in tensors(output)]

    before = state()
    for leaf in flatten(sanitize(output, cache=cache)):
        leaf.fill_(1)
    assert state() == before


@pytest.mark.filterwarnings("ignore:.*weights_only")
@outputs
def test_the_result_survives_saving(output, cache):
    plain, file = sanitize(output, cache=cache), io.BytesIO()
    torch.save(plain, file)
    for options in ({}, {"weights_only": True}):  # The latter is the default from torch 2.6.
        assert_same(torch.load(io.BytesIO(file.getvalue()), **options), plain)
