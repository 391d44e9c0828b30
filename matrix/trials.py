"""The trials that one architecture goes through: alone, under stock transformers, and with outsan."""

import contextlib
import copy
import sys
import tempfile
import traceback
from pathlib import Path

import torch
import transformers

import outsan
from matrix import oracle, resuming
from matrix.models import sensitive_model
from outsan.testing import assert_plain, example_batch, tiny_model
from outsan.testing.configs import parts

# Five rows in batches of two. The lengths lie on both sides of a tiny model's sliding window.
ROWS, LENGTHS = [2, 2, 1], [5, 8, 3]
LABELS = ("labels", "start_positions", "end_positions")
# To generate, the first needs the generation config of its checkpoint, and the second the diffusers package.
NO_GENERATION = ("pop2piano", "vibevoice")
# `from_legacy` is documented to refuse these, which is then the right result.
REFUSED = ("blt", "dory")


def examine(model_type, task):
    """One entry of the results. In it, a step holds None where it passed, and otherwise what went wrong."""
    entry = {"trials": {}}
    with attempt(entry, "build"):
        model = tiny_model(model_type, task)
        batches = [
            example_batch(model, rows=rows, length=length) for rows, length in zip(ROWS, LENGTHS, strict=True)
        ]
        # Some models draw random numbers even in evaluation, as Reformer does for its hashes.
        model.register_forward_pre_hook(_reseed)
        with torch.no_grad():
            loss = model(**copy.deepcopy(batches[0]))["loss"]
        assert loss.isfinite().all(), "the loss is not finite"
        if task in ("image-text", "speech"):
            entry["media"] = _uses_media(model, batches[0])
    if entry["build"]:
        return entry

    trials = entry["trials"]
    inputs = {key: value for key, value in batches[0].items() if key not in LABELS}
    if model_type == "cohere_asr_v2":  # It refuses to generate without a prompt.
        inputs["decoder_input_ids"] = batches[0]["labels"]
    trials["forward"] = forward(model, batches[0])
    if task in ("causal", "seq2seq", "image-text", "speech") and _generates(model):
        trials["generate"] = generate(model, inputs)
        if not trials["generate"]["alone"] and (trial := resume(sensitive_model(model_type, task), inputs)):
            trials["resume"] = trial
    with_check = task in ("causal", "seq2seq")
    trials["predict"] = predict(model, batches, with_check)
    for config in parts(model.config):
        config.output_attentions = config.output_hidden_states = True
    trials["predict-all"] = predict(model, batches, with_check, with_cache=True)
    return entry


@contextlib.contextmanager
def attempt(record, step):
    """Write how the block went into `record[step]`."""
    record[step] = None
    try:
        yield
    except Exception as error:
        print(f"--- {step}", traceback.format_exc(), sep="\n", file=sys.stderr)
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if "/torch/" not in frame.filename
        ]
        message = " ".join(str(error).split())[:300]
        record[step] = (
            f"{type(error).__name__}: {message} ({Path(frames[-1].filename).name}:{frames[-1].lineno})"
        )


def forward(model, batch):
    trial = {}
    with attempt(trial, "alone"), torch.no_grad():
        output = model(**copy.deepcopy(batch))
    if not trial["alone"]:
        _sanitize(trial, output)
    return trial


def generate(model, inputs):
    trial = {}
    options = {
        "max_new_tokens": 3,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_scores": True,
    }
    with attempt(trial, "alone"):
        output = model.generate(**copy.deepcopy(inputs), **options)
    if not trial["alone"]:
        _sanitize(trial, output)
    return trial


def resume(model, inputs):
    """None for a model whose `forward` returns no cache while it generates."""
    trial = {}
    model.register_forward_pre_hook(_reseed)
    with attempt(trial, "alone"):
        expected = resuming.generated(model, inputs)
        assert not torch.stack(expected.scores).isnan().any(), "the scores are not numbers"
    if trial["alone"]:
        return trial
    prompt = expected.sequences.shape[1] - resuming.STEPS
    with attempt(trial, "outsan"):
        with resuming.rebuilding(model, prompt) as rebuilt:
            found = resuming.generated(model, inputs)
        if not rebuilt:
            return None
        # A model's own cache can be the wrong one, as Jamba's is on 4.54.
        if not (
            resuming.agree(found, expected)
            or resuming.agree(found, resuming.generated(model, inputs, use_cache=False))
        ):
            raise oracle.Wrong("the scores are neither those of the model's own cache nor those of none")
    if model.config.model_type in REFUSED:
        refused = str(trial["outsan"]).startswith("UnsupportedCacheError")
        trial["outsan"] = None if refused else trial["outsan"] or "from_legacy did not refuse"
    return trial


def _sanitize(trial, output):
    expected = oracle.leaves(output)
    fields = output.items() if isinstance(output, dict) else ()
    caches = [value for key, value in fields if key in oracle.CACHE_FIELDS]
    trial["caches"] = [kind for cache in caches for kind in _kinds(cache)]
    with attempt(trial, "outsan"):
        plain = outsan.sanitize(output)
        assert_plain(plain)
        oracle.assert_same(oracle.leaves(plain), expected)
        if caches:
            assert not oracle.CACHE_FIELDS & set(plain), "the cache was not dropped"
            legacy = outsan.sanitize(output, cache="legacy")
            assert_plain(legacy)
            assert oracle.CACHE_FIELDS & set(legacy), "the cache was not kept"


def _kinds(cache):
    """The names of a cache's class and of its layers' classes."""
    return sorted({type(part).__name__ for part in (cache, *getattr(cache, "layers", ()))})


def predict(model, batches, with_check, with_cache=False):
    trial = {}
    with attempt(trial, "alone"), torch.no_grad(), _trainer(model, batches, with_cache):
        outputs = [model(**copy.deepcopy(batch)) for batch in batches]
    if trial["alone"]:
        return trial

    ignored = {"loss", *getattr(model.config, "keys_to_ignore_at_inference", ())}
    fields = [{key: value for key, value in output.items() if key not in ignored} for output in outputs]
    labels = [{key: batch[key] for key in LABELS if key in batch} for batch in batches]

    def compare(trainer, assertion, count=None):
        result = trainer.predict(trainer.eval_dataset[: sum(ROWS[:count])])
        for found, expected in ((result.predictions, fields), (result.label_ids, labels)):
            assertion(
                oracle.leaves(found), oracle.leaves(oracle.joined(expected[:count], model.config.model_type))
            )

    with _trainer(model, batches, with_cache) as trainer:
        if with_check:
            with attempt(trial, "check"):
                findings = outsan.check(trainer).findings
                for severity in ("error", "warning"):
                    trial[f"{severity}s"] = sorted(
                        {each.code for each in findings if each.severity == severity}
                    )
        with attempt(trial, "stock"):
            compare(trainer, oracle.assert_among)
    with _trainer(model, batches, with_cache) as trainer, attempt(trial, "outsan"):
        compare(outsan.patch(trainer), oracle.assert_same)
        # Every batch is full, as on several ranks: no short one tells examples from layers.
        compare(trainer, oracle.assert_same, count=2)
    if trial["outsan"] and trial["outsan"] == trial["stock"]:
        # Trainer may be unable to call the model at all. Then it fails even when asked for the loss alone.
        with _trainer(model, batches, with_cache) as trainer, attempt(trial, "alone"):
            trainer.compute_metrics = None
            trainer.evaluate()
        if trial["alone"] == trial["stock"]:
            return {"alone": trial["alone"]}
        trial["alone"] = None
    if with_check:
        with _trainer(model, batches, with_cache) as trainer, attempt(trial, "train"):
            trainer.train()
        model.eval()
    return trial


@contextlib.contextmanager
def _trainer(model, batches, with_cache=False):
    """A trainer whose data are row numbers, which its collator turns into the ready batches."""

    def collate(rows):
        # Rows that do not make up one of the ready batches come from shuffling, or from outsan's measuring.
        ready = min(rows) // 2
        if len(rows) == ROWS[ready]:
            return copy.deepcopy(batches[ready])
        return example_batch(model, rows=len(rows), length=LENGTHS[ready])

    use_cache = vars(model.config).get("use_cache")
    rows = list(range(sum(ROWS)))
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            label_names=[key for key in LABELS if key in batches[0]],
            remove_unused_columns=False,
            max_steps=2,
            optim="sgd",
            save_strategy="no",
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            model, arguments, collate, train_dataset=rows, eval_dataset=rows, compute_metrics=lambda _: {}
        )
        if with_cache and use_cache:
            model.config.use_cache = True  # The 5.x Trainer turns it off.
        yield trainer
    if use_cache is not None:
        model.config.use_cache = use_cache


def _uses_media(model, batch):
    """Whether the loss depends on the image or the audio. A model may accept one and ignore it."""
    batch = copy.deepcopy(batch)
    media = [value.requires_grad_() for value in batch.values() if value.is_floating_point()]
    gradients = torch.autograd.grad(model(**batch)["loss"], media, allow_unused=True) if media else ()
    return any(gradient is not None for gradient in gradients)


def _generates(model):
    if type(model).__name__.endswith("CTC") or model.config.model_type in NO_GENERATION:
        return False
    return model.can_generate()


def _reseed(module, arguments):
    torch.default_generator.manual_seed(0)
