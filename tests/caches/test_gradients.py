"""Training through a converted cache."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

from outsan import OutsanError, from_legacy, to_legacy
from tests.caches.decoding import cache_of
from tests.caches.kinds import WINDOW, named
from tests.same import flatten

PREFIX = 2


def own_cache(run, prefix):
    """`prefix` in the model's own cache class, filled without outsan."""
    like = run.prefill(1)
    if isinstance(like, tuple) and not getattr(run.model, "_supports_cache_class", False):
        return prefix
    cache = run.starting_cache()
    if cache is None:
        by_config = hasattr(transformers.cache_utils, "DynamicSlidingWindowLayer")
        cache = transformers.DynamicCache(**({"config": run.model.config} if by_config else {}))
    for index, (key, value, *_) in enumerate(prefix):
        window = None if index % 2 else WINDOW  # Only the HybridCache of 4.42 to 4.52 reads these options.
        cache.update(key, value, index, {"cache_position": torch.arange(PREFIX), "sliding_window": window})
    return cache


def loss_after(run, cache):
    stop = PREFIX + 1 if run.model.config.model_type == "gemma2" else 8
    logits = run.forward(PREFIX, stop, cache, grad=True).logits
    return torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), run.ids[:, PREFIX + 1 : stop + 1].flatten()
    )


@pytest.mark.parametrize("name", ["dynamic", "gpt2", "falcon", "sliding", "hybrid"])
def test_prefix_tuning_gets_the_gradients_of_the_models_own_cache(name):
    run = named(name).run()
    prefix = to_legacy(run.prefill(PREFIX))
    parameters = [tensor.requires_grad_() for tensor in flatten(prefix)]

    expected = torch.autograd.grad(loss_after(run, own_cache(run, prefix)), parameters)
    rebuilt = from_legacy(prefix, run.model.config, max_length=12)
    assert all(gradient.any() for gradient in expected)
    assert_close(torch.autograd.grad(loss_after(run, rebuilt), parameters), expected, rtol=0, atol=1e-7)


def test_a_prefix_that_is_shared_by_the_batch_learns():
    run = named("dynamic").run()
    prefix = torch.nn.Parameter(torch.zeros(2, 2, 1, *to_legacy(run.prefill(PREFIX))[0][0].shape[1:]))
    optimizer, losses = torch.optim.Adam([prefix], lr=0.1), []
    for _ in range(10):
        legacy = [tuple(layer) for layer in prefix.expand(-1, -1, len(run.ids), -1, -1, -1)]
        loss = loss_after(run, from_legacy(legacy, run.model.config))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.parametrize("name", ["dynamic", "gpt2", "sliding", "t5"])
def test_two_chunks_get_the_gradients_of_one_pass(name):
    run = named(name).run()
    run.model = copy.deepcopy(run.model).requires_grad_()

    def gradients(logits):
        return torch.autograd.grad(logits.square().mean(), list(run.model.parameters()), allow_unused=True)

    def second_chunk(detach):
        legacy = to_legacy(cache_of(run.forward(0, 6, grad=True)), detach=detach)
        return run.forward(6, 12, from_legacy(legacy, run.model.config, length=6), grad=True).logits

    expected = gradients(run.forward(0, 12, use_cache=False, grad=True).logits[:, 6:])
    assert_close(gradients(second_chunk(detach=False)), expected, rtol=1e-4, atol=1e-5)
    with pytest.raises(AssertionError):
        assert_close(gradients(second_chunk(detach=True)), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["hybrid", "t5", "mamba", "jamba", "qwen3_next", "indexed"])
def test_every_part_of_a_cache_keeps_its_graph(name):
    kind = named(name)
    run = kind.run()
    legacy = to_legacy(kind.cache(run, 5))
    parts = [tensor.requires_grad_() for tensor in flatten(legacy) if tensor.is_floating_point()]
    again = to_legacy(from_legacy(legacy, run.model.config, length=5, max_length=9), detach=False)
    total = sum(tensor.sum() for tensor in flatten(again) if tensor.is_floating_point())
    assert all(gradient.eq(1).all() for gradient in torch.autograd.grad(total, parts))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_graph_is_recorded_where_gradients_are_off(mode):
    run = named("dynamic").run()
    legacy = to_legacy(run.prefill(PREFIX))
    for tensor in flatten(legacy):
        tensor.requires_grad_()
    with mode():
        rebuilt = from_legacy(legacy, run.model.config)
        copies = to_legacy(legacy, detach=False)
    assert not any(tensor.requires_grad for tensor in flatten([to_legacy(rebuilt, detach=False), copies]))


def test_detach_must_be_a_bool():
    with pytest.raises(OutsanError, match="True or False"):
        to_legacy((), detach="no")
