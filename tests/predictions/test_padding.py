"""Padding changes no value, on whichever side the collator puts it."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import outsan
from tests.predictions.test_values import alone, assert_close, on_the_left, seeded, translations
from tests.ranks import run_on_ranks
from tests.trainer.models import Wrapped
from tests.trainer.test_bounds import FailingKernels
from tests.trainers import collate, grouped, llama, make_trainer, texts

SIDES = {"left": on_the_left, "right": collate}


def classified(lengths):
    return [each | {"labels": torch.tensor([number % 2])} for number, each in enumerate(texts(lengths))]


# Models with absolute positions, or that read a first token, and their data.
TASKS = {
    "causal": (lambda: seeded("gpt2"), texts),
    "rotary": (llama, texts),
    "first token": (lambda: seeded("bert", "sequence-classification", num_labels=2), classified),
    "tokens": (lambda: seeded("bert", "token-classification", num_labels=32), texts),
    "seq2seq": (lambda: seeded("bart"), translations),
}


def watched(model):
    """The model, and a list that gets the number of rows of each of its forwards."""
    sizes = []
    model.register_forward_pre_hook(
        lambda _, __, inputs: sizes.append(len(inputs["input_ids"])), with_kwargs=True
    )
    return model, sizes


def predicted(task, lengths, side, batch_size, grouping):
    build, make_data = TASKS[task]
    args = {"per_device_eval_batch_size": batch_size} | (grouped() if grouping else {})
    return list(
        outsan.predict(make_trainer(build(), make_data(lengths), data_collator=SIDES[side], args=args))
    )


@pytest.mark.parametrize("ranks", [1, 2, 3])
@settings(max_examples=8, phases=[Phase.generate])
@given(draw=st.randoms(use_true_random=True))
def test_every_value_is_that_of_a_loop_over_single_examples(ranks, draw):
    task, lengths = draw.choice(list(TASKS)), [draw.randint(2, 9) for _ in range(draw.randint(1, 11))]
    arguments = task, lengths, draw.choice(list(SIDES)), draw.randint(1, 5), draw.random() < 0.5
    model, expected = TASKS[task][0](), []
    for example in TASKS[task][1](lengths):
        output, count = alone(model, example), len(example["labels"]) - (task in ("causal", "rotary"))
        values = {"loss": output.loss, "label_count": torch.tensor(count), "logits": output.logits[0]}
        expected.append(values | {"labels": example["labels"]})
    for found in run_on_ranks(ranks, predicted, *arguments) if ranks > 1 else [predicted(*arguments)]:
        assert [list(each) for each in found] == [list(each) for each in expected], arguments
        assert_close(found, expected)


@pytest.mark.parametrize("task", ["causal", "first token", "tokens"])
def test_left_padding_is_still_run_in_batches(task):
    model, data = TASKS[task][0](), TASKS[task][1]([3, 9, 5, 7] * 6)
    expected = [alone(model, each) for each in data]
    model, sizes = watched(model)
    trainer = make_trainer(model, data, data_collator=on_the_left, args={"per_device_eval_batch_size": 4})
    found = outsan.predict(trainer)
    assert (sizes.count(4), len(sizes) <= 11) == (6, True)
    assert_close(found.column("logits"), [each.logits[0] for each in expected])
    assert_close(found.column("loss"), [each.loss for each in expected])

    stock = torch.as_tensor(make_trainer(model, data[:2], data_collator=on_the_left).evaluate()["eval_loss"])
    right = torch.as_tensor(make_trainer(model, data[:2]).evaluate()["eval_loss"])
    assert not torch.isclose(stock, right, rtol=1e-6)


def test_left_padding_that_is_in_the_dataset():
    model, padded = seeded("gpt2"), on_the_left(texts())
    data = [{name: value[row] for name, value in padded.items()} for row in range(7)]
    for size in (1, 3):
        found = outsan.predict(make_trainer(model, data, args={"per_device_eval_batch_size": size}))
        assert_close(found.column("logits"), [alone(model, each).logits[0] for each in texts()])
        assert_close(found.column("loss"), [alone(model, each).loss for each in texts()])


def test_answers_whose_positions_count_the_datasets_left_padding():
    model, padded = seeded("bert", "question-answering"), on_the_left(texts(labels=False))
    answer = {"start_positions": torch.tensor([6]), "end_positions": torch.tensor([7])}
    data = [{name: value[row] for name, value in padded.items()} | answer for row in range(7)]
    assert_close(
        outsan.predict(make_trainer(model, data)).column("loss"), [alone(model, each).loss for each in data]
    )


def test_labels_that_are_as_long_as_the_batch_by_chance_are_not_moved():
    model = seeded("bert", "sequence-classification", num_labels=4, problem_type="multi_label_classification")
    data = [each | {"labels": torch.tensor([1.0, 0, 0, 0])} for each in texts([4, 2, 3, 4])]
    found = outsan.predict(make_trainer(model, data, data_collator=on_the_left))
    assert_close(found.column("labels"), [each["labels"] for each in data])
    assert_close(found.column("loss"), [alone(model, each).loss for each in data])


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("build", [llama, TASKS["causal"][0]], ids=["rotary", "absolute"])
@pytest.mark.parametrize(
    "reduce",
    [lambda logits: logits[:, -1], lambda logits: logits[:, -1].argmax(-1), lambda logits: logits.mean(1)],
    ids=["last position", "last token", "unmasked mean"],
)
def test_values_that_read_the_padding(reduce, build, side):
    data = texts([4, 4, 3, 8, 5, 2, 6], labels=False)
    trainer = make_trainer(
        build(),
        data,
        data_collator=SIDES[side],
        preprocess_logits_for_metrics=lambda logits, _: reduce(logits),
    )
    expected = [reduce(alone(trainer.model, each).logits)[0] for each in data]
    assert_close(outsan.predict(trainer, keep="logits").column("predictions"), expected)


def test_a_head_that_needs_left_padding_is_still_run_in_batches():
    model, sizes = watched(Wrapped(lambda output: {"logits": output.logits[:, -1]}))
    data = texts([3, 9, 5, 7] * 6, labels=False)
    trainer = make_trainer(model, data, data_collator=on_the_left, args={"per_device_eval_batch_size": 4})
    found = outsan.predict(trainer)
    assert sizes.count(4) == 7
    assert_close(found.column("logits"), [alone(model, each)["logits"][0] for each in data])


def test_a_classifier_whose_batches_have_no_mask():
    model = seeded("bert", "sequence-classification")
    data = [{"input_ids": each["input_ids"]} for each in texts([4, 4, 4, 4, 2, 8])]
    found = outsan.predict(make_trainer(model, data))
    assert_close(found.column("logits"), [alone(model, each).logits[0] for each in data])


def masking(examples):
    batch = collate(examples)
    return batch | {
        "input_ids": batch["input_ids"].masked_fill(torch.rand(batch["input_ids"].shape) < 0.5, 1)
    }


@pytest.mark.parametrize(
    "keywords",
    [
        {"data_collator": masking},
        {"args": {"bf16": True}},
        {"args": {"bf16_full_eval": True}},
        {"args": {"bf16": True}, "preprocess_logits_for_metrics": lambda logits, _: logits.topk(8)},
    ],
    ids=["random masks", "autocast", "bfloat16", "ties"],
)
def test_chance_and_rounding_are_no_reason_to_run_examples_alone(keywords):
    model, sizes = watched(llama(hidden_size=64))
    args = keywords.get("args", {}) | {"per_device_eval_batch_size": 4}
    outsan.predict(
        make_trainer(model, texts([13, 40, 15, 27] * 3), **keywords | {"args": args}), keep="logits"
    )
    assert sizes.count(4) == 3


@pytest.mark.parametrize("lengths", [[16, 16], [14, 16], [15, 15, 15]], ids=str)
@pytest.mark.parametrize("kind", ["gpt2", "bart", "roberta", "gptj", "needs its last token"])
def test_no_index_is_ever_out_of_range(kind, lengths):
    class Picky(torch.nn.Module):
        """Refuses a shortened example, as BART's classifier does, so that a longer one has to be tried."""

        def __init__(self):
            super().__init__()
            self.inner = seeded("gpt2", n_positions=16)

        def forward(self, input_ids, attention_mask, labels):
            if input_ids.shape[1] < min(lengths):
                raise ValueError("no end token")
            return self.inner(input_ids, attention_mask=attention_mask, labels=labels)

    if kind in ("gpt2", "gptj"):
        model = seeded(kind, n_positions=16)
    elif kind in ("bart", "roberta"):
        model = seeded(kind, max_position_embeddings=16 + (kind == "roberta"), pad_token_id=0)
    else:
        model = Picky()
    with FailingKernels() as kernels:
        found = outsan.predict(make_trainer(model, texts(lengths)))
    assert not kernels.failed
    assert_close(found.column("logits"), [alone(model, each).logits[0] for each in texts(lengths)])


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("size", [1, 2, 3])
def test_empty_texts(side, size, tmp_path):
    def collator(examples):
        """A tokenizer makes floats of empty lists."""
        return {name: each if each.numel() else each.float() for name, each in SIDES[side](examples).items()}

    model, data = seeded("gpt2"), texts([0, 5, 0, 0, 3, 4, 0])
    trainer = make_trainer(model, data, data_collator=collator, args={"per_device_eval_batch_size": size})
    for _ in range(2):  # The second call checks the folder.
        found = outsan.predict(trainer, folder=tmp_path)
    for example, values in zip(data, found, strict=True):
        if len(example["labels"]):
            direct = alone(model, example)
            assert_close([values["logits"], values["loss"]], [direct.logits[0], direct.loss])
        else:
            assert (len(values["logits"]), len(values["labels"]), values["label_count"]) == (0, 0, 0)


@pytest.mark.parametrize("labels", [False, True])
@pytest.mark.parametrize("size", [1, 3])
def test_a_collator_that_packs_examples_into_one_row(labels, size):
    def pack(examples):
        names = ["input_ids", "labels"][: 1 + labels]
        return {name: torch.cat([each[name] for each in examples])[None] for name in names}

    model, data = llama(), texts([2, 4, 3, 1, 5, 2, 6])
    trainer = make_trainer(model, data, data_collator=pack, args={"per_device_eval_batch_size": size})
    assert_close(outsan.predict(trainer).column("logits"), [alone(model, each).logits[0] for each in data])


def test_a_random_mask_that_seldom_shows_in_the_shortest_example():
    def collator(examples):
        """The draws happen to mask the shortest example in its batch, and never when it is alone."""
        batch = masking(examples)
        if len(examples) > 1:
            batch["input_ids"][0, 0] = 1
        return batch if batch["input_ids"].shape[1] > 2 else collate(examples)

    model, sizes = watched(llama())
    args = {"per_device_eval_batch_size": 4}
    outsan.predict(make_trainer(model, texts([2, 30, 25, 27] * 3), data_collator=collator, args=args))
    assert sizes.count(4) == 3


class OneLength(torch.nn.Module):
    """Takes 8 positions and no other number, as a traced model does."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(32, 20)

    def forward(self, input_ids, attention_mask):
        tokens = self.table(input_ids).view(len(input_ids), 8, 20)
        return {"tokens": tokens, "pooled": (tokens * attention_mask[..., None]).sum(1)}


@pytest.mark.parametrize("batch_size", [1, 2])
def test_padding_that_cannot_be_measured_is_refused_where_a_value_holds_it(batch_size):
    rows = texts([8, 3, 5], labels=False)
    data = [{name: value[at] for name, value in collate(rows).items()} for at in range(3)]
    model = OneLength()
    trainer = make_trainer(model, data, args={"per_device_eval_batch_size": batch_size})
    with pytest.raises(outsan.OutsanError, match=r"(?s)cannot be cut from 'tokens'.*Leave it out of keep"):
        outsan.predict(trainer, keep="tokens")
    for found, row in zip(outsan.predict(trainer, keep="pooled").column("pooled"), rows, strict=True):
        torch.testing.assert_close(found, model.table(row["input_ids"]).sum(0))
