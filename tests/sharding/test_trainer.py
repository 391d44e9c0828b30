"""`patch` and `predict` with a model that the Trainer has sharded give what one process gives."""

import warnings

import pytest
import torch

import outsan
from outsan.gate.on_cpu.sharding import sharding_on_cpu
from tests.ranks import run_on_ranks
from tests.trainer.test_exact_loss import one_at_a_time, sharp, tokens
from tests.trainers import llama, make_trainer, texts

# Seven examples of different lengths, in batches of two: one rank's last batch has a filler.
DATA = texts()


def zero(stage):
    sizes = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    # By default, ZeRO-3 keeps a whole copy of any weight this small.
    options = {"stage": stage} | ({"stage3_param_persistence_threshold": 0} if stage == 3 else {})
    return {"deepspeed": sizes | {"zero_optimization": options}}


KINDS = {
    "FSDP2": lambda: {"fsdp": True, "fsdp_config": {"version": 2}},
    "ZeRO-2": lambda: zero(2),
    "ZeRO-3": lambda: zero(3),
}


def how_it_is_sharded(trainer):
    if trainer.is_deepspeed_enabled:
        return f"ZeRO-{trainer.deepspeed.zero_optimization_stage()}"
    return "FSDP2" if hasattr(trainer.model.model.layers[0].mlp.up_proj.weight, "full_tensor") else None


def sharded(kind, trained, function, *arguments):
    """`function(trainer, ...)`. Training changes no weight, but the trainer then holds its wrappers."""
    with sharding_on_cpu(), warnings.catch_warnings():
        warnings.simplefilter("error", outsan.OutsanWarning)
        args = KINDS[kind]() | {"max_steps": 1, "learning_rate": 0.0, "optim": "adamw_torch"}
        trainer = make_trainer(sharp(llama(use_cache=False)), DATA, args=args | {"use_cache": False})
        if trained:
            trainer.train()
        result = function(trainer, *arguments)
        assert how_it_is_sharded(trainer) == kind
    return result


# Without an optimizer, DeepSpeed runs ZeRO-3 only.
CASES = [(kind, trained) for kind in KINDS for trained in (False, True) if trained or kind != "ZeRO-2"]


@pytest.fixture(scope="module")
def alone():
    """The logits and the loss of each example, and the mean over all labels."""
    model = sharp(llama())
    with torch.no_grad():
        outputs = [model(**{name: value[None] for name, value in each.items()}) for each in DATA]
    return outputs, one_at_a_time(model, DATA, tokens(1))[0]


def evaluate(trainer):
    losses = [outsan.patch(trainer, loss=loss).evaluate()["eval_loss"] for loss in ("stock", "auto")]
    return *losses, torch.from_numpy(trainer.compute_metrics.last.predictions)


@pytest.mark.parametrize(("kind", "trained"), CASES)
def test_patch(kind, trained, alone):
    outputs, expected = alone
    for stock, loss, logits in run_on_ranks(2, sharded, kind, trained, evaluate):
        assert loss == pytest.approx(expected, rel=1e-5)
        assert stock != pytest.approx(expected, rel=1e-3)
        for row, output in zip(logits, outputs, strict=True):
            torch.testing.assert_close(row[: output.logits.shape[1]], output.logits[0], atol=1e-4, rtol=1e-4)


def predict(trainer, folder):
    first = list(outsan.predict(trainer, DATA, folder=folder))
    return first, list(outsan.predict(trainer, DATA, folder=folder)), list(outsan.predict(trainer, DATA))


@pytest.mark.parametrize(("kind", "trained"), CASES)
def test_predict(kind, trained, alone, tmp_path):
    for results in run_on_ranks(2, sharded, kind, trained, predict, tmp_path):
        for result in results:
            for example, output in zip(result, alone[0], strict=True):
                torch.testing.assert_close(example["logits"], output.logits[0], atol=1e-4, rtol=1e-4)
                torch.testing.assert_close(example["loss"], output.loss, atol=1e-4, rtol=1e-4)
    # The folder knows the weights as a whole, so one process may go on with it.
    assert outsan.predict(make_trainer(sharp(llama())), DATA, folder=tmp_path).complete
