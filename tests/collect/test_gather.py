"""Real gloo groups against one process."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import outsan
from outsan import OutsanError, StructureMismatchError, UnsupportedValueError
from tests.collect import oracle
from tests.ranks import run_on_ranks
from tests.same import assert_same, flatten
from tests.trainers import llama

A = torch.arange(6.0).view(2, 3)
# A failure on a rank costs a new process group, and shrinking would start hundreds.
NO_SHRINKING = [Phase.explicit, Phase.generate]


def gather_own(outputs, options=None):
    try:
        return outsan.gather(outputs[dist.get_rank()], **(options[dist.get_rank()] if options else {}))
    except OutsanError as error:
        return type(error), str(error)


def collect_own(batches, owners, indices, spill):
    collector = outsan.Collector(per_example="boxes", spill=spill)
    for batch, owner, index in zip(batches, owners, indices, strict=True):
        if owner == dist.get_rank():
            collector.add(batch, index=index)
    before = collector.result()
    for leaf in flatten(collector.gather()):
        leaf.copy_(torch.zeros(()))
    assert_same(collector.result(), before)
    return collector.gather()


@pytest.mark.newest
@pytest.mark.parametrize("size", [2, 3])
class TestProperties:
    @settings(max_examples=30, phases=NO_SHRINKING)
    @given(st.data())
    def test_gather(self, size, data):
        batches = data.draw(oracle.batch_lists(size, size))
        for result in run_on_ranks(size, gather_own, batches, [{"per_example": "boxes"}] * size):
            assert_same(result, oracle.expected(batches))

    @settings(max_examples=30, phases=NO_SHRINKING)
    @given(st.data(), oracle.indexed_batch_lists(), st.booleans(), st.booleans())
    def test_unequal_step_counts_and_empty_ranks(self, size, tmp_path, data, drawn, indexed, spilled):
        batches, indices = drawn
        owners = sorted(data.draw(st.integers(0, size - 1)) for _ in batches)
        expected = oracle.expected_by_index(*drawn) if indexed else oracle.expected(batches)
        indices = indices if indexed else [None] * len(batches)
        for result in run_on_ranks(
            size, collect_own, batches, owners, indices, tmp_path if spilled else None
        ):
            assert_same(result, expected)


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_every_dtype_is_padded_and_kept(dtype):
    outputs = [A.to(dtype), A[:1, :2].to(dtype)]
    for result in run_on_ranks(2, gather_own, outputs):
        assert_same(result, oracle.joined(outputs))


def conjugated(size):
    own = torch.full((size,), 1j + dist.get_rank()).conj()
    return outsan.gather(own).tolist() == [-1j] * size + [1 - 1j] * size


@pytest.mark.parametrize("size", [2, 2**18])
def test_conjugated_views(size):
    assert run_on_ranks(2, conjugated, size) == [True, True]


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        ([None, None], ()),
        ([{"a": 1, "b": None}, {"a": 2, "b": None}], {"a": torch.tensor([1, 2])}),
        ([{"a": 1, "b": 2}, {"b": 4, "a": 3}], {"a": torch.tensor([1, 3]), "b": torch.tensor([2, 4])}),
        ([A, torch.empty(0)], A),
        ([A[:0], A], A),
        ([A.half(), A.bfloat16()], torch.cat([A, A])),
        ([A, A.T], oracle.joined([A, A.T])),
        (
            [torch.ones(1, 2, 2, 2), torch.ones(1, 2, 3, 3)],
            oracle.joined([torch.ones(1, 2, 2, 2), torch.ones(1, 2, 3, 3)]),
        ),
    ],
    ids=["none", "none-field", "key-order", "empty", "no-rows", "half-and-bfloat", "same-size", "attentions"],
)
def test_what_accelerate_hangs_on_or_mixes_up(outputs, expected):
    for result in run_on_ranks(2, gather_own, outputs):
        assert_same(result, expected)


def with_accelerate():
    from accelerate import Accelerator

    accelerator, first = Accelerator(cpu=True), dist.get_rank() == 0
    one, two = torch.tensor([1]), torch.tensor([2])
    return (
        accelerator.gather({"a": one, "b": two} if first else {"b": two, "a": one})["a"].tolist(),
        accelerator.pad_across_processes(
            torch.ones(1 if first else 2, dtype=torch.uint8), pad_index=-100
        ).tolist(),
    )


def test_accelerate_does_mix_them_up():
    assert run_on_ranks(2, with_accelerate)[0] == ([1, 2], [1, 156])


def generated(rank):
    prompt = torch.arange(3, 5 + rank)[None]
    options = {
        "max_new_tokens": 2,
        "min_new_tokens": 2,
        "return_dict_in_generate": True,
        "output_scores": True,
    }
    return llama().generate(prompt, **options)


def gather_generated():
    return outsan.gather(generated(dist.get_rank()))


def test_a_generate_output():
    outputs = [generated(0), generated(1)]
    scores = tuple(torch.cat(step) for step in zip(*(output.scores for output in outputs), strict=True))
    for result in run_on_ranks(2, gather_generated):
        assert_same(
            result, {"sequences": oracle.joined([output.sequences for output in outputs]), "scores": scores}
        )


@pytest.mark.parametrize(
    ("outputs", "options", "kind", "message"),
    [
        (
            [{"a": A, "b": A}, {"a": A}],
            None,
            StructureMismatchError,
            "'b', rank 0 has a tensor but rank 1 has nothing",
        ),
        ([None, {"a": A}], None, StructureMismatchError, "rank 0 has nothing but rank 1 has a dict of a"),
        ([A, A.long()], None, StructureMismatchError, "No dtype holds both"),
        (
            [{"a": A}, {"a": "text"}],
            None,
            UnsupportedValueError,
            "On rank 1: Found a value of type str at 'a'",
        ),
        ([A, A], [{"pad": "x"}, {}], TypeError, "On rank 0: pad is 'x'"),
        ([A, A], [{"pad": 0}, {}], ValueError, "pad is 0 on rank 0 but -100 on rank 1"),
        (
            [{"a": [A]}] * 2,
            [{}, {"per_example": "a"}],
            StructureMismatchError,
            "rank 1 has a per-example list",
        ),
    ],
)
def test_every_rank_raises_the_same_error_and_the_group_lives_on(outputs, options, kind, message):
    first, second = run_on_ranks(2, gather_own, outputs, options, timeout=60)
    assert first == second
    assert issubclass(first[0], kind)
    assert message in first[1]
    assert_same(run_on_ranks(2, gather_own, [A, A])[1], torch.cat([A, A]))


def gather_without_room_on_one_rank(folder):
    from tests.collect.test_spill import files_limited_to

    collector = outsan.Collector(spill=folder)
    collector.add(torch.ones(1000))
    with (
        files_limited_to(100 if dist.get_rank() else 2**30),
        pytest.raises(OSError, match="On rank 1: Cannot spill"),
    ):
        collector.gather()
    return len(collector.gather())


def test_a_full_disk_on_one_rank(tmp_path):
    assert run_on_ranks(2, gather_without_room_on_one_rank, tmp_path) == [2000, 2000]


def gather_without_memory_on_one_rank():
    import resource

    before, own = resource.getrlimit(resource.RLIMIT_AS), torch.zeros(2**25)
    if dist.get_rank():
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + own.nbytes, before[1]))
    try:
        with pytest.raises(OutsanError, match=r"On rank 1: .*256.* cannot be allocated"):
            outsan.gather(own)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    return len(outsan.gather(A))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_one_rank_has_no_memory_for_the_result():
    assert run_on_ranks(2, gather_without_memory_on_one_rank, timeout=60) == [4, 4]


def gather_long_runs():
    collector = outsan.Collector()
    for step in range(5 + 100 * dist.get_rank()):
        collector.add(1000 * dist.get_rank() + step)
    return collector.gather().tolist()


def test_long_runs_of_one_shape():
    assert run_on_ranks(2, gather_long_runs) == [[*range(5), *range(1000, 1105)]] * 2


def large_batch(rank, step):
    def numbers(*shape):
        return torch.rand(shape, generator=torch.Generator().manual_seed(10 * rank + step))

    many = {f"small{number}": numbers(1, 9000) for number in range(200)}
    return {
        "large": numbers(2, 2**19),
        "ragged": numbers(2, 2**18 + rank),
        "large on one": numbers(2 + rank * 2**18),
        **many,
    }


def gather_large():
    rank, collector = dist.get_rank(), outsan.Collector(pad=0)
    for step in range(1 + rank):
        collector.add(large_batch(rank, step))

    def equals(result, batches):
        for batch in batches:
            batch["ragged"] = torch.nn.functional.pad(
                batch["ragged"], (0, 2**18 + 1 - batch["ragged"].shape[1])
            )
        return all(
            torch.equal(result[key], torch.cat([batch[key] for batch in batches])) for key in batches[0]
        )

    return [
        equals(outsan.gather(large_batch(rank, 0), pad=0), [large_batch(0, 0), large_batch(1, 0)]),
        *(
            equals(collector.gather(), [large_batch(0, 0), large_batch(1, 0), large_batch(1, 1)])
            for _ in range(2)
        ),
    ]


def test_large_leaves_and_many_parcels():
    assert run_on_ranks(2, gather_large) == [[True] * 3] * 2


def gather_in_a_subgroup():
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        with pytest.raises(TypeError, match="that this rank is in"):
            outsan.gather(A, group=group)
        return None
    return outsan.gather(torch.full((2**19,), dist.get_rank()), group=group)[:: 2**19].tolist()


def test_a_subgroup():
    assert run_on_ranks(3, gather_in_a_subgroup) == [None, [1, 2], [1, 2]]
