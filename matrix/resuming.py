"""Generating from a cache that goes to the legacy tuple and back after every step."""

import contextlib
import copy

import torch

import outsan
from matrix import oracle

STEPS = 4
TOLERANCE = 1e-4


def generated(model, inputs, use_cache=True):
    greedy = {"min_new_tokens": STEPS, "max_new_tokens": STEPS, "do_sample": False, "num_beams": 1}
    return model.generate(
        **copy.deepcopy(inputs),
        **greedy,
        use_cache=use_cache,
        return_dict_in_generate=True,
        output_scores=True,
    )


@contextlib.contextmanager
def rebuilding(model, prompt):
    """Replace each cache that `model` returns by its round trip. Yields the list of those put in."""
    rebuilt = []

    def swap(module, arguments, output):
        for field in oracle.CACHE_FIELDS & set(output):
            legacy, seen = outsan.to_legacy(output[field]), prompt + len(rebuilt)
            output[field] = _from_legacy(legacy, model.config, seen)
            rebuilt.append(output[field])

    with model.register_forward_hook(swap):
        yield rebuilt


def _from_legacy(legacy, config, seen):
    # The length is left out wherever outsan claims to know it. Some models see more than they are given.
    try:
        return outsan.from_legacy(legacy, config, max_length=seen + STEPS)
    except outsan.OutsanError as error:
        if "Pass length=" not in str(error):
            raise
    return outsan.from_legacy(legacy, config, length=seen, max_length=seen + STEPS)


def agree(one, other):
    return torch.allclose(torch.stack(one.scores), torch.stack(other.scores), rtol=0, atol=TOLERANCE)
