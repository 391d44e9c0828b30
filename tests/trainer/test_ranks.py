"""On real process groups, each example arrives once and in dataset order."""

import multiprocessing
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers

import outsan
from tests.collect.test_spill import files_limited_to
from tests.ranks import run_on_ranks
from tests.same import assert_same, flatten
from tests.trainer import models
from tests.trainer.test_same_as_stock import GENERATE, INPUTS, Stream
from tests.trainers import OWN_LOSS, collate, grouped, has_argument, llama, make_trainer, texts


def pairs(count=5):
    rows = texts([4] * 2 * count)
    return [{"chosen": rows[at], "rejected": rows[count + at]} for at in range(count)]


def in_blocks(examples):
    return collate([each[side] for side in ("chosen", "rejected") for each in examples])


def adjacent(examples):
    return collate([each[side] for each in examples for side in ("chosen", "rejected")])


class SizedStream(Stream):
    def __len__(self):
        return len(self.data)


class OwnSampler(transformers.Trainer):
    def get_test_dataloader(self, data):
        sampler = torch.utils.data.DistributedSampler(data, shuffle=False) if dist.is_initialized() else None
        return torch.utils.data.DataLoader(data, 2, sampler=sampler, collate_fn=collate)


def accelerator_config(**options):
    return {"accelerator_config": options} if has_argument("accelerator_config") else options


# Rows have one length, or the repeats that fill a batch would change how far it is padded.
SAME = texts([4] * 7)
SETUPS = {
    "attentions": lambda: (llama(output_attentions=True), texts([3, 5, 4, 7, 6, 2, 8]), {}),
    "one example": lambda: (llama(), SAME[:1], {}),
    "inputs": lambda: (llama(), SAME, {"args": INPUTS}),
    "no labels": lambda: (llama(), texts([4] * 5, labels=False), {}),
    "preprocess": lambda: (
        llama(),
        SAME,
        {"preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)},
    ),
    "router logits": lambda: (models.mixtral(), SAME[:5], {}),
    "beams": lambda: (models.t5(), SAME[:5], {"cls": transformers.Seq2SeqTrainer, "args": GENERATE}),
    "detection": lambda: (models.detr(), models.detections(), {"data_collator": models.collate_images}),
    "segmentation": lambda: (
        models.mask2former(),
        models.segmentations(),
        {"data_collator": models.collate_images},
    ),
    "pairs in blocks": lambda: (llama(), pairs(), {"data_collator": in_blocks}),
    "adjacent pairs": lambda: (llama(), pairs(), {"data_collator": adjacent}),
    "dispatched stream": lambda: (llama(), Stream(SAME), {}),
    "sharded stream": lambda: (
        llama(),
        SizedStream(SAME),
        {"args": accelerator_config(dispatch_batches=False)},
    ),
    "sharded stream of unknown length": lambda: (
        llama(),
        Stream(SAME),
        {"args": accelerator_config(dispatch_batches=False)},
    ),
    "split batches": lambda: (
        llama(),
        SAME,
        {"args": accelerator_config(split_batches=True) | {"per_device_eval_batch_size": 6}},
    ),
    "grouped by length": lambda: (llama(), SAME, {"args": grouped()}),
    "distributed sampler": lambda: (llama(), SAME, {"cls": OwnSampler}),
    "batch metrics": lambda: (llama(), SAME, {"args": {"batch_eval_metrics": True}}),
    "no concatenation": lambda: (llama(), SAME, {"args": {"eval_do_concat_batches": False}}),
}


def predict(setup, batch_size=2, patched=True, **options):
    model, data, keywords = SETUPS[setup]()
    keywords["args"] = {"per_device_eval_batch_size": batch_size} | keywords.get("args", {})
    trainer = make_trainer(model, **keywords)
    assert trainer.accelerator.num_processes == (dist.get_world_size() if dist.is_initialized() else 1)
    if patched:  # The losses of a batch depend on the repeats in it.
        outsan.patch(trainer, drop=["aux_loss", "loss_dict"], **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", outsan.OutsanWarning)
        if setup in ("router logits", "detection", "segmentation"):
            warnings.filterwarnings("ignore", f"{OWN_LOSS}|The exact loss leaves out")
        output = trainer.predict(
            data, **({"num_beams": 3, "num_return_sequences": 3} if setup == "beams" else {})
        )
    calls = trainer.compute_metrics.calls
    if setup == "batch metrics":
        assert_same(torch.cat([call.predictions for call in calls]).numpy(), output.predictions)
    elif calls:
        assert_same(calls[0].predictions, output.predictions)
    if setup == "no concatenation":
        return np.concatenate(output.predictions), np.concatenate(output.label_ids)
    return output.predictions, output.label_ids, calls[0].inputs if calls and setup == "inputs" else None


def assert_close(actual, expected):
    """A row's last bits depend on the size of its batch."""
    for one, other in zip(flatten(actual), flatten(expected), strict=True):
        if other is None:
            assert one is None
        else:
            assert (one.dtype, one.shape) == (other.dtype, other.shape)
            np.testing.assert_allclose(one, other, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("size", "batch_size"), [(2, 2), (3, 3)])
@pytest.mark.parametrize("setup", SETUPS)
def test_ranks_give_the_result_of_one_process(setup, size, batch_size):
    if not all(has_argument(name) for name in SETUPS[setup]()[2].get("args", {}).keys() - GENERATE.keys()):
        pytest.skip("this version lacks the option")
    expected = predict(setup, batch_size)
    if setup == "router logits":
        assert len(expected[0][1][0]) == 5 * 4
    elif setup == "beams" or "pairs" in setup:
        assert len(expected[0]) == (15 if setup == "beams" else 10)
    for result in run_on_ranks(size, predict, setup, batch_size):
        assert_close(result, expected)


def test_the_plain_trainer_loses_or_repeats_rows():
    assert len(predict("pairs in blocks", patched=False)[0]) == 9
    assert len(run_on_ranks(2, predict, "pairs in blocks", 2, False)[0][0]) == 9
    assert len(run_on_ranks(2, predict, "beams", 2, False)[0][0]) != 15


def evaluate(patched, spill=None):
    trainer = make_trainer(llama(), texts([3, 5, 4, 7, 6]))
    loss = (outsan.patch(trainer, spill=spill, loss="stock") if patched else trainer).evaluate()["eval_loss"]
    return loss, trainer.compute_metrics.last.predictions, trainer.compute_metrics.last.label_ids


def test_the_same_result_where_the_plain_trainer_is_right(tmp_path):
    expected = run_on_ranks(2, evaluate, False)
    assert_same(run_on_ranks(2, evaluate, True), expected)
    assert_same(run_on_ranks(2, evaluate, True, tmp_path), expected)


def predict_rows_that_do_not_divide():
    model = models.Wrapped(lambda out: {"loss": out.loss, "logits": out.logits, "experts": torch.ones(3)})
    trainer = outsan.patch(make_trainer(model))
    with warnings.catch_warnings():
        warnings.simplefilter("error", outsan.OutsanWarning)
        return [[len(each) for each in trainer.predict(SAME[:count]).predictions] for count in (6, 5)]


def test_rows_that_do_not_divide_arrive_whole():
    assert run_on_ranks(2, predict_rows_that_do_not_divide) == [[[6, 9], [5, 9]]] * 2


def predict_with_examples_along_dimension_one():
    model = models.Wrapped(lambda out: {"loss": out.loss, "by layer": out.logits.expand(4, -1, -1, -1)})
    with pytest.warns(outsan.OutsanWarning, match="its dimension 1 has the size of a batch"):
        outsan.patch(make_trainer(model)).predict(SAME[:5])
    cured = make_trainer(model, preprocess_logits_for_metrics=lambda logits, _: logits.transpose(0, 1))
    return outsan.patch(cured).predict(SAME[:5]).predictions.shape


def test_cutting_a_value_whose_examples_may_lie_along_dimension_one_warns():
    assert run_on_ranks(2, predict_with_examples_along_dimension_one) == [(5, 4, 4, 32)] * 2


def predict_with_a_field_on_one_rank(keep):
    extra = {"extra": torch.ones(2)} if dist.get_rank() == 0 else {}
    model = models.Wrapped(lambda out: {"loss": out.loss, "logits": out.logits, **extra})
    with pytest.raises(outsan.OutsanError) as caught:
        outsan.patch(make_trainer(model), keep=keep).predict(SAME)
    return str(caught.value)


@pytest.mark.parametrize(
    ("keep", "message"), [(None, "At 'predictions'"), ("extra", "On rank 1: keep names 'extra'")]
)
def test_a_fault_on_one_rank_is_raised_on_all(keep, message):
    first, second = run_on_ranks(2, predict_with_a_field_on_one_rank, keep, timeout=60)
    assert first == second
    assert message in first


def predict_without_room_on_one_rank(folder):
    trainer = outsan.patch(make_trainer(llama()), spill=folder)
    with (
        files_limited_to(100 if dist.get_rank() else 2**30),
        pytest.raises(OSError, match="On rank 1: Cannot spill"),
    ):
        trainer.predict(SAME)
    return len(trainer.predict(SAME).predictions)


def test_a_full_disk_on_one_rank_is_raised_on_all(tmp_path):
    assert run_on_ranks(2, predict_without_room_on_one_rank, tmp_path, timeout=60) == [7, 7]


def predict_without_filling():
    trainer = outsan.patch(make_trainer(llama(), args=accelerator_config(even_batches=False)))
    with pytest.raises(ValueError, match="3 batches do not go round 2 ranks"):
        trainer.predict(SAME[:5])
    return trainer.predict(SAME).label_ids


@pytest.mark.skipif(not has_argument("accelerator_config"), reason="this version lacks the option")
def test_uneven_batches():
    assert_same(run_on_ranks(2, predict_without_filling)[1], collate(SAME)["labels"].numpy())


class SharedByWorkers(Stream):
    """Each worker takes its part, as torch's manual says. The length is whatever the stream claims."""

    def __init__(self, count, length):
        super().__init__(texts([4] * count))
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(self.data[worker.id :: worker.num_workers] if worker else self.data)


class OneShard(Stream):
    """The second worker gets all of it, and the others run out at once."""

    def __iter__(self):
        return iter(self.data if torch.utils.data.get_worker_info().id == 1 else ())


def predict_a_sharded_stream(stream, workers):
    args = accelerator_config(dispatch_batches=False) | {"dataloader_num_workers": workers}
    trainer = make_trainer(llama(), args=args | {"dataloader_persistent_workers": workers > 0})
    multiprocessing.set_start_method("fork", force=True)  # Or each worker imports everything again.
    stock, result = trainer.predict(stream).label_ids, outsan.patch(trainer).predict(stream)
    return stock.tolist(), result.label_ids.tolist(), result.metrics["test_loss"]


@pytest.mark.parametrize(
    ("stream", "workers", "stock_is_wrong"),
    [
        pytest.param(SharedByWorkers(7, 7), 1, False, id="one worker"),
        pytest.param(Stream(SAME), 1, True, id="no length"),
        pytest.param(SharedByWorkers(8, 8), 2, False, id="two workers with full batches"),
        pytest.param(SharedByWorkers(6, 6), 2, True, id="two workers that each fill a batch"),
        pytest.param(SharedByWorkers(17, 17), 2, False, id="one worker runs out first"),
        pytest.param(OneShard(texts([4] * 9)), 3, True, id="idle workers"),
        pytest.param(SharedByWorkers(11, 3), 0, True, id="too short a length"),
        pytest.param(SharedByWorkers(11, 3), 1, True, id="too short a length and a worker"),
        pytest.param(SharedByWorkers(5, 20), 0, True, id="too long a length"),
    ],
)
def test_a_stream_gives_each_example_once_whatever_its_length_and_workers(stream, workers, stock_is_wrong):
    expected = [example["labels"].tolist() for example in stream.data]
    with torch.no_grad():
        loss = float(llama()(**collate(stream.data)).loss)
    for stock, rows, found in run_on_ranks(2, predict_a_sharded_stream, stream, workers):
        assert sorted(stock) != sorted(expected) or not stock_is_wrong
        assert (rows if workers < 2 else sorted(rows, key=expected.index)) == expected
        assert found == pytest.approx(loss, rel=1e-6)


def evaluate_a_stream_that_the_loop_makes(metrics):
    class Own(transformers.Trainer):
        def evaluation_loop(self, _dataloader, *args, **kwargs):
            return super().evaluation_loop(self.get_test_dataloader(Stream(SAME)), *args, **kwargs)

    args, keywords = accelerator_config(dispatch_batches=False), {} if metrics else {"compute_metrics": None}
    trainer = outsan.patch(make_trainer(llama(), cls=Own, args=args, **keywords))
    with pytest.raises(outsan.OutsanError) if metrics else pytest.warns(outsan.OutsanWarning) as caught:
        trainer.evaluate()
    return str(caught.value if metrics else caught.pop(outsan.OutsanWarning).message)


@pytest.mark.parametrize("metrics", [True, False])
def test_repeats_that_cannot_be_found_reach_no_metric(metrics):
    for message in run_on_ranks(2, evaluate_a_stream_that_the_loop_makes, metrics):
        assert "Return it from get_eval_dataloader" in message


def predict_with_transformers_own_distributed_sampler():
    class Own(transformers.Trainer):
        def get_test_dataloader(self, data):
            sampler = transformers.trainer_pt_utils.DistributedLengthGroupedSampler(2, data)
            return torch.utils.data.DataLoader(data, 2, sampler=sampler, collate_fn=collate)

    return outsan.patch(make_trainer(llama(), cls=Own)).predict(SAME).label_ids


def test_a_distributed_sampler_that_groups_by_length():
    for labels in run_on_ranks(2, predict_with_transformers_own_distributed_sampler):
        assert_same(labels, collate(SAME)["labels"].numpy())


class Batches(list):
    batch_size, drop_last = 2, False


def predict_batches(batches, patched=True):
    class Own(transformers.Trainer):
        def get_test_dataloader(self, data):
            loader = torch.utils.data.DataLoader(data, batch_sampler=Batches(batches), collate_fn=collate)
            return self.accelerator.prepare(loader)

    trainer = make_trainer(llama(), cls=Own)
    try:
        return (outsan.patch(trainer) if patched else trainer).predict(SAME).label_ids.tolist()
    except outsan.OutsanError as error:
        return str(error)


@pytest.mark.parametrize("batches", [[[6, 2], [4]], [[0, 1], [2, 3], [4, 5], [6, 0], [1, 2], [3]]], ids=len)
def test_a_batch_sampler_need_not_give_each_example_once(batches):
    expected = [SAME[position]["labels"].tolist() for batch in batches for position in batch]
    assert run_on_ranks(2, predict_batches, batches) == [expected] * 2


def test_examples_that_accelerate_skips_are_an_error():
    batches = [[0, 1], [2], [3, 4], [5, 6]]
    assert len(run_on_ranks(2, predict_batches, batches, False)[0]) < 7
    for message in run_on_ranks(2, predict_batches, batches):
        assert "accelerate has skipped examples" in message


def evaluate_with_inputs_at_each_step(patched):
    trainer = make_trainer(llama(), texts(), args=INPUTS | {"batch_eval_metrics": True})
    (outsan.patch(trainer) if patched else trainer).evaluate()
    return [(dict(call.inputs), call.label_ids) for call in trainer.compute_metrics.calls]


@pytest.mark.skipif(not has_argument("batch_eval_metrics"), reason="this version lacks the option")
def test_the_inputs_of_each_step_line_up_with_its_labels():
    inputs, labels = run_on_ranks(2, evaluate_with_inputs_at_each_step, False)[0][0]
    assert (len(inputs["input_ids"]), len(labels)) == (2, 4)
    for steps in run_on_ranks(2, evaluate_with_inputs_at_each_step, True):
        for (inputs, labels), examples in zip(steps, (texts()[:4], texts()[4:]), strict=True):
            expected = collate(examples)
            assert_same(labels, expected["labels"])
            assert_same(inputs["labels"], expected["labels"])
            assert_same(inputs["attention_mask"], expected["attention_mask"])
            assert_same(inputs["input_ids"].clamp(min=0), expected["input_ids"])
