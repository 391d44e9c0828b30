"""`p[i]` is what example `i` gives when it is run alone."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import outsan
from outsan.testing import example_batch, tiny_model
from tests.ranks import run_on_ranks
from tests.same import flatten
from tests.trainer import models
from tests.trainer.models import Wrapped
from tests.trainer.test_ranks import adjacent, in_blocks, pairs
from tests.trainer.test_same_as_stock import Stream
from tests.trainers import collate, grouped, llama, make_trainer, texts


def on_the_left(examples):
    flipped = collate([{name: value.flip(0) for name, value in each.items()} for each in examples])
    return {name: value.flip(1) for name, value in flipped.items()}


def with_positions(examples):
    batch = on_the_left(examples)
    return batch | {"position_ids": (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)}


def translations(lengths):
    return [
        each | {"labels": other["labels"]}
        for each, other in zip(texts(lengths), texts(lengths[::-1]), strict=True)
    ]


def seeded(*args, **config):
    torch.manual_seed(0)
    return tiny_model(*args, **config).eval()


ALL = {"output_hidden_states": True, "output_attentions": True}
# The model, the data, the collator, and what to keep.
SETUPS = {
    "right": lambda lengths: (
        llama(**ALL),
        texts(lengths),
        collate,
        ["logits", "hidden_states", "attentions"],
    ),
    "left": lambda lengths: (
        seeded("gpt2", **ALL),
        texts(lengths),
        with_positions,
        ["logits", "attentions.-1"],
    ),
    "seq2seq": lambda lengths: (
        seeded("t5", **ALL),
        translations(lengths),
        collate,
        ["logits", "encoder_last_hidden_state", "cross_attentions", "decoder_hidden_states.0"],
    ),
    "router": lambda lengths: (models.mixtral(), texts(lengths, labels=False), collate, ["router_logits"]),
    "detection": lambda lengths: (
        models.detr(),
        models.detections(lengths),
        models.collate_images,
        ["logits", "pred_boxes"],
    ),
}


def predicted(setup, lengths, batch_size):
    model, data, collator, keep = SETUPS[setup](lengths)
    trainer = make_trainer(
        model, data, data_collator=collator, args={"per_device_eval_batch_size": batch_size}
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error", outsan.OutsanWarning)
        if setup == "detection":
            warnings.filterwarnings("ignore", "predict gives no loss")
        return list(outsan.predict(trainer, keep=keep))


def assert_close(found, expected):
    assert type(found) is type(expected)
    for one, other in zip(flatten(found), flatten(expected), strict=True):
        torch.testing.assert_close(one, other, atol=2e-5, rtol=1e-4, equal_nan=True)


def alone(model, example, collator=collate):
    with torch.no_grad():
        return model.eval()(**copy.deepcopy(collator([example])))


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("setup", SETUPS)
@settings(max_examples=4, phases=[Phase.generate])
@given(lengths=st.lists(st.integers(1, 4), min_size=3, max_size=7), batch_size=st.sampled_from([2, 3, 1, 4]))
def test_each_example_is_as_if_run_alone(setup, ranks, lengths, batch_size):
    lengths = [1 + (length + number) % 4 for number, length in enumerate(lengths)]
    model, data, collator, keep = SETUPS[setup](lengths)
    expected = []
    for example in data:
        output, values = alone(model, example, collator), {}
        if setup in ("right", "left", "seq2seq"):
            counted = example["labels"][0 if setup == "seq2seq" else 1 :]
            values = {"loss": output.loss, "label_count": torch.tensor(len(counted))}
        for path in keep:
            name, _, layer = path.partition(".")
            value = output[name][int(layer)] if layer else output[name]
            by_layer = value if setup == "router" else tuple(each[0] for each in value)
            values[path] = by_layer if isinstance(value, tuple) else value[0]
        expected.append(values | ({"labels": example["labels"]} if "labels" in example else {}))

    arguments = setup, lengths, batch_size
    for found in run_on_ranks(ranks, predicted, *arguments) if ranks > 1 else [predicted(*arguments)]:
        assert [list(each) for each in found] == [list(each) for each in expected]
        assert_close(found, expected)


def test_one_pass_is_enough_for_padded_text():
    sizes = []
    model = llama()
    model.register_forward_hook(lambda _, __, output: sizes.append(len(output.logits)))
    outsan.predict(make_trainer(model, texts([3, 9, 5, 7] * 10), args={"per_device_eval_batch_size": 4}))
    assert sizes.count(4) == 10
    assert len(sizes) <= 13


def test_every_example_is_run_whatever_the_sampler():
    trainer = make_trainer(llama(), args=grouped() | {"dataloader_drop_last": True})
    assert_close(outsan.predict(trainer).column("labels"), [each["labels"] for each in texts()])


def from_a_stream():
    data = Stream([each | {"id": number} for number, each in enumerate(texts())])
    return list(outsan.predict(make_trainer(llama()), data, columns="id"))


def test_a_stream():
    for found in (from_a_stream(), *run_on_ranks(2, from_a_stream)):
        assert [each["id"] for each in found] == list(range(7))
        assert_close([each["logits"] for each in found], [alone(llama(), each).logits[0] for each in texts()])


def from_unlike_streams():
    for data in (
        texts()[dist.get_rank() :: 2],
        texts()[: 4 + dist.get_rank()],
        texts()[dist.get_rank() :][:4],
    ):
        with pytest.raises(outsan.OutsanError, match=r"ranks read different examples.*whole dataset"):
            outsan.predict(make_trainer(llama()), Stream(data))


@pytest.mark.newest
def test_a_stream_that_differs_between_ranks_is_refused():
    run_on_ranks(2, from_unlike_streams)


def test_padding_that_is_in_the_dataset_is_cut_too():
    padded = collate(texts())
    data = [{name: value[row] for name, value in padded.items()} for row in range(7)]
    found = outsan.predict(make_trainer(llama()), data)
    assert_close(found.column("logits"), [alone(llama(), each).logits[0] for each in texts()])


def test_a_size_that_equals_the_length_by_chance_is_not_cut():
    model = seeded("bert", "sequence-classification", num_labels=4, problem_type="multi_label_classification")
    data = [each | {"labels": torch.ones(4)} for each in texts([4, 2, 4, 3])]
    found = outsan.predict(make_trainer(model, data))
    assert_close(found.column("logits"), [alone(model, each).logits[0] for each in data])
    assert_close(found.column("labels"), [torch.ones(4)] * 4)


def test_a_sequence_as_long_as_the_model_allows():
    model, data = seeded("gpt2", n_positions=8), texts([8, 7, 8, 7])
    assert_close(outsan.predict(make_trainer(model, data))[1]["logits"], alone(model, data[1]).logits[0])


def test_frames_of_audio():
    model = seeded("wav2vec2", "speech")
    batch = example_batch(model, rows=1)
    wave = batch["input_values"][0]
    data = [
        {"input_values": wave[:n], "attention_mask": torch.ones(n).long()}
        for n in (len(wave), len(wave) // 2) * 2
    ]
    found = outsan.predict(make_trainer(model, data)).column("logits")
    assert len(found[0]) > len(found[1])
    assert_close(found, [alone(model, each).logits[0] for each in data])


def test_padding_that_no_mask_marks():
    data = [{"input_ids": each["input_ids"]} for each in texts()]
    found = outsan.predict(make_trainer(llama(), data)).column("logits")
    assert_close(found, [alone(llama(), each).logits[0] for each in data])


def test_bfloat16_stays():
    found = outsan.predict(make_trainer(llama(**ALL).bfloat16()), keep="hidden_states.-1")
    assert found[0]["hidden_states.-1"].dtype == torch.bfloat16


@pytest.mark.parametrize("collator", [in_blocks, adjacent])
def test_several_rows_per_example(collator):
    found = outsan.predict(make_trainer(llama(), pairs(), data_collator=collator))
    direct = [alone(llama(), each, collator) for each in pairs()]
    assert_close(found.column("logits"), [each.logits for each in direct])
    assert_close(found.column("loss"), [each.loss for each in direct])


def test_preprocessing_applies():
    def top(logits, labels):
        values, indices = logits[:, :-1].topk(3)
        return {"values": values, "indices": indices, "hits": [indices[..., 0] == labels[:, 1:]]}

    found = outsan.predict(make_trainer(llama(), preprocess_logits_for_metrics=top), keep="logits")
    names = [
        "loss",
        "label_count",
        "predictions.values",
        "predictions.indices",
        "predictions.hits.0",
        "labels",
    ]
    assert list(found[0]) == names
    assert_close(
        found.column(names[2]), [alone(llama(), each).logits[0, :-1].topk(3).values for each in texts()]
    )
    plain = outsan.predict(
        make_trainer(llama(), preprocess_logits_for_metrics=lambda *_: _[1]), keep="logits"
    )
    assert_close(plain.column("predictions"), [each["labels"] for each in texts()])


@pytest.mark.parametrize(
    "extra",
    [
        lambda out: out.logits.mean((0, 1)),
        lambda out: out.logits.mean(),
        lambda out: out.logits[out.logits > 0],
        lambda out: list(out.logits[0]),
    ],
    ids=["vector per batch", "number per batch", "packed", "list by token"],
)
def test_a_value_that_cannot_be_split_raises_with_its_path(extra):
    model = Wrapped(lambda out: {"loss": out.loss, "logits": out.logits, "extra": {"value": extra(out)}})
    with pytest.raises(ValueError, match=r"'extra\.value(\.0)?' cannot be split by example.*keep"):
        outsan.predict(make_trainer(model), keep=["logits", "extra"])


def test_a_field_that_only_some_examples_have():
    def edit(out):
        return {"loss": out.loss, "logits": out.logits} | (
            {"image": out.logits[:, 0]} if out.logits.shape[1] > 4 else {}
        )

    trainer = make_trainer(Wrapped(edit), texts([3, 3, 6, 6, 3, 3]))
    found = outsan.predict(trainer, keep=["logits", "image"])
    assert ["image" in each for each in found] == [False, False, True, True, False, False]
    assert found[2]["image"].shape == (32,)
    assert found.column("image")[0] is None
    with pytest.raises(ValueError, match=r"'audio'.*No batch had it"):
        outsan.predict(trainer, keep="audio")


def test_a_model_without_logits_gives_trainers_predictions():
    model = seeded("bert", "question-answering")
    found = outsan.predict(make_trainer(model), texts(labels=False))
    assert_close(
        found.column("predictions.1"), [alone(model, each).end_logits[0] for each in texts(labels=False)]
    )


def test_a_loss_of_another_kind_is_left_out_with_the_reason():
    class Doubled(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            output = model(**inputs)
            return 2 * output.loss, output

    with pytest.warns(outsan.OutsanWarning, match=r"no loss for any example, because .*step gives") as caught:
        assert list(outsan.predict(make_trainer(llama(), cls=Doubled), keep=())[0]) == ["labels"]
    assert sum(each.category is outsan.OutsanWarning for each in caught) == 1


def test_labels_that_the_trainer_does_not_know_of():
    trainer = make_trainer(llama())
    trainer.label_names = []  # As for a PEFT model, up to 4.48.
    with pytest.warns(outsan.OutsanWarning, match=r"no loss.*label_names=\['labels'\]"):
        assert "loss" not in outsan.predict(trainer)[0]


def exchanges_for(examples):
    def counted(*args, **kwargs):
        calls.append(args)
        return all_gather(*args, **kwargs)

    calls, all_gather = [], dist.all_gather
    dist.all_gather = counted
    try:
        outsan.predict(make_trainer(llama(), texts([3, 5, 4, 6] * (examples // 4))), keep=())
    finally:
        dist.all_gather = all_gather
    return len(calls)


@pytest.mark.newest
def test_one_exchange_per_step():
    few, many = (run_on_ranks(2, exchanges_for, examples)[0] for examples in (8, 48))
    assert many - few == 10
