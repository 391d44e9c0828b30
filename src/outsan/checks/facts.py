"""What the stages record: plain values, which can leave the process and be read without torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from outsan.checks.failure import Failure, Place
from outsan.checks.journal import Journal
from outsan.checks.report import Finding
from outsan.training.outcome import Outcome


class Called(NamedTuple):
    """The script calls a method of a trainer. The facts that follow are about that call."""

    method: str
    place: Place


@dataclass
class DryRun:
    """Some batches were run, and undone.

    Attributes:
        label_names: The trainer's, or None for a model that was checked by itself.
        patched: Whether the trainer is under `patch`.
        batches: How many were loaded.
        failure: What stopped the run.
        edits: The tensors of a batch that were edited in place, and where.
    """

    label_names: list[str] | None
    patched: bool = False
    batches: int = 0
    failure: Failure | None = None
    edits: dict[str, Place] = field(default_factory=dict)

    @property
    def by_trainer(self) -> bool:
        return self.label_names is not None


@dataclass
class Training(DryRun):
    """A forward and backward on each batch.

    Attributes:
        outcomes: The loss and gradients for each batch, up to the one that failed.
        forwards: The most calls of the model in one step.
        scaled: Whether an fp16 scaler multiplies the gradients, and skips the steps in which they overflow.
        trainable: For each weight, whether it requires a gradient.
        optimized: The weights that the user's own optimizer holds, if there is one.
        non_finite: The weights that hold NaN or infinity. They are sought only if an outcome does.
    """

    outcomes: list[Outcome] = field(default_factory=list)
    forwards: int = 0
    scaled: bool = False
    trainable: dict[str, bool] = field(default_factory=dict)
    optimized: set[str] | None = None
    non_finite: list[str] = field(default_factory=list)


class Leaf(NamedTuple):
    """A tensor's shape, or else what was found in its place."""

    shape: tuple[int, ...] | None
    kind: str


@dataclass
class EvaluationStep:
    """The leaves of one batch, by path.

    Attributes:
        returned: The predictions that the loop has to detach and pad.
        collected: What it has to join: the labels, and the predictions once they are preprocessed.
    """

    rows: int | None
    returned: dict[str, Leaf] = field(default_factory=dict)
    collected: dict[str, Leaf] = field(default_factory=dict)


@dataclass
class Evaluation(DryRun):
    """The evaluation loop. For a model by itself, the steps are what Trainer would keep.

    Attributes:
        incurable: What stops the loop under `patch` as well.
        joins: Whether the batches get joined into one array per leaf.
        generates: Whether the loop calls `generate`.
        hidden: Whether only `predict` would collect outputs: without metrics, `evaluate` keeps only the loss.
        tree: The lines that describe the model's first output, each after its path.
    """

    steps: list[EvaluationStep] = field(default_factory=list)
    incurable: Failure | None = None
    joins: bool = True
    generates: bool = False
    hidden: bool = False
    tree: list[tuple[str, str]] = field(default_factory=list)

    @property
    def cured_by_patch(self) -> bool:
        """Whether the loop fails, and gets further under `patch`."""
        return self.failure is not None and (
            self.incurable is None or self.incurable.text != self.failure.text
        )


class Memory(NamedTuple):
    """The bytes that a whole set's predictions take once joined and at the peak, and the room for them.

    `free_on_disk` is None if they are spilled already. `hidden` is as in `Evaluation`.
    """

    examples: int
    total: int
    peak: int
    free: int
    where: str
    free_on_disk: int | None
    hidden: bool


class SavedBuffers(NamedTuple):
    """Buffers that backward reads after DDP would have rewritten them, and whether this torch minds."""

    constants: list[str]
    statistics: list[str]
    by_trainer: bool
    tolerated: bool


class Accumulation(NamedTuple):
    """How much larger the gradient is with accumulation than without, and a fix that evens them out."""

    steps: int
    growth: float
    cure: str


class UnsetAttribute(NamedTuple):
    """The class `reader` reads `self.name`, which the `module` of class `built` lacks.

    `met` says whether a module of that class failed in a way that this may explain.
    """

    module: str
    name: str
    reader: str
    built: str
    place: Place
    met: bool
    in_config: bool


class Generation(NamedTuple):
    """`generate` fails: in the run's own evaluation, or else on a few tokens that were tried."""

    failure: Failure
    in_evaluation: bool
    cure: str


class BadRows(NamedTuple):
    """Rows of a dataset that fail alike.

    Attributes:
        traits: What sets the first of them apart.
        whole: Whether no other rows are like them.
        problem: Its exception, or a phrase on what is not finite.
        all_bad: Every bad row of the dataset, where that is known.
        arrow: Whether it is a `datasets.Dataset`.
    """

    dataset: str
    rows: list[int]
    traits: list[str]
    whole: bool
    problem: Failure | str
    all_bad: list[int] | None = None
    arrow: bool = False

    def show(self, failure: Failure) -> bool:
        """Whether these rows fail in the same way."""
        return isinstance(self.problem, Failure) and self.problem.gist == failure.gist


class Raised(NamedTuple):
    """A part of the short run, or the script, raised.

    Attributes:
        part: The kind of part, such as `callback`. Each rule names those that it judges.
        path: Which one of its kind, or what in it is at fault.
        cure: A fix that was seen to end the failure.
        confirmed: False if the shortening may be the cause, and there was no time to find out.
    """

    part: str
    failure: Failure
    path: str = ""
    cure: str = ""
    confirmed: bool = True


class Stepped(NamedTuple):
    """A batch of the short run. `scaled` is as in `Training`."""

    step: int
    outcome: Outcome
    scaled: bool


class Evaluated(NamedTuple):
    """The names of the metrics that `evaluate` returned, of a batch's keys, and of the trainer's labels."""

    metrics: list[str]
    keys: list[str]
    label_names: list[str]

    @property
    def labels_without_loss(self) -> list[str]:
        """The keys that Trainer takes for labels, unless there is a loss among the metrics."""
        labels = [key for key in self.keys if "label" in key or key.endswith("_positions")]
        return [] if any(name.endswith("_loss") for name in self.metrics) else labels


class MetricMissing(NamedTuple):
    """The trainer looked up the best-model metric in vain. `metrics` is None if they failed."""

    wanted: str
    metrics: Evaluated | None
    confirmed: bool


class Predicted(NamedTuple):
    """A call of `predict` ran on fewer examples than it was given."""

    examples: int


class Resumed(NamedTuple):
    """The step after the checkpoint, in the uninterrupted run and after a resume.

    Attributes:
        weights: Those that differ, and by how much relative to their size.
        trainable: The weights that require a gradient.
        moments: The parts of the optimizer's state that differ, likewise.
        rates: The learning rates of both runs.
        same_batch: Whether both got the same batch.
        random_data: Whether the batches are known to vary.
        losses: The losses of both runs.
    """

    weights: dict[str, float]
    trainable: set[str]
    moments: dict[str, float]
    rates: tuple[list[float], list[float]]
    same_batch: bool
    random_data: bool
    losses: tuple[float, float]


class Resumable(NamedTuple):
    """A checkpoint was saved, so the script can be run again to resume from it."""


class Uncompared(NamedTuple):
    """One of the two runs took no step after the checkpoint."""


class Finished(NamedTuple):
    """The gate ends the script. If that is `early`, the phrase says where."""

    early: str


class Doomed(NamedTuple):
    """Existing files and folders that the real run would overwrite or delete."""

    paths: list[str]


class ScriptRaised(NamedTuple):
    """An exception ended the script.

    Attributes:
        attributes: Those that the user's statement reads.
        on_condition: Whether that is an `assert`, or a `raise` under an `if` that compares numbers.
        uses_predictions: Whether it depends on what a call of `predict` returned.
    """

    failure: Failure
    attributes: frozenset[str] = frozenset()
    on_condition: bool = False
    uses_predictions: bool = False


class Crashed(NamedTuple):
    """An exception came out of the stages themselves."""

    failure: Failure


class OwnLoop(NamedTuple):
    """The script was stopped after this many optimizer steps outside a trainer."""

    steps: int
    place: Place


class TimedOut(NamedTuple):
    """The script was stopped in this stage, at the limit that this option sets."""

    seconds: float
    option: str
    stage: str
    place: Place


class Died(NamedTuple):
    """The script's process ended without Python's help, in this stage."""

    how: str
    stage: str


class Exited(NamedTuple):
    """The script ended with this status after training, and raised nothing."""

    status: int


class BadConfig(NamedTuple):
    """A library refuses a config of the launcher or of the sharding, at this key."""

    failure: Failure
    key: str
    place: Place


class Joined(NamedTuple):
    """This process is a rank."""

    process: int


class Waiting(NamedTuple):
    """A rank is blocked in a collective, `within` a method of the trainer or none.

    It is `for_good` if the other ranks are known to be in another collective, or to have left.
    """

    call: str
    within: str
    place: Place
    for_good: bool = False


class Working(NamedTuple):
    """A rank has stopped waiting."""


class Stuck(NamedTuple):
    """What each rank waits in, when none can go on. None stands for one that has ended."""

    ranks: list[Waiting | None]


class Replica(NamedTuple):
    """Some values of each trainable weight that a rank holds whole, after this many steps."""

    step: int
    samples: dict[str, list[float]]


class Replicas(NamedTuple):
    """The weights of rank 0 before a step, and those of each rank after it."""

    before: Replica
    after: tuple[Replica, ...]


class OnlyOnRanks(NamedTuple):
    """A failure that the same script does not have in one process."""

    finding: Finding


def met_earlier(journal: Journal, failure: Failure) -> bool:
    """Whether a config, a bad row or a dry run has shown this fault already, with more to say about it."""
    earlier = [
        *(fact.failure for fact in journal.of(BadConfig)),
        *(fact.problem for fact in journal.of(BadRows)),
        *(fact.failure for fact in journal.of(Training)),
        *(fact.incurable for fact in journal.of(Evaluation)),
    ]
    failures = [each for each in earlier if isinstance(each, Failure) and "preprocess" not in each.within]
    return failure.gist in {each.gist for each in failures}
