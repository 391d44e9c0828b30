"""Decoding continues from `from_legacy(to_legacy(cache))`, for every kind of cache."""

import warnings

import pytest
import torch

from outsan.caches import from_legacy, is_cache, to_legacy
from outsan.testing import assert_plain
from tests.caches.kinds import KINDS, WINDOW, label

# Tokens seen, tokens of padding on the left of the first row, and the beams that survive.
SCENARIOS = {
    "before the window": (WINDOW - 2, 0, None),
    "one short of the window": (WINDOW - 1, 0, None),
    "at the window": (WINDOW, 0, None),
    "past the window": (2 * WINDOW + 1, 0, None),
    "left padding": (None, 2, None),  # As long as the kind's prompt.
    "beams": (2 * WINDOW + 1, 0, [1, 1]),
}
STEPS = 4
TOLERANCE = 1e-4


def distance(a, b):
    return (a - b).abs().max().item()


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("kind", KINDS, ids=label)
def test_decoding_continues(kind, scenario, record_property):
    record_property("kind", label(kind))
    length, padding, beams = SCENARIOS[scenario]
    length = length or max(kind.prompt, WINDOW)
    run = kind.run(length + STEPS, padding)
    cache = kind.cache(run, length)
    if beams:
        cache = run.reorder(cache, torch.tensor(beams) % kind.rows) if kind.beams else None
    if cache is None:
        pytest.skip("this cache has no beam search")

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        legacy = to_legacy(cache)
        rebuilt = from_legacy(legacy, run.model.config, length=length, max_length=run.ids.shape[1])
    if is_cache(cache):
        assert_plain(legacy)

    # The original goes first, so that a copy which shared memory with it would be corrupted.
    original = run.decode(cache, length, None if kind.lossy or kind.defect else length + 1)
    logits = run.decode(rebuilt, length)
    cacheless = run.cacheless(length)
    if distance(logits, cacheless) < TOLERANCE:
        record_property("oracle", "cacheless")
    else:
        record_property("oracle", "original")
        assert kind.lossy or kind.defect, distance(logits, cacheless)
        assert distance(logits, original) < TOLERANCE
