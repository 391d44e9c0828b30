"""Weights that do not learn, and saves that do not keep what was learned."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from outsan.checks.facts import Training
from outsan.checks.failure import NOWHERE
from outsan.checks.journal import Inconclusive, Journal, Skipped
from outsan.checks.report import Finding
from outsan.checks.rules.rule import error, failed, in_doubt, percent, raised_in, rule, subject, warning
from outsan.checks.rules.training import FROZEN, NEW_OPTIMIZER, no_learning
from outsan.checks.run_facts import ScratchFull, all_frozen
from outsan.checks.weight_facts import Cause, Reloaded, Rounding, Unoptimized
from outsan.scripts.replaced import Replaced

# Outputs that are closer than this, relative to their size, may differ only by rounding.
_NOISE, _NOISE_IN_16_BITS = 1e-3, 0.1
_CAUSES: dict[Cause, str] = {
    "trained": "was trained, and the save does not bring it back",
    "new": "is not in what is loaded, so each load draws it at random",
    "buffer": "is a buffer that the save does not bring back",
    "absent": "is not a part of the model that is loaded",
    "frozen": "was changed by the script, and the save does not bring it back",
}
_REGISTER = "# Hold the modules in nn.ModuleList or nn.ModuleDict, and bare weights in nn.ParameterList."
_FLOAT32 = (
    "# Keep the trainable weights in float32. With bf16=True, the arithmetic still runs in 16 bits.\n"
    "for weight in model.parameters():\n"
    "    if weight.requires_grad:\n"
    "        weight.data = weight.data.float()"
)
_MERGE = (
    "# Save what merge_and_unload returns, and call it on the trained model or on\n"
    "# PeftModel.from_pretrained(base, folder), where base is the model that the adapter was trained on."
)
_MATCH_CONFIG = (
    "# from_pretrained builds the model from its class and config, whatever modules it has now.\n"
    "# Make each change through the config before loading, or in the __init__ of a subclass."
)
_UNTIE = (
    "# The config ties the output layer to the embeddings, so loading overwrites it. Before saving:\n"
    "model.config.tie_word_embeddings = False"
)
_GATHER = (
    "# Call trainer.save_model(folder) on every rank, which gathers the shards first. It needs FSDP's\n"
    "# state_dict_type FULL_STATE_DICT, or ZeRO-3's stage3_gather_16bit_weights_on_model_save."
)


@rule("untrained-weights", Unoptimized, stage="optimizer")
def untrained_weights(left: Unoptimized, journal: Journal) -> Iterator[Finding]:
    """A weight gets a gradient and is not in the optimizer."""
    if raised_in(journal, "optimizer", "optimizer step"):
        raise Skipped("the optimizer fails")
    if all_frozen(journal):
        raise Skipped(FROZEN)
    if any(any(no_learning.find(each, journal)) for each in journal.of(Training) if each.outcomes):
        return
    registered = [name for name in left.sizes if name not in left.unregistered]
    freeze = "\n# If they are meant to stay as they are, call requires_grad_(False) on them."
    for names, why, fix in (
        (registered, "the optimizer does not hold it", NEW_OPTIMIZER),
        (
            left.unregistered,
            "a plain list or dict hides it from the optimizer and from every save",
            _REGISTER,
        ),
    ):
        if names:
            values = sum(left.sizes[name] for name in names)
            message = f"{subject(names)} gets a gradient, and {why}. These {values:,} values never change."
            yield error(names[0], message, fix + freeze)


@rule("lost-updates", Rounding, stage="optimizer")
def lost_updates(rounding: Rounding, journal: Journal) -> Iterator[Finding]:
    """Most updates, or all of one weight's, round away in its dtype at the run's peak learning rate."""
    dtype, rate, lost, stuck, adapter = rounding
    if lost > 0.5 or stuck:
        if adapter and Replaced("model") in journal.of(Replaced):
            raise Skipped("a twin's adapter is narrower, so it starts from larger values than the real one")
        message = (
            f"A step at the peak learning rate of {rate:g} leaves {percent(lost)} of the values that have a "
            f"gradient unchanged. Their updates round away in {dtype}."
        )
        yield warning("", message + (f" {subject(stuck)} does not move at all." if stuck else ""), _FLOAT32)


@rule("save-step", ScratchFull, stage="save")
def no_room_to_save(full: ScratchFull, journal: Journal) -> Iterator[Finding]:
    raise Inconclusive(
        f"the rehearsal saves to {full.folder}, which is full; set TMPDIR to a folder with room for a "
        "checkpoint and two copies of the model, or use --tiny"
    )


@rule("reload-differs", Reloaded, stage="reload")
def reload_differs(save: Reloaded, journal: Journal) -> Iterator[Finding]:
    """What was saved, loaded the usual way under another seed, is not the trained model."""
    finding = _lost_in_the_save(save) or _lacks_the_training(save, journal)
    own = [each for each in journal.of(Reloaded) if each.place != NOWHERE]
    if finding and save.place == NOWHERE and own and not any(map(_lost_in_the_save, own)):
        finding = in_doubt(finding, "What the script saves itself comes back whole, but no checkpoint would.")
    if finding:
        yield dataclasses.replace(finding, file=save.place[0], line=save.place[1])


def is_reported_lost(names: list[str], save: Reloaded, journal: Journal) -> bool:
    """Whether `reload-differs` is an error for this save, and covers all these weights."""
    covered = set(names) <= save.weights.keys()
    return covered and any(finding.severity == "error" for finding in reload_differs.find(save, journal))


def _lost_in_the_save(save: Reloaded) -> Finding | None:
    what = "What save_model writes" if save.place == NOWHERE else "What the script saves"
    if save.empty:
        message = "save_model writes no weights that can be loaded. They are left in shards, if anywhere."
        return warning("", message, _GATHER)
    if save.failure:
        return failed(f"{what} cannot be loaded {save.way}", save.failure, _fix(save, []))
    by_cause = {cause: [n for n, d in save.weights.items() if d.cause == cause] for cause in _CAUSES}
    by_cause = {cause: names for cause, names in by_cause.items() if names}
    noise = _NOISE_IN_16_BITS if save.rounded else _NOISE
    if save.rounding is not None:
        noise = min(noise, max(2 * save.rounding, _NOISE))
    changed = (save.outputs or 0) > noise
    if not (changed or "trained" in by_cause):
        return None

    sentences = [f"{what}, loaded {save.way}, is another model."]
    if save.outputs:
        sentences.append(f"Its outputs for a training batch differ by {percent(save.outputs)}.")
    for cause, names in by_cause.items():
        size = save.weights[names[0]].size
        measured = f" (it differs by {percent(size)})" if math.isfinite(size) else ""
        sentences.append(f"{subject(names)} {_CAUSES[cause]}{measured}.")
    if not by_cause:
        sentences.append(
            "Its weights are the same, so its config does not describe the model that was saved."
        )
    lost = [name for names in by_cause.values() for name in names]
    finding = error(next(iter(lost), ""), " ".join(sentences), _fix(save, lost))
    repeatable = save.adapter and by_cause.keys() <= {"frozen", "absent"} if by_cause else save.patched
    if repeatable:
        return in_doubt(finding, "That is harmless if whoever loads it repeats the script's changes.")
    return finding


def undo_overrides(save: Reloaded, names: list[str]) -> str:
    """The fix for each `state_dict` that leaves out some of these weights, or any if loading fails."""
    if save.failure:
        paths = [path for path, left_out in save.overriding.items() if left_out]
    else:
        paths = [path for path, left_out in save.overriding.items() if left_out.intersection(names)]
    if not paths:
        return ""
    return (
        "# An override of state_dict leaves weights out, or renames them. Delete it. Or undo it:\n"
        "import torch\n"
        f"for module in map(model.get_submodule, {paths!r}):\n"
        "    module.state_dict = torch.nn.Module.state_dict.__get__(module)"
    )


def _fix(save: Reloaded, names: list[str]) -> str:
    if save.sharded and (save.failure or len(names) > 1):
        return _GATHER
    if fix := undo_overrides(save, names):
        return fix
    if save.compiled:
        return "# torch.compile(module) renames its weights. Call module.compile(), which works in place."
    if any(".base_layer." in name and save.weights[name].cause == "absent" for name in names):
        return _MERGE
    if save.adapter and names:
        modules = sorted({name.removeprefix("base_model.model.").rpartition(".")[0] for name in names})
        if len(modules) > 8:  # The last part of a name stands for that module in every layer.
            modules = sorted({module.rpartition(".")[2] for module in modules})
        return (
            f"# Add to the adapter's config: modules_to_save={modules!r}\n"
            "# Or save the base model before adding the adapter, and load the adapter onto that copy."
        )
    if names and set(names) <= set(save.tied):
        return _UNTIE
    return (
        "# Make state_dict, and so the save, hold every weight that learns."
        if save.unbuilt
        else _MATCH_CONFIG
    )


def _lacks_the_training(save: Reloaded, journal: Journal) -> Finding | None:
    if save.learned is None or not save.learned.effect:
        return None
    from_untrained, from_trained, effect, merged, quantised = save.learned
    evidence = (
        f"Training changed the outputs by {percent(effect)}. Those of the save differ from the trained "
        f"model's by {percent(from_trained)}, and from the untrained model's by {percent(from_untrained)}."
    )
    if Replaced("adapter") in journal.of(Replaced):  # It may be that one which was merged.
        return None
    if from_untrained < effect / 4:
        finding = error(
            "", f"What the script saves is the model as it was before training. {evidence}", _MERGE
        )
        return in_doubt(finding, "" if merged else "That may be intended.")
    if (
        merged
        and not quantised
        and from_trained > max(effect * 0.75, _NOISE_IN_16_BITS if save.rounded else _NOISE)
    ):
        return warning(
            "", f"The merged model that the script saves is not the trained one. {evidence}", _MERGE
        )
    return None
