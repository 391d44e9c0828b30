"""`rehearse`: the stages in order, on two trainers."""

from __future__ import annotations

import dataclasses
import gc
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from outsan.checks import accumulation_scale, generate_step
from outsan.checks.isolation import isolated
from outsan.checks.rehearsal import resuming
from outsan.checks.rehearsal.attempt import Attempt
from outsan.checks.rehearsal.bad_example import Examples, examine
from outsan.checks.rehearsal.evaluating import Evaluating
from outsan.checks.rehearsal.resuming import Snapshot
from outsan.checks.rehearsal.saving import Saving
from outsan.checks.rehearsal.training import ShortRun
from outsan.checks.report import Report
from outsan.checks.results import Results
from outsan.checks.run import check_trainer, qualified
from outsan.checks.trial.evaluation import Evaluation, Request
from outsan.checks.trial.restore import same_random_state
from outsan.checks.trial.sandbox import uncompiled
from outsan.checks.trial.training import Training
from outsan.checks.wording import PATCH, paste
from outsan.errors import OutsanTypeError, OutsanValueError
from outsan.training.patch import is_trainer, patch

# Of `seconds`, the rest is kept for confirming a failure on a whole evaluation set.
_READING_SHARE = 0.75
_LARGE = 10_000_000  # Parameters. Below this, collecting cycles takes longer than the rehearsal.


def rehearse(build: Callable[[str], Any], *, seconds: float = 120) -> Report:
    """Run the whole of training in miniature, and report every stage that fails.

    It scans the data, does what `check` does, and runs the trainer's own `train()` for three steps in a
    temporary folder: optimizer, callbacks, evaluation, metrics, a checkpoint, the best model and the final
    save. Then it resumes from that checkpoint in a new trainer. Trackers and Hub uploads are switched off,
    and the random state is afterwards as it was. What `build` does by itself is not prevented.

    Args:
        build: Takes an output folder, and returns a new `transformers.Trainer` with a new model. It is
            called up to three times, each time in the same random state.
        seconds: The most time to spend on reading data, and on confirming failures on a whole set.

    Returns:
        The findings, the checks that could not run, and the stages that were tried.
    """
    if not callable(build) or hasattr(build, "parameters"):
        raise OutsanTypeError(
            f"rehearse uses trainers up, so it takes a function that builds one, not a {qualified(build)}. "
            "Pass build, where build(output_dir) returns a new trainer. For a live one, call outsan.check."
        )
    if not (isinstance(seconds, (int, float)) and seconds >= 0):
        raise OutsanValueError(f"seconds is {seconds!r}. Pass a number that is 0 or more.")
    with TemporaryDirectory(prefix="outsan-") as folder:
        rehearsal = Rehearsal(Path(folder), seconds)
        # The first trainer only shows, before any weight changes, that `build` makes a new model each time.
        for use in (rehearsal.admit, rehearsal.train, rehearsal.resume):
            with same_random_state():
                use(build(mkdtemp(dir=folder)))
            rehearsal.release()
            if use == rehearsal.train and not rehearsal.checkpoint:
                break
    return rehearsal.results.report()


class Rehearsal:
    """Call `train` with one trainer, and then, if there is a `checkpoint`, `resume` with another."""

    def __init__(self, folder: Path, seconds: float) -> None:
        self._folder, self._seconds = folder, seconds
        self._weights: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._examples = Examples()
        self._known: set[str] = set()
        self._fixes: list[str] = []
        self._optimizer_fails = False
        self._snapshot: Snapshot | None = None
        self.results = Results()
        self.checkpoint: Path | None = None

    def admit(self, trainer: Any) -> None:
        """Raise unless this is a trainer that can be rehearsed, and shares no weight with an earlier one."""
        if not is_trainer(trainer):
            raise OutsanTypeError(f"build returned a {qualified(trainer)}. Return a transformers.Trainer.")
        if trainer.train_dataset is None:
            raise OutsanValueError("The trainer has no train_dataset. To try evaluation alone, use check.")
        if trainer.args.world_size > 1:
            raise OutsanValueError("A rehearsal runs in one process. Start it without a launcher.")
        weights = dict(trainer.model.named_parameters())
        if shared := next((name for name, weight in weights.items() if id(weight) in self._weights), None):
            raise OutsanValueError(
                f"Two trainers share the parameter {shared}, which a rehearsal would change. "
                "Make the model inside build, so that each call gets a new one."
            )
        self._weights.update({id(weight): weight for weight in weights.values()})

    def release(self) -> None:
        """Free the last trainer, which is part of a cycle, since two large models may not fit."""
        if sum(weight.numel() for weight in self._weights.values()) > _LARGE:
            gc.collect()

    def train(self, trainer: Any, arguments: Mapping[str, Any] | None = None) -> None:
        """Try every stage but the resume. `arguments` are those of the run's own call of `train`."""
        self.admit(trainer)
        arguments, start = dict(arguments or {}), time.monotonic()
        with self._attempt(trainer) as attempt:
            self._examples = examine(trainer, self._seconds * _READING_SHARE, self.results)
            attempt.seconds = self._seconds - min(time.monotonic() - start, self._seconds * _READING_SHARE)
            self._examples.repair(trainer)
            self._known.update(failure.gist for failure in self._examples.failures)
            self._check(trainer, arguments.get("ignore_keys_for_eval"))

            run, saving, evaluating = ShortRun(attempt), Saving(attempt), Evaluating(attempt)
            run.run(partial(trainer.train, **arguments))
            # What a script goes on to do once training has ended.
            if trainer.eval_dataset is not None and not evaluating.done:
                trainer.evaluate(ignore_keys=arguments.get("ignore_keys_for_eval"))
            saving.save_final_model()

            if attempt.failed("missing-loss"):  # That is why the loss is among the predictions.
                self.results.findings.pop(("non-batch-output", "loss"), None)
            if trainer.state.best_metric is not None and "best-metric" not in self.results.skipped:
                self.results.tried.add("best-model")
            self._optimizer_fails, self._snapshot = run.optimizer_fails, run.snapshot
            if trainer.args.save_strategy != "no" and not trainer.args.save_only_model:
                self.checkpoint = saving.checkpoints.get(run.checkpoint_step)
                if self.checkpoint is None:
                    self.results.skipped["resume-step"] = "no checkpoint was saved"

    def resume(self, trainer: Any, arguments: Mapping[str, Any] | None = None) -> None:
        """Take the step after the checkpoint again, in a new trainer."""
        self.admit(trainer)
        self.results.tried.add("resume")
        with self._attempt(trainer) as attempt:
            self._examples.repair(trainer)
            for fix in self._fixes:
                paste(fix, trainer)
            run = ShortRun(attempt, resuming=True)
            Saving(attempt)  # Their failures are known by now, and must not pass for those of the resume.
            Evaluating(attempt)
            if self._optimizer_fails:
                run.replace_optimizer()
            run.run(partial(trainer.train, **arguments or {}, resume_from_checkpoint=str(self.checkpoint)))
            # What the first trainer did not have is caused by the resume.
            attempt.findings[:] = [
                dataclasses.replace(f, code="resume-step", message=f"After a resume: {f.message}")
                if f.code == "callback-step"
                else f
                for f in attempt.findings
                if f.code in ("resume-step", "callback-step")
                and f.severity == "error"
                and (f.code, f.path) not in self.results.findings
            ]
            if self._snapshot and run.snapshot:
                same_data = not (self._examples.random or trainer.args.ignore_data_skip)
                self.results.add(resuming.CODE, resuming.find(self._snapshot, run.snapshot, same_data))
            else:
                self.results.skipped[resuming.CODE] = "there is no step after the checkpoint to compare"

    @contextmanager
    def _attempt(self, trainer: Any) -> Iterator[Attempt]:
        attempt, args = Attempt(trainer, self.results, self._known, self._fixes, 0), trainer.args
        with attempt.undo, uncompiled(trainer.model):
            if args.torch_compile:
                self.results.notes.append("The model ran without torch.compile.")
            for name, value in isolated(args, self._folder, self.results.notes).items():
                attempt.replace(args, name, value)
            attempt.replace(args, "save_total_limit", None)  # The checkpoint has to last until the resume.
            attempt.replace(trainer, "push_to_hub", lambda *_, **__: None)
            yield attempt
        for finding in attempt.findings:
            self.results.add(finding.code, [finding])

    def _check(self, trainer: Any, ignore_keys: list[str] | None) -> None:
        """Do what `check` does, and apply the rules that are too strict or too slow for it."""
        results = self.results
        request = Request(trainer.eval_dataset, ignore_keys, loss_only=trainer.compute_metrics is None)
        trials = check_trainer(trainer, request, results)
        evaluations = [trial for trial in trials if isinstance(trial, Evaluation)]
        training = next((t for t in trials if isinstance(t, Training)), Training(trainer.model, trainer))
        failures = [evaluation.incurable for evaluation in evaluations if evaluation.incurable]
        in_generate = next((failure for failure in failures if "generate" in failure.stages), None)
        if trainer.eval_dataset is None:  # There is nothing to skip in a run that never evaluates.
            results.skipped = {
                code: why for code, why in results.skipped.items() if "eval_dataset" not in why
            }

        # These failures have findings of their own, which say more.
        if training.failure and training.failure.gist in self._known:
            results.findings = {key: f for key, f in results.findings.items() if f.code != "train-step"}
        if failures and all(f.gist in self._known or f.stages & {"generate", "preprocess"} for f in failures):
            results.findings.pop(("eval-step", ""), None)
        explained = [
            training.failure,
            *(failure for failure in failures if "preprocess" not in failure.stages),
        ]
        self._known.update(failure.gist for failure in explained if failure)

        results.add(accumulation_scale.CODE, accumulation_scale.find(training))
        if in_generate or (generate_step.applies(trainer.model) and "generate" not in results.tried):
            results.add(generate_step.CODE, generate_step.find(training, in_generate))
            results.tried.update(["generate"] * (generate_step.CODE not in results.skipped))
        if any(f.severity == "error" and f.fix == PATCH for f in results.findings.values()):
            patch(trainer)
