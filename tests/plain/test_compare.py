import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import outsan
from outsan.testing import example_batch, tiny_model

newest = pytest.mark.newest


def lines(*arguments, **options):
    return [str(each) for each in outsan.compare(*arguments, **options).differences]


def test_a_cache_is_compared_in_its_legacy_form():
    model = tiny_model("llama")
    with torch.no_grad():
        output = model(**example_batch(model), use_cache=True)
    [cache] = [value for name, value in output.items() if name not in ("loss", "logits")]
    legacy = outsan.to_legacy(cache)
    plain = {"loss": output.loss, "logits": output.logits, "past_key_values": legacy}
    assert outsan.compare(output, plain).ok
    assert outsan.compare(cache, legacy).ok
    legacy[1][0][1, 0, 3, 2] += 0.5
    [difference] = outsan.compare(output, plain).differences
    assert difference.path == "past_key_values.1.0"
    assert "by up to 0.5 at [1, 0, 3, 2]" in difference.message


@newest
@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ({"x": torch.ones(2)}, {"x": np.ones(2, "f"), "y": None}, []),
        ((1, None), [1, ()], []),
        (range(3), torch.arange(3), []),
        (torch.eye(2).to_sparse(), torch.eye(2), []),
        (torch.ones(0, 3), torch.ones(0, 3), []),
        (torch.tensor([math.nan, -math.inf]), torch.tensor([math.nan, -math.inf]), []),
        ({"x": torch.ones(2)}, {}, ["x: a tensor of shape [2] against nothing"]),
        ({}, {"x": {"y": 1}}, ["x: nothing against a dict of 1"]),
        ({"x": 1}, [1], ["a dict of 1 against a list of 1"]),
        ([1, 2], [1, 3, 4], ["length 2 against 3", "1: differs by 1 (2 against 3)"]),
        (torch.ones(2, 1), torch.ones(2), ["shape [2, 1] against [2]"]),
        (torch.ones(2), torch.ones(2).bfloat16(), ["dtype float32 against bfloat16"]),
        ([{"label": "yes"}], [{"label": "no"}], ["0.label: 'yes' against 'no'"]),
        (1.0, math.nan, ["differs by inf (1 against nan)"]),
        (2**62, 2**62 + 1, [f"differs by 1 ({2**62} against {2**62 + 1})"]),
        (True, False, ["differs by 1 (True against False)"]),
        (1j, -1j, ["differs by 2 (0+1j against -0-1j)"]),
    ],
)
def test_structure_shape_dtype_and_value(a, b, expected):
    assert lines(a, b) == expected


@newest
@pytest.mark.parametrize(
    ("dtype", "harmless", "harmful"),
    [
        (torch.float64, 1e-8, 1e-6),
        (torch.float32, 1e-5, 1e-3),
        (torch.half, 2e-3, 2e-2),
        (torch.bfloat16, 2e-2, 0.1),
    ],
)
def test_tolerances_follow_the_dtype(dtype, harmless, harmful):
    ones = torch.ones(3, dtype=dtype)
    assert outsan.compare(ones, ones + harmless).ok
    assert not outsan.compare(ones, ones + harmless, rtol=0, atol=0).ok
    assert not outsan.compare(ones, ones + harmful).ok
    assert outsan.compare(ones, ones + harmful, atol=2 * harmful).ok


@newest
def test_token_ids_are_exact_whatever_the_tolerance():
    assert not outsan.compare(torch.tensor([50_000]), torch.tensor([50_001]), rtol=0.1, atol=2).ok


@newest
@given(
    st.lists(st.tuples(st.floats(width=32), st.floats(width=32)), min_size=1),
    st.floats(0, 2),
    st.floats(0, 2),
)
def test_it_counts_what_numpy_counts(pairs, rtol, atol):
    a, b = np.array(pairs).T
    count = np.sum(~np.isclose(a, b, rtol, atol, equal_nan=True))
    assert [line.split()[0] for line in lines(a, b, rtol=rtol, atol=atol)] == ([str(count)] if count else [])


@newest
def test_the_worst_difference_of_a_large_tensor_is_located():
    a = torch.zeros(3, 1_000_000)
    b = a.clone()
    b[0, 5], b[1, 999_999], b[2, 900_000] = 1, -3, 2
    assert lines(a, b) == ["3 of 3,000,000 values differ, by up to 3 at [1, 999999] (0 against -3)"]


@newest
def test_a_comparison_raises_prints_and_is_false_when_it_fails():
    good, bad = outsan.compare(1, 1), outsan.compare({"loss": 1.0}, {"loss": 1.5})
    good.raise_if_failed()
    assert (bool(good), str(good), bool(bad)) == (True, "No differences.", False)
    with pytest.raises(outsan.OutsanError, match=r"loss: differs by 0\.5"):
        bad.raise_if_failed()


@newest
def test_bad_input_is_named():
    cycle = []
    cycle.append(cycle)
    for arguments, options, message in [
        (({"x": object()}, {"x": 1}), {}, "type object at 'x'"),
        (([torch.ones(1, device="meta")], [1]), {}, "'0' is on the meta device"),
        ((cycle, cycle), {}, "cycle"),
        ((1, 1), {"rtol": -1}, "rtol is -1"),
        ((1, 1), {"atol": math.nan}, "atol is nan"),
    ]:
        with pytest.raises(outsan.OutsanError, match=message):
            outsan.compare(*arguments, **options)
