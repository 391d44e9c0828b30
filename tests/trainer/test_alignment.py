"""Entry `i` of every field belongs to one example, and lists are joined by what they hold, not by name."""

import multiprocessing
import random
import time
import warnings

import numpy as np
import pytest
import torch
import transformers

import outsan
from outsan import OutsanWarning
from tests.ranks import run_on_ranks
from tests.same import assert_same
from tests.trainer import models
from tests.trainer.models import Wrapped
from tests.trainer.test_same_as_stock import GENERATE, INPUTS, Stream
from tests.trainers import (
    OWN_LOSS,
    batches,
    collate,
    grouped,
    groups_evaluation,
    has_argument,
    llama,
    make_trainer,
    run_directly,
    stack,
    texts,
)

pytestmark = pytest.mark.filterwarnings(f"ignore:{OWN_LOSS}")

DATA = texts([2, 9, 3, 8, 4, 7, 5, 6, 2, 9, 4])
LABELS = stack(example["labels"][None] for example in DATA)


@pytest.fixture
def grouping():
    if not groups_evaluation():
        pytest.skip("this version does not group evaluation by length")
    return grouped()


class Echo(torch.nn.Module):
    """Predicts each token perfectly. Its loss is the mean first token, so a loss can be traced to a batch."""

    def __init__(self, extra=lambda ids: {}):
        super().__init__()
        self.extra = extra

    def forward(self, input_ids, attention_mask, labels):
        logits = torch.nn.functional.one_hot(input_ids, 32).float()
        return {"loss": input_ids[:, 0].float().mean(), "logits": logits, **self.extra(input_ids)}


def labelled_tokens(logits, labels):
    return logits.argmax(-1)[labels != -100]


def test_flattened_predictions_stay_beside_their_labels(grouping):
    def accuracy(evaluation):
        return {
            "accuracy": np.mean(evaluation.predictions == evaluation.label_ids[evaluation.label_ids != -100])
        }

    keywords = {"preprocess_logits_for_metrics": labelled_tokens, "compute_metrics": accuracy}
    trainer = make_trainer(Echo(), DATA[:10], args=grouping, **keywords)
    assert trainer.evaluate()["eval_accuracy"] == 1.0
    assert outsan.patch(trainer).evaluate()["eval_accuracy"] == 1.0


def test_what_cannot_be_sorted_is_run_again_in_order_and_is_not_grouped_from_then_on(grouping):
    class Steps(transformers.TrainerCallback):
        def on_prediction_step(self, *_, **__):
            steps[-1] += 1

    keywords = {"preprocess_logits_for_metrics": labelled_tokens, "callbacks": [Steps]}
    trainer, steps = make_trainer(Echo(), args=grouping, **keywords), [0]
    assert trainer.predict(DATA).predictions.tolist() != LABELS[LABELS != -100].tolist()
    outsan.patch(trainer)
    for _ in range(2):
        steps.append(0)
        assert_same(trainer.predict(DATA).predictions, LABELS[LABELS != -100])
    assert steps == [6, 12, 6]


def test_packed_tokens_are_not_sorted_although_every_batch_divides_and_most_have_one_length(grouping):
    # Sorted by length, one batch has 4 and 2 tokens. The other 19 look as if they had been padded.
    data = texts([4, 2, 2, 2] * 9 + [2] * 4)
    trainer = make_trainer(Echo(), args=grouping, preprocess_logits_for_metrics=labelled_tokens)
    result = outsan.patch(trainer).predict(data)
    assert_same(result.predictions, torch.cat([each["labels"] for each in data]).numpy())


def flattened_tokens_of_a_stream():
    args = {"accelerator_config": {"dispatch_batches": False}}
    trainer = make_trainer(
        Echo(), args=args, preprocess_logits_for_metrics=lambda x, _: x.argmax(-1).flatten()
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error", OutsanWarning)
        warnings.filterwarnings("ignore", OWN_LOSS)
        return outsan.patch(trainer).predict(Stream(texts([5, 5, 3, 3, 2, 2, 5]))).predictions.tolist()


@pytest.mark.skipif(not has_argument("accelerator_config"), reason="this version lacks the option")
def test_the_fillers_of_a_stream_are_cut_from_flattened_tokens():
    tokens = torch.cat([example["labels"] for example in texts([5, 5, 3, 3, 2, 2, 5])]).tolist()
    assert run_on_ranks(2, flattened_tokens_of_a_stream) == [tokens] * 2


def repeated_rows_of_a_small_dataset():
    model = Echo(lambda ids: {"twice": ids[:, 0].repeat_interleave(2)})
    trainer = outsan.patch(make_trainer(model, args={"per_device_eval_batch_size": 4}), keep="twice")
    return trainer.predict(DATA[:2]).predictions.tolist()


def test_a_batch_that_holds_the_whole_dataset_twice():
    assert run_on_ranks(2, repeated_rows_of_a_small_dataset) == [LABELS[:2, 0].repeat(2).tolist()] * 2


def test_batches_that_are_not_concatenated_are_in_dataset_order(grouping):
    trainer = make_trainer(Echo(), args=grouping | {"eval_do_concat_batches": False})
    expected = [batch["labels"].tolist() for batch in batches(DATA)]
    assert [batch.tolist() for batch in trainer.predict(DATA).label_ids] != expected
    assert [batch.tolist() for batch in outsan.patch(trainer).predict(DATA).label_ids] == expected


def dispatched_and_grouped():
    args = grouped() | {"accelerator_config": {"dispatch_batches": True}, "per_device_eval_batch_size": 1}
    data = texts([4] * 7)
    return outsan.patch(make_trainer(Echo(), args=args)).predict(data).label_ids, collate(data)["labels"]


def test_dispatched_batches_are_in_dataset_order(grouping):
    for found, expected in run_on_ranks(2, dispatched_and_grouped):
        assert found.tolist() == expected.tolist()


def test_preprocessing_may_return_nothing():
    trainer = make_trainer(Echo(), preprocess_logits_for_metrics=lambda *_: None)
    result = outsan.patch(trainer).predict(DATA)
    assert (result.predictions, trainer.compute_metrics.calls) == (None, [])
    assert_same(result.label_ids, LABELS)


def losses_when_grouped():
    trainer = make_trainer(Echo(), DATA, args=grouped() | INPUTS | {"per_device_eval_batch_size": 1})
    outsan.patch(trainer).evaluate()
    seen = trainer.compute_metrics.last
    return seen.losses, seen.label_ids, seen.inputs


@pytest.mark.skipif(not has_argument("include_for_metrics"), reason="this version gives no losses")
@pytest.mark.parametrize("ranks", [1, 2])
def test_losses_and_inputs_are_sorted_with_the_rest(grouping, ranks):
    for losses, labels, inputs in (
        run_on_ranks(2, losses_when_grouped) if ranks > 1 else [losses_when_grouped()]
    ):
        assert_same(labels, LABELS)
        assert_same(inputs, LABELS)
        assert losses.tolist() == LABELS[:, 0].tolist()


def test_a_vector_per_batch_stays_whole_and_in_batch_order(grouping):
    firsts = []

    class Note(transformers.TrainerCallback):
        def on_prediction_step(self, *_, **__):
            firsts.append(latest[-1])

    def extra(ids):
        latest.append(int(ids[0, 0]))
        return {"usage": ids[0, 0] + torch.arange(2)}

    latest = []
    result = outsan.patch(make_trainer(Echo(extra), args=grouping, callbacks=[Note])).predict(DATA[:10])
    assert_same(result.label_ids, LABELS[:10])
    assert result.predictions[1].tolist() == [first + step for first in firsts for step in range(2)]


def slow_at_first(examples):
    time.sleep(
        0.3 * (torch.utils.data.get_worker_info() is not None and torch.utils.data.get_worker_info().id == 0)
    )
    return collate(examples)


@pytest.mark.skipif(not has_argument("dataloader_in_order"), reason="this version lacks the option")
@pytest.mark.skipif(
    multiprocessing.get_start_method() != "fork", reason="other workers take seconds to start"
)
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_that_deliver_out_of_order(grouping, persistent):
    args = {
        "dataloader_in_order": False,
        "dataloader_num_workers": 2,
        "dataloader_persistent_workers": persistent,
    }
    trainer = make_trainer(Echo(), DATA[:7], args=grouping | args, data_collator=slow_at_first)
    trainer.evaluate()
    for _ in range(2):
        outsan.patch(trainer).evaluate()
        assert_same(trainer.compute_metrics.last.label_ids, LABELS[:7])


def packed_tokens(lengths, stream, args, collator=collate, per_example=None):
    def first_tokens(ids):
        return {"mean": ids[:, 0].float().mean()}

    def packed(both, labels):
        return labelled_tokens(both[0], labels), both[1]

    args = args | ({"accelerator_config": {"dispatch_batches": False}} if stream else {})
    keywords = {"preprocess_logits_for_metrics": packed, "data_collator": collator}
    trainer = outsan.patch(make_trainer(Echo(first_tokens), args=args, **keywords), per_example=per_example)
    try:
        trainer.evaluate(Stream(texts(lengths)) if stream else texts(lengths))
    except outsan.OutsanError as error:
        return str(error)
    calls = trainer.compute_metrics.calls
    fields = zip(*((*call.predictions, getattr(call, "losses", None)) for call in calls), strict=True)
    return [[each for part in field if part is not None for each in part.tolist()] for field in fields]


@pytest.mark.parametrize("args", [{}, INPUTS, {"batch_eval_metrics": True}], ids=["", "losses", "each step"])
@pytest.mark.parametrize("stream", [False, True], ids=["dataset", "stream"])
def test_a_batch_whose_fillers_cannot_be_cut_is_run_without_them(stream, args):
    if not all(map(has_argument, [*args, *["accelerator_config"] * stream])):
        pytest.skip("this version lacks the option")
    # The last batch has an example of 3 tokens and a filler of 1, so its 4 rows would divide by 2.
    lengths = [1, 3, 2, 2, 3]
    data = texts(lengths)
    for tokens, means, losses in run_on_ranks(2, packed_tokens, lengths, stream, args):
        assert tokens == torch.cat([example["labels"] for example in data]).tolist()
        assert means == [float(batch["labels"][:, 0].float().mean()) for batch in batches(data)]
        assert len(losses) == 5 * ("include_for_metrics" in args)


def test_fillers_that_can_be_neither_cut_nor_left_out_are_refused():
    for message in run_on_ranks(2, packed_tokens, [1, 3, 2, 2, 4], False, {}, only_pairs, ()):
        assert "cannot be cut from 'predictions.0'" in message
        assert "Drop that value" in message


def by_example(ids):
    return {"boxes": tuple(row[:1] + torch.arange(3) for row in ids)}


@pytest.mark.parametrize("count", [4, 5])
def test_a_tuple_with_one_tensor_per_example(count):
    trainer, expected = make_trainer(Echo(by_example)), [row[0] + np.arange(3) for row in LABELS[:count]]
    assert len(trainer.predict(DATA[:count]).predictions[1]) < count
    assert_same(outsan.patch(trainer).predict(DATA[:count]).predictions[1], expected)


def test_a_name_does_not_make_a_list_per_example():
    model = Echo(lambda ids: {"image": {"pooler_output": (ids[:, :2], ids[:, :2] + 1)}})
    trainer = make_trainer(model)
    expected = trainer.predict(DATA[:4]).predictions
    assert_same(outsan.patch(trainer).predict(DATA[:4]).predictions, expected)


def test_a_stream_is_measured_without_reading_it_again():
    class Once(Stream):
        def __iter__(self):
            data, self.data = self.data, None
            return iter(data)

    predictions = outsan.patch(make_trainer(Echo(by_example))).predict(Once(texts([4] * 4))).predictions
    assert [int(entry[0]) for entry in predictions[1]] == [int(each["labels"][0]) for each in texts([4] * 4)]


def lists_at_each_step():
    trainer = make_trainer(Echo(by_example), DATA[:7], args={"batch_eval_metrics": True})
    outsan.patch(trainer, keep="boxes").evaluate()
    return [[int(entry[0]) for entry in call.predictions] for call in trainer.compute_metrics.calls]


@pytest.mark.skipif(not has_argument("batch_eval_metrics"), reason="this version lacks the option")
def test_metrics_at_each_step_get_one_entry_per_example():
    assert run_on_ranks(2, lists_at_each_step) == [[LABELS[:4, 0].tolist(), LABELS[4:7, 0].tolist()]] * 2


def test_measuring_leaves_no_trace():
    class Counting(transformers.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            self.sizes["eval"].append(len(inputs["labels"]))
            self.steps += 1
            return super().compute_loss(model, inputs, *args, **kwargs)

    def noisy(examples):
        sizes.append(len(examples))
        random.random(), np.random.rand(), torch.rand(())
        return collate(examples)

    def run(prepare):
        trainer = make_trainer(Echo(by_example), cls=Counting, data_collator=noisy)
        trainer.sizes, trainer.steps = {"eval": []}, 0
        prepare(trainer).predict(DATA[:4])
        return trainer.sizes, trainer.steps, random.random(), np.random.rand(), torch.rand(())

    sizes = []
    assert run(outsan.patch) == run(lambda trainer: trainer)
    assert sizes == [2, 2, 1, 2, 2]


def only_pairs(examples):
    assert len(examples) == 2
    return collate(examples)


def test_a_list_that_cannot_be_measured_has_to_be_declared():
    trainer = make_trainer(Echo(by_example), data_collator=only_pairs)
    stock = trainer.predict(DATA[:4]).predictions
    with pytest.raises(outsan.OutsanError, match=r"(?s)AssertionError.*per_example='predictions\.1'"):
        outsan.patch(trainer).predict(DATA[:4])
    assert_same(outsan.patch(trainer, per_example=()).predict(DATA[:4]).predictions, stock)


@pytest.mark.parametrize(
    ("path", "options", "preprocess", "pick"),
    [
        ("boxes", {}, None, lambda found: found[1]),
        ("predictions.1", {}, None, lambda found: found[1]),
        ("boxes", {"drop": "logits"}, None, lambda found: found),
        ("boxes", {"keep": "boxes"}, None, lambda found: found),
        ("boxes", {"keep": ["logits", "boxes"]}, None, lambda found: found["boxes"]),
        (
            "predictions.new",
            {},
            lambda both, _: {"new": [box + 0 for box in both[1]]},
            lambda found: found["new"],
        ),
    ],
)
def test_per_example_names_a_list(path, options, preprocess, pick):
    trainer = make_trainer(
        Echo(by_example), data_collator=only_pairs, preprocess_logits_for_metrics=preprocess
    )
    found = outsan.patch(trainer, per_example=path, **options).predict(DATA[:4]).predictions
    assert_same(pick(found), [row[0] + np.arange(3) for row in LABELS[:4]])


def test_per_example_names_labels_and_only_those_count():
    data = models.segmentations((2, 2, 2, 2))
    trainer = make_trainer(models.mask2former(), data, data_collator=models.collate_images)
    found = (
        outsan.patch(trainer, keep="class_queries_logits", per_example="class_labels").predict(data).label_ids
    )
    by_name = dict(zip(trainer.label_names, found, strict=True))
    assert_same(by_name["class_labels"], [each["class_labels"].numpy() for each in data])
    assert [mask.shape for mask in by_name["mask_labels"]] == [(4, 64, 64)] * 2


@pytest.mark.parametrize(
    ("path", "message"), [("box", "'box', which is not there.*boxes"), ("logits", "which is a Tensor")]
)
def test_per_example_must_name_a_list(path, message):
    with pytest.raises(ValueError, match=f"per_example names .*{message}"):
        outsan.patch(make_trainer(Echo(by_example)), per_example=path).predict(DATA)


def test_a_list_that_is_named_need_not_be_kept():
    trainer = outsan.patch(make_trainer(Echo(by_example)), keep="logits", per_example="boxes")
    assert len(trainer.predict(DATA).predictions) == len(DATA)


def test_pad_makes_generated_rows_decodable():
    def predict(**options):
        args = INPUTS | {"predict_with_generate": True}
        trainer = make_trainer(llama(), DATA, cls=transformers.Seq2SeqTrainer, args=args)
        outsan.patch(trainer, **options).evaluate(max_new_tokens=25, min_new_tokens=25)
        return trainer.compute_metrics.last

    default, padded = predict(), predict(pad=31)
    for name in ("predictions", "inputs"):
        assert (getattr(default, name) == -100).any()
        assert_same(
            getattr(padded, name), np.where(getattr(default, name) == -100, 31, getattr(default, name))
        )
    assert_same(padded.label_ids, default.label_ids)


def test_pad_leaves_floats_alone():
    expected = stack(output.logits for output in run_directly(llama(), DATA))
    assert_same(outsan.patch(make_trainer(llama()), pad=0).predict(DATA).predictions, expected)


def test_the_scores_of_each_generated_token_can_be_kept():
    options = {"max_length": 10, "return_dict_in_generate": True, "output_scores": True}
    trainer = make_trainer(llama(), cls=transformers.Seq2SeqTrainer, args=GENERATE)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="transformers")
        scores = outsan.patch(trainer, keep="scores").predict(texts(), **options).predictions
        direct = [
            llama().generate(b["input_ids"], attention_mask=b["attention_mask"], **options)
            for b in batches(texts())
        ]
    assert len({len(output.scores) for output in direct}) > 1
    assert_same(np.stack(scores, 1), stack(torch.stack(output.scores, 1) for output in direct))


def test_a_value_that_generate_gives_only_on_request_names_the_flags():
    trainer = make_trainer(models.t5(), cls=transformers.Seq2SeqTrainer, args=GENERATE)
    with pytest.raises(
        ValueError, match=r"'sequences_scores'.*return_dict_in_generate=True.*output_scores.*num_beams"
    ):
        outsan.patch(trainer, keep="sequences_scores").predict(texts())


def test_examples_along_another_dimension_are_joined_there():
    model = Wrapped(lambda out: {"loss": out.loss, "streams": torch.stack([out.logits, -out.logits])})
    logits = stack(output.logits for output in run_directly(llama(), texts([4] * 6)))
    assert make_trainer(model).predict(texts([4] * 6)).predictions.shape[:2] == (6, 2)
    with pytest.warns(OutsanWarning, match="joined along dimension 1"):
        assert_same(
            outsan.patch(make_trainer(model)).predict(texts([4] * 6)).predictions, np.stack([logits, -logits])
        )


def packed_under_a_distributed_sampler(count, shuffle, only=None):
    class Sampler(torch.utils.data.DistributedSampler):
        def __len__(self):
            return only or super().__len__()

        def __iter__(self):
            return iter(list(super().__iter__())[:only])

    class Own(transformers.Trainer):
        def get_test_dataloader(self, data):
            return torch.utils.data.DataLoader(
                data, 2, sampler=Sampler(data, shuffle=shuffle), collate_fn=collate
            )

    trainer = make_trainer(Echo(), cls=Own, preprocess_logits_for_metrics=labelled_tokens)
    try:
        result = outsan.patch(trainer).predict(DATA[:count])
    except outsan.OutsanError as error:
        return str(error)
    return result.predictions.tolist(), [row[row != -100].tolist() for row in result.label_ids]


@pytest.mark.parametrize(("count", "shuffle"), [(8, False), (5, True), (7, False), (1, False)])
def test_what_cannot_be_sorted_is_read_in_order_under_a_distributed_sampler(count, shuffle):
    rows = [example["labels"].tolist() for example in DATA[:count]]
    expected = [token for row in rows for token in row], rows
    assert run_on_ranks(2, packed_under_a_distributed_sampler, count, shuffle) == [expected] * 2


def test_a_distributed_sampler_that_picks_examples_is_not_replaced():
    for message in run_on_ranks(2, packed_under_a_distributed_sampler, 11, False, 4):
        assert "cannot be put in dataset order" in message


def with_batches_of_one_size(name, args=None):
    def extra(ids):
        return {"first": ids[:, 0], "range": torch.stack([ids[:, 0].min(), ids[:, 0].max() + 1])}

    trainer = make_trainer(Echo(extra), args=args, data_collator=only_pairs)
    try:
        return outsan.patch(trainer, keep=name).predict(DATA[: 7 if args is None else 8]).predictions.tolist()
    except outsan.OutsanError as error:
        return str(error)


def test_rows_are_measured_by_rotation_where_no_other_batch_size_runs():
    assert run_on_ranks(2, with_batches_of_one_size, "first") == [LABELS[:7, 0].tolist()] * 2
    for message in run_on_ranks(2, with_batches_of_one_size, "range"):
        assert "cannot be cut from 'predictions'" in message


def test_a_vector_as_long_as_the_only_batch_size_is_not_sorted(grouping):
    pairs = LABELS[:8, 0].reshape(4, 2)
    assert with_batches_of_one_size("first", grouping) == LABELS[:8, 0].tolist()
    assert with_batches_of_one_size("range", grouping) == [n for p in pairs for n in (p.min(), p.max() + 1)]


def listed(entries):
    def extra(ids):
        return {"images": [row[0] + torch.arange(3) for row in ids for _ in range(entries or row[0] % 3)]}

    try:
        return outsan.patch(make_trainer(Echo(extra)), keep="images").predict(DATA[:7]).predictions
    except outsan.OutsanError as error:
        return str(error)


def test_a_list_needs_as_many_entries_for_each_example():
    for found in (listed(2), *run_on_ranks(2, listed, 2)):
        assert [int(entry[0]) for entry in found] == LABELS[:7, 0].repeat(2).tolist()
    for message in (listed(None), *run_on_ranks(2, listed, None)):
        assert "cannot be matched to examples" in message
