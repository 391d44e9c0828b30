"""What `patch` cures on one process, its options, and that it leaves no trace."""

import collections
import copy
import dataclasses
import pickle
import warnings

import numpy as np
import pytest
import torch
import transformers

import outsan
from outsan import OutsanWarning
from outsan.testing import tiny_model
from tests.same import assert_same, flatten
from tests.trainer import models
from tests.trainer.models import Wrapped
from tests.trainer.test_same_as_stock import GENERATE, INPUTS
from tests.trainers import (
    OWN_LOSS,
    batches,
    has_argument,
    llama,
    make_trainer,
    run_directly,
    stack,
    stack_layers,
    texts,
    untimed,
)

DIRECT = run_directly(llama(output_hidden_states=True), texts())
LOGITS = stack(output.logits for output in DIRECT)
Named = collections.namedtuple("Named", "logits cache")


@dataclasses.dataclass
class Record:
    logits: torch.Tensor
    nothing: None = None


def a_cache():
    cache = transformers.DynamicCache()
    cache.update(torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1, 1), 0)
    return cache


def predict(model, data=None, *, ignore_keys=None, **options):
    return outsan.patch(make_trainer(model), **options).predict(data or texts(), ignore_keys=ignore_keys)


def stock_fails(model, data=None, **keywords):
    with pytest.raises((TypeError, AttributeError, RuntimeError)):
        make_trainer(model).predict(data or texts(), **keywords)


@pytest.mark.parametrize("labels", [True, False])
@pytest.mark.parametrize("build", [Wrapped, llama])
def test_the_cache_never_arrives(build, labels):
    stock_fails(build(), texts(labels=labels), ignore_keys=["unrelated"])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The cache", OutsanWarning)  # Where it is a tuple.
        assert_same(predict(build(), texts(labels=labels), ignore_keys=["unrelated"]).predictions, LOGITS)


@pytest.mark.parametrize(
    "edit",
    [
        lambda out: {"logits": out.logits, "memory": a_cache(), "none": None},
        lambda out: (out.logits, a_cache(), None),
        lambda out: Named(out.logits, a_cache()),
        lambda out: Record(out.logits),
    ],
    ids=["dict", "tuple", "named tuple", "dataclass"],
)
def test_what_is_dropped_leaves_no_gap(edit):
    stock_fails(Wrapped(edit), texts(labels=False))
    assert_same(predict(Wrapped(edit), texts(labels=False)).predictions, LOGITS)


def test_return_dict_false():
    class AsTuple(Wrapped):
        def forward(self, input_ids, attention_mask=None, labels=None):
            return self.inner(input_ids, attention_mask, labels=labels, use_cache=True, return_dict=False)

    loss, _, cache = AsTuple()(**batches(texts())[0])
    assert loss.ndim == 0
    predictions = predict(AsTuple()).predictions
    # An unnamed tuple is data, so old versions deliver their cache, padded.
    assert_same(predictions[0] if isinstance(cache, tuple) else predictions, LOGITS)
    assert_same(predict(AsTuple(), drop="2").predictions, LOGITS)


def test_a_cache_with_a_dtype_in_mixed_precision():
    class TypedCache:
        def __init__(self):
            self.conv_states, self.ssm_states, self.dtype = [], [], torch.bfloat16

    def edit(out):
        caches.append(TypedCache())
        return {"loss": out.loss, "logits": out.logits, "memory": caches[-1]}

    caches, args = [], {"bf16": True}
    trainer = make_trainer(Wrapped(edit), args=args)
    with pytest.raises(AttributeError, match="'TypedCache' object has no attribute 'float'"):
        trainer.evaluate()
    with torch.autocast("cpu", torch.bfloat16):
        expected = stack(output.logits for output in run_directly(llama(), texts()))
    assert_same(outsan.patch(trainer).predict(texts()).predictions, expected)
    assert not any(hasattr(cache, "float") for cache in caches)


@pytest.mark.filterwarnings(f"ignore:{OWN_LOSS}")
def test_nones_and_numbers():
    model = Wrapped(lambda out: {"loss": out.loss, "layers": (None, out.logits), "rows": len(out.logits)})
    stock_fails(model)
    assert_same(predict(model).predictions, (((), LOGITS), np.array([2, 2, 2, 1])))


class Bare(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        logits = model(**inputs)
        return logits.mean(), logits


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize(
    "reshape",
    [lambda logits: logits, lambda logits: logits.flatten(0, 1), lambda logits: logits[:, :2].flatten(0, 1)],
    ids=["by example", "by token", "in pairs"],
)
def test_a_bare_tensor_keeps_all_its_rows(reshape, size):
    data, args = texts([4] * 7), {"per_device_eval_batch_size": size}
    expected = stack(reshape(output.logits) for output in run_directly(llama(), data, size=size))
    trainer = make_trainer(Wrapped(lambda out: reshape(out.logits)), cls=Bare, args=args)
    assert trainer.predict(data[:6]).predictions.size < expected.size // 7 * 6
    outsan.patch(trainer, loss="stock")
    for labels in (True, False):
        assert_same(trainer.predict(texts([4] * 7, labels)).predictions, expected)


def test_a_tuple_cache_warns_once_that_the_shape_changed():
    model = Wrapped(lambda out: {"loss": out.loss, "logits": out.logits, "past_key_values": ((out.logits,),)})
    assert len(make_trainer(model).predict(texts()).predictions) == 2
    trainer = outsan.patch(make_trainer(model))
    with pytest.warns(OutsanWarning, match=r"predictions\[0\] is now its first row") as caught:
        results = [trainer.predict(texts()).predictions for _ in range(2)]
    assert_same(results, [LOGITS, LOGITS])
    assert sum(warning.category is OutsanWarning for warning in caught) == 1
    assert_same(predict(model, drop="cache").predictions, LOGITS)
    assert_same(predict(model, ignore_keys=["past_key_values"]).predictions, LOGITS)


def test_ignore_keys_takes_any_spelling():
    model = Wrapped(lambda out: {"loss": out.loss, "logits": out.logits, "cache": (out.logits,), "text": "x"})
    assert_same(predict(model, ignore_keys=["past_key_values", "text"]).predictions, LOGITS)


@pytest.mark.filterwarnings(f"ignore:{OWN_LOSS}")
def test_text_is_dropped_with_one_warning_unless_it_is_kept():
    def edit(out):
        return {
            "loss": out.loss,
            "texts": ["a"] * len(out.logits),
            "extra": {"logits": out.logits, "name": "x"},
        }

    with pytest.warns(OutsanWarning) as caught:
        assert_same(predict(Wrapped(edit)).predictions, {"logits": LOGITS})
    messages = [str(warning.message) for warning in caught if warning.category is OutsanWarning]
    messages = [message for message in messages if not message.startswith(OWN_LOSS)]
    assert [message.split()[1] for message in messages] == ["'texts'", "'extra.name'"]
    assert_same(predict(Wrapped(edit), keep="extra.logits").predictions, LOGITS)
    with pytest.raises(outsan.UnsupportedValueError, match=r"'texts\.0'"):
        predict(Wrapped(edit), keep="texts")


@pytest.mark.parametrize("labels", [True, False])
def test_keep_and_drop(labels):
    def run(**options):
        return predict(llama(output_hidden_states=True), texts(labels=labels), **options)

    hidden = stack_layers(DIRECT, "hidden_states")
    assert_same(run(keep="hidden_states.-1").predictions, hidden[-1])
    assert_same(run(keep=["logits"]).predictions, {"logits": LOGITS})
    assert_same(
        run(keep=("hidden_states.0", "logits")).predictions, {"hidden_states.0": hidden[0], "logits": LOGITS}
    )
    assert_same(run(keep="hidden_states", drop="hidden_states.1").predictions, (hidden[0], (), hidden[2]))
    assert_same(run(drop="logits").predictions, hidden)
    with pytest.raises(ValueError, match=r"'logit'.*logits.*hidden_states"):
        run(keep="logit")


@pytest.mark.parametrize("options", [{"keep": "hidden_states"}, {"drop": ["loss", "logits"]}])
def test_neither_affects_the_loss(options):
    trainer = make_trainer(llama(output_hidden_states=True), args={"label_smoothing_factor": 0.1})
    stock, exact = trainer.evaluate()["eval_loss"], outsan.patch(trainer).evaluate()["eval_loss"]
    assert outsan.patch(trainer, **options).evaluate()["eval_loss"] == exact
    assert outsan.patch(trainer, **options, loss="stock").evaluate()["eval_loss"] == stock


@pytest.mark.parametrize("generate", [False, True])
def test_edits_to_the_batch_do_not_reach_the_metrics(generate):
    def build(edits=True):
        def edit(_model, _args, kwargs, _output):
            for name in ("labels", "input_ids"):
                if edits and kwargs.get("labels") is not None:
                    kwargs[name].fill_(1)

        model = models.t5()
        model.register_forward_hook(edit, with_kwargs=True)
        args = INPUTS | {"predict_with_generate": generate, "generation_max_length": 2}
        return make_trainer(model, cls=transformers.Seq2SeqTrainer, args=args)

    labels = build(edits=False).predict(texts()).label_ids
    assert not np.array_equal(build().predict(texts()).label_ids, labels)
    trainer = outsan.patch(build())
    trainer.evaluate()
    assert_same(trainer.compute_metrics.last.label_ids, labels)
    assert_same(trainer.compute_metrics.last.inputs, stack(batch["input_ids"] for batch in batches(texts())))


def test_return_dict_in_generate():
    trainer = make_trainer(models.t5(), cls=transformers.Seq2SeqTrainer, args=GENERATE)
    tokens = trainer.predict(texts()).predictions
    options = {"return_dict_in_generate": True, "num_beams": 1}
    with pytest.raises(AttributeError, match="no attribute 'shape'"):
        trainer.predict(texts(), **options)
    assert_same(outsan.patch(trainer).predict(texts(), **options).predictions, tokens)

    options |= {"num_beams": 2, "output_scores": True, "max_length": 10}
    kept = (
        outsan.patch(trainer, keep=["sequences", "sequences_scores"]).predict(texts(), **options).predictions
    )
    direct = [
        trainer.model.generate(b["input_ids"], attention_mask=b["attention_mask"], **options)
        for b in batches(texts())
    ]
    assert_same(kept["sequences_scores"], stack(output.sequences_scores for output in direct))
    assert len(kept["sequences"]) == 7


@pytest.mark.filterwarnings(f"ignore:{OWN_LOSS}")
def test_detection_labels_arrive_whole():
    data = models.detections()
    trainer = make_trainer(models.detr(), data, data_collator=models.collate_images)
    assert len(trainer.predict(data).label_ids) < 5
    outsan.patch(trainer, keep="pred_boxes").evaluate()
    assert_same(trainer.compute_metrics.last.label_ids, models.as_arrays(each["labels"] for each in data))
    direct = run_directly(trainer.model, data, models.collate_images)
    assert_same(trainer.compute_metrics.last.predictions, stack(output.pred_boxes for output in direct))


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.filterwarnings(f"ignore:{OWN_LOSS}")
def test_segmentation_labels_arrive_whole(size):
    data = models.segmentations()
    args = {"per_device_eval_batch_size": size}
    trainer = make_trainer(models.mask2former(), data, data_collator=models.collate_images, args=args)
    expected = tuple([each[name].numpy() for each in data] for name in trainer.label_names)
    assert len(expected) == 2
    assert_same(outsan.patch(trainer).predict(data).label_ids, expected)


@pytest.mark.parametrize("length", [2, 3])
@pytest.mark.filterwarnings(f"ignore:{OWN_LOSS}")
def test_a_list_by_example_in_the_output(length):
    model = Wrapped(lambda out: {"loss": out.loss, "rows": list(out.logits[:, :length])})
    data = texts([4] * 5)
    expected = [row[:length].numpy() for output in run_directly(llama(), data) for row in output.logits]
    assert_same(predict(model, data).predictions, expected)


@pytest.mark.parametrize(("name", "examples"), [("pooler_output", 4), ("features", 5)])
@pytest.mark.filterwarnings(f"ignore:{OWN_LOSS}")
def test_a_tuple_by_image_in_the_output(name, examples):
    model = Wrapped(lambda out: {"loss": out.loss, "image_outputs": {name: out.logits.unbind()}})
    data = texts([4] * examples)
    expected = [row.numpy() for output in run_directly(llama(), data) for row in output.logits]
    assert len(make_trainer(model).predict(data).predictions[name]) < examples
    assert_same(predict(model, data).predictions, {name: expected})


@pytest.mark.parametrize("field", ["pooler_output", "deepstack_features.0", "attentions.0"])
@pytest.mark.parametrize("keep", [None, "image_outputs", "image_outputs.{}", ["image_outputs.{}"]], ids=str)
def test_a_vision_towers_tuples_by_image_are_known_when_every_batch_is_full(field, keep):
    name, _, layer = field.partition(".")

    def edit(out):
        by_image = out.logits.unbind()
        return {
            "loss": out.loss,
            "logits": out.logits,
            "image_outputs": {name: (by_image,) if layer else by_image},
        }

    data = texts([4] * 4)
    if keep:
        keep = keep.format(field) if isinstance(keep, str) else [keep[0].format(field)]
    found = flatten(predict(Wrapped(edit), data, keep=keep).predictions)
    expected = [row.numpy() for output in run_directly(llama(), data) for row in output.logits]
    assert_same(found[0 if keep else 1 :], expected)


@pytest.mark.filterwarnings(f"ignore:{OWN_LOSS}")
def test_entries_that_do_not_line_up_with_examples_are_refused():
    model = Wrapped(lambda out: {"loss": out.loss, "by token": list(out.logits[0, :, 0])})
    with pytest.raises(outsan.OutsanError, match=r"cannot be matched to examples.*keep or drop"):
        predict(model)


def test_a_field_that_some_batches_lack_is_an_error_that_keep_cures():
    def edit(out):
        return {"loss": out.loss, "logits": out.logits, "image": out.logits if len(out.logits) > 1 else None}

    with pytest.raises(outsan.StructureMismatchError, match=r"batch 3 has a tensor.*patch with keep"):
        predict(Wrapped(edit))
    assert_same(predict(Wrapped(edit), keep="logits").predictions, LOGITS)


def test_grouping_by_length_does_not_shuffle_predictions():
    data = texts([2, 9, 3, 8, 4, 7, 5])
    args = (
        {"group_by_length": True}
        if has_argument("group_by_length")
        else {"train_sampling_strategy": "group_by_length"}
    )
    trainer = make_trainer(llama(), args=args)
    if "LengthGrouped" not in type(trainer._get_eval_sampler(data)).__name__:
        pytest.skip("this version does not group evaluation by length")
    labels = stack(example["labels"][None] for example in data)
    assert not np.array_equal(trainer.predict(data).label_ids, labels)
    predicted = outsan.patch(trainer).predict(data)
    assert_same(predicted.label_ids, labels)
    for row, output in zip(predicted.predictions, run_directly(llama(), data, size=1), strict=True):
        np.testing.assert_allclose(row[: output.logits.shape[1]], output.logits[0], atol=1e-6)


def fingerprint(trainer):
    modules = [
        (list(vars(module)), len(module._forward_hooks), len(module._forward_pre_hooks))
        for module in trainer.model.modules()
    ]
    return (
        type(trainer),
        sorted(vars(trainer)),
        trainer.compute_metrics,
        trainer.preprocess_logits_for_metrics,
        modules,
    )


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_leaves_nothing_behind(error):
    calls = []

    def fail_once(out):
        calls.append(out)
        if len(calls) == 7:
            raise error
        return {"logits": out.logits}

    trainer = outsan.patch(
        make_trainer(Wrapped(fail_once), preprocess_logits_for_metrics=lambda logits, _: logits)
    )
    trainer.predict(texts(labels=False))
    before = fingerprint(trainer)
    with pytest.raises(error):
        trainer.predict(texts(labels=False))
    assert fingerprint(trainer) == before
    assert_same(trainer.predict(texts(labels=False)).predictions, LOGITS)


def test_patching_again_replaces_the_options_and_unpatch_undoes_all():
    trainer, other = (make_trainer(tiny_model("bert", "masked", output_hidden_states=True)) for _ in range(2))
    stock = trainer.predict(texts()).predictions
    before = fingerprint(trainer)
    assert outsan.patch(outsan.patch(trainer, keep="hidden_states"), drop="hidden_states") is trainer
    assert_same(trainer.predict(texts()).predictions, stock[0])
    assert_same(other.predict(texts()).predictions, stock)
    assert any("position_ids" in name for name in trainer.model._ddp_params_and_buffers_to_ignore)
    assert outsan.unpatch(outsan.unpatch(trainer)) is trainer
    assert fingerprint(trainer) == before
    assert_same(trainer.predict(texts()).predictions, stock)


def test_unpatch_spares_a_later_wrapper():
    trainer = outsan.patch(make_trainer(llama(output_hidden_states=True)), keep="logits")
    inner = trainer.prediction_step
    wrapper = trainer.prediction_step = lambda *args, **kwargs: inner(*args, **kwargs)
    assert outsan.unpatch(trainer).prediction_step is wrapper
    assert len(trainer.predict(texts()).predictions) == 2


def test_compute_metrics_and_callbacks_may_predict():
    class Peek(transformers.TrainerCallback):
        def on_prediction_step(self, *_, **__):
            if not seen:
                seen.append(None)
                seen.append(trainer.predict(texts(labels=False)).predictions)

    def compute_metrics(evaluation):
        seen.extend([trainer.predict(texts(labels=False)).predictions, evaluation.predictions])
        return {}

    seen = []
    keywords = {"callbacks": [Peek], "preprocess_logits_for_metrics": lambda logits, _: logits[..., 0]}
    trainer = outsan.patch(make_trainer(llama(), compute_metrics=compute_metrics, **keywords))
    undisturbed = outsan.patch(make_trainer(llama(), compute_metrics=None))
    assert untimed(trainer.evaluate()) == untimed(undisturbed.evaluate())
    assert_same(seen[1:], [LOGITS[..., 0]] * 3)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda trainer: pickle.loads(pickle.dumps(trainer))])
def test_a_copy_of_a_patched_trainer_is_independent(duplicate):
    trainer = outsan.patch(make_trainer(llama(output_hidden_states=True)), keep="logits")
    other = duplicate(trainer)
    assert_same(other.predict(texts()).predictions, LOGITS)
    assert len(outsan.unpatch(other).predict(texts()).predictions) == 2
    assert_same(trainer.predict(texts()).predictions, LOGITS)


def test_the_model_can_be_copied_after_an_evaluation():
    trainer = outsan.patch(make_trainer(llama()))
    trainer.evaluate()
    assert_same(stack(out.logits for out in run_directly(copy.deepcopy(trainer.model), texts())), LOGITS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda trainer: outsan.patch(trainer.model), "got a LlamaForCausalLM.*sanitize"),
        (lambda _: outsan.patch(transformers.Trainer), "got the class Trainer"),
        (lambda _: outsan.unpatch(None), "unpatch takes an instance"),
        (lambda _: outsan.patch(transformers.Trainer.__new__(transformers.Trainer)), "end of __init__"),
        (lambda trainer: outsan.patch(trainer, keep=[]), "keep is empty"),
        (lambda trainer: outsan.patch(trainer, drop=3), "Pass strings"),
        (lambda trainer: outsan.patch(trainer, per_example=[0]), "per_example takes a path"),
        (lambda trainer: outsan.patch(trainer, pad=None), "Pass an integer"),
        (lambda trainer: outsan.patch(trainer, loss=True), "'exact' or 'stock'"),
        (lambda trainer: outsan.patch(trainer, spill=__file__), "writable folder"),
    ],
)
def test_bad_input_changes_nothing(call, message):
    trainer = make_trainer(llama())
    before = fingerprint(trainer)
    with pytest.raises(outsan.OutsanError, match=message):
        call(trainer)
    assert fingerprint(trainer) == before
