"""Running a target in one environment after another. This process does not import torch."""

from __future__ import annotations

import copy
import json
import os
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from outsan.gate.launch import child
from outsan.gate.sandbox import Allowed, Sandbox
from outsan.versions.environments import BuildError, Environment
from outsan.versions.releases import between, numbers, pinned
from outsan.versions.results import Matrix, Result

# twin: save a tiny model. record: run the baseline. compare: run as the baseline did.
# control: make the baseline's data again, to learn which of its fields are random.
Role = Literal["twin", "record", "compare", "control"]
ROLE = "OUTSAN_MATRIX_ROLE"  # The environment variable that holds it.
# A version of transformers to build an environment for, or the interpreter of one that exists.
Choice = str | Path

_ASK_VERSIONS = """
from importlib.metadata import distributions
for name in "transformers", "accelerate":
    print(next((each.version for each in distributions(name=name)), ""))
"""
_LOG_LINES = 40
_DOING = {
    "twin": "saving a tiny model",
    "record": "running the baseline",
    "compare": "comparing",
    "control": "making the data again, to see if it is random",
}


@dataclass(frozen=True)
class MatrixTask:
    """What each environment is to run. `folder` is private to this run, and holds the baseline's record."""

    target: str
    folder: str
    is_script: bool = False
    arguments: list[str] = field(default_factory=list)
    tiny: bool = False
    trust_remote_code: bool = False

    def read_result(self) -> Result:
        return Result.from_dict(json.loads(Path(self.folder, "result.json").read_text()))

    def write_result(self, result: Result) -> None:
        Path(self.folder, "result.json").write_text(json.dumps(result.to_dict()))


class MatrixRunner:
    """Runs a job. `worker` is the module that does so inside an environment."""

    def __init__(
        self,
        job: MatrixTask,
        worker: str,
        *,
        packages: Sequence[str],
        seconds: float,
        say: Callable[[str], None],
        verbose: bool = False,
        allowed: Allowed = Allowed(),  # noqa: B008
    ) -> None:
        self._job, self._worker, self._packages = job, worker, packages
        self._seconds, self._say, self._verbose = seconds, say, verbose
        self._folder, self._allowed = Path(job.folder), allowed
        self._entered: dict[Choice, Result] = {}
        self._random_fields: list[str] | None = None

    def run(self, choices: Sequence[Choice], *, bisect: bool = False) -> Matrix:
        """Compare each choice with the first."""
        self._save_twin(choices)
        self._baseline = baseline = self.work("record", choices[0])
        if baseline.reason:
            baseline.verdict = "unknown"
            reason = "the baseline did not run"
            others = [Result(self._version(choice), reason=reason) for choice in choices[1:]]
            return Matrix(self._job.target, [baseline, *others], [])
        baseline.decide()
        self._baseline_choice = choices[0]
        results = [baseline, *map(self._compare, choices[1:])]
        changes = [self._bisect(*ends, results) for ends in _nearest_changes(results)] if bisect else []
        return Matrix(self._job.target, results, changes)

    def _save_twin(self, choices: Sequence[Choice]) -> None:
        """Let the oldest release that can save the tiny model, as releases do not read newer configs."""
        job = self._job
        if job.is_script or (not job.tiny and ("/" in job.target or Path(job.target).is_dir())):
            return
        versions = {choice: numbers(self._version(choice)) for choice in choices}
        for choice in sorted(choices, key=versions.__getitem__):
            if versions[choice] >= versions[choices[0]] or not self.work("twin", choice).reason:
                return

    def _compare(self, choice: Choice) -> Result:
        result = self.work("compare", choice)
        if any(each.kind == "data" for each in result.differences):
            self._excuse_random_data(result)
        if result.verdict == "unknown":
            return result
        known = {each["code"] for each in self._baseline.findings if each["severity"] == "error"}
        new = [each for each in result.findings if each["severity"] == "error" and each["code"] not in known]
        if new and not result.reason:
            result.reason = f"check finds {new[0]['code']}: {new[0]['message']}"
        result.decide()
        return result

    def _excuse_random_data(self, result: Result) -> None:
        if self._random_fields is None:
            control = self.work("control", self._baseline_choice)
            self._random_fields = [each.path for each in control.differences]
        data = (each for each in result.differences if each.kind == "data")
        random = [each for each in data if each.path in self._random_fields]
        if random:
            result.differences = [each for each in result.differences if each not in random]
            fields = ", ".join(each.path for each in random)
            result.notes.append(f"These fields change from run to run, so they are not compared: {fields}.")

    def _bisect(self, same: Result, other: Result, results: list[Result]) -> tuple[Result, Result]:
        candidates = between(same.transformers, other.transformers)
        while candidates:
            middle = len(candidates) // 2
            results.append(result := self._compare(candidates[middle]))
            if result.verdict == "unknown":
                del candidates[middle]
            elif result.verdict == "same":
                same, candidates = result, candidates[middle + 1 :]
            else:
                other, candidates = result, candidates[:middle]
        return same, other

    def _version(self, choice: Choice) -> str:
        """The version of transformers, as far as it is known without building anything."""
        return self._enter(choice).transformers if isinstance(choice, Path) else pinned(choice)

    def _enter(self, choice: Choice) -> Result:
        """A result with the environment's interpreter and versions, or with why it is unusable."""
        if choice not in self._entered:
            result = self._entered[choice] = Result("?" if isinstance(choice, Path) else pinned(choice))
            try:
                result.python = os.fspath(choice if isinstance(choice, Path) else self._build(choice))
                # -c would put the current folder on the path.
                asking = [result.python, "-c", "import sys; del sys.path[0]" + _ASK_VERSIONS]
                answer = subprocess.check_output(asking, stdin=subprocess.DEVNULL, text=True, timeout=60)
                found, result.accelerate = answer.splitlines()[-2:]
                if not found:
                    raise BuildError("transformers is not installed there")
                if isinstance(choice, str) and not f"{found}.".startswith(f"{result.transformers}."):
                    raise BuildError(
                        f"it imports transformers {found}. Look at PYTHONPATH and uv's overrides"
                    )
                result.transformers = found
            except (BuildError, OSError) as error:
                result.reason = f"no usable environment for {choice}: {error}"
            except (ValueError, subprocess.SubprocessError):
                result.reason = f"no usable environment for {choice}: it does not run as Python"
        return copy.deepcopy(self._entered[choice])

    def _build(self, version: str) -> Path:
        environment = Environment(version, self._packages)
        if not environment.is_built:
            self._say(f"{self._version(version)}: building the environment")
            environment.build()
        return environment.python

    def work(self, role: Role, choice: Choice) -> Result:
        """Run the job once, in one environment."""
        entered = self._enter(choice)
        if entered.reason:
            return entered
        self._say(f"{entered.transformers}: {_DOING[role]}")
        self._job.write_result(entered)
        ending = self._execute(entered.python, role, log := self._folder / "log.txt")
        result = self._job.read_result()
        if result == entered:  # The worker never wrote.
            late = f"no result after {self._seconds:g} seconds; if it is only slow, raise --timeout"
            result.verdict, result.reason = "fails", late if ending.timed_out else f"it {ending.describe()}"
        lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
        for line in lines if self._verbose else ():
            self._say(f"  | {line}")
        if result.reason:
            result.log = "\n".join(lines[-_LOG_LINES:])
        return result

    def _execute(self, python: str, role: Role, log: Path) -> child.Ending:
        job, argument = self._job, json.dumps(asdict(self._job))
        words = [job.target, *job.arguments] if job.is_script else ["-m", self._worker, argument]
        # Scripts number their labels in the order of a set.
        variables = {
            "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),
            "PYTHONIOENCODING": "utf-8",
            ROLE: role,
        }
        with log.open("wb") as output, TemporaryDirectory(dir=self._folder) as scratch:
            return child.run(
                [python, *words],
                Sandbox(Path(scratch), self._allowed),
                setup=f"{self._worker}:start",
                argument=argument,
                env=variables,
                output=output,
                timeout=self._seconds,
            )


def _nearest_changes(results: list[Result]) -> list[tuple[Result, Result]]:
    """On each side of the baseline, the nearest result that is not the same, after the last one that is."""
    baseline, *others = [result for result in results if result.verdict != "unknown"]
    own = numbers(baseline.transformers)
    others.sort(key=lambda result: numbers(result.transformers))
    older = [result for result in reversed(others) if numbers(result.transformers) < own]
    newer = [result for result in others if numbers(result.transformers) > own]
    sides = (zip([baseline, *side], side, strict=False) for side in (older, newer))
    return [pair for side in sides if (pair := next((p for p in side if p[1].verdict != "same"), None))]
