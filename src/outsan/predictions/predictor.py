"""Runs one batch on each rank, so that each example gets the values that it has alone."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from outsan.collect.record import BatchRecord, Layout, dataset_positions, flatten
from outsan.paths import Keys
from outsan.predictions import generated
from outsan.predictions.agreement import Agreement, Example, rounding
from outsan.predictions.examples import Examples
from outsan.predictions.lockstep import Lockstep, RankStatus
from outsan.predictions.probes import Probes
from outsan.predictions.shards import copied
from outsan.predictions.sides import Sides
from outsan.predictions.splitting import Splitter
from outsan.predictions.steps import Output, PredictingRunner

# Padding on the left may leave one example's value as it is by chance, so this many batches are checked.
_LEFT_PADDED_CHECKS = 3
# A value is taken to be random if it changes within this many runs, which a few examples share.
_RERUNS = 12
# In coarse arithmetic, long generations part ways from run to run. Their first tokens seldom do.
_FIRST_TOKENS = 8


class _Status(NamedTuple):
    """What a rank tells the others about its batch, in the one exchange of a step.

    Attributes:
        split: Each example's values could be taken from the batch, by what has been measured so far.
        padding: For each way to count padding, the most that an example has, and that example's position.
        left: The collator has padded on the left.
        ending: An example that shows whether `generate` drops the end token, and the batch's width.
    """

    record: BatchRecord
    lists: dict[Keys, bool]
    absent: dict[str, str]
    split: bool
    padding: dict[str, tuple[int, int]]
    left: bool
    ending: tuple[int, int] | None
    note: RankStatus | None


class Predictor:
    """Runs batches for as long as they give what their examples give alone, and single examples after that.

    Every rank sees every status, and so takes the same decisions and runs the same probes.

    Attributes:
        one_by_one: Examples are now run alone.
        absent: The paths of `keep` that no batch has had so far, each with the reason.
    """

    def __init__(
        self, runner: PredictingRunner, examples: Examples, generation: Mapping[str, Any] | None
    ) -> None:
        trainer = runner.trainer
        self._runner, self.ranks, self._examples = runner, runner.ranks, examples
        self.generating = generation is not None
        self.prompts = self.generating and not runner.encoder_decoder
        settings = None if generation is None else generated.Generation(trainer, generation)
        self.samples = settings is not None and bool(settings.setting("do_sample"))
        self.preprocesses = runner.preprocesses
        self.agreement = Agreement(rounding(trainer), trainer.label_names or ["labels"])
        self._sides = Sides(examples.collate, runner.encoder_decoder, self.prompts)
        self._probes = Probes(runner, self.collate)
        self._splitter = Splitter(self._probes, runner, settings)
        self._checked: dict[str, int] = {}  # The most padding that a checked example has had.
        self._left_checks = self._steps = 0
        kept = () if runner.preprocesses else runner.options.keep or ()
        self.one_by_one = self.generating and any(map(generated.is_by_step, kept))
        self.absent: dict[str, str] | None = None

    def collate(self, positions: Sequence[int]) -> Any:
        return self._sides.arranged(self._examples.collate(positions), positions)

    def step(self, positions: list[int], inputs: Any, sizes: list[int], lockstep: Lockstep) -> list[Example]:
        """The values of each example of this rank's batch. Every rank must call this, with as many."""
        collate = partial(self._examples.collate, positions)
        if len(positions) == 1 or not self.one_by_one:
            moving = self._sides.moving
            found = self._step(positions, lambda: inputs, sizes, lockstep)
            if found is None and moving != self._sides.moving:
                found = self._step(positions, collate, sizes, lockstep)
            if found is not None:
                return found
        self.one_by_one = True
        return [self._single(position, lockstep) for position in positions]

    def rerun(self, positions: Sequence[int]) -> list[Example]:
        """Run examples alone, one after another, and leave no trace. Every rank must pass the same ones."""
        return self._runner.aside(lambda: [self._single(position, None) for position in positions])

    def beginning(self, example: Example, position: int) -> Example:
        """The example with its prompt and the first of its new tokens, and nothing else that is generated."""
        made = self.agreement.predictions(example)
        kept = {name: value for name, value in example.items() if name not in made}
        if "sequences" in example:
            inputs = self._runner.aside(lambda: self.collate([position])) if self.prompts else {}
            prompt = inputs["input_ids"].shape[1] if "input_ids" in inputs else 0
            kept["sequences"] = example["sequences"][..., : prompt + _FIRST_TOKENS].tolist()
        return kept

    def drawn_at_random(self, names: set[str], positions: Sequence[int]) -> set[str]:
        """Those of `names` whose values change between runs of one of these examples."""
        random: set[str] = set()
        for position in positions:
            first, *others = self.rerun([position] * (_RERUNS // len(positions)))
            varying = {name for other in others for name in self.agreement.differences(first, other)}
            random |= names & self.ranks.all_gather(varying, "is checking an example")[0]
            if random == names:
                break
        return random

    def _single(self, position: int, lockstep: Lockstep | None) -> Example:
        [example] = self._step([position], partial(self._examples.collate, [position]), [0], lockstep) or []
        return dict(copied(example))  # A model may reuse its tensors for the next example.

    def _step(
        self, positions: list[int], collate: Callable[[], Any], sizes: list[int], lockstep: Lockstep | None
    ) -> list[Example] | None:
        ranks, splitter, real = self.ranks, self._splitter, dataset_positions(positions)
        self._probes.forget()
        with ranks.sharing_errors():
            inputs = collate()
            left = any(span.left for span in self._sides.spans(inputs, len(real)))
            output = self._runner.output(self._sides.arranged(inputs, real), len(real))
            layout = Layout.of(*flatten(splitter.measurable(output)), len(real))
            record = BatchRecord(layout, array("q", real), self._steps, 1, ranks.rank)
            found = splitter.split(output) if splitter.knows(record) else None
            status = _Status(
                record,
                output.lists,
                output.absent,
                found is not None,
                _most_padding(output, real, sizes),
                left and not self.generating,
                splitter.unclear_ending(output, real),
                lockstep.note() if lockstep else None,
            )
        statuses = ranks.all_gather(status, "is taking a step")
        self._hear(statuses, lockstep)
        records, due = [each.record for each in statuses], self._due(statuses)
        ending = next((each.ending for each in statuses if each.ending), None)
        if not (splitter.has_to_measure(records) or due or ending):
            return found if all(each.split for each in statuses) else None

        output = output.copy()
        measured = splitter.measure(records, [each.lists for each in statuses])
        with ranks.sharing_errors():
            found = splitter.split(output) if not ending or splitter.measure_ending(*ending) else None
        if not all(ranks.all_gather(found is not None, "is taking a batch apart")):
            return None
        own = dict(zip(real, found or (), strict=True))
        checked = sorted({*due, *measured}) if len(real) > 1 else []
        left = any(each.left for each in statuses)
        # The shortest example is the one to check, but it may be too short for a random mask to show.
        others = list(records[0].positions or ())[:3]
        alike = (self._is_as_alone(at, own.get(at), output, left, others) for at in checked)
        return found if all(alike) else None

    def _hear(self, statuses: list[_Status], lockstep: Lockstep | None) -> None:
        self._steps += 1
        if lockstep is not None:
            lockstep.notes = [status.note for status in statuses if status.note]
        for status in statuses:
            known = status.absent if self.absent is None else self.absent
            self.absent = {path: why for path, why in status.absent.items() if path in known}

    def _due(self, statuses: list[_Status]) -> set[int]:
        """The examples to check: the most padded one at first, and again whenever the padding has doubled."""
        due = set()
        for kind in {kind for status in statuses for kind in status.padding}:
            candidates = (status.padding[kind] for status in statuses if kind in status.padding)
            amount, position = max(candidates, key=lambda candidate: candidate[0])
            left = kind == "input" and any(status.left for status in statuses)
            if left:
                self._left_checks += 1
            doubled = amount > 2 * self._checked.get(kind, -1)
            if doubled or (left and self._left_checks <= _LEFT_PADDED_CHECKS):
                self._checked[kind] = max(amount, self._checked.get(kind, 0))
                due.add(position)
        return due

    def _is_as_alone(
        self, position: int, found: Example | None, batch: Output, left: bool, others: list[int]
    ) -> bool:
        """Whether an example has its own values in its batch. Only the rank that ran it has `found` them."""
        ranks, agreement = self.ranks, self.agreement
        output = self._probes.of([position])
        with ranks.sharing_errors():
            [alone] = self._splitter.split(output) or []
            differing = set(agreement.differences(alone, found or {}))
            # A class or a token often stays the same when it is read from the wrong position.
            unclear = left and not (self._splitter.follows_input(output) or agreement.has_scores(alone))
            if self.generating and agreement.coarse:  # Rounding alone would often change the tokens.
                differing -= agreement.predictions(alone).keys()
                unclear = found is not None and batch.unmasked != output.unmasked
        verdicts = ranks.all_gather((differing, unclear), "is checking an example")
        if any(unclear for _, unclear in verdicts):
            return False
        if not (differing := set().union(*(names for names, _ in verdicts))):
            return True
        # Random values cannot be compared, and need not be unless the padding has been on the left.
        random = self.drawn_at_random(differing, [position, *others])
        if left and not random:
            self._sides.moving, self._checked, self._left_checks = False, {}, 0
        return not left and differing == random


def _most_padding(output: Output, positions: list[int], sizes: list[int]) -> dict[str, tuple[int, int]]:
    """Padding is counted along each mask, and by the examples' sizes, since some padding has no mask."""
    if len(positions) == 1:
        return {}
    amounts = {axis: [span.left + span.right for span in spans] for axis, spans in output.spans.items()}
    largest = max(sizes)
    amounts["size"] = [largest - size for size in sizes]
    return {kind: (max(each), positions[each.index(max(each))]) for kind, each in amounts.items()}
