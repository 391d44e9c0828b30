"""What `outsan matrix` runs inside an environment: `python -m outsan.cli.matrix_worker ROLE JOB`."""

from __future__ import annotations

import contextlib
import functools
import json
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch

import outsan
from outsan.cli import script
from outsan.cli.confinement import Confinement
from outsan.cli.trainers import on_each_trainer
from outsan.errors import OutsanError, OutsanValueError
from outsan.testing.twins import tiny_twins
from outsan.versions import checkpoints, data, scripts
from outsan.versions.loading import Loads
from outsan.versions.results import Difference, Incomparable, Result, one_line
from outsan.versions.runner import Job


class _Stop(BaseException):
    """Ends the script, with the error of our own work if it had one. The script's handlers let it through."""


def work(role: str, job: Job, result: Result) -> None:
    """Do the job, and put its outcome in `result`."""
    try:
        (_script if job.is_script else _model)(role, job, result)
    except Incomparable as error:
        result.verdict, result.reason = "unknown", str(error)
        return
    except Exception as error:
        traceback.print_exc()
        result.reason = str(error) if isinstance(error, OutsanError) else one_line(error)
        if isinstance(error, ModuleNotFoundError) and not (error.name or "").startswith("transformers"):
            # A package that was never installed says nothing about this release.
            result.verdict, result.reason = "unknown", f"{result.reason}. Name its package with --with."
            return
    result.decide()


def _model(role: str, job: Job, result: Result) -> None:
    import transformers

    twin, record = Path(job.folder, "twin"), Path(job.folder, "record.pt")
    is_type = job.target in transformers.CONFIG_MAPPING and not Path(job.target).is_dir()
    if role != "compare" and not twin.exists() and (is_type or job.tiny):
        config = job.target if is_type else checkpoints.read_config(job.target, job.trust_remote_code)
        draft = Path(job.folder, f"twin-{transformers.__version__}")
        checkpoints.save_twin(config, draft)
        checkpoints.load(str(draft), None, job.trust_remote_code)
        draft.rename(twin)
    if role == "twin":
        result.reason = "" if twin.exists() else "no such model type"
        return

    baseline = _read(record) if role == "compare" else None
    checkpoint = str(twin) if twin.exists() else job.target
    model, task, loaded = checkpoints.load(checkpoint, baseline and baseline.task, job.trust_remote_code)
    _check(model, result)
    if baseline is None:
        torch.save(checkpoints.record(model, task, loaded, result), record)
    else:
        checkpoints.contrast(model, loaded, baseline, result)


def _script(role: str, job: Job, result: Result) -> None:
    folder, loads = Path(job.folder), Loads(job.tiny)

    def examine(trainer: Any) -> None:
        if role == "control":
            fields = data.changed(_read(folder / "record.pt").fields, data.sample(trainer))
            result.differences = [Difference("data", *each, "") for each in fields.items()]
            return
        _check(trainer, result)
        if role == "record":
            result.notes += [f"--tiny: {sentence}" for sentence in replaced]
            torch.save(scripts.record(trainer, loads, folder, result), folder / "record.pt")
        else:
            scripts.contrast(trainer, loads, _read(folder / "record.pt"), folder, result)

    def draw(*_: Any) -> None:
        torch.rand(1, device="cpu")

    with contextlib.ExitStack() as stack:
        replaced: list[str] = stack.enter_context(tiny_twins()) if job.tiny else []
        stack.enter_context(loads.watching())
        stack.enter_context(Confinement(folder).of_trainers())
        if role == "control":
            # Releases initialise weights differently, so data that is drawn afterwards is random too.
            stack.enter_context(torch.nn.modules.module.register_module_parameter_registration_hook(draw))
        data.seed_all(0)
        _run_until_first_call(Path(job.target), job.arguments, examine)


def _run_until_first_call(path: Path, arguments: list[str], examine: Callable[[Any], None]) -> None:
    """Run a script, and call `examine` in place of its first `train`, `evaluate` or `predict`."""
    outcomes: list[Exception | None] = []
    methods = ("train", "evaluate", "predict")

    def stop(trainer: Any, method: str, /, *args: Any, **kwargs: Any) -> NoReturn:
        # This happens inside the call, while the script's temporary folders and contexts are open.
        if not outcomes:
            outcomes.append(None)
            for name in methods:
                delattr(trainer, name)
            datasets = [*args[:1], *(value for key, value in kwargs.items() if key.endswith("dataset"))]
            if method != "train" and datasets and not isinstance(datasets[0], str | None):
                trainer.eval_dataset = datasets[0]
            try:
                examine(trainer)
            except Exception as error:
                outcomes[0] = error
        raise _Stop

    def prepare(trainer: Any) -> None:
        for name in methods if not outcomes else ():
            setattr(trainer, name, functools.partial(stop, trainer, name))

    ending = "ended"
    try:
        with on_each_trainer(prepare):
            script.execute(path, arguments)
    except _Stop:
        pass
    except SystemExit as exit:
        ending = f"exited with {exit.code!r}"
    if not outcomes:
        raise OutsanValueError(f"the script {ending} before calling a Trainer's train, evaluate or predict")
    if outcomes[0] is not None:
        raise outcomes[0]


def _check(target: Any, result: Result) -> None:
    result.findings = json.loads(outsan.check(target).to_json())["findings"]


def _read(record: Path) -> Any:
    # The baseline's process wrote this pickle, in a folder that only this user can open.
    return torch.load(str(record), weights_only=False, mmap=True)


if __name__ == "__main__":
    del sys.path[0]  # The current folder, which `python script.py` does not put there.
    given = Job(**json.loads(sys.argv[2]))
    answer = Path(given.folder, "result.json")
    outcome = Result.from_dict(json.loads(answer.read_text()))
    work(sys.argv[1], given, outcome)
    answer.write_text(json.dumps(outcome.to_dict()))
