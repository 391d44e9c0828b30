"""Which architectures lose weights in their own save or resume, mix packed examples, or see the future.

outsan measures each. Whatever it finds is then measured again with transformers alone.
"""

import argparse
import contextlib
import copy
import gc
import io
import os
import tempfile
import warnings
from functools import partial
from pathlib import Path

# Set before the imports: no model may download, and autograd's GPU threads do not survive a fork.
os.environ.update(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")

import torch
import transformers

from matrix import results
from matrix.isolation import Lost, isolated
from matrix.sweep import architectures
from matrix.trials import LABELS, attempt
from matrix.versions import imported
from outsan.checks.journal import Journal, Skipped
from outsan.checks.judging import judge
from outsan.checks.rehearsal import Rehearsal
from outsan.checks.stages.influence import Influences
from outsan.scripts.trainers import Call
from outsan.testing import example_batch, tiny_model
from outsan.testing.tasks import TASKS

LENGTH, EXAMPLE = 24, 8
CODES = {"save": ("save-step", "reload-differs"), "resume": ("resume-step", "resume-differs")}
# What float32 may round away, relative to the largest value.
NOISE = 1e-6


class SaveAndResume(Rehearsal):
    """A rehearsal without the dry runs, which the other sweep makes."""

    def _check(self, call):
        pass


def trainer_for(model, batch, folder):
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        label_names=[key for key in LABELS if key in batch],
        remove_unused_columns=False,
        max_steps=3,
        save_steps=2,
        optim="sgd",
        learning_rate=1e-2,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    return transformers.Trainer(copy.deepcopy(model), arguments, lambda _: copy.deepcopy(batch), [0, 1, 2])


def rehearsed(model, batch, folder):
    journal = Journal()
    rehearsal, first = (
        SaveAndResume(journal, folder / "rehearsal", 0),
        trainer_for(model, batch, folder / "1"),
    )
    rehearsal.train(Call(first, "train", first.train, (), {}))
    if rehearsal.handover:
        second = trainer_for(model, batch, folder / "2")
        rehearsal.resume(Call(second, "train", second.train, (), {}), rehearsal.handover, journal)
    return judge(journal)


def outputs(model, inputs):
    torch.manual_seed(0)
    with torch.no_grad():
        output = model(**copy.deepcopy(inputs))
    return output.get("logits", output.get("start_logits")).nan_to_num(0, 0, 0)


def differ(one, other):
    return one.shape != other.shape or bool((one - other).abs().max() > NOISE * one.abs().max())


def weights_differ(one, other):
    weights = dict(other.named_parameters(remove_duplicate=False))
    named = one.named_parameters(remove_duplicate=False)
    return any(name not in weights or differ(weight, weights[name]) for name, weight in named)


def plain_save_differs(model, batch, folder):
    (trainer := trainer_for(model, batch, folder)).train()
    try:
        trainer.save_model()
        torch.manual_seed(1)
        loaded = type(model).from_pretrained(folder, attn_implementation="eager")
    except Exception:
        return True
    return weights_differ(trainer.model, loaded) or differ(
        outputs(trainer.model.eval(), batch), outputs(loaded, batch)
    )


def plain_resume_differs(model, batch, folder):
    (first := trainer_for(model, batch, folder)).train()
    try:
        (second := trainer_for(model, batch, folder)).train(str(folder / "checkpoint-2"))
    except Exception:
        return True
    return weights_differ(first.model, second.model)


def plain_tokens_matter(model, inputs, changed, watched):
    """Whether the logits at the `watched` positions move when the `changed` tokens are reversed."""
    key = "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"
    other = inputs[key].clone()
    other[:, changed] = other[:, changed].flip(1)
    one, two = (
        outputs(model.eval(), inputs | {key: ids})[:, -other.shape[1] :] for ids in (inputs[key], other)
    )
    return differ(one[:, watched], two[:, watched])


def verdict(found, confirm):
    """A cell of the results. `found` says what outsan found, and is empty if that is nothing."""
    if not found:
        return {"result": "passes"}
    cell = {"found": found}
    with attempt(cell, "error"):
        cell["result"] = "fails" if confirm() else "unconfirmed"
    return {"result": "unconfirmed"} | cell


def of_saving(model, folder):
    batch = example_batch(model, rows=2, length=EXAMPLE)
    report, cells = rehearsed(model, batch, folder), {}
    broken = [each.message for each in report.findings if each.code in ("train-step", "non-finite-loss")]
    for column, confirm in (("save", plain_save_differs), ("resume", plain_resume_differs)):
        found = [f"{each.severity}: {each.message}" for each in report.findings if each.code in CODES[column]]
        if reason := next(iter(broken), None) or (not found and report.skipped.get(CODES[column][1])):
            cells[column] = {"result": "not tried", "reason": reason}
        elif column == "save" and any(each.code == "save-step" for each in report.findings):
            cells[column] = verdict(found[0], partial(plain_save_fails, model, folder / "plain"))
        else:
            cells[column] = verdict(next(iter(found), ""), partial(confirm, model, batch, folder / column))
    return cells


def plain_save_fails(model, folder):
    with attempt(trial := {}, "save"):
        copy.deepcopy(model).save_pretrained(folder)
    return bool(trial["save"])


def of_influence(model, inputs, measure, changed, watched):
    cell = {}
    with attempt(cell, "reason"):
        try:
            influence = measure(Influences(model.train(), inputs))
        except Skipped as reason:
            return {"result": "not tried", "reason": str(reason)}
        found = f"{influence.change / influence.size:.1g}" if influence.found else ""
        return verdict(found, partial(plain_tokens_matter, model, inputs, changed, watched))
    return cell | {"result": "not tried"}


def of_packing(model):
    ids = torch.arange(LENGTH)[None] + 10  # Text alone, and none of the special tokens.
    # With a cache or a padding mask, transformers does not look for the boundaries in the positions.
    inputs = {"input_ids": ids, "position_ids": torch.arange(LENGTH)[None] % EXAMPLE, "use_cache": False}
    return of_influence(model, inputs, Influences.of_other_examples, slice(EXAMPLE), slice(EXAMPLE, None))


def of_the_future(model):
    inputs, late = example_batch(model, rows=1, length=LENGTH), LENGTH // 2
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs.pop("labels").clamp(min=0)
    return of_influence(model, inputs, Influences.of_later_tokens, slice(-late, None), slice(-late))


def examine(model_type, tasks):
    """One entry of the results, for the type's main task."""
    entry = {"task": (task := tasks[0])}
    with attempt(entry, "build"):
        model = tiny_model(model_type, task)
        outputs(model, example_batch(model, rows=2, length=EXAMPLE))
    if entry["build"]:
        return entry
    with tempfile.TemporaryDirectory() as folder, attempt(entry, "saving"):
        entry |= of_saving(model, Path(folder))
    if task in ("causal", "image-text"):
        with attempt(entry, "packing"):
            entry["pack"] = of_packing(tiny_model(model_type, "causal") if "causal" in tasks[1:] else model)
    if task in ("causal", "seq2seq", "image-text", "speech") and not type(model).__name__.endswith("CTC"):
        with attempt(entry, "looking ahead"):
            entry["future"] = of_the_future(model)
    return entry


def examine_quietly(model_type, tasks):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return examine(model_type, tasks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "types", nargs="*", help="model types to measure again (default: those without a result)"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)  # A fork does not inherit a pool of threads, and hangs waiting for it.
    available = architectures(TASKS)
    if unknown := set(options.types) - available.keys():
        parser.error(f"no such model type here: {', '.join(sorted(unknown))}")
    versions = {name: imported(name) for name in ("torch", "transformers", "accelerate")}
    name = f"soundness-{versions['transformers']}"
    run = results.load(name)
    if not run or run["versions"] != versions:
        run = {"versions": versions, "entries": {}}
    run["available"] = len(available)

    # Do the lazy imports once, here, and keep the collector from touching the pages that forks share.
    examine_quietly("llama", ["causal"])
    gc.freeze()
    for model_type in options.types or [each for each in available if each not in run["entries"]]:
        tasks = available[model_type]
        try:
            run["entries"][model_type] = isolated(examine_quietly, model_type, tasks, seconds=600)
        except Lost as error:
            run["entries"][model_type] = {"task": tasks[0], "build": str(error)}
        results.save(name, run)


if __name__ == "__main__":
    main()
