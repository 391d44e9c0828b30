"""Each row of the table in docs/outputs.md, and each option."""

import collections
import dataclasses
import enum
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
import transformers
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import ModelOutput

import outsan
from outsan import sanitize
from outsan.testing import assert_plain, example_batch, tiny_model
from tests.same import assert_same, flatten
from tests.trainers import llama

A, B = torch.arange(6.0).view(2, 3), torch.tensor([1, 2])
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Record:
    left: object
    right: object = None


class Level(enum.IntEnum):
    HIGH = 3


def dynamic_cache():
    cache = transformers.DynamicCache()
    cache.update(torch.ones(1, 1, 2, 2), torch.zeros(1, 1, 2, 2), 0)
    return cache


LEGACY = ((torch.ones(1, 1, 2, 2), torch.zeros(1, 1, 2, 2)),)


@pytest.mark.parametrize(
    ("found", "becomes"),
    [
        (A, A),
        (torch.nn.Parameter(A), A),
        (A.as_subclass(type("Tagged", (torch.Tensor,), {})), A),
        (CausalLMOutputWithPast(loss=A, logits=B), {"loss": A, "logits": B}),
        (collections.OrderedDict(b=B, a=A), {"b": B, "a": A}),
        (types.MappingProxyType({1: A}), {1: A}),
        (transformers.BatchEncoding({"ids": B}), {"ids": B}),
        (Record(A), {"left": A}),
        (Pair(A, B), {"left": A, "right": B}),
        (A.max(0), {"values": A[1], "indices": torch.tensor([1, 1, 1])}),
        ([A, (B,)], [A, (B,)]),
        (type("Stack", (list,), {})([A]), [A]),
        (torch.Size([2]), (torch.tensor(2),)),
        (None, ()),
        ({"a": None, "b": [None, A]}, {"b": [(), A]}),
        (range(1, 8, 3), torch.tensor([1, 4, 7])),
        (range(5, 0), torch.tensor([], dtype=torch.int64)),
        (range(2**62, 2**62 + 2), torch.tensor([2**62, 2**62 + 1])),
        (True, torch.tensor(True)),
        (2**63 - 1, torch.tensor(2**63 - 1)),
        (Level.HIGH, torch.tensor(3)),
        (0.1, torch.tensor(0.1, dtype=torch.float64)),
        (0.1j, torch.tensor(0.1j, dtype=torch.complex128)),
        (np.float16(0.5), torch.tensor(0.5, dtype=torch.float16)),
        (np.bool_(True), torch.tensor(True)),
        (np.arange(3, dtype=">i4")[::-1], torch.tensor([2, 1, 0], dtype=torch.int32)),
        (np.arange(1.0)[::-1], torch.tensor([0.0], dtype=torch.float64)),
        (np.broadcast_to(np.uint8(7), (2,)), torch.tensor([7, 7], dtype=torch.uint8)),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize("copy", [True, False])
def test_conversions(found, becomes, copy):
    assert_same(sanitize(found, copy=copy), becomes)


def test_a_numpy_array_is_copied():
    array = np.zeros(3)
    sanitize(array).add_(1)
    assert array.sum() == 0


@pytest.mark.parametrize("count", [2, 20])
def test_copies_are_contiguous_and_do_not_keep_their_base(count):
    big = torch.randn(4, 100, 8, dtype=torch.complex64)
    views = [big[:, -1], big.mT.conj()] * (count // 2)
    copies = sanitize(views)
    assert len({copy.data_ptr() for copy in copies}) == count
    for copy, view in zip(copies, views, strict=True):
        assert torch.equal(copy, view)
        assert copy.is_contiguous()
        assert not copy.is_conj()
        assert copy.untyped_storage().nbytes() == view.numel() * 8


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("others", [0, 20])
def test_sparse_and_nested_tensors_keep_their_layout(others):
    sparse, nested = sanitize([A.to_sparse(), torch.nested.nested_tensor([A, A[:1]]), *[B] * others])[:2]
    assert torch.equal(sparse.to_dense(), A)
    assert_same(list(nested.unbind()), [A, A[:1]])


@pytest.mark.parametrize("count", [1, 20])
def test_copies_made_in_inference_mode_are_not_inference_tensors(count):
    with torch.inference_mode():
        copies = sanitize([A * 2] * (count - 1) + [range(2)])
        assert torch.is_inference_mode_enabled()
    assert not any(copy.is_inference() for copy in copies)


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("count", [1, 20])
def test_detach(copy, count):
    weight = torch.nn.Parameter(torch.ones(2))
    output = [weight, weight * 3] * count
    assert not any(leaf.requires_grad for leaf in sanitize(output, copy=copy))
    attached = sanitize(output, copy=copy, detach=False)
    assert_plain(attached)
    sum(attached).sum().backward()
    assert weight.grad.tolist() == [4 * count] * 2


def test_without_copy_leaves_are_views():
    cache = dynamic_cache()
    plain = sanitize({"a": A, "b": cache}, copy=False, cache="legacy")
    assert plain["a"].data_ptr() == A.data_ptr()
    assert plain["b"][0][0].data_ptr() == sanitize(cache, copy=False, cache="legacy")[0][0].data_ptr()


@pytest.mark.parametrize("copy", [True, False])
def test_device_moves_every_leaf(copy):
    plain = sanitize([A, 1.5, range(2), dynamic_cache()], device="meta", cache="legacy", copy=copy)
    assert [leaf.device.type for leaf in flatten(plain)] == ["meta"] * 5


def test_a_range_gets_the_device_of_the_first_tensor():
    output = {"rows": range(2), "inner": Record([A.to("meta")]), "last": A}
    assert sanitize(output)["rows"].is_meta
    assert sanitize(output, keep="rows")["rows"].is_meta


def test_a_cache_is_found_by_value_anywhere():
    output = {"extra": [A, {"any": dynamic_cache()}, dynamic_cache()]}
    assert_same(sanitize(output), {"extra": [A, {}, ()]})
    assert_same(sanitize(output, cache="legacy"), {"extra": [A, {"any": LEGACY}, LEGACY]})
    assert sanitize(dynamic_cache()) == ()


def test_a_tuple_cache_is_found_by_name():
    output = {"past_key_values": LEGACY, "state": LEGACY, "inner": Record(LEGACY)}
    assert list(sanitize(output)) == ["state", "inner"]
    assert_same(sanitize(output, cache="legacy"), {**output, "inner": {"left": LEGACY}})


def test_state_is_data_in_an_unrelated_model_output():
    @dataclasses.dataclass
    class PolicyOutput(ModelOutput):
        logits: torch.Tensor = None
        state: list = None

    assert_same(sanitize(PolicyOutput(A, [B])), {"logits": A, "state": [B]})


@pytest.mark.parametrize(
    ("model_type", "field"),
    [
        ("llama", "past_key_values"),
        ("t5", "past_key_values"),
        ("mamba", "past_key_values"),
        ("rwkv", "state"),
        ("xlnet", "mems"),
    ],
)
def test_a_real_cache_has_the_same_name_on_every_version(model_type, field):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this version has no {model_type}")
    model = tiny_model(model_type)
    output = model(**example_batch(model), **{"use_mems" if field == "mems" else "use_cache": True})
    with_cache, without = sanitize(output, cache="legacy"), sanitize(output)
    assert flatten(with_cache[field])
    assert [name for name in with_cache if name != field] == list(without)
    assert len(without) == len(output) - 1


def test_the_legacy_cache_is_what_the_model_attended_to():
    model, seen = llama(), []
    for layer in model.model.layers:
        layer.self_attn.v_proj.register_forward_hook(lambda _, __, value: seen.append(value.detach()))
    legacy = sanitize(model(torch.tensor([[3, 4, 5]]), use_cache=True), cache="legacy")["past_key_values"]
    assert_same([value for _, value in legacy], [value.view(1, 3, 2, 8).transpose(1, 2) for value in seen])


def test_unknown_values_can_be_dropped():
    assert_same(
        sanitize({"a": A, "text": "x", "list": [object(), A]}, unknown="drop"), {"a": A, "list": [(), A]}
    )


def test_register_covers_subclasses_and_the_nearest_wins():
    class Base:
        pass

    class Middle(Base):
        pass

    class Leaf(Middle):
        pass

    with pytest.raises(outsan.UnsupportedValueError):
        sanitize(Leaf())
    outsan.register(Base, lambda _: Record(1))
    assert_same(sanitize(Leaf()), {"left": torch.tensor(1)})

    @outsan.register(Middle)
    def convert(_):
        return [Base()]

    assert callable(convert)
    assert_same(sanitize(Leaf()), [{"left": torch.tensor(1)}])


def test_a_registered_cache_obeys_the_cache_option():
    class Memory:
        pass

    outsan.register(Memory, lambda _: LEGACY, cache=True)
    assert sanitize({"m": Memory()}) == {}
    assert_same(sanitize({"m": Memory()}, cache="legacy"), {"m": LEGACY})


def test_importing_needs_neither_transformers_nor_accelerate():
    code = (
        "import sys, outsan; [getattr(outsan, name) for name in outsan.__all__]; outsan.sanitize({'a': 1});"
        "print(sorted({'transformers', 'accelerate'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
