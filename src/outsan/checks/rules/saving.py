"""Saves that fail, best models that are not loaded, and resumes that fail or do not continue the run."""

from __future__ import annotations

import math
from collections.abc import Iterator

from outsan.checks.facts import Raised, Resumed, ScriptRaised, Uncompared
from outsan.checks.failure import NOWHERE
from outsan.checks.journal import Journal, Skipped
from outsan.checks.report import Finding
from outsan.checks.rules.rule import PATCH, error, failed, in_doubt, percent, rule, subject, warning
from outsan.checks.rules.weights import is_reported_lost, undo_overrides
from outsan.checks.weight_facts import BestModel, Reloaded, ResumedWithPatch

_WHOLE_STATE = "# Make its state_dict and load_state_dict cover all of its state."
_SAVE_THE_WEIGHT = "# The checkpoint lacks this weight. Add it to modules_to_save, or seed before it is made."
_SAVE_THE_BEST = (
    "# The checkpoint lacks this weight, or the loading skips it. With PEFT, add it to modules_to_save."
)
_SAME_ORDER = (
    "# Give each shuffle and split of the data a seed. After the first epoch, transformers 4 or an\n"
    '# accelerate before 1.7 may lose the order unless the save ends an epoch, as with save_strategy="epoch".'
)
_NO_BEST = "trainer.args.load_best_model_at_end = False  # Load the best checkpoint yourself."
_OTHER_CHECKPOINT = "# Resume from an earlier checkpoint, or from one that this model and optimizer saved."
_NUMPY_GLOBALS = (
    "# This transformers saves NumPy's random state in a form that torch 2.6 and later refuse to load.\n"
    "import numpy, torch\n"
    "torch.serialization.add_safe_globals(\n"
    '    [numpy.ndarray, numpy.dtype, type(numpy.dtype("uint32")), numpy.empty(0).__reduce__()[0]]\n'
    ")"
)


@rule("save-step", "checkpoint", "final save", "unasked save", "best model", stage="save")
def save_step(raised: Raised, journal: Journal) -> Iterator[Finding]:
    """A checkpoint or the final model cannot be written, or the best one cannot be loaded."""
    if raised.part == "best model":
        fix = PATCH if any(each.cured_by_patch for each in journal.of(BestModel)) else _NO_BEST
        yield failed("The best checkpoint cannot be loaded", raised.failure, fix, raised.path)
        return
    what = "The first checkpoint cannot be saved" if raised.part == "checkpoint" else "save_model fails"
    if raised.part != "unasked save":
        yield failed(what, raised.failure, raised.cure, raised.path)
        return
    # A run that saves no checkpoint may have its own way of saving, or none.
    met = [each.failure for each in journal.of(ScriptRaised) if each.failure.gist == raised.failure.gist]
    yield failed(
        what, met[0] if met else raised.failure, raised.cure, raised.path, "error" if met else "warning"
    )


@rule("best-model-differs", BestModel, stage="best-model")
def best_model_differs(best: BestModel, journal: Journal) -> Iterator[Finding]:
    """After `load_best_model_at_end`, the model is not the best checkpoint."""
    if names := list(best.weights):
        what = f"{subject(names)}{_by(best.weights[names[0]])}"
        message = (
            f"The final model is not the best checkpoint: load_best_model_at_end does not restore {what}."
        )
        yield error(names[0], message, PATCH if best.cured_by_patch else _SAVE_THE_BEST)


def _by(distance: float) -> str:
    return f", which differs by {percent(distance)}" if math.isfinite(distance) else ""


@rule("resume-step", Resumed, "resume", "given checkpoint", "resumed callback", stage="resume")
def resume_step(raised: Raised | Resumed, journal: Journal) -> Iterator[Finding]:
    """Training cannot resume."""
    if not isinstance(raised, Raised):
        return
    failure, earlier = raised.failure, journal.of(Raised)
    fix = _NUMPY_GLOBALS if "UnpicklingError" in failure.kinds and "numpy" in failure.text else ""
    if raised.part == "given checkpoint":
        what = "Training cannot resume from the checkpoint that the script names"
        yield failed(what, failure, fix or _OTHER_CHECKPOINT, raised.path)
    elif raised.part == "resume":
        if not any(each.part in ("step", "train") and each.failure.gist == failure.gist for each in earlier):
            is_cured = any(each.ends_failure for each in journal.of(ResumedWithPatch))
            yield failed(
                "Training cannot resume from its own checkpoint", failure, PATCH if is_cured else fix
            )
    elif raised.confirmed and not any(
        (each.part, each.path) == ("callback", raised.path) for each in earlier
    ):
        yield failed(f"After a resume, {raised.path} raises", failure, path=raised.path)


@rule("resume-differs", Resumed, Uncompared, stage="resume")
def resume_differs(resumed: Resumed | Uncompared, journal: Journal) -> Iterator[Finding]:
    """The first step after a resume is not that step of the uninterrupted run."""
    if isinstance(resumed, Uncompared):
        raise Skipped("there is no step after the checkpoint to compare")

    def differs(path: str, what: str, fix: str) -> Finding:
        return warning(path, f"After a resume, {what} differs from the uninterrupted run's.", fix)

    (rates, new_rates), (loss, new_loss) = resumed.rates, resumed.losses
    other_loss = abs(new_loss - loss) > 1e-4 * abs(loss)
    losses = f" The next loss is {new_loss:.6g} in place of {loss:.6g}." * (other_loss and resumed.same_batch)
    cured = {name: size for each in journal.of(ResumedWithPatch) for name, size in each.weights.items()}
    weights = resumed.weights | cured
    trained = [name for name in weights if name in resumed.trainable]
    # A frozen weight that is random does no harm unless the loss uses it.
    if names := trained or (list(weights) if other_loss or not resumed.same_batch else []):
        message = f"A resume does not restore {subject(names)}{_by(weights[names[0]])}.{losses}"
        final = [each for each in journal.of(Reloaded) if each.place == NOWHERE][:1]
        if any(is_reported_lost(names, each, journal) for each in final):
            raise Skipped("the checkpoint lacks the same weights as the final save")
        fix = PATCH if cured.keys() >= set(names) else _SAVE_THE_WEIGHT
        fix = next(filter(None, (undo_overrides(each, names) for each in final)), fix)
        doubt = "" if trained or losses else "The batches vary, so it is not known whether the loss uses it."
        yield in_doubt(error(names[0], message, fix), doubt)
    elif names := list(resumed.moments):
        what = f"the optimizer's state at {subject(names)}{_by(resumed.moments[names[0]])}"
        yield error("optimizer", f"A resume does not restore {what}.", _WHOLE_STATE)
    elif not math.isclose(sum(rates), sum(new_rates), rel_tol=1e-4):
        yield differs(
            "lr_scheduler", f"the learning rate ({new_rates[0]:g} in place of {rates[0]:g})", _WHOLE_STATE
        )
    elif not resumed.same_batch:
        if resumed.random_data:
            raise Skipped("the weights and optimizer agree; the batches vary, so the loss was not compared")
        yield differs("train_dataset", "the next batch", _SAME_ORDER)
    elif other_loss:
        fix = "# Keep whatever the loss depends on, such as a counter, in a buffer, so that it is saved."
        yield differs(
            "", f"the loss of the same weights and batch ({new_loss:.6g} in place of {loss:.6g})", fix
        )
