import copy
import warnings
from contextlib import nullcontext
from functools import partial

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
import trl
from packaging.version import Version

import outsan
from tests.integrations.words import sentences, tokenizer
from tests.ranks import run_on_ranks
from tests.same import assert_same
from tests.trainer.test_pretrained import PARAGRAPHS, distilgpt2, token_by_token
from tests.trainers import OWN_LOSS, Seen, arguments, llama

# Before 1.0 these trainers return statistics of a batch or a pair, not the rows of both answers.
RETURNS_ROWS = Version(trl.__version__).major >= 1


def build(kind, batch_size):
    model, keywords = llama(), {}
    columns = {"chosen": sentences(1), "rejected": sentences(9)}
    if kind == "SFT":
        columns = {"text": sentences(0)}
    elif kind == "DPO":
        columns, keywords = columns | {"prompt": sentences(4)}, {"ref_model": llama()}
    else:
        model = transformers.LlamaForSequenceClassification(llama(num_labels=1).config).eval()
    data = datasets.Dataset.from_dict(columns)
    options = {"bf16": False, "gradient_checkpointing": False, "remove_unused_columns": kind == "SFT"}
    args = arguments(getattr(trl, f"{kind}Config"), per_device_eval_batch_size=batch_size, **options)
    keywords |= {"train_dataset": data, "eval_dataset": data, "processing_class": tokenizer()}
    return getattr(trl, f"{kind}Trainer")(model=model, args=args, compute_metrics=Seen(), **keywords)


def predict(kind, batch_size, patched=True):
    trainer = build(kind, batch_size)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", OWN_LOSS)
        return (outsan.patch(trainer) if patched else trainer).predict(trainer.eval_dataset).predictions


def directly(kind, batch_size):
    """What the trainer's own unpatched step gives for each batch of real examples."""
    trainer = build(kind, batch_size)
    loader = trainer.get_test_dataloader(trainer.eval_dataset)
    steps = [trainer.prediction_step(trainer.model.eval(), batch, False)[1] for batch in loader]
    return torch.cat(steps).numpy()


@pytest.mark.parametrize("batch_size", [1, 2, 3, 5, 8])
@pytest.mark.parametrize("kind", ["SFT", "DPO", "Reward"])
def test_every_row_arrives_in_trls_own_order(kind, batch_size):
    predictions = predict(kind, batch_size)
    assert_same(predictions, directly(kind, batch_size))
    if kind == "SFT" or RETURNS_ROWS:
        assert len(predictions) == (5 if kind == "SFT" else 10)


@pytest.mark.skipif(not RETURNS_ROWS, reason="this TRL returns no rows of answers")
@pytest.mark.parametrize("kind", ["DPO", "Reward"])
def test_the_plain_trainer_loses_a_row(kind):
    assert len(predict(kind, 2, patched=False)) == 9


@pytest.mark.parametrize("kind", ["SFT", "DPO", "Reward"])
def test_on_two_ranks_the_repeated_pair_is_removed(kind):
    if kind == "DPO" and not RETURNS_ROWS:
        pytest.skip("this TRL returns the mean logits of a batch, which depend on the repeats in it")
    expected = directly(kind, 2)
    for result in run_on_ranks(2, predict, kind, 2):
        assert result.shape == expected.shape
        np.testing.assert_allclose(result, expected, atol=1e-5)


def grpo():
    def lengths(completions, **_):
        return [float(len(each)) for each in completions]

    data = datasets.Dataset.from_dict({"prompt": sentences(0, 3)})
    options = {"bf16": False, "gradient_checkpointing": False, "num_generations": 2}
    args = arguments(trl.GRPOConfig, max_completion_length=4, **options)
    return trl.GRPOTrainer(llama(), lengths, args, data, data, processing_class=tokenizer())


def evaluate_twice(kind, patched):
    trainer = grpo() if kind == "GRPO" else build(kind, 2)
    trainer.compute_metrics = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = outsan.patch(trainer) if patched else trainer
        losses = [trainer.evaluate()["eval_loss"] for _ in range(2)]
    messages = [str(each.message) for each in caught if each.category is outsan.OutsanWarning]
    return losses, messages


@pytest.mark.parametrize("kind", ["DPO", "Reward", *["GRPO"] * hasattr(trl, "GRPOConfig")])
def test_a_loss_of_trls_own_is_reported_with_one_warning(kind):
    for run in (lambda *arguments: [evaluate_twice(*arguments)], partial(run_on_ranks, 2, evaluate_twice)):
        for (found, (message,)), (expected, _) in zip(run(kind, True), run(kind, False), strict=True):
            assert_same(found, expected)
            assert message.startswith(OWN_LOSS)


def exact_loss_of_sft(batch_size, pretrained):
    if pretrained:
        model, texts = copy.deepcopy(distilgpt2()[0]), PARAGRAPHS
        words = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
    else:
        model, texts, words = (
            llama(),
            [text[: 20 + 4 * at] for at, text in enumerate(sentences(0))],
            tokenizer(),
        )
    data = datasets.Dataset.from_dict({"text": texts})
    options = {"bf16": False, "gradient_checkpointing": False, "remove_unused_columns": True}
    args = arguments(trl.SFTConfig, per_device_eval_batch_size=batch_size, **options)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, r=1, lora_alpha=1)
    trainer = trl.SFTTrainer(
        model, args, train_dataset=data, eval_dataset=data, processing_class=words, peft_config=lora
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error", outsan.OutsanWarning)
        found = outsan.patch(trainer).evaluate()["eval_loss"]
    alone = [trainer.data_collator([example]) for example in trainer.eval_dataset]
    terms = token_by_token(
        trainer.model.eval(), [{name: batch[name][0] for name in batch} for batch in alone]
    )
    counted = [term[batch["labels"][0, 1:] != -100] for term, batch in zip(terms, alone, strict=True)]
    return found, float(torch.cat(counted).mean())


@pytest.mark.parametrize(
    ("ranks", "batch_size", "pretrained"),
    [(1, 2, False), (2, 2, False), pytest.param(1, 4, True, marks=pytest.mark.hub)],
)
def test_the_exact_loss_of_sft_with_lora(ranks, batch_size, pretrained):
    arguments = exact_loss_of_sft, batch_size, pretrained
    for found, expected in run_on_ranks(2, *arguments) if ranks > 1 else [exact_loss_of_sft(*arguments[1:])]:
        assert found == pytest.approx(expected, abs=1e-5)


def by_example(kind, folder):
    trainer = build(kind, 2)
    columns = {"tokens": trainer.eval_dataset.column_names[-1]}
    with pytest.warns(outsan.OutsanWarning, match="no loss") if kind == "DPO" else nullcontext():
        found = outsan.predict(trainer, columns=columns, folder=folder)
    assert found.column("tokens") == list(trainer.eval_dataset[trainer.eval_dataset.column_names[-1]])
    batches = (trainer.data_collator([example]) for example in trainer.eval_dataset)
    steps = [trainer.prediction_step(trainer.model.eval(), batch, False) for batch in batches]
    return list(found), [(loss, logits) for loss, logits, _ in steps]


@pytest.mark.parametrize("kind", ["SFT", *["DPO"] * RETURNS_ROWS])
def test_predictions_by_example(kind, tmp_path):
    for found, alone in (by_example(kind, None), *run_on_ranks(2, by_example, kind, tmp_path)):
        for example, (loss, logits) in zip(found, alone, strict=True):
            torch.testing.assert_close(example["logits"], logits.squeeze(0))
            if kind == "SFT":
                torch.testing.assert_close(example["loss"], loss)
