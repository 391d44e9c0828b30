"""What `outsan matrix` runs inside an environment: `python -m outsan.cli.matrix_worker ROLE JOB`."""

from __future__ import annotations

import contextlib
import json
import sys
import traceback
from pathlib import Path
from typing import Any

import torch

import outsan
from outsan.checks.report import Report
from outsan.cli import script
from outsan.cli.check import check_call, request_of
from outsan.cli.confinement import Confinement
from outsan.errors import OutsanError
from outsan.scripts.twins import tiny_twins
from outsan.versions import checkpoints, data, scripts
from outsan.versions.loading import Loads
from outsan.versions.results import Difference, Incomparable, Result, one_line
from outsan.versions.runner import Job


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
        if isinstance(error, ModuleNotFoundError) and "." not in (error.name or ""):
            # A package that was never installed says nothing about this release. A missing submodule does.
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
    result.findings = _findings(outsan.check(model))
    if baseline is None:
        torch.save(checkpoints.record(model, task, loaded, result), record)
    else:
        checkpoints.contrast(model, loaded, baseline, result)


def _script(role: str, job: Job, result: Result) -> None:
    folder, loads = Path(job.folder), Loads(job.tiny)

    def examine(call: script.Call) -> None:
        trainer = call.trainer
        if role != "control":
            result.findings = _findings(check_call(call))
        dataset = request_of(call)["dataset"]
        trainer.eval_dataset = trainer.eval_dataset if isinstance(dataset, str) else dataset
        if role == "control":
            fields = data.changed(_read(folder / "record.pt").fields, data.sample(trainer))
            result.differences = [Difference("data", *each, "") for each in fields.items()]
        elif role == "record":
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
        try:
            script.until(Path(job.target), job.arguments, ("train", "evaluate", "predict"), examine)
        except script.NotReached as error:
            raise error.__cause__ or error from None


def _findings(report: Report) -> Any:
    return json.loads(report.to_json())["findings"]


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
