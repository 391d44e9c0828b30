import copy
import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import outsan
from outsan import Collector, StructureMismatchError
from outsan.testing import assert_plain
from tests.collect import oracle
from tests.same import assert_same, flatten
from tests.trainers import llama

A = torch.ones(2, 3)


def collect(*batches, **options):
    collector = Collector(**options)
    for batch in batches:
        collector.add(batch)
    return collector.result()


@pytest.fixture(scope="module", params=["memory", "disk"])
def spill(request, tmp_path_factory):
    return tmp_path_factory.mktemp("spill") if request.param == "disk" else None


@given(oracle.batch_lists())
def test_batches_join_as_the_oracle_does(spill, batches):
    result = collect(*batches, per_example="boxes", spill=spill)
    assert_plain(result)
    assert_same(result, oracle.expected(batches))


@given(oracle.indexed_batch_lists(), st.integers(0, 5))
def test_an_index_gives_each_position_once_in_order(spill, drawn, pause):
    collector = Collector(per_example="boxes", spill=spill)
    for number, (batch, index) in enumerate(zip(*drawn, strict=True)):
        if number == pause:  # Looking at a result, and even ruining it, changes nothing later.
            for leaf in flatten(collector.result()):
                leaf.copy_(torch.zeros(()))
        collector.add(batch, index=index)
    for _ in range(2):
        assert_same(collector.result(), oracle.expected_by_index(*drawn))


@given(
    oracle.batch_lists(max_size=3), st.lists(st.sampled_from([1, 2, 3, 70]), min_size=3), st.integers(0, 80)
)
@settings(max_examples=20)
def test_long_runs_of_one_shape(spill, kinds, repeats, pause):
    def varied(batch, step):
        return batch | {"loss": torch.tensor(step), "boxes": []}

    runs = [batch for batch, count in zip(kinds, repeats, strict=False) for _ in range(count)]
    batches, collector = [varied(batch, step) for step, batch in enumerate(runs)], Collector(spill=spill)
    for step, batch in enumerate(batches):
        with torch.inference_mode(step % 3 == 1):
            collector.add(batch)
        if step == pause:
            collector.result()
    assert_same(collector.result(), oracle.expected(batches))
    with pytest.raises(StructureMismatchError, match=f"batch {len(batches)} has nothing"):
        collector.add(None)


def test_a_large_result_is_as_independent_as_a_small_one():
    batches = [torch.full((4, 2**19 + step), float(step)) for step in range(5)]
    collector = Collector()
    for batch in batches[:-1]:
        collector.add(batch)
    first = collector.result().zero_()
    collector.add(batches[-1])
    padded = [torch.nn.functional.pad(batch, (0, 4 - step), value=-100) for step, batch in enumerate(batches)]
    assert torch.equal(collector.result(), torch.cat(padded))
    assert not first.any()


def test_a_batch_is_sanitized_and_copied():
    model, collector = llama(), Collector()
    output = model(torch.tensor([[3, 4]]), use_cache=True)
    assert len(output) == 2
    logits = output.logits.detach().clone()
    collector.add(output)
    output.logits.data.zero_()
    assert_same(collector.result(), {"logits": logits})


def test_results_are_ordinary_tensors_in_inference_mode(spill):
    with torch.inference_mode():
        assert not collect(A * 2, A * 2, spill=spill).is_inference()
        assert not outsan.gather(A * 2).is_inference()


def test_nothing_collected_gives_nothing():
    assert Collector().result() == ()


def test_without_a_process_group_gathering_is_local():
    collector = Collector()
    collector.add({"a": A})
    assert_same(collector.gather(), {"a": A})
    assert_same(outsan.gather({"a": A, "n": 3, "none": None}), {"a": A, "n": torch.tensor([3])})


def test_key_order_is_no_difference():
    assert_same(
        collect({"a": 1, "b": 2}, {"b": 4, "a": 3}), {"a": torch.tensor([1, 3]), "b": torch.tensor([2, 4])}
    )


def test_a_dimension_of_one_is_padded_not_broadcast():
    assert collect(torch.ones(1, 1, 2), torch.ones(1, 2, 1), pad=0).tolist() == [
        [[1, 1], [0, 0]],
        [[1, 0], [1, 0]],
    ]


def test_an_empty_batch_may_have_any_shape_and_dtype(spill):
    assert_same(collect(torch.empty(0), A.long(), torch.empty(0, 9), spill=spill), A.long())


def test_the_device_holds_the_result():
    assert collect(A, A, device="meta").is_meta


@pytest.mark.parametrize(
    ("pad", "dtype", "expected"),
    [
        (255, torch.uint8, 255),
        (1, torch.bool, True),
        (200, torch.int8, 0),
        (0.5, torch.int64, 0),
        (math.nan, torch.int64, 0),
        (math.nan, torch.float32, math.nan),
        (-math.inf, torch.float16, -math.inf),
        (-1e9, torch.float16, 0.0),
        (np.int64(2**62 + 1), torch.int64, 2**62 + 1),
    ],
)
def test_padding_that_does_not_fit_is_zero(pad, dtype, expected):
    result = collect(torch.ones(1, 1, dtype=dtype), torch.ones(1, 2, dtype=dtype), pad=pad)
    assert str(result[0, 1].item()) == str(expected)


def extremes(dtype):
    if dtype == torch.bool:
        return torch.tensor([True, False])
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max], dtype=dtype)
    info = torch.finfo(dtype)
    values = torch.tensor([info.max, info.tiny * info.eps, 1 + info.eps], dtype=torch.float64)
    return (values * 1j if dtype.is_complex else values).to(dtype)


def test_promotion_is_exact_or_refused(spill):
    refused = set()
    for first, second in itertools.permutations(oracle.DTYPES, 2):
        collector = Collector(spill=spill)
        collector.add(extremes(first))
        try:
            collector.add(extremes(second))
        except StructureMismatchError:
            refused.add((first, second))
            continue
        for _ in range(2):
            assert collector.result().tolist() == extremes(first).tolist() + extremes(second).tolist()
    assert (torch.int64, torch.float64) in refused
    assert all("int64" in f"{first} {second}" for first, second in refused)
    assert collect(A.half(), A.bfloat16()).dtype == torch.float32


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"a": A}, "'b', batch 0 has a tuple of length 1 but batch 2 has nothing"),
        ({"a": A, "b": (A,), "c": A}, "'c', batch 0 has nothing but batch 2 has a tensor"),
        (
            {"a": A, "b": (A, A)},
            "'b', batch 0 has a tuple of length 1 but batch 2 has a tuple of length 2.*per_example",
        ),
        ({"a": A, "b": [A]}, "'b', batch 0 has a tuple of length 1 but batch 2 has a list"),
        ({"a": A, "b": (None,)}, "'b.0', batch 0 has a tensor but batch 2 has nothing"),
        (
            {"a": A[0], "b": (A,)},
            r"'a', batch 0 has .* \[2, 3\] but batch 2 has .* \[3\].*number of dimensions",
        ),
        ({"a": A, "b": (A.long(),)}, "'b.0', batch 0 has torch.float32 .* but batch 2 has torch.int64.*cast"),
        (None, "the top level, batch 0 has a dict of a, b but batch 2 has nothing"),
    ],
)
def test_a_batch_that_differs_is_refused_at_once_and_nothing_is_lost(second, message):
    collector = Collector()
    for _ in range(2):
        collector.add({"a": A, "b": (A,)})
    with pytest.raises(StructureMismatchError, match=message):
        collector.add(second)
    assert_same(collector.result(), {"a": torch.ones(4, 3), "b": (torch.ones(4, 3),)})


def test_a_batch_is_checked_against_every_earlier_dtype():
    collector = Collector()
    for batch in (True, 2, False):
        collector.add(batch)
    with pytest.raises(StructureMismatchError, match=r"batch 1 has torch\.int64"):
        collector.add(0.5)


@pytest.mark.parametrize(
    "index", [[5, 4], range(5, 3, -1), np.array([5, 4]), torch.tensor([5, 4]), list(torch.tensor([5, 4]))]
)
def test_forms_of_index(index):
    collector = Collector()
    collector.add(torch.tensor([50, 40]), index=index)
    assert collector.result().tolist() == [40, 50]


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ([2, 3, 4], "'a', batch 1 has 2 rows, which do not divide among the 3 examples"),
        ([], "do not divide among the 0"),
        (None, "an index for batch 0 but none for batch 1"),
        ([0.0, 1.0], "integers"),
        ([-1, 1], "integers from 0"),
        (torch.ones(2, 1, dtype=torch.long), "one-dimensional"),
        (3, "one-dimensional"),
    ],
)
def test_a_wrong_index(index, message):
    collector = Collector()
    collector.add({"a": A}, index=[0, 1])
    with pytest.raises(outsan.OutsanError, match=message):
        collector.add({"a": A}, index=index)
    assert_same(collector.result(), {"a": A})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Collector(pad="0"), "Pass a number"),
        (lambda: Collector(device="gpu"), "Pass a device"),
        (lambda: Collector(spill=True), "path of a folder"),
        (lambda: Collector(spill=__file__), "writable folder"),
        (lambda: Collector(spill="unused", device="meta"), "only one of the two"),
        (lambda: Collector().gather("world"), "process group"),
        (lambda: collect({"a": A}, per_example="b"), "per_example names 'b'.*fields at the top level are: a"),
        (lambda: collect({"a": A}, per_example="a"), "which is a Tensor"),
        (lambda: collect({"a": [A.to_sparse()]}), "'a.0' is sparse"),
        (lambda: collect({"a": "text"}), "str at 'a'"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(outsan.OutsanError, match=message):
        call()


def test_padding_that_cannot_fit_names_the_value_and_loses_nothing():
    collector = Collector()
    for shape in ((1, 10**6, 1), (1, 1, 10**6)):
        collector.add({"a": torch.ones(shape)})
    with pytest.raises(outsan.OutsanError, match=r"'a' would have the shape \[2, 1000000, 1000000\].* TiB"):
        collector.result()


def test_a_squeezed_batch_of_one_is_sorted_with_the_rest():
    collector = Collector()
    for index in ([2, 1], [0]):
        collector.add({"score": torch.tensor(index).squeeze(), "loss": len(index)}, index=index)
    assert_same(collector.result(), {"score": torch.arange(3), "loss": torch.tensor([2, 1])})
    with pytest.raises(outsan.OutsanError, match="'score', batch 2 has 1 rows, which do not divide"):
        collector.add({"score": 3, "loss": 2}, index=[3, 4])


def packed_batches(index):
    """Each token is its example's position. The first batch has 4 and the second 6, which both divide."""
    lengths = [(1, 3), (4, 2)]
    return [
        (torch.tensor(at).repeat_interleave(torch.tensor(counts)), counts, at)
        for at, counts in zip(index, lengths, strict=True)
    ]


@pytest.mark.parametrize("index", [[(3, 0), (2, 1)], [(0, 2), (1, 3)], [(0, 1), (2, 0)]], ids=str)
def test_packed_tokens_that_happen_to_divide_are_refused(index):
    packed, listed, batches = Collector(), Collector(per_example="tokens"), packed_batches(index)
    packed.add({"tokens": batches[0][0]}, index=index[0])
    with pytest.raises(
        outsan.OutsanError, match=r"At 'tokens', batch 0 has 4 rows.*batch 1 has 6.*per_example"
    ):
        packed.add({"tokens": batches[1][0]}, index=index[1])
    assert len(packed.result()["tokens"]) == 4
    for tokens, counts, positions in batches:
        listed.add({"tokens": tokens.split(counts)}, index=positions)
    assert [set(each.tolist()) for each in listed.result()["tokens"]] == [
        {at} for at in sorted({*sum(index, ())})
    ]


@pytest.mark.parametrize("index", [[(0, 1), (2, 3)], [(2, 3), (0, 1)]], ids=str)
def test_packed_tokens_are_joined_where_no_batch_has_to_be_split(index):
    collector, batches = Collector(), packed_batches(index)
    for tokens, _, positions in batches:
        collector.add(tokens, index=positions)
    assert_same(collector.result(), torch.cat([tokens for tokens, _, _ in batches]).sort().values)


def test_packed_tokens_are_refused_when_a_later_batch_has_to_be_split():
    collector = Collector()
    for rows, index in ((4, [0, 1]), (6, [2, 3]), (6, [4, 0])):
        collector.add(torch.ones(rows), index=index)
    with pytest.raises(outsan.OutsanError, match="per_example"):
        collector.result()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_collector_can_be_copied_and_pickled(spill, duplicate):
    collector = Collector(spill=spill)
    collector.add(A, index=[3, 2])
    collector.result()
    collector.add(A * 2, index=[1, 0])
    other = duplicate(collector)
    other.add(A * 3, index=[4, 5])
    assert_same(other.result(), torch.cat([A * 2, A, A * 3]))
    assert_same(collector.result(), torch.cat([A * 2, A]))
