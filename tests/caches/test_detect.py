import dataclasses
import subprocess
import sys

import pytest
import torch
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.reformer.modeling_reformer import ReformerModelOutput
from transformers.models.rwkv.modeling_rwkv import RwkvCausalLMOutput
from transformers.models.xlnet.modeling_xlnet import XLNetLMHeadModelOutput
from transformers.utils import ModelOutput

from outsan.caches import CACHE_SPELLINGS, cache_fields, is_cache
from outsan.registry import register


def instance(name, bases=(), **attributes):
    value = type(name, bases, {"__module__": "transformers_modules.someone.modeling_x"})()
    vars(value).update(attributes)
    return value


def test_caches_are_recognised_under_any_name_and_without_inheritance():
    assert is_cache(DynamicCache())
    assert is_cache(instance("Memory", (DynamicCache,)))
    assert is_cache(instance("VendoredCache", key_cache=[], value_cache=[]))
    assert is_cache(instance("VendoredCache", conv_states=[], ssm_states=[]))


@pytest.mark.parametrize(
    "value",
    [
        None,
        (),
        [],
        torch.zeros(1),
        DynamicCache,
        instance("FeatureCache", features=torch.zeros(1)),
        instance("Result", key_cache=[], value_cache=[], logits=torch.zeros(1)),
        instance("OutputWithCache", (dict,), key_cache=[], value_cache=[]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_values_are_not_caches(value):
    assert not is_cache(value)


def test_recognising_runs_none_of_the_objects_code():
    class HostileCache:
        __slots__ = ()

        def __getattr__(self, name):
            raise RuntimeError(name)

    assert not is_cache(HostileCache())


def test_a_registration_overrides_detection():
    unknown, known = instance("Memory"), instance("Kept", (DynamicCache,))
    register(type(unknown), lambda cache: (), cache=True)
    register(type(known), lambda cache: ())
    assert is_cache(unknown)
    assert not is_cache(known)


def test_ordinary_words_name_a_cache_only_in_their_family():
    @dataclasses.dataclass
    class Forecast(ModelOutput):
        state: torch.Tensor = None
        mems: torch.Tensor = None

    spellings = set(CACHE_SPELLINGS)
    assert cache_fields(Forecast) == cache_fields(CausalLMOutputWithPast) == spellings
    assert cache_fields(RwkvCausalLMOutput) == spellings | {"state"}
    assert cache_fields(XLNetLMHeadModelOutput) == spellings | {"mems"}
    assert cache_fields(ReformerModelOutput) == spellings | {"past_buckets_states"}


def test_only_rebuilding_imports_transformers():
    code = (
        "import sys; from outsan.caches import *; is_cache(object()); to_legacy(());"
        "sys.exit('transformers' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
