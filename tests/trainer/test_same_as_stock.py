"""If the unpatched Trainer gives a correct result, the patched one gives the same, the loss aside."""

import copy
import warnings
from functools import partial

import pytest
import torch
import transformers

import outsan
from tests.founding import with_lora
from tests.same import assert_same
from tests.trainer.models import Wrapped, t5
from tests.trainers import OWN_LOSS, collate, has_argument, llama, make_trainer, texts, untimed

INPUTS = (
    {"include_for_metrics": ["inputs", "loss"]}
    if has_argument("include_for_metrics")
    else {"include_inputs_for_metrics": True}
)
GENERATE = {"predict_with_generate": True, "generation_max_length": 10}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


class Heads(torch.nn.Module):
    """Takes and returns lists with as many entries as a batch has rows, none of them an example."""

    def forward(self, input_ids, labels):
        heads = [input_ids[:, :2].float(), input_ids[:, :2].float() * 2]
        return {"loss": sum(labels).float().mean(), "heads": heads}


def collate_two_tasks(examples):
    ids = collate(examples)["input_ids"]
    return {"input_ids": ids, "labels": [ids[:, 0], ids[:, 1]]}


def seq2seq(model=t5, **args):
    return {"model": model, "cls": transformers.Seq2SeqTrainer, "args": GENERATE | args}


SETUPS = {
    "default": {},
    "one batch": {"args": {"per_device_eval_batch_size": 16}},
    "batches of one": {"args": {"per_device_eval_batch_size": 1}},
    "drop_last": {"args": {"dataloader_drop_last": True}},
    "hidden states": {"model": lambda: llama(output_hidden_states=True)},
    "bfloat16": {"model": lambda: llama().bfloat16()},
    "mixed precision": {"args": {"bf16": True}},
    "preprocess": {"preprocess_logits_for_metrics": lambda logits, labels: (logits.argmax(-1), labels + 1)},
    "accumulation": {"args": {"eval_accumulation_steps": 3}},
    "batch metrics": {"args": {"batch_eval_metrics": True}},
    "no concatenation": {"args": {"eval_do_concat_batches": False}},
    "inputs and losses": {"args": INPUTS},
    "inputs, no concatenation": {"args": INPUTS | {"eval_do_concat_batches": False}},
    "inputs, batch metrics": {"args": INPUTS | {"batch_eval_metrics": True}},
    "label smoothing": {"args": {"label_smoothing_factor": 0.1}},
    "loss only": {"args": {"prediction_loss_only": True}},
    "no metrics": {"compute_metrics": None},
    "no labels": {"data": texts(labels=False)},
    "iterable": {"data": Stream(texts([4] * 7)), "train_dataset": None},
    "tuple output": {"model": lambda: Wrapped(lambda out: (out.loss, out.logits, out.logits.sum(-1)))},
    "list output": {"model": lambda: Wrapped(lambda out: [out.loss, out.logits, out.logits.sum(-1)])},
    "nested output": {"model": lambda: Wrapped(lambda out: {"loss": out.loss, "x": {"y": [out.logits] * 3}})},
    "lists by head": {"model": Heads, "data_collator": collate_two_tasks},
    "peft": {"model": lambda: with_lora(llama(), task_type="CAUSAL_LM"), "args": {"label_names": ["labels"]}},
    "encoder-decoder": {"model": t5},
    "generation": seq2seq(),
    "beams": seq2seq(generation_num_beams=2),
    "generation in mixed precision": seq2seq(bf16=True),
    "generation with smoothing": seq2seq(label_smoothing_factor=0.1),
}


def build(setup):
    keywords = dict(SETUPS[setup])
    if missing := [
        name
        for name in keywords.get("args", {})
        if name not in GENERATE and "beams" not in name and not has_argument(name)
    ]:
        pytest.skip(f"this version has no {missing}")
    return make_trainer(keywords.pop("model", llama)(), **keywords)


def observe(trainer):
    metrics, predicted = trainer.evaluate(), trainer.predict(trainer.eval_dataset)
    fields = ("predictions", "label_ids", "inputs", "losses")
    calls = [
        [getattr(call, name, None) for name in fields]
        for call in getattr(trainer.compute_metrics, "calls", [])
    ]
    return untimed(metrics), predicted.predictions, predicted.label_ids, untimed(predicted.metrics), calls


def without_losses(metrics, predictions, labels, test_metrics, calls):
    return list(metrics), predictions, labels, list(test_metrics), [call[:3] for call in calls]


@pytest.mark.parametrize("setup", SETUPS)
def test_evaluate_and_predict(setup):
    expected = observe(build(setup))
    assert_same(observe(outsan.patch(build(setup), loss="stock")), expected)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", outsan.OutsanWarning)
        found = observe(outsan.patch(build(setup)))
    if setup in ("nested output", "lists by head"):  # These have no logits.
        assert [str(each.message).startswith(OWN_LOSS) for each in caught] == [True]
        assert_same(found, expected)
    else:
        assert outsan.OutsanWarning not in [each.category for each in caught]
        assert_same(without_losses(*found), without_losses(*expected))


@pytest.mark.parametrize("setup", ["default", "no concatenation", "bfloat16"])
def test_spilling_changes_no_value(setup, tmp_path):
    expected = observe(build(setup))
    assert_same(observe(outsan.patch(build(setup), spill=tmp_path, loss="stock")), expected)
    assert list(tmp_path.iterdir()) == []


def test_the_result_of_topk_can_still_be_unpacked():
    trainer = make_trainer(llama(), preprocess_logits_for_metrics=lambda logits, _: logits.topk(2))
    values, indices = trainer.predict(texts()).predictions
    assert_same(outsan.patch(trainer).predict(texts()).predictions, (values, indices))


def test_a_dict_of_eval_sets():
    def run(prepare):
        trainer = prepare(make_trainer(llama(), eval_dataset={"short": texts([3, 4, 2]), "long": texts()}))
        return untimed(trainer.evaluate()), [call.predictions for call in trainer.compute_metrics.calls]

    assert_same(run(partial(outsan.patch, loss="stock")), run(lambda trainer: trainer))


def test_training_with_evaluation():
    def run(prepare):
        args = {
            "max_steps": 4,
            "eval_strategy": "steps",
            "eval_steps": 2,
            "logging_strategy": "steps",
            "logging_steps": 1,
        }
        trainer = prepare(make_trainer(llama(attention_dropout=0.5), args=args))
        trainer.train()
        history = [untimed(entry) for entry in trainer.state.log_history]
        predictions = [call.predictions for call in trainer.compute_metrics.calls]
        return history, predictions, copy.deepcopy(dict(trainer.model.state_dict()))

    patched = run(partial(outsan.patch, loss="stock"))
    assert len(patched[1]) == 2
    assert_same(patched, run(lambda trainer: trainer))
