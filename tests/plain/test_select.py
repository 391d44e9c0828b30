import pytest
import torch
from transformers.modeling_outputs import CausalLMOutputWithPast

import outsan
from outsan import sanitize
from tests.plain.test_sanitize import LEGACY, dynamic_cache
from tests.same import assert_same

A, B, C = torch.zeros(1), torch.ones(2), torch.ones(3)
OUTPUT = {"loss": A, "hidden": (A, B, C), "nested": {"x": B, 7: C}, "a.b": A, "a": {"c": B}}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"keep": "loss"}, {"loss": A}),
        ({"keep": []}, {}),
        ({"keep": ["nested.x", "loss"]}, {"loss": A, "nested": {"x": B}}),
        ({"keep": "hidden.-1"}, {"hidden": ((), (), C)}),
        ({"keep": ["hidden", "hidden.0"]}, {"hidden": (A, B, C)}),
        ({"keep": "nested.7"}, {"nested": {7: C}}),
        ({"keep": "a.b"}, {"a.b": A}),
        ({"keep": "hidden", "drop": "hidden.1"}, {"hidden": (A, (), C)}),
        ({"keep": ["loss", "nested.x"], "drop": "nested"}, {"loss": A}),
        ({"keep": "loss", "drop": "loss"}, {}),
        ({"drop": ["hidden", "nested", "a", "absent", "loss.0", "hidden.9"]}, {"loss": A, "a.b": A}),
    ],
    ids=str,
)
def test_selection(options, expected):
    assert_same(sanitize(OUTPUT, **options), expected)


def test_an_excluded_value_is_never_visited():
    class Costly:
        pass

    outsan.register(Costly, lambda _: pytest.fail("visited"))
    cycle = []
    cycle.append(cycle)
    output = {"a": A, "costly": Costly(), "cycle": cycle, "text": "x"}
    assert_same(sanitize(output, keep="a"), {"a": A})
    assert_same(sanitize(output, drop=["costly.inner", "costly", "cycle", "text"]), {"a": A})


@pytest.mark.parametrize("name", ["past_key_values", "cache", "cache_params"])
def test_each_spelling_names_the_cache(name):
    output = CausalLMOutputWithPast(logits=A, past_key_values=dynamic_cache())
    assert_same(sanitize(output, cache="legacy", keep=name), {"past_key_values": LEGACY})
    assert_same(
        sanitize(output, cache="legacy", keep=f"{name}.0.1"), {"past_key_values": (((), LEGACY[0][1]),)}
    )
    assert_same(sanitize(output, cache="legacy", drop=name), {"logits": A})
    for path in (name, f"{name}.0"):
        with pytest.raises(ValueError, match="cache='legacy'"):
            sanitize(output, keep=path)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("logits", "'logits'.*fields at the top level are: loss, hidden, nested, a.b, a"),
        ("nested.y", "fields at 'nested' are: x, 7"),
        ("hidden.3", "'hidden' is a tuple of length 3"),
        ("hidden.-4", "'hidden' is a tuple of length 3"),
        ("loss.0", "'loss' is a Tensor, which has no fields"),
    ],
)
def test_an_absent_keep_path_lists_the_alternatives(path, message):
    with pytest.raises(outsan.OutsanError, match=message):
        sanitize(OUTPUT, keep=path)


def test_a_field_that_is_none_is_absent():
    with pytest.raises(ValueError, match=r"fields at the top level are: a\."):
        sanitize({"a": A, "b": None}, keep="b")


@pytest.mark.parametrize("argument", ["keep", "drop"])
@pytest.mark.parametrize(("output", "path"), [({"a.b": A, "a": {"b": B}}, "a.b"), ({1: A, "1": B}, "1")])
def test_an_ambiguous_path_raises(argument, output, path):
    with pytest.raises(ValueError, match="ambiguous"):
        sanitize(output, **{argument: path})


def test_keeping_what_cannot_be_converted_raises_even_when_such_values_are_dropped():
    with pytest.raises(outsan.UnsupportedValueError, match="'text'"):
        sanitize({"text": "x"}, keep="text", unknown="drop")
