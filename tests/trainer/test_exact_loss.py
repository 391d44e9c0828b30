"""The exact loss against each example run alone, with the model's own loss."""

import math

import numpy as np
import peft
import pytest
import torch
import transformers
from torch.nn import functional

import outsan
from outsan.testing import tiny_model
from tests.ranks import run_on_ranks
from tests.trainer import models
from tests.trainer.test_same_as_stock import GENERATE, INPUTS, Stream
from tests.trainers import collate, grouped, has_argument, llama, make_trainer, texts


def sharp(model):
    """A new model's logits are almost flat, and every way of averaging its loss gives about the same."""
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(8 if weight.ndim > 1 else 1)
    return model.eval()


def labelled(make):
    return [example | make(number, example["input_ids"]) for number, example in enumerate(texts())]


def collate_any(examples):
    scalars = {
        name: torch.stack([each[name] for each in examples]) for name, v in examples[0].items() if not v.ndim
    }
    return (
        collate([{name: value for name, value in each.items() if value.ndim} for each in examples]) | scalars
    )


def bert(task, **config):
    return sharp(tiny_model("bert", task, **config))


def tokens(shift):
    return lambda example: int((example["labels"][shift:] != -100).sum())


# The model, the data, and how many labels an example has.
TASKS = {
    "causal": lambda: (sharp(llama()), texts(), tokens(1)),
    "seq2seq": lambda: (models.t5(), texts(), tokens(0)),
    "masked": lambda: (
        bert("masked"),
        labelled(lambda number, ids: {"labels": ids.where(torch.arange(len(ids)) < number, -100)}),
        tokens(0),
    ),
    "classes": lambda: (
        bert("sequence-classification"),
        labelled(lambda number, _: {"labels": torch.tensor(number % 2)}),
        lambda _: 1,
    ),
    "regression": lambda: (
        bert("sequence-classification", num_labels=1),
        labelled(lambda number, _: {"labels": torch.tensor(number / 3)}),
        lambda _: 1,
    ),
    "multi-label": lambda: (
        bert("sequence-classification", num_labels=2, problem_type="multi_label_classification"),
        labelled(lambda number, _: {"labels": torch.tensor([number % 2, number % 3 // 2]).float()}),
        lambda _: 2,
    ),
}


def one_at_a_time(model, data, count):
    with torch.no_grad():
        losses = [float(model(**collate_any([example])).loss) for example in data]
    counts = [count(example) for example in data]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True) if count) / sum(
        counts
    ), losses


def evaluate(task, batch_size, loss="auto", metrics=True, **args):
    model, data, _ = TASKS[task]()
    keywords = {} if metrics else {"compute_metrics": None}
    args = {"per_device_eval_batch_size": batch_size} | INPUTS | args
    trainer = outsan.patch(
        make_trainer(model, data, args=args, data_collator=collate_any, **keywords), loss=loss
    )
    found = trainer.evaluate()["eval_loss"]
    return found, getattr(trainer.compute_metrics.last, "losses", None) if metrics else None


@pytest.mark.parametrize("task", TASKS)
def test_the_loss_and_each_examples_own(task):
    expected, each = one_at_a_time(*TASKS[task]())
    assert run_on_ranks(2, evaluate, task, 3, "stock")[0][0] != pytest.approx(expected, rel=1e-5)
    results = [evaluate(task, 1), evaluate(task, 3, **grouped()), evaluate(task, 3, metrics=False)]
    for loss, losses in results + run_on_ranks(2, evaluate, task, 3):
        assert loss == pytest.approx(expected, rel=1e-5)
        if losses is not None:
            np.testing.assert_allclose(losses, each, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    "args",
    [
        {"prediction_loss_only": True},
        {"batch_eval_metrics": True},
        {"eval_do_concat_batches": False},
        {"eval_accumulation_steps": 2},
        {"average_tokens_across_devices": True},
    ],
    ids=lambda args: next(iter(args)),
)
def test_other_arguments_change_nothing(args):
    if not has_argument(*args):
        pytest.skip("this version lacks the option")
    expected = pytest.approx(one_at_a_time(*TASKS["causal"]())[0], rel=1e-5)
    assert [losses_with(args), *run_on_ranks(2, losses_with, args)] == [(expected, expected)] * 3


def losses_with(args):
    trainer = outsan.patch(make_trainer(sharp(llama()), args=args), loss="exact")
    return trainer.evaluate()["eval_loss"], trainer.predict(texts()).metrics["test_loss"]


def exact(model, data=None, **keywords):
    return outsan.patch(make_trainer(model, data, **keywords), loss="exact").evaluate()["eval_loss"]


@pytest.mark.parametrize("shift", [0, 1])
def test_label_smoothing(shift):
    model = sharp(llama()) if shift else bert("masked")
    with torch.no_grad():
        logits = [
            model(example["input_ids"][None]).logits[0, : len(example["labels"]) - shift]
            for example in texts()
        ]
    labels = torch.cat([example["labels"][shift:] for example in texts()])
    expected = functional.cross_entropy(torch.cat(logits), labels, label_smoothing=0.2)
    assert exact(model, args={"label_smoothing_factor": 0.2}) == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.parametrize("metrics", [{}, {"compute_metrics": None}])
def test_while_generating(metrics):
    found = exact(models.t5(), cls=transformers.Seq2SeqTrainer, args=GENERATE, **metrics)
    assert found == pytest.approx(one_at_a_time(*TASKS["seq2seq"]())[0], rel=1e-5)


class Confident(torch.nn.Module):
    """Gives the label a logit of 0, and each of 2**17 other classes one of -17."""

    def forward(self, input_ids, attention_mask, labels):
        logits = torch.full((*labels.shape, 2**17 + 1), -17.0).scatter(-1, labels[..., None], 0.0)
        return {"loss": functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


def test_the_small_probabilities_of_a_large_vocabulary_count():
    trainer = make_trainer(Confident(), texts([2] * 2), compute_metrics=None)
    expected = pytest.approx(math.log1p(2**17 * math.exp(-17)), abs=1e-5)
    assert trainer.evaluate()["eval_loss"] != expected
    assert outsan.patch(trainer, loss="exact").evaluate()["eval_loss"] == expected


def test_question_answering():
    model = bert("question-answering")
    data = [
        {
            "input_ids": each["input_ids"],
            "start_positions": torch.tensor(number % 3),
            "end_positions": torch.tensor(3),
        }
        for number, each in enumerate(texts([5] * 7))
    ]
    expected = one_at_a_time(model, data, lambda _: 1)[0]
    assert exact(model, data, data_collator=collate_any) == pytest.approx(expected, rel=1e-5)


def test_an_answer_whose_end_was_truncated():
    model, rows = bert("question-answering"), [each["input_ids"] for each in texts([5] * 4)]
    ends = [3, 9, 3, 4]
    data = [
        {"input_ids": ids, "start_positions": torch.tensor(1), "end_positions": torch.tensor(end)}
        for ids, end in zip(rows, ends, strict=True)
    ]
    with torch.no_grad():
        output = model(torch.stack(rows))
    terms = [-row.log_softmax(0)[1] for row in output.start_logits]
    terms += [-row.log_softmax(0)[end] for row, end in zip(output.end_logits, ends, strict=True) if end < 5]
    assert exact(model, data, data_collator=collate_any) == pytest.approx(float(sum(terms)) / 7, rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_learned_prompt_predicts_the_first_label(dtype):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model, data = peft.get_peft_model(sharp(llama()), config).to(dtype).eval(), texts([20, 30, 25])
    args = {"label_names": ["labels"], "per_device_eval_batch_size": 1}
    expected = one_at_a_time(model, data, tokens(0))[0]
    assert exact(model, data, args=args) == pytest.approx(expected, rel=1e-5)


def test_preprocessing_may_edit_the_logits_and_labels():
    def preprocess(logits, labels):
        labels[labels == -100], logits[..., 3] = 0, -1e4
        return logits.argmax(-1)

    found = exact(sharp(llama()), preprocess_logits_for_metrics=preprocess)
    assert found == pytest.approx(one_at_a_time(*TASKS["causal"]())[0], rel=1e-5)


def test_labels_need_not_be_the_first_of_the_label_names():
    found = exact(sharp(llama()), args={"label_names": ["attention_mask", "labels"]})
    assert found == pytest.approx(one_at_a_time(*TASKS["causal"]())[0], rel=1e-5)


class NearlyRight(torch.nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def forward(self, input_ids, attention_mask, labels):
        logits = labels + 1e-3
        return {"loss": self.loss(logits, labels.float()), "logits": logits}


def test_a_small_loss_is_confirmed_as_closely_as_a_large_one():
    assert exact(NearlyRight(functional.mse_loss), texts([4] * 4)) == pytest.approx(1e-6, rel=1e-2)
    with pytest.raises(outsan.OutsanError, match="no exact loss"):
        exact(NearlyRight(functional.huber_loss), texts([4] * 4))


@pytest.mark.skipif(not has_argument("average_tokens_across_devices"), reason="this version lacks the option")
@pytest.mark.parametrize("average", [True, False])
def test_a_loss_that_divides_by_num_items_in_batch(average):
    expected = pytest.approx(one_at_a_time(*TASKS["causal"]())[0], rel=1e-5)
    assert [with_a_loss_function(average), *run_on_ranks(2, with_a_loss_function, average)] == [expected] * 3


def with_a_loss_function(average):
    def loss(output, labels, num_items_in_batch=None):
        logits, labels = output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        count = (labels != -100).sum() if num_items_in_batch is None else num_items_in_batch
        return functional.cross_entropy(logits, labels, reduction="sum") / count

    return exact(sharp(llama()), compute_loss_func=loss, args={"average_tokens_across_devices": average})


def test_data_parallel_averages_the_means_of_its_replicas():
    class Replicas(transformers.Trainer):
        """What DataParallel returns on two GPUs."""

        def compute_loss(self, model, inputs, return_outputs=False, **_):
            halves = zip(*(value.chunk(2) for value in inputs.values()), strict=True)
            outputs = [model(**dict(zip(inputs, half, strict=True))) for half in halves]
            logits = torch.cat([each.logits for each in outputs])
            return torch.stack([each.loss for each in outputs]), {"logits": logits}

        def _wrap_model(self, model, *_, **__):
            return model

    trainer = make_trainer(sharp(llama()), cls=Replicas)
    trainer.args._n_gpu = 2
    found = outsan.patch(trainer, loss="exact").evaluate()["eval_loss"]
    assert found == pytest.approx(one_at_a_time(*TASKS["causal"]())[0], rel=1e-5)


@pytest.mark.parametrize("mixed", [True, False])
def test_bfloat16(mixed):
    model = sharp(llama())
    found = exact(model, args={"bf16": True}) if mixed else exact(model.bfloat16())
    assert found == pytest.approx(one_at_a_time(*TASKS["causal"]())[0], rel=1e-2)


def side_by_side(examples):
    """Two rows per example, so that the rows of a batch are not its examples."""
    return collate([*examples, *examples])


def with_fillers(stream):
    data = texts([4] * 5)
    return exact(
        sharp(llama()),
        Stream(data) if stream else data,
        data_collator=collate if stream else side_by_side,
        train_dataset=None,
    )


@pytest.mark.parametrize("stream", [True, False])
def test_fillers_never_count(stream):
    expected = one_at_a_time(sharp(llama()), texts([4] * 5), tokens(1))[0]
    assert run_on_ranks(2, with_fillers, stream) == [pytest.approx(expected, rel=1e-5)] * 2


def test_a_subclass_reads_the_exact_loss_from_trainers_loop():
    class Own(transformers.Trainer):
        def evaluation_loop(self, *args, **kwargs):
            output = super().evaluation_loop(*args, **kwargs)
            output.metrics["eval_loss"] *= 2
            return output

    assert exact(sharp(llama()), cls=Own) == pytest.approx(2 * one_at_a_time(*TASKS["causal"]())[0], rel=1e-5)


def test_the_router_loss_is_left_out_with_a_warning():
    model = models.mixtral()
    with pytest.warns(outsan.OutsanWarning, match="aux_loss"):
        found = exact(model, compute_metrics=None)
    model.config.output_router_logits = False
    assert found == pytest.approx(one_at_a_time(model, texts(), tokens(1))[0], rel=1e-6)


class Weighted(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        output = model(**inputs)
        # Only the last example has this length, so only a look at every batch finds the weights.
        weights = torch.arange(32.0) if inputs["labels"].shape[1] == 8 else None
        logits, labels = output.logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten()
        return functional.cross_entropy(logits, labels, weights), output


def with_weighted_classes():
    with pytest.raises(
        outsan.OutsanError, match=r"step gives .* but shifted cross-entropy gives .*loss='stock'"
    ):
        exact(sharp(llama()), cls=Weighted)
    return True


def test_another_loss_raises_on_all_ranks():
    assert [with_weighted_classes(), *run_on_ranks(2, with_weighted_classes, timeout=60)] == [True] * 3


def test_a_loss_without_logits_raises():
    with pytest.raises(outsan.OutsanError, match="no logits and labels that fit"):
        exact(models.detr(), models.detections(), data_collator=models.collate_images)


def test_a_loop_that_is_not_trainers_raises():
    class Own(transformers.Trainer):
        def evaluation_loop(self, dataloader, *args, **kwargs):
            return [self.prediction_step(self.model, batch, False) for batch in dataloader]

    with pytest.raises(outsan.OutsanError, match="does not gather its losses"):
        exact(llama(), cls=Own)


def test_without_labels_there_is_no_loss():
    trainer = outsan.patch(make_trainer(llama()), loss="exact")
    assert "test_loss" not in trainer.predict(texts(labels=False)).metrics


def test_training_is_unchanged():
    def train(prepare):
        args = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1, "gradient_accumulation_steps": 2}
        trainer = prepare(make_trainer(llama(), args=args))
        trainer.train()
        return trainer.model.lm_head.weight

    assert torch.equal(
        train(lambda trainer: outsan.patch(trainer, loss="exact")), train(lambda trainer: trainer)
    )
