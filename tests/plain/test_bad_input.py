"""Each error says where the problem is and how to fix it."""

import numpy as np
import pytest
import torch
import transformers

import outsan
from outsan import sanitize

A = torch.zeros(1)


def raises(kind, message, call):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, outsan.OutsanError)


def nest(depth):
    value = A
    for _ in range(depth):
        value = {"x": value}
    return value


@pytest.mark.parametrize(
    ("value", "cure"),
    [
        ("text", r"register\(str, convert\)"),
        ({1}, r"register\(set, convert\)"),
        (torch.distributions.Normal(0.0, 1.0), r"register\(Normal, convert\)"),
        (2**63, "within int64"),
        (range(2**64), "within int64"),
        (np.array(["a"]), "cast it"),
        (np.ma.array([1], mask=[True]), "its mask separately"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_unknown_value(value, cure):
    message = f"{type(value).__name__} at 'attentions.1.x'.*{cure}.*drop='attentions.1.x' or unknown='drop'"
    raises(TypeError, message, lambda: sanitize({"a": A, "attentions": (A, {"x": value})}))


def test_a_cache_that_cannot_be_read():
    class OddCache(transformers.DynamicCache):
        pass

    cache = OddCache()
    cache.secret = torch.ones(2)
    assert sanitize({"memory": [cache]}) == {"memory": [()]}
    raises(
        outsan.UnsupportedCacheError,
        "'memory.0'.*secret",
        lambda: sanitize({"memory": [cache]}, cache="legacy"),
    )


@pytest.mark.parametrize("function", [sanitize, outsan.describe])
class TestLimits:
    def test_a_cycle(self, function):
        output = {"a": [A]}
        output["a"].append({"back": output["a"]})
        raises(ValueError, "cycle: 'a.1.back' is the container at 'a' again.*drop", lambda: function(output))

    def test_deep_nesting(self, function):
        assert function(nest(200))
        for depth in (201, 5000):
            raises(ValueError, "deeper than 200 levels under 'x.x.*Flatten", lambda: function(nest(depth)))  # noqa: B023

    @pytest.mark.parametrize(("width", "depth"), [(2, 60), (300, 4)])
    def test_shared_containers_that_expand_exponentially(self, function, width, depth):
        value = A
        for _ in range(depth):
            value = [value] * width
        raises(ValueError, "more than 10,000,000 values in 'big", lambda: function({"big": value}))


def test_a_cycle_in_a_tuple_cache():
    cache = []
    cache.append(cache)
    raises(ValueError, "cycle", lambda: sanitize({"past_key_values": cache}, cache="legacy"))


def test_converters_that_never_finish():
    class Same:
        pass

    class Deeper:
        pass

    outsan.register(Same, lambda value: value)
    outsan.register(Deeper, lambda _: [Deeper()])
    raises(TypeError, "converter", lambda: sanitize(Same()))
    raises(ValueError, "deeper than 200", lambda: sanitize(Deeper()))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"cache": "keep"}, ValueError, "'drop' or 'legacy'"),
        ({"unknown": "ignore"}, ValueError, "'raise' or 'drop'"),
        ({"copy": "no"}, ValueError, "True or False"),
        ({"device": "gpu"}, ValueError, "'cuda:0'"),
        ({"keep": 0}, TypeError, "Pass strings"),
        ({"drop": None}, TypeError, "Pass strings"),
        ({"drop": ["a", 1]}, TypeError, "Pass strings"),
        ({"drop": "hidden.*"}, ValueError, "reserved"),
        ({"keep": ""}, ValueError, "empty"),
    ],
    ids=str,
)
def test_a_wrong_option(options, kind, message):
    raises(kind, message, lambda: sanitize({"a": A}, **options))


def test_a_wrong_registration():
    raises(TypeError, r"type\(obj\)", lambda: outsan.register(A, len))
    raises(ValueError, "subclass", lambda: outsan.register(dict, len))
    raises(TypeError, "function", lambda: outsan.register(type("Own", (), {}), "len"))
