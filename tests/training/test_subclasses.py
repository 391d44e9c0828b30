"""A subclass's own methods still run, and see what they would have seen."""

import pytest
import torch
import transformers
from transformers.trainer_utils import EvalLoopOutput

import outsan
from tests.same import assert_same
from tests.trainers import batches, llama, make_trainer, stack, texts
from tests.training.models import Wrapped, t5
from tests.training.test_patch import LOGITS
from tests.training.test_same_as_stock import GENERATE


class Patched(transformers.Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        outsan.patch(self, drop="past_key_values")


def test_compute_loss_sees_the_cache():
    class Own(Patched):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            output = model(**inputs)
            seen.append((len(output), output["past_key_values"] is not None))
            return output.loss, output

    seen = []
    assert_same(make_trainer(Wrapped(), cls=Own).predict(texts()).predictions, LOGITS)
    assert seen == [(3, True)] * 4


@pytest.mark.parametrize("through_compute_loss", [True, False])
def test_a_step_that_reads_the_output_itself(through_compute_loss):
    class Own(Patched):
        def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
            output = self.compute_loss(model, inputs, True)[1] if through_compute_loss else model(**inputs)
            assert output[2] is output.past_key_values is output["past_key_values"] is not None
            output["logits"] = output.logits.argmax(-1)
            return output.loss.detach(), (output.logits, None), inputs["labels"]

    expected = stack(llama()(**batch).logits.argmax(-1) for batch in batches(texts()))
    assert_same(make_trainer(Wrapped(), cls=Own).predict(texts()).predictions, expected)


def test_a_step_that_never_calls_the_model():
    class Own(Patched):
        def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
            return None, {"ids": inputs["input_ids"], "mask": inputs["attention_mask"]}, None

    trainer, ids = make_trainer(llama(), cls=Own), stack(batch["input_ids"] for batch in batches(texts()))
    assert_same(outsan.patch(trainer, keep="ids").predict(texts()).predictions, ids)
    assert_same(outsan.patch(trainer, drop="mask").predict(texts()).predictions, {"ids": ids})


def test_a_step_that_asks_generate_for_a_dict():
    class Own(transformers.Seq2SeqTrainer):
        def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
            options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_scores": True}
            return None, model.generate(inputs["input_ids"], **options).scores[0], None

    trainer = make_trainer(t5(), cls=Own, args=GENERATE)
    expected = trainer.predict(texts()).predictions
    assert_same(outsan.patch(trainer).predict(texts()).predictions, expected)


def test_a_loop_that_reads_what_the_stock_loop_returns():
    class Own(Patched):
        def evaluation_loop(self, *args, **kwargs):
            metrics, self.compute_metrics = self.compute_metrics, None
            output = super().evaluation_loop(*args, **kwargs)
            self.compute_metrics = metrics
            return output._replace(predictions=output.predictions[0][..., 0])

    trainer = make_trainer(llama(output_attentions=True), cls=Own)
    assert_same(trainer.predict(texts()).predictions, LOGITS[..., 0])
    assert type(trainer) is Own
    assert trainer.compute_metrics.calls == []


def test_a_loop_of_its_own_gets_real_and_plain_batches():
    class Own(Patched):
        def evaluation_loop(self, dataloader, *args, **kwargs):
            steps = [self.prediction_step(self.model, batch, False) for batch in dataloader]
            assert all(type(logits) is torch.Tensor for _, logits, _ in steps)
            return EvalLoopOutput(stack(logits for _, logits, _ in steps), None, {}, 7)

    assert_same(make_trainer(Wrapped(), cls=Own).predict(texts()).predictions, LOGITS)
