"""Which architectures lose weights in their own checkpoints, mix packed examples, or see the future.

outsan measures each. Whatever it finds is then measured again with transformers alone. The columns for
`patch` are measured by that second way only.
"""

import argparse
import copy
import tempfile
from functools import partial
from pathlib import Path

from matrix import driver, results

# isort: split
import torch
import transformers

import outsan
from matrix.trials import LABELS, attempt
from matrix.versions import imported
from outsan.gate.checks.tokens.influence import Influences
from outsan.gate.drivers.rehearsal_stages import Rehearsal
from outsan.gate.jobs.trainer_calls import Call
from outsan.gate.journal import Journal, Skipped
from outsan.gate.report.judging import judge
from outsan.testing import example_batch, tiny_model

LENGTH, EXAMPLE = 24, 8
CODES = {
    "save": ("save-step", "reload-differs"),
    "resume": ("resume-step", "resume-differs"),
    "best": ("best-model-differs",),
}
PATCHED = ("patched resume", "patched best")
# What float32 may round away, relative to the largest value.
NOISE = 1e-6


class SaveAndResume(Rehearsal):
    """A rehearsal without the dry runs, which the other sweep makes."""

    def _check(self, job, call, rows):
        pass


class SecondIsBest(transformers.TrainerCallback):
    """Names the best checkpoint without an evaluation, which is the other sweep's subject."""

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3:
            state.best_model_checkpoint = str(Path(args.output_dir, "checkpoint-2"))
            control.should_save = False


class Copies(transformers.TrainerCallback):
    """Keeps the model's state after each step. With `spoils`, it then spoils the weights of the last."""

    def __init__(self, spoils=False):
        self.start, self.after, self._spoils = None, {}, spoils

    def on_train_begin(self, args, state, control, model, **_):
        self.start = copy.deepcopy(model.state_dict())

    def on_step_end(self, args, state, control, model, **_):
        self.after[state.global_step] = copy.deepcopy(model.state_dict())
        if self._spoils and state.global_step == 3:
            spoil(model)


def spoil(model):
    """Change each weight that is meant to be saved, so that one which no gradient reaches is tested too."""
    unsaved = model._keys_to_ignore_on_save or ()
    for name, weight in model.named_parameters():
        if name not in unsaved and weight.is_floating_point():
            weight.data.add_(1)


def trainer_for(model, batch, folder, *callbacks, best=True):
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
    trainer = transformers.Trainer(
        copy.deepcopy(model),
        arguments,
        lambda _: copy.deepcopy(batch),
        [0, 1, 2],
        callbacks=[SecondIsBest(), *callbacks],
    )
    trainer.args.load_best_model_at_end = best  # Only now, as Trainer would ask for a metric.
    return trainer


def rehearsed(model, batch, folder):
    journal = Journal()
    rehearsal, first = (
        SaveAndResume(journal, folder / "rehearsal", 0),
        trainer_for(model, batch, folder / "1"),
    )
    rehearsal.train(Call(first, "train", first.train, (), {}))
    if rehearsal.handover:
        second = trainer_for(model, batch, folder / "2", best=False)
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
    (trainer := trainer_for(model, batch, folder, best=False)).train()
    try:
        trainer.save_model()
        torch.manual_seed(1)
        loaded = type(model).from_pretrained(folder, attn_implementation="eager")
    except Exception:
        return True
    return weights_differ(trainer.model, loaded) or differ(
        outputs(trainer.model.eval(), batch), outputs(loaded, batch)
    )


def first_difference(one, other):
    """The name of the first entry in which two state dicts are not equal bit for bit."""
    tensors = ((name, value) for name, value in one.items() if isinstance(value, torch.Tensor))
    unequal = (name for name, value in tensors if not value.nan_to_num().equal(other[name].nan_to_num()))
    return next(unequal, "")


class Unbroken:
    """A run of the plain Trainer, and the runs that resume from its second step, which is its best."""

    def __init__(self, model, batch, folder):
        self._build, self._checkpoint = partial(trainer_for, model, batch, folder), folder / "checkpoint-2"
        trainer, self._best_fails = self._build(copies := Copies()), False
        self._after = copies.after
        try:
            trainer.train()
        except Exception:
            if 3 not in copies.after:
                raise
            self._best_fails = True
        self._final = trainer.model.state_dict()

    def best_differs(self):
        return self._best_fails or bool(first_difference(self._after[2], self._final))

    def resume_differs(self):
        try:
            (trainer := self._build(best=False)).train(str(self._checkpoint))
        except Exception:
            return True
        return bool(first_difference(self._after[3], trainer.model.state_dict()))

    def with_patch(self):
        """The cells of both columns. The weights are spoilt before the resume, and before the best model."""
        trainer, trial = outsan.patch(self._build(copies := Copies(spoils=True))), {}
        spoil(trainer.model)
        with attempt(trial, "error"):
            trainer.train(str(self._checkpoint))
        if not copies.after:
            return dict.fromkeys(PATCHED, cell_of(trial["error"]))
        lost = first_difference(self._after[2], copies.start)
        resume = cell_of(lost or first_difference(self._after[3], copies.after[3]))
        if resume["result"] == "fails" and not lost and not self._repeats():
            resume["cause"] = "Every weight is restored, but two unbroken runs with one seed differ too."
        best = cell_of(trial["error"] or first_difference(self._after[2], trainer.model.state_dict()))
        return dict(zip(PATCHED, (resume, best), strict=True))

    def _repeats(self):
        (trainer := self._build(best=False)).train()
        return not first_difference(self._after[3], trainer.model.state_dict())


def cell_of(fault):
    return {"result": "fails", "found": f"error: {fault}"} if fault else {"result": "passes"}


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
    if broken:
        return {column: {"result": "not tried", "reason": broken[0]} for column in (*CODES, *PATCHED)}
    found = {column: [each for each in report.findings if column_of(each) == column] for column in CODES}
    said = {column: "".join(f"{f.severity}: {f.message}" for f in each[:1]) for column, each in found.items()}
    if any(each.code == "save-step" for each in found["save"]):
        cells = {column: {"result": "not tried", "reason": "the save fails"} for column in (*CODES, *PATCHED)}
        return cells | {"save": verdict(said["save"], partial(plain_save_fails, model, folder / "plain"))}
    unbroken = Unbroken(model, batch, folder / "unbroken")
    for column, confirm in (
        ("save", partial(plain_save_differs, model, batch, folder / "save")),
        ("resume", unbroken.resume_differs),
        ("best", unbroken.best_differs),
    ):
        if not said[column] and (reason := report.skipped.get(CODES[column][-1])):
            cells[column] = {"result": "not tried", "reason": reason}
        else:
            cells[column] = verdict(said[column], confirm) | {"fixes": [each.fix for each in found[column]]}
    if (
        cells["best"]["result"] == "passes" and unbroken.best_differs()
    ):  # Only the second measurement sees it.
        cells["best"] = {"result": "unconfirmed", "found": ""}
    return cells | unbroken.with_patch()


def column_of(finding):
    if (finding.code, finding.path) == ("save-step", "best_model"):
        return "best"
    return next((column for column, codes in CODES.items() if finding.code in codes), None)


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "types", nargs="*", help="model types to measure again (default: those without a result)"
    )
    options = parser.parse_args()
    available = driver.architectures()
    if unknown := set(options.types) - available.keys():
        parser.error(f"no such model type here: {', '.join(sorted(unknown))}")
    versions = {name: imported(name) for name in ("torch", "transformers", "accelerate")}
    name = f"soundness-{versions['transformers']}"
    run = results.Run(name, len(available), versions=versions, columns=[*CODES, *PATCHED])
    driver.sweep(
        lambda model_type: examine(model_type, available[model_type]),
        options.types or [each for each in available if each not in run.entries],
        warm_up=lambda: examine("llama", ["causal"]),
        lost=lambda model_type, reason: {"task": available[model_type][0], "build": reason},
        store=lambda model_type, entry: run.add({model_type: entry}),
        seconds=600,
    )


if __name__ == "__main__":
    main()
