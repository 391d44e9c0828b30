"""What fails around the steps: the optimizer, the callbacks and generation."""

from __future__ import annotations

from collections.abc import Iterator

from outsan.checks.facts import Evaluation, Generation, Raised
from outsan.checks.journal import Inconclusive, Journal, Skipped
from outsan.checks.report import Finding
from outsan.checks.rules.rule import failed, in_doubt, raised_in, rule
from outsan.checks.rules.training import FROZEN, skip_if_training_fails_alike
from outsan.checks.run_facts import Overflowed, ScratchFull, all_frozen

_OWN_OPTIMIZER = 'trainer.args.optim = "adamw_torch"  # Or install the package that the error names.'
_SHORTENED = "The run was shortened, which may be the cause, and there was no time to find out."


@rule("optimizer-step", "optimizer", "optimizer step", stage="optimizer")
def optimizer_step(raised: Raised, journal: Journal) -> Iterator[Finding]:
    if all_frozen(journal):
        raise Skipped(FROZEN)
    what = f"The optimizer or its scheduler cannot {'be built' if raised.part == 'optimizer' else 'step'}"
    uninstalled = "ImportError" in raised.failure.kinds or "install" in raised.failure.text
    yield failed(what, raised.failure, _OWN_OPTIMIZER if uninstalled else "")


@rule("optimizer-step", Overflowed, stage="optimizer")
def never_stepped(overflowed: Overflowed, journal: Journal) -> Iterator[Finding]:
    raise Inconclusive(
        f"the gradients overflow in each of {overflowed.steps} steps, so fp16's scaler skips them "
        "all; train with bf16=True, or in float32"
    )


@rule("callback-step", "callback", stage="optimizer")
def callback_step(raised: Raised, journal: Journal) -> Iterator[Finding]:
    failure, (name, _, event) = raised.failure, raised.path.partition(".")
    if ("KeyError" in failure.kinds and "eval_" in failure.text and lacks_metrics(journal)) or (
        "FileNotFoundError" in failure.kinds and lacks_files(journal)
    ):
        raise Skipped(f"{raised.path} needs the result of a stage that fails")
    fix = (
        f"# Correct {event}. To train without the callback until then:\n"
        "for callback in list(trainer.callback_handler.callbacks):\n"
        f"    if type(callback).__name__ == {name!r}:\n"
        "        trainer.remove_callback(callback)"
    )
    yield in_doubt(
        failed(f"{raised.path} raises", failure, fix, raised.path), "" if raised.confirmed else _SHORTENED
    )


@rule("generate-step", Generation, stage="generate")
def generate_step(generation: Generation, journal: Journal) -> Iterator[Finding]:
    skip_if_training_fails_alike(generation.failure, journal)
    if generation.in_evaluation:
        yield failed("generate fails in evaluation", generation.failure, generation.cure)
    else:
        what = "The run never generates, but the model that it trains cannot"
        yield failed(what, generation.failure, generation.cure, severity="warning")


def lacks_metrics(journal: Journal) -> bool:
    """Whether a failure has left the run without some of its metrics."""
    return raised_in(journal, "metrics", "evaluate") or any(each.incurable for each in journal.of(Evaluation))


def lacks_files(journal: Journal) -> bool:
    """Whether a failure has left the run without a checkpoint."""
    return raised_in(journal, "checkpoint") or bool(journal.of(ScratchFull))
