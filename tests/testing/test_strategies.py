import torch
from hypothesis import HealthCheck, given, settings

import outsan
from outsan.testing import assert_plain, strategies, tiny_model

QUICK = settings(
    max_examples=25, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)


def within(value):
    yield value
    if isinstance(value, (dict, tuple, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from within(item)


def test_outputs_are_awkward_and_sanitize_accepts_them_all():
    seen = []

    @settings(QUICK, max_examples=60)
    @given(strategies.outputs())
    def accepted(output):
        seen.extend(within(output))
        assert_plain(outsan.sanitize(output))

    accepted()
    tensors = [value for value in seen if torch.is_tensor(value)]
    assert any(not tensor.is_contiguous() for tensor in tensors)
    assert any(tensor.requires_grad for tensor in tensors)
    assert {"DynamicCache", "CausalLMOutputWithPast", "NoneType"} <= {type(value).__name__ for value in seen}


@QUICK
@given(strategies.caches())
def test_caches_are_objects_that_hold_something(cache):
    assert "Cache" in type(cache).__name__
    assert any(len(layer) for layer in outsan.to_legacy(cache))


def test_batches_run_and_vary():
    model, shapes = tiny_model("t5"), set()

    @QUICK
    @given(strategies.batches(model))
    def runs(batch):
        shapes.add(batch["input_ids"].shape)
        assert model(**batch).loss.isfinite()

    runs()
    assert len({rows for rows, _ in shapes}) == 3
    assert len({length for _, length in shapes}) > 3
