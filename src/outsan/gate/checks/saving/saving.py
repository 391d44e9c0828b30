"""The `save` and `best-model` stages: a checkpoint, the loading of the best one, and the final save."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from outsan.gate.checks import remedies
from outsan.gate.checks.guarded_run import GuardedRun
from outsan.gate.checks.raised import Part, Raised
from outsan.gate.checks.remedies import Remedy
from outsan.gate.checks.saving.facts import BestModel, Doomed
from outsan.gate.checks.saving.resuming import changed
from outsan.gate.failure import Failure, failure_of
from outsan.gate.jobs.samples import Sample, local_samples, plain_name, weights_of
from outsan.gate.jobs.snapshot import restored
from outsan.gate.journal import Skipped
from outsan.trainer import checkpoints
from outsan.trainer.leaves import address


class Saving:
    """Guards the checkpoints and the loading of the best one.

    Attributes:
        checkpoints: A copy of each checkpoint that was written whole, by its step.
        broken: Whether a save has failed in spite of every fix.
    """

    def __init__(self, run: GuardedRun) -> None:
        self._run, self._trainer, args = run, run.trainer, run.trainer.args
        self._earlier = list(Path(args.output_dir).absolute().glob("checkpoint-*"))
        self._limited = bool(args.save_total_limit)
        self.checkpoints: dict[int, Path] = {}
        self.broken = False
        self._saved_weights: dict[str, dict[str, Sample]] = {}
        # Beside the later checkpoints of an earlier run, that of the second step would be deleted at once.
        run.undo.set(args, save_total_limit=None)
        run.undo.wrap(self._trainer, "_save_checkpoint", self._checkpoint)
        run.undo.wrap(self._trainer, "_load_best_model", self._load_best)

    def _checkpoint(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        trainer, state = self._trainer, self._trainer.state
        self._run.journal.add(Doomed([str(each) for each in self._earlier if self._is_doomed(each)]))
        written = Path(trainer.args.output_dir, f"checkpoint-{state.global_step}")
        is_saved = self._save("checkpoint", partial(original, *args, **kwargs))
        if is_saved and trainer.args.load_best_model_at_end:
            self._saved_weights[written.name] = _samples(trainer.model)
        if is_saved and written.is_dir():
            # The script may delete its checkpoints, and the resume does not see the files that it writes.
            self.checkpoints[state.global_step] = kept = self._run.folder / written.name
            trainer.accelerator.wait_for_everyone()
            if trainer.args.should_save:
                shutil.copytree(written, kept, copy_function=_link_or_copy, dirs_exist_ok=True)

    def _is_doomed(self, checkpoint: Path) -> bool:
        """Whether the real run, which is longer, would write over an earlier checkpoint or rotate it out."""
        state, number = self._trainer.state, checkpoint.name.removeprefix("checkpoint-")
        by_epoch = self._trainer.args.save_strategy == "epoch"
        interval = max(state.max_steps // max(state.num_train_epochs, 1) if by_epoch else state.save_steps, 1)
        step = int(number) if number.isdecimal() else 0
        due = state.global_step <= step <= state.max_steps and step % interval == 0
        return bool(step) and (self._limited or due or step == state.max_steps)

    def save_final_model(self) -> Path | None:
        """Call `save_model`, away from the script's files. Return the folder, if that works."""
        part: Part = "unasked save" if self._trainer.args.save_strategy == "no" else "final save"
        folder = self._run.folder / "model"
        return folder if self._save(part, partial(self._run.job.save, folder)) else None

    def _save(self, part: Part, save: Callable[[], object]) -> bool:
        if self.broken:
            return False
        self._run.journal.tried("save")
        with self._run.journal.during("save"):
            failure = failure_of(save)
            if failure and self._run.may_retry:
                # Whether the script meets the failure of an unasked save shows only without the fixes.
                with restored(self._trainer.model) if part == "unasked save" else nullcontext():
                    failure = self._repair(part, save, failure)
        if failure:
            self._run.record(Raised(part, failure))
            self.broken = True
        return failure is None

    def _repair(self, part: Part, save: Callable[[], object], failure: Failure) -> Failure | None:
        """Apply fixes one by one. Record each failure with the fix that ends it, and return any other."""
        for path, remedy in _remedies(self._trainer, self._run.folder):
            remedy.apply(self._trainer)
            self._run.remedies.append(remedy)
            left = failure_of(save)
            if left is None or left.text != failure.text:
                self._run.record(Raised(part, failure, path, remedy.text))
            if left is None:
                return None
            failure = left
        return failure

    def _load_best(self, original: Callable[[], object]) -> None:
        if self.broken:
            return
        trainer, journal = self._trainer, self._run.journal
        journal.tried("best-model")
        with journal.during("best-model"), journal.recording(BestModel):
            best = self._saved_weights.get(Path(trainer.state.best_model_checkpoint or "").name)
            last = _samples(trainer.model)
            if failure := failure_of(original):
                self._run.record(Raised("best model", failure, "best_model"))
                if best and self._patch_restores(best, original):
                    journal.add(BestModel({}, True))
                return
            if best is None:
                raise Skipped("the best checkpoint is that of an earlier run")
            if not changed(best, last):
                raise Skipped("no weight changed after the best checkpoint")
            loaded = _samples(trainer.model)
            if (wrong := changed(best, loaded)) and self._patch_restores(best, original):
                journal.add(BestModel(wrong, True))
            else:
                # The script may save other values on purpose, such as an average, and those were loaded.
                written = changed(last, loaded)
                journal.add(BestModel({n: size for n, size in wrong.items() if n not in written}, False))

    def _patch_restores(self, best: dict[str, Sample], own: Callable[[], object]) -> bool:
        trainer = self._trainer
        if checkpoints.has_own_format(trainer) or failure_of(partial(checkpoints.load_best, trainer, own)):
            return False
        return not changed(best, _samples(trainer.model))


def _samples(model: Any) -> dict[str, Sample]:
    """This rank's part of the weights, and of the buffers that are meant to be saved."""
    unsaved = {
        plain_name(f"{path}.{name}".lstrip("."))
        for path, module in model.named_modules()
        for name in module._non_persistent_buffers_set
    }
    weights = weights_of(model, buffers=True)
    return local_samples({name: weight for name, weight in weights.items() if name not in unsaved})


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _remedies(trainer: Any, folder: Path) -> Iterator[tuple[str, Remedy]]:
    """The path and the fix for each thing about the trainer that is known to stop a save."""
    model = trainer.model
    if getattr(model, "generation_config", None) is not None:
        for function in (remedies.sample, remedies.generate_by_default):
            if failure_of(partial(model.generation_config.save_pretrained, folder)):
                yield "generation_config", Remedy(function)

    owners: dict[int, str] = {}
    state = {name: tensor for name, tensor in model.state_dict().items() if hasattr(tensor, "is_contiguous")}
    if scattered := [name for name, tensor in state.items() if not tensor.is_contiguous()]:
        yield scattered[0], Remedy(remedies.make_contiguous)
    # A weight is tied if an earlier one has the same memory.
    tied = [name for name, t in state.items() if address(t) and owners.setdefault(address(t), name) != name]
    if tied:
        yield tied[0], Remedy(remedies.save_copies, tied_weights=tied)

    logged = [(entry, key) for entry in trainer.state.log_history for key in entry]
    arrays = [(entry, key) for entry, key in logged if failure_of(partial(json.dumps, entry[key]))]
    if trainer.compute_metrics is not None and arrays:
        for entry, key in arrays:  # As if the fix had been there from the start.
            with suppress(AttributeError):
                entry[key] = entry[key].tolist()
        yield arrays[0][1], Remedy(remedies.log_plain_metrics)
