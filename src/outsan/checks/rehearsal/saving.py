"""`save-step`: a checkpoint or the final model cannot be written, or the best one cannot be loaded."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from outsan.checks.rehearsal.attempt import Attempt
from outsan.checks.report import Severity
from outsan.checks.trial.failure import Failure
from outsan.checks.trial.leaves import address

CODE = "save-step"
_CONTIGUOUS = (
    "for tensor in (*model.parameters(), *model.buffers()):\n    tensor.data = tensor.data.contiguous()"
)
_SAMPLE = "model.generation_config.do_sample = True  # Or unset temperature, top_p and top_k."
_DEFAULT_GENERATION = (
    "model.generation_config = type(model.generation_config).from_model_config(model.config)"
)
_PLAIN_METRICS = (
    "def compute_metrics(*args, original=trainer.compute_metrics, **options):\n"
    "    metrics = original(*args, **options)\n"
    '    return {k: v.tolist() if hasattr(v, "tolist") else v for k, v in metrics.items()}\n'
    "trainer.compute_metrics = compute_metrics"
)


class Saving:
    """Guards the checkpoints, the loading of the best one, and the final save.

    Attributes:
        checkpoints: Each checkpoint that was written whole, by its step.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._trainer = attempt, attempt.trainer
        self._broken = False
        self.checkpoints: dict[int, Path] = {}
        attempt.guard(self._trainer, "_save_checkpoint", self._checkpoint)
        attempt.guard(self._trainer, "_load_best_model", self._load_best)

    def _checkpoint(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        step = self._trainer.state.global_step
        if self._save(partial(original, *args, **kwargs), "The first checkpoint cannot be saved", "error"):
            self.checkpoints[step] = Path(self._trainer.args.output_dir, f"checkpoint-{step}")

    def save_final_model(self) -> None:
        # A run that saves no checkpoint may have its own way of saving, or none.
        severity: Severity = "warning" if self._trainer.args.save_strategy == "no" else "error"
        self._save(self._trainer.save_model, "save_model fails", severity)

    def _save(self, save: Callable[[], object], what: str, severity: Severity) -> bool:
        """Save, and after a failure apply fixes one by one. Each failure gets the fix that ended it."""
        if self._broken:
            return False
        self._attempt.results.tried.add("save")
        failure = _failure_of(save)
        for path, fix in _fixes(self._trainer) if failure else ():
            self._attempt.apply(fix)
            before, failure = failure, _failure_of(save)
            if before and (failure is None or failure.text != before.text):
                self._attempt.fail(CODE, what, before, fix, path, severity)
            if failure is None:
                break
        if failure:
            self._attempt.fail(CODE, what, failure, severity=severity)
            self._broken = True
        return failure is None

    def _load_best(self, original: Callable[[], object]) -> None:
        if not self._broken:
            self._attempt.results.tried.add("best-model")
            if failure := _failure_of(original):
                fix = "trainer.args.load_best_model_at_end = False  # Load the best checkpoint yourself."
                self._attempt.fail(CODE, "The best checkpoint cannot be loaded", failure, fix, "best_model")


def _failure_of(call: Callable[[], object]) -> Failure | None:
    try:
        call()
    except Exception as error:
        return Failure.of(error)
    return None


def _fixes(trainer: Any) -> Iterator[tuple[str, str]]:
    """The path and the fix for each thing about the trainer that is known to stop a save."""
    model = trainer.model
    if getattr(model, "generation_config", None) is not None:
        for fix in (_SAMPLE, _DEFAULT_GENERATION):
            if not _can_be_saved(model.generation_config, trainer.args.output_dir):
                yield "generation_config", fix

    owners: dict[int, str] = {}
    state = {name: tensor for name, tensor in model.state_dict().items() if hasattr(tensor, "is_contiguous")}
    if scattered := [name for name, tensor in state.items() if not tensor.is_contiguous()]:
        yield scattered[0], _CONTIGUOUS
    if shared := [
        name for name, t in state.items() if address(t) and owners.setdefault(address(t), name) != name
    ]:
        yield (
            shared[0],
            "# safetensors refuses weights that share memory. This saves copies of them.\n"
            "def copy_tied_weights(module, state, prefix, metadata):\n"
            f"    for name in {shared!r}:\n"
            "        state[prefix + name] = state[prefix + name].clone()\n"
            "model._register_state_dict_hook(copy_tied_weights)",
        )

    arrays = [
        (entry, key) for entry in trainer.state.log_history for key in entry if not _is_json(entry[key])
    ]
    if trainer.compute_metrics is not None and arrays:
        for entry, key in arrays:  # As if the fix had been there from the start.
            with suppress(AttributeError):
                entry[key] = entry[key].tolist()
        yield arrays[0][1], _PLAIN_METRICS


def _can_be_saved(config: Any, folder: str) -> bool:
    return _failure_of(partial(config.save_pretrained, folder)) is None


def _is_json(value: object) -> bool:
    return _failure_of(partial(json.dumps, value)) is None
