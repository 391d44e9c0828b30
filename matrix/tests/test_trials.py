"""The trials pass on a sound outsan, and notice one that is subtly wrong."""

import pytest
import torch

import outsan
from matrix import trials, verdicts


@pytest.fixture(autouse=True)
def _own_random_state():
    with torch.random.fork_rng(devices=[]):
        yield


def test_stock_fails_on_ragged_attentions_and_outsan_passes():
    entry = trials.examine("llama", "causal")
    assert list(entry["trials"]) == ["forward", "generate", "resume", "predict", "predict-all"]
    assert verdicts.faults("llama/causal", entry, []) == []
    assert entry["trials"]["predict"]["stock"] is None
    assert entry["trials"]["predict-all"]["stock"] is not None
    assert entry["trials"]["generate"]["caches"]


def test_a_lost_row_is_noticed(monkeypatch):
    patch = outsan.patch

    def lossy(trainer):
        trainer.eval_dataset = trainer.eval_dataset[:-1]
        return patch(trainer)

    monkeypatch.setattr(outsan, "patch", lossy)
    entry = trials.examine("bert", "token-classification")
    assert "logits has shape (4, 8, 2), not (5, 8, 2)" in entry["trials"]["predict"]["outsan"]


def test_a_cache_that_is_rebuilt_out_of_order_is_noticed(monkeypatch):
    to_legacy = outsan.to_legacy
    monkeypatch.setattr(
        outsan, "to_legacy", lambda cache: tuple((key.flip(2), value) for key, value in to_legacy(cache))
    )
    entry = trials.examine("llama", "causal")
    assert entry["trials"]["resume"]["outsan"].startswith("Wrong: the scores")
