"""A subclass's own methods still run, and see what they would have seen."""

import copy
import types

import numpy as np
import pytest
import torch
import transformers
from transformers.trainer_utils import EvalLoopOutput

import outsan
from tests.ranks import run_on_ranks
from tests.same import assert_same
from tests.trainer.models import Wrapped, t5
from tests.trainer.test_patch import LOGITS
from tests.trainer.test_same_as_stock import GENERATE
from tests.trainers import batches, grouped, llama, make_trainer, stack, texts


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


def test_a_loop_that_reads_what_trainers_loop_returns():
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


def test_a_subclass_is_never_subclassed():
    class Registered(transformers.Trainer):
        def __init_subclass__(cls, *, task):
            cls.task = task

    class Own(Registered, task="text"):
        def evaluation_loop(self, *args, **kwargs):
            assert type(self) is Own
            return super().evaluation_loop(*args, **kwargs)

    trainer = outsan.patch(make_trainer(llama(output_attentions=True), cls=Own))
    assert_same(trainer.predict(texts()).predictions[0], LOGITS)
    assert Own.__subclasses__() == []


def test_a_loop_that_runs_trainers_on_loaders_of_its_own():
    class Twice(Patched):
        def evaluation_loop(self, _dataloader, *args, **kwargs):
            loaders = (self.get_test_dataloader(data) for data in (texts()[:3], texts()))
            first, second = (
                super(Twice, self).evaluation_loop(loader, *args, **kwargs) for loader in loaders
            )
            return second._replace(predictions=first.label_ids)

    result = make_trainer(llama(), cls=Twice, args=grouped()).predict(texts())
    for found, data in ((result.predictions, texts()[:3]), (result.label_ids, texts())):
        assert_same(found, stack(example["labels"][None] for example in data))


class CopiedLoop(Patched):
    """As programs copy Trainer's loop, and then change it."""

    def evaluation_loop(self, dataloader, *args, **kwargs):
        self.callback_handler.eval_dataloader = dataloader
        found = []
        for batch in dataloader:
            _, logits, _ = self.prediction_step(self.model, batch, False)
            logits = self.accelerator.pad_across_processes(logits, dim=1, pad_index=-100)
            found.append(torch.from_numpy(self.gather(self, logits).cpu().numpy()))
        return EvalLoopOutput(stack(found), None, {}, 7)


def with_a_copied_loop(through_the_accelerator):
    trainer = make_trainer(Wrapped(), cls=CopiedLoop)
    trainer.gather = lambda self, logits: (
        self.accelerator.gather_for_metrics if through_the_accelerator else self.gather_function
    )(logits)
    return trainer.predict(texts()).predictions


@pytest.mark.parametrize("through_the_accelerator", [True, False])
def test_a_changed_copy_of_trainers_loop(through_the_accelerator):
    assert_same(with_a_copied_loop(through_the_accelerator), LOGITS)
    for found in run_on_ranks(2, with_a_copied_loop, through_the_accelerator):
        np.testing.assert_allclose(found[:6], LOGITS[:6], atol=1e-6)
        assert len(found) == 7


def with_a_copied_loop_on_its_own_loader():
    class Own(CopiedLoop):
        def evaluation_loop(self, _dataloader, *args, **kwargs):
            return super().evaluation_loop(self.get_test_dataloader(texts()), *args, **kwargs)

    trainer = make_trainer(Wrapped(), cls=Own)
    trainer.gather = lambda self, logits: self.gather_function(logits)
    return len(trainer.predict(texts()[:1]).predictions)


def test_a_copied_loop_that_starts_a_loader_of_its_own():
    assert run_on_ranks(2, with_a_copied_loop_on_its_own_loader) == [7, 7]


def test_a_loop_that_computes_with_what_outsan_keeps_is_told_so():
    trainer = make_trainer(Wrapped(), cls=CopiedLoop)
    trainer.gather = lambda self, logits: self.gather_function(logits).argmax(-1)
    with pytest.raises(outsan.OutsanError, match=r"calls argmax on a gathered value.*preprocess_logits"):
        trainer.predict(texts())


def test_a_step_that_works_on_the_tokens_from_seq2seq_trainers():
    class Own(transformers.Seq2SeqTrainer):
        def prediction_step(self, model, inputs, *args, **kwargs):
            inputs.pop("attention_mask")
            loss, tokens, labels = super().prediction_step(model, inputs, *args, **kwargs)
            return loss, tokens + 1, labels

    trainer = make_trainer(t5(), cls=Own, args=GENERATE)
    expected = trainer.predict(texts()).predictions
    assert_same(outsan.patch(trainer).predict(texts(), return_dict_in_generate=True).predictions, expected)


def gathering_in_a_callback():
    class Gather(transformers.TrainerCallback):
        def on_prediction_step(self, args, *_, **__):
            seen.append(trainer.gather_function(torch.tensor([args.process_index])).tolist())

    seen, trainer = [], outsan.patch(make_trainer(llama(), callbacks=[Gather]))
    return len(trainer.predict(texts([4] * 8)).predictions), seen


def test_a_callback_may_gather():
    assert gathering_in_a_callback() == (8, [[0]] * 4)
    assert run_on_ranks(2, gathering_in_a_callback) == [(8, [[0, 1]] * 2)] * 2


def test_a_shallow_copy_evaluates_its_own_model_with_its_own_metric():
    trainer = outsan.patch(make_trainer(llama(output_hidden_states=True)), keep="logits")
    other = copy.copy(trainer)
    other.model, other.compute_metrics = (
        llama(vocab_size=40),
        lambda given: {"classes": given.predictions.shape[-1]},
    )
    assert other.evaluate()["eval_classes"] == 40
    assert trainer.compute_metrics.calls == []
    outsan.patch(other, keep="hidden_states")
    assert_same(trainer.predict(texts()).predictions, LOGITS)


def test_a_method_set_before_patching_is_copied_with_the_trainer():
    trainer = make_trainer(llama(output_hidden_states=True))
    trainer.prediction_step = types.MethodType(transformers.Trainer.prediction_step, trainer)
    other = copy.deepcopy(outsan.patch(trainer, keep="logits"))
    assert_same(other.predict(texts()).predictions, LOGITS)
    assert outsan.unpatch(other).prediction_step.__self__ is other
