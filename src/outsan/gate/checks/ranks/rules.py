"""What goes wrong only on several ranks."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterator

from outsan.gate.checks.finding import Finding
from outsan.gate.checks.ranks.facts import BadConfig, OnlyOnRanks, Replicas, Stuck, Waiting
from outsan.gate.checks.rule import ddp_option, error, failed, rule, subject
from outsan.gate.failure import NOWHERE, relative
from outsan.gate.journal import Journal

_THROUGH_THE_WRAPPER = re.compile(r"'DistributedDataParallel' object has no attribute '(\w+)'")
# By what torch says.
_FIXES = {
    "Expected to have finished reduction": ddp_option(
        "find_unused_parameters", True, "Or freeze the weights that the loss does not use."
    ),
    "Expected to mark a variable ready only once": (
        'trainer.args.gradient_checkpointing_kwargs = {"use_reentrant": False}'
    ),
    "modified by an inplace operation": "outsan.ddp_safe(trainer.model)",
}
_UNUSED = re.compile(
    r"Expected to have finished reduction.*did not receive grad for rank \d+: (.*?) Parameter ind"
)
# Of the distance that training has moved a weight. Kernels that are not deterministic stay far below it.
_TOLERANCE = 0.01


@rule("distributed-step", OnlyOnRanks, stage="ranks")
def distributed_step(only: OnlyOnRanks, journal: Journal) -> Iterator[Finding]:
    """A stage fails on several ranks, and one process does not fail so."""
    finding, message = only.finding, only.finding.message
    fix = next((fix for text, fix in _FIXES.items() if text in message), finding.fix)
    if unused := _UNUSED.search(message):  # torch's own message has 200 words.
        message = (
            f"{message[: unused.start()]}Expected to have finished reduction in the prior iteration before "
            f"starting a new one. These weights get no gradient: {unused[1][:200]}"
        )
    if read := _THROUGH_THE_WRAPPER.search(message):
        fix = (
            f"# Read {read[1]} from trainer.accelerator.unwrap_model(model), since DDP wraps the model. Or:\n"
            "from torch.nn.parallel import DistributedDataParallel\n"
            f"DistributedDataParallel.{read[1]} = property(lambda wrapper: wrapper.module.{read[1]})"
        )
    message = f"{message.rstrip('.')}. One process does not fail there."
    yield dataclasses.replace(finding, message=message, fix=fix)


@rule("distributed-step", BadConfig, stage="ranks")
def bad_config(bad: BadConfig, journal: Journal) -> Iterator[Finding]:
    file, line = bad.place
    what = f"{relative(file) if file else 'The config'} is refused{f' at the key {bad.key}' * bool(bad.key)}"
    fix = "# Correct that entry." + ' "auto" takes the value of the training arguments.' * (
        "vs hf" in bad.failure.text
    )
    finding = failed(what, bad.failure, fix, bad.key)
    yield dataclasses.replace(finding, file=file, line=line) if file else finding


@rule("rank-hang", Stuck, stage="ranks")
def rank_hang(stuck: Stuck, journal: Journal) -> Iterator[Finding]:
    """Some ranks wait in a collective that the others never enter."""

    def sentence(rank: int, waiting: Waiting | None) -> str:
        if waiting is None:
            return f"Rank {rank} has ended."
        file, line = waiting.place
        within = f" of Trainer.{waiting.within}" * bool(waiting.within)
        return (
            f"Rank {rank} waits in {waiting.call}{within}{f', at {relative(file)}:{line}' if file else ''}."
        )

    fix = (
        "# Every rank has to call evaluate, predict, save_model and each gather, equally often.\n"
        "# Move the call out of the test for the main rank, and keep only printing and writing under it."
    )
    places = [waiting.place for waiting in stuck.ranks if waiting]
    message = " ".join(sentence(*each) for each in enumerate(stuck.ranks))
    finding = error("", f"{message} The job would wait until its timeout.", fix, next(iter(places), NOWHERE))
    yield dataclasses.replace(finding, ranks=tuple(rank for rank, each in enumerate(stuck.ranks) if each))


@rule("ranks-differ", Replicas, stage="ranks")
def ranks_differ(replicas: Replicas, journal: Journal) -> Iterator[Finding]:
    """Weights that every rank holds whole have other values on some."""
    start, (main, *others) = replicas
    ratios: dict[str, float] = {}
    ranks = {0}
    for rank, other in enumerate(others, 1):
        for name in main.samples.keys() & other.samples.keys() & start.samples.keys():
            apart = math.dist(main.samples[name], other.samples[name])
            moved = math.dist(main.samples[name], start.samples[name])
            if apart > _TOLERANCE * moved:
                ratios[name] = max(ratios.get(name, 0), apart / (moved or apart))
                ranks.add(rank)
    if names := [name for name in main.samples if name in ratios]:
        message = (
            f"After step {main.step}, {subject(names)} differs between the ranks, by {ratios[names[0]]:.0%} "
            "of what training has moved it. Gradients are not averaged, so each rank learns its own model."
        )
        fix = "# In compute_loss, call the model that Trainer passes: model(...), and not model.module(...)."
        yield dataclasses.replace(error(names[0], message, fix), ranks=tuple(sorted(ranks)))
