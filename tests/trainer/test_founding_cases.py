"""The reported failures: the plain Trainer raises on the versions that have them, and patched is exact."""

from contextlib import nullcontext

import pytest
import torch
import transformers
from packaging.version import Version

import outsan
from tests import founding
from tests.same import assert_same
from tests.trainers import batches, llama, make_trainer, run_directly, stack, stack_layers, texts

RELEASE = Version(transformers.__version__).release[:2]


def only_on(*releases):
    return pytest.mark.skipif(
        RELEASE not in releases, reason=f"the plain Trainer fails this way on {releases}"
    )


def needs(name):
    return pytest.mark.skipif(not hasattr(transformers, name), reason=f"this version has no {name}")


def expected_predictions(trainer):
    outputs = run_directly(trainer.model, trainer.eval_dataset)
    images = [value for output in outputs for name, value in output.items() if name.startswith("image")]
    return stack(output.logits for output in outputs), join_images(images)


def join_images(values):
    """A tensor at first; later the vision tower's output, which may hold a list by image."""
    if isinstance(values[0], dict):
        return {name: join_images([value[name] for value in values]) for name in values[0]}
    return (
        [entry.numpy() for value in values for entry in value]
        if isinstance(values[0], list)
        else stack(values)
    )


@only_on((4, 40))
def test_a_the_plain_trainer_cannot_detach_the_cache():
    with pytest.raises(AttributeError, match="'DynamicCache' object has no attribute 'detach'"):
        founding.case_a().evaluate()


@only_on((4, 47))
def test_a_the_plain_trainer_cannot_join_a_tuple_cache():
    with pytest.raises(RuntimeError, match=r"Sizes of tensors must match"):
        founding.case_a().evaluate()


@needs("Idefics2Config")
def test_a_patched():
    trainer = outsan.patch(founding.case_a(), drop="past_key_values")
    # There the model's loss ignores the image token in place of -100, so it is no plain cross-entropy.
    own_loss = Version(transformers.__version__).release[:2] == (4, 40)
    with pytest.warns(outsan.OutsanWarning, match="the trainer's own") if own_loss else nullcontext():
        trainer.evaluate()
    assert_same(trainer.compute_metrics.last.predictions, expected_predictions(trainer))
    labels = stack(batch["labels"] for batch in batches(trainer.eval_dataset))
    assert_same(trainer.compute_metrics.last.label_ids, labels)


def test_a_ragged_attentions():
    model = llama(output_attentions=True, output_hidden_states=True)
    trainer = make_trainer(model)
    with pytest.raises(RuntimeError, match=r"must match"):
        trainer.predict(texts())
    outputs = run_directly(model, texts())
    logits = stack(output.logits for output in outputs)
    expected = logits, stack_layers(outputs, "hidden_states"), stack_layers(outputs, "attentions")
    assert_same(outsan.patch(trainer).predict(texts()).predictions, expected)


@only_on((4, 47))
def test_b_the_plain_trainer_cannot_pad_the_cache():
    with pytest.raises(
        TypeError, match=r"Unsupported types \(.*HybridCache.*\) passed to `_pad_across_processes`"
    ):
        founding.case_b().train()


@needs("Gemma2Config")
def test_b_patched():
    trainer = outsan.patch(founding.case_b())
    trainer.train()
    assert_same(trainer.compute_metrics.last.predictions, expected_predictions(trainer))


def test_c():
    with pytest.raises(RuntimeError, match="expected m1 and m2 to have the same dtype"):
        founding.case_c().evaluate()

    trainer = outsan.patch(founding.case_c())
    trainer.evaluate()
    with torch.autocast("cpu", torch.bfloat16):
        tokens = [
            trainer.model.generate(
                input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], max_length=20
            )
            for batch in batches(trainer.eval_dataset)
        ]
    assert_same(trainer.compute_metrics.last.predictions, stack(tokens, pad=0))


def test_c_moves_nothing_else_under_autocast():
    trainer, seen = outsan.patch(founding.case_c()), []

    def preprocess(tokens, labels):
        seen.append((torch.ones(1, 1) @ torch.ones(1, 1)).dtype)
        return tokens

    trainer.preprocess_logits_for_metrics = preprocess
    trainer.evaluate()
    assert seen == [torch.float32] * 3


def test_c_an_error_in_generate_leaves_autocast():
    trainer = outsan.patch(founding.case_c())
    with pytest.raises(ValueError, match="no_such_option"):
        trainer.evaluate(no_such_option=1)
    assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == torch.float32
