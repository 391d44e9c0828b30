"""The arguments of `predict`, the methods of `Predictions`, and that the trainer is left as it was."""

import copy
import pickle

import numpy as np
import pytest
import torch
import transformers

import outsan
from tests.same import assert_same
from tests.trainer import models
from tests.trainer.test_patch import LOGITS, fingerprint
from tests.trainer.test_same_as_stock import GENERATE, Stream
from tests.trainers import collate, llama, make_trainer, stack, texts

TEXTS = ["plain", 'a "quote", and\na line', "naïve 日本語 🙂", "\ud800", "", "=1+1", "last"]
DATA = [
    each | {"text": text, "meta": {"tags": [text], "score": 0.5}}
    for each, text in zip(texts(), TEXTS, strict=True)
]


@pytest.fixture(params=["memory", "folder"])
def folder(request, tmp_path):
    return tmp_path / "predictions" if request.param == "folder" else None


def only_inputs(examples):
    assert set(examples[0]) == {"input_ids", "attention_mask", "labels"}
    return collate(examples)


@pytest.mark.parametrize("remove", [True, False])
def test_columns_arrive_and_the_collator_never_sees_them(folder, remove):
    trainer = make_trainer(llama(), DATA, data_collator=only_inputs, args={"remove_unused_columns": remove})
    found = outsan.predict(
        trainer, keep=(), columns={"source": "text", "meta": "meta", "ids": "input_ids"}, folder=folder
    )
    assert list(found[0]) == ["loss", "label_count", "labels", "source", "meta", "ids"]
    for name, column in (("source", "text"), ("meta", "meta"), ("ids", "input_ids")):
        assert_same(found.column(name), [each[column] for each in DATA])


def test_a_collator_that_needs_a_column_gets_it():
    def tokenize(examples):
        return collate(texts([len(each["text"]) + 1 for each in examples]))

    found = outsan.predict(
        make_trainer(llama(), data_collator=tokenize), [{"text": "ab"}, {"text": "a"}], columns="text"
    )
    assert [(each["text"], len(each["logits"])) for each in found] == [("ab", 3), ("a", 2)]


def test_reading(folder):
    found = outsan.predict(make_trainer(llama()), folder=folder)
    assert (len(found), found.complete, repr(found)) == (7, True, "<Predictions of 7 examples>")
    assert_same(found[-1], found[np.int64(6)])
    assert_same(list(pickle.loads(pickle.dumps(found))), [found[at] for at in range(7)])
    assert_same(
        found.padded("labels", pad=0).numpy(), stack((each["labels"][None] for each in texts()), pad=0)
    )
    assert found.padded("loss").shape == (7,)
    logits = found[0]["logits"]
    assert logits.untyped_storage().nbytes() == logits.nbytes
    logits.zero_()
    assert_same(found[0]["logits"].numpy(), LOGITS[0, :3])


def test_to_pandas(folder):
    pytest.importorskip("pandas")
    found = outsan.predict(
        make_trainer(llama(), DATA[:3], args={"remove_unused_columns": True}), columns=["text"], folder=folder
    )
    frame = found.to_pandas()
    assert [str(frame[name].dtype) for name in ("loss", "label_count")] == ["float64", "int64"]
    worst = frame.nlargest(1, "loss")
    position = int(torch.stack(found.column("loss")).argmax())
    assert (worst.index.tolist(), worst["text"].tolist()) == ([position], [TEXTS[position]])
    assert_same(frame["logits"][1], found[1]["logits"].numpy())


def test_no_examples(folder):
    found = outsan.predict(make_trainer(llama()), [], folder=folder)
    assert (list(found), found.column("loss"), found.complete) == ([], [], True)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda p: p[7], IndexError, "no example 7 among 7"),
        (lambda p: p["loss"], TypeError, "call column"),
        (lambda p: p.column("logit"), KeyError, "'logit'. The names are: loss, label_count, logits"),
        (lambda p: p.padded("text"), TypeError, "Example 0 has no tensor at 'text'"),
    ],
)
def test_bad_reading(call, kind, message):
    found = outsan.predict(make_trainer(llama(), DATA, args={"remove_unused_columns": True}), columns="text")
    with pytest.raises(kind, match=message) as caught:
        call(found)
    assert isinstance(caught.value, outsan.OutsanError)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"columns": "labels"}, r"'labels'.*taken.*columns=\{'labels_column': 'labels'\}"),
        ({"columns": {"loss": "text"}}, "'loss'.*taken"),
        ({"columns": "txt"}, "'txt'.*Its columns are: input_ids"),
        ({"columns": 3}, "Pass names"),
        ({"columns": "odd", "dataset": [DATA[0] | {"odd": object()}]}, "Cannot store 'odd'"),
        ({"keep": "logit"}, "'logit', which is not there.*logits"),
        (
            {"keep": "hidden_states"},
            r"'hidden_states', which is not there.*config\.output_hidden_states = True",
        ),
        ({"keep": "cross_attentions.0"}, r"config\.output_attentions = True"),
        ({"dataset": torch.utils.data.DataLoader(DATA)}, "got a DataLoader"),
        ({"dataset": transformers.BatchEncoding({"input_ids": [[3]]})}, "got a BatchEncoding"),
        ({"dataset": {"a": DATA}}, "one dataset, and got a dict"),
        ({"dataset": Stream(DATA), "folder": "unused"}, "can be indexed"),
        ({"folder": 3}, "path of a folder"),
        ({"folder": __file__}, "writable folder"),
        ({"max_new_tokens": 3}, "predict_with_generate=True"),
    ],
)
def test_bad_input_is_refused_at_the_first_batch(arguments, message):
    sizes, model = [], llama()
    model.register_forward_hook(lambda _, __, output: sizes.append(len(output.logits)))
    trainer = make_trainer(model, DATA, args={"remove_unused_columns": True, "per_device_eval_batch_size": 3})
    with pytest.raises(outsan.OutsanError, match=message):
        outsan.predict(trainer, **arguments)
    assert sizes.count(3) <= 1


@pytest.mark.parametrize("args", [{}, {"bf16": True}, {"bf16_full_eval": True}, GENERATE], ids=str)
@pytest.mark.parametrize("patched", [False, True])
def test_the_trainer_is_left_as_it_was(args, patched):
    trainer = make_trainer(models.t5().train(), cls=transformers.Seq2SeqTrainer, args=args)
    if patched:
        outsan.patch(trainer, keep="encoder_last_hidden_state")

    def state():
        model = trainer.model
        modes, settings = [each.training for each in model.modules()], (trainer.args, model.generation_config)
        weights = copy.deepcopy(dict(model.state_dict()))
        return str(fingerprint(trainer)), modes, str(settings), weights, torch.get_rng_state()

    before = state()
    assert ("sequences" if args is GENERATE else "logits") in outsan.predict(trainer)[0]
    assert_same(state(), before)


def test_within_an_evaluation():
    class Peek(transformers.TrainerCallback):
        def on_prediction_step(self, *_, **__):
            lengths.append(len(outsan.predict(trainer, texts()[:3])))

    lengths, trainer = [], outsan.patch(make_trainer(llama(), callbacks=[Peek]))
    assert_same(trainer.predict(texts()).predictions, LOGITS)
    assert lengths == [3] * 4
