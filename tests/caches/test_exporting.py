"""A decoding step that takes and returns legacy tuples can be exported once, for every past length."""

import pytest
import torch
import transformers
from torch.testing import assert_close

from outsan import from_legacy, to_legacy
from tests.caches.decoding import cache_of
from tests.caches.kinds import WINDOW, named, require


class Step(torch.nn.Module):
    def __init__(self, model, pass_length):
        super().__init__()
        self.model = model
        self.pass_length = pass_length

    def forward(self, token, mask, past):
        length = mask.shape[1] - 1 if self.pass_length else None
        cache = from_legacy(past, self.model.config, length=length)
        output = self.model(token, attention_mask=mask, past_key_values=cache, use_cache=True)
        return output.logits, to_legacy(cache_of(output))


def inputs_after(run, length):
    past = to_legacy(run.prefill(length))
    return run.ids[:, length, None].clone(), run.mask[:, : length + 1].clone(), past


@pytest.mark.parametrize(
    ("name", "pass_length", "strict"),
    [("dynamic", False, False), ("hybrid", True, False), ("dynamic", True, True)],
    ids=["inferred length", "sliding layers", "strict"],
)
def test_one_exported_step_runs_at_three_past_lengths(name, pass_length, strict):
    require(not (strict and hasattr(transformers.DynamicCache, "to_legacy_cache")))
    require(hasattr(torch.export.Dim, "DYNAMIC"))
    run = named(name).run(tokens=20)
    require(run.starting_cache() is None)  # A preallocated cache has a fixed size.
    example = inputs_after(run, 2 * WINDOW)
    dynamic = torch.export.Dim.DYNAMIC
    # A layer whose window is full keeps its size.
    past = tuple(({2: dynamic} if key.shape[2] == 2 * WINDOW else None,) * 2 for key, _ in example[2])
    step = Step(run.model, pass_length)
    exported = torch.export.export(step, example, dynamic_shapes=(None, {1: dynamic}, past), strict=strict)

    for length in (WINDOW + 1, 11, 19):
        logits, legacy = exported.module()(*inputs_after(run, length))
        assert_close(logits, run.cacheless(length)[:, :1], rtol=0, atol=1e-4)
        assert_close(legacy, to_legacy(run.prefill(length + 1)), rtol=0, atol=1e-4)
