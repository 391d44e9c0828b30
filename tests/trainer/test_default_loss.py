"""With no option set, the loss is that of a plain loop over single examples, or else the trainer's own."""

import contextlib
import inspect
import math
import warnings

import pytest
import torch
import transformers
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import outsan
from outsan.testing import tiny_model
from tests.ranks import run_on_ranks
from tests.same import assert_same
from tests.trainer import models
from tests.trainer.test_exact_loss import TASKS, Weighted, collate_any, one_at_a_time, sharp, tokens
from tests.trainer.test_same_as_stock import INPUTS
from tests.trainers import OWN_LOSS, collate, grouped, has_argument, llama, make_trainer, texts


def on_the_left(examples):
    flipped = collate([{name: value.flip(0) for name, value in each.items()} for each in examples])
    return {name: value.flip(1) for name, value in flipped.items()}


def causal(kind):
    return sharp(llama() if kind == "llama" else tiny_model(kind, "causal"))


def evaluate(kind, lengths, batch_size, left, grouping, metrics, prepare=outsan.patch):
    args = {"per_device_eval_batch_size": batch_size} | (grouped() if grouping else {})
    keywords = {"data_collator": on_the_left if left else collate} | (
        {} if metrics else {"compute_metrics": None}
    )
    model = causal(kind)
    trainer = make_trainer(model, texts(lengths), args=args, **keywords)
    trainer.model.config.use_cache = False  # On old versions a tuple cache is the subject of a warning.
    with warnings.catch_warnings():
        warnings.simplefilter("error", outsan.OutsanWarning)
        return prepare(trainer).evaluate()["eval_loss"]


@pytest.mark.parametrize("ranks", [1, 2, 3])
@settings(max_examples=12, phases=[Phase.explicit, Phase.generate])
@given(
    kind=st.sampled_from(["llama", "gpt2", "opt"]),
    lengths=st.lists(st.integers(2, 9), min_size=1, max_size=9),
    batch_size=st.integers(1, 4),
    left=st.booleans(),
    grouping=st.booleans(),
    metrics=st.booleans(),
)
@example(kind="gpt2", lengths=[3, 9, 2, 7, 5, 4, 8], batch_size=3, left=True, grouping=False, metrics=False)
@example(kind="llama", lengths=[3, 9, 2, 7, 5, 4, 8], batch_size=2, left=True, grouping=True, metrics=True)
def test_the_loss_is_that_of_single_examples(ranks, kind, lengths, batch_size, left, grouping, metrics):
    expected = one_at_a_time(causal(kind), texts(lengths), tokens(1))[0]
    arguments = kind, lengths, batch_size, left, grouping, metrics
    found = run_on_ranks(ranks, evaluate, *arguments) if ranks > 1 else [evaluate(*arguments)]
    assert found == [pytest.approx(expected, rel=1e-5)] * ranks


def test_the_plain_trainers_loss_changes_with_the_batch_size_and_the_padding():
    cuts = [(1, False), (3, False), (3, True)]
    losses = [evaluate("gpt2", [3, 9, 2, 7], *cut, False, False, lambda trainer: trainer) for cut in cuts]
    assert len({round(loss, 3) for loss in losses}) == 3


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neo"])
def test_padding_on_the_left_shifts_no_position(kind):
    model, data = causal(kind), texts([2, 6])
    trainer = make_trainer(model, data, data_collator=on_the_left)
    with torch.no_grad():
        alone = model(data[0]["input_ids"][None]).logits[0]
    stock, patched = (
        torch.from_numpy(outsan.patch(trainer, keep="logits", loss=loss).predict(data).predictions[0, -2:])
        for loss in ("stock", "auto")
    )
    assert not torch.allclose(stock, alone, atol=1e-2)
    torch.testing.assert_close(patched, alone, atol=1e-4, rtol=1e-4)


class Scalar(transformers.Trainer):
    """Makes no logits if it is asked for the loss alone, as a fused kernel does."""

    def prediction_step(self, model, inputs, prediction_loss_only, **kwargs):
        model.edit = lambda out: {"loss": out.loss} | ({} if prediction_loss_only else {"logits": out.logits})
        return super().prediction_step(model, inputs, prediction_loss_only, **kwargs)


class Summing(transformers.Trainer):
    def evaluation_loop(self, dataloader, *args, **kwargs):
        self.callback_handler.eval_dataloader = dataloader
        losses = (self.prediction_step(self.model, batch, True)[0] for batch in dataloader)
        total = sum(self.gather_function(loss.repeat(2)).cpu().numpy().sum() for loss in losses)
        return transformers.trainer_utils.EvalLoopOutput(None, None, {"eval_loss": float(total)}, 7)


OTHER_LOSSES = {
    "class weights in the last batch": lambda: make_trainer(sharp(llama()), cls=Weighted, args=INPUTS),
    "no logits": lambda: make_trainer(models.Wrapped(lambda out: {"loss": out.loss}), compute_metrics=None),
    "a loop that adds its losses up": lambda: make_trainer(llama(), cls=Summing),
}


def own_and_reported(kind):
    def observe(trainer):
        loss = trainer.evaluate()["eval_loss"]
        return loss, [getattr(call, "losses", None) for call in getattr(trainer.compute_metrics, "calls", ())]

    trainer = outsan.patch(OTHER_LOSSES[kind]())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "The cache")
        reported = observe(trainer)
        trainer.evaluate()
    messages = [str(each.message) for each in caught if each.category is outsan.OutsanWarning]
    plain = OTHER_LOSSES[kind]()
    vars(getattr(plain.model, "config", plain)).update(use_cache=False)
    return observe(plain), reported, messages


@pytest.mark.parametrize("kind", OTHER_LOSSES)
def test_another_loss_is_reported_as_the_plain_trainer_does_with_one_warning(kind):
    for own, reported, (message,) in [own_and_reported(kind), *run_on_ranks(2, own_and_reported, kind)]:
        assert_same(reported, own)
        assert message.startswith(OWN_LOSS)


def fused(loss):
    args = {"per_device_eval_batch_size": 3}
    trainer = make_trainer(sharp(models.Wrapped()), cls=Scalar, args=args, compute_metrics=None)
    with warnings.catch_warnings():
        warnings.simplefilter("error", outsan.OutsanWarning)
        warnings.filterwarnings("ignore", "The cache")
        return outsan.patch(trainer, loss=loss).evaluate()["eval_loss"]


@pytest.mark.parametrize("loss", ["auto", "exact"])
def test_a_fused_loss_is_exact(loss):
    expected = pytest.approx(one_at_a_time(sharp(llama()), texts(), tokens(1))[0], rel=1e-5)
    assert [fused(loss), *run_on_ranks(2, fused, loss)] == [expected] * 3
    assert fused("stock") != expected


@pytest.mark.newest
@pytest.mark.parametrize("cls", [transformers.Trainer, transformers.Seq2SeqTrainer])
def test_the_loss_is_exact_where_trainer_asks_liger_to_skip_the_logits(cls):
    if "skip_logits" not in inspect.getsource(transformers.Trainer.prediction_step):
        pytest.skip("this version always asks for logits")

    def forward(input_ids, attention_mask, labels, skip_logits=False, **keywords):
        output = type(model).forward(model, input_ids, attention_mask, labels=labels, **keywords)
        return type(output)(loss=output.loss, logits=None if skip_logits else output.logits)

    model = sharp(llama())
    expected = pytest.approx(one_at_a_time(model, texts(), tokens(1))[0], rel=1e-5)
    args = {"predict_with_generate": True} if cls is transformers.Seq2SeqTrainer else {}
    trainer = make_trainer(model, cls=cls, args=args, compute_metrics=None)
    model.forward, trainer.args.use_liger_kernel = forward, True
    assert trainer.evaluate()["eval_loss"] != expected
    assert outsan.patch(trainer).evaluate()["eval_loss"] == expected


def test_a_fused_loss_whose_logits_do_not_fit_is_the_trainers_own():
    class Tight(Scalar):
        def prediction_step(self, model, inputs, prediction_loss_only, **kwargs):
            if not prediction_loss_only:
                raise torch.cuda.OutOfMemoryError
            return super().prediction_step(model, inputs, prediction_loss_only, **kwargs)

    trainer = make_trainer(models.Wrapped(), cls=Tight, compute_metrics=None)
    expected = trainer.evaluate()["eval_loss"]
    with pytest.warns(outsan.OutsanWarning, match=f"{OWN_LOSS}.*do not fit in memory"):
        assert outsan.patch(trainer).evaluate()["eval_loss"] == expected


def scaled(factor, counts_all_ranks, loss):
    """The plain trainer's loss, and the patched one's with its warnings, or else its error."""

    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            output = model(**inputs, **{"num_items_in_batch": num_items_in_batch} if counts_all_ranks else {})
            return factor * output.loss, output

    args = {"average_tokens_across_devices": True}
    trainer = make_trainer(sharp(llama()), texts([4] * 8), cls=Own, args=args, compute_metrics=None)
    own = trainer.evaluate()["eval_loss"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "The cache")
        try:
            found = outsan.patch(trainer, loss=loss).evaluate()["eval_loss"]
        except outsan.OutsanError as error:
            found = str(error)
    return own, found, [str(each.message) for each in caught if each.category is outsan.OutsanWarning]


@pytest.mark.skipif(not has_argument("average_tokens_across_devices"), reason="this version lacks the option")
@pytest.mark.parametrize("counts_all_ranks", [False, True])
def test_a_factor_of_the_users_is_not_taken_for_the_number_of_ranks(counts_all_ranks):
    for _, error, _ in run_on_ranks(2, scaled, 2, counts_all_ranks, "exact"):
        assert "There is no exact loss" in error
    for own, found, (message,) in run_on_ranks(2, scaled, 2, counts_all_ranks, "auto"):
        assert found == own
        assert message.startswith(OWN_LOSS)


def test_a_loss_that_is_not_a_number_is_not_hidden():
    model = llama()
    model.model.embed_tokens.weight.data[texts()[-1]["input_ids"][0]] = math.nan
    assert math.isnan(outsan.patch(make_trainer(model, compute_metrics=None)).evaluate()["eval_loss"])


class CudaAutocast(TorchFunctionMode):
    """CUDA's autocast lists `nll_loss` but not `cross_entropy`, whose `log_softmax` stays in 16 bits."""

    def __init__(self, log_softmax):
        super().__init__()
        self.log_softmax, self.terms = log_softmax, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not functional.cross_entropy:
            return function(*args, **kwargs or {})
        logits, labels = args
        assert logits.dtype.itemsize == 2
        self.terms.append(functional.cross_entropy(logits.double(), labels, reduction="none")[labels != -100])
        with torch.autocast("cpu", enabled=False):
            return functional.nll_loss(self.log_softmax(logits).float(), labels)


def under_cuda_autocast(task, dtype, log_softmax, extra=0.0):
    """The reported loss, and the mean in float64 over the logits that the model had."""
    (model, data, _), cuda = TASKS[task](), CudaAutocast(log_softmax)

    def forward(**inputs):
        with torch.autocast("cpu", dtype), cuda:
            output = type(model).forward(model, **inputs)
        return {"loss": output.loss * (1 + extra), "logits": output.logits.float()}  # As accelerate does.

    trainer = make_trainer(model, data[1:], data_collator=collate_any, compute_metrics=None)
    model.forward = forward
    return outsan.patch(trainer).evaluate()["eval_loss"], float(torch.cat(cuda.terms).mean())


def rounded_once(logits):
    return logits.float().log_softmax(-1).to(logits.dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("task", ["masked", "classes", "seq2seq"])
def test_the_arithmetic_of_cuda_autocast(task, dtype):
    found, expected = under_cuda_autocast(task, dtype, rounded_once)
    assert found == pytest.approx(expected, rel=1e-6)
    # The CPU's own kernel rounds at other places.
    found, expected = under_cuda_autocast(task, dtype, lambda logits: logits.log_softmax(-1))
    assert found == pytest.approx(expected, rel=torch.finfo(dtype).eps)


@pytest.mark.parametrize("extra", [0.01, 0.05])
def test_a_term_of_the_users_is_not_taken_for_rounding(extra):
    with pytest.warns(outsan.OutsanWarning, match=OWN_LOSS) if extra > 0.02 else contextlib.nullcontext():
        found, expected = under_cuda_autocast("classes", torch.bfloat16, rounded_once, extra)
    assert found == pytest.approx(expected * (1 + extra), rel=4e-3)


def test_tf32_changes_the_logits_and_not_the_formula():
    def to_tf32(_module, args):
        return (args[0].view(torch.int32) & -(1 << 13)).view(torch.float32)

    model = sharp(llama())
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(to_tf32)
    found = outsan.patch(make_trainer(model, compute_metrics=None)).evaluate()["eval_loss"]
    assert found == pytest.approx(one_at_a_time(model, texts(), tokens(1))[0], rel=1e-4)
