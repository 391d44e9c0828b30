"""Confirms that a folder's values are this trainer's, where the digests in its manifest cannot."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NoReturn

from torch import Tensor, nn

from outsan.errors import OutsanValueError, OutsanWarning
from outsan.plain.tree import leaves
from outsan.predictions import adapters
from outsan.predictions.agreement import Example, distance
from outsan.predictions.examples import Examples
from outsan.predictions.folder import Folder
from outsan.predictions.predictor import Predictor
from outsan.predictions.result import Predictions
from outsan.predictions.trial import Trial
from outsan.undo import Overrides, restore_on_exit

_CANDIDATES = 64


def sample(stored: Sequence[int], examples: Examples) -> list[int]:
    """The first and the last stored example, a short one, and a long one, which truncation would change."""
    by_size = _by_size(stored, examples)
    return sorted({stored[0], stored[-1], by_size[0], by_size[-1]})


def longest(positions: Sequence[int], examples: Examples) -> int:
    return _by_size(positions, examples)[-1]


def _by_size(positions: Sequence[int], examples: Examples) -> list[int]:
    """Some of `positions`, evenly spread, from the shortest example to the longest."""
    candidates = list(positions[:: len(positions) // _CANDIDATES + 1])
    return [position for _, position in sorted(zip(examples.sizes(candidates), candidates, strict=True))]


class Rerun:
    """A few stored examples, run again. Every rank must make the same calls, and all raise or none does."""

    def __init__(
        self, folder: Folder, positions: list[int], predictor: Predictor, may_be_absent: Collection[str]
    ) -> None:
        """Refuse the folder unless the examples come out as they are stored, or are drawn at random."""
        self._folder, self._positions, self._predictor = folder, positions, predictor
        self._new = predictor.rerun(positions)
        with predictor.ranks.sharing_errors():
            predictions = Predictions.load(folder.path, partial=True)
            self._old = [predictions[position] for position in positions]
            differing = self._differences(may_be_absent)
        differing = self._agreed(differing)
        # A few runs cannot show that sampling is random: at a low temperature they all agree.
        made = predictor.agreement.predictions(self._new[0]) if predictor.samples else ()
        self._random = self._agreed({name for name in made if not name.startswith("encoder_")})
        if names := set().union(*differing) - self._random:
            self._random |= predictor.drawn_at_random(names, positions)
        for position, each in zip(positions, differing, strict=True):
            if changed := each - self._random:
                self._refuse(
                    f"holds other values than this trainer gives: example {position} differs in "
                    f"{_listed(changed)}. The collator, the preprocessing or the model has changed"
                )
        self._scored = self._agreed(any(map(self._has_scores, self._new)))
        # Rounding in 16 bits is as large as what an adapter changes, and a token or a class shows even less.
        self._conclusive = self._scored and not (predictor.agreement.coarse or self._random)

    def require_same_trial(self, then: Trial, now: Trial) -> None:
        """Settle what the stored values leave open, by the trial that the folder has recorded."""
        same_settings = now.settings == then.settings
        if not (self._conclusive or same_settings or now.output == then.output):
            self._refuse(
                "was made by another model: its settings, hooks or code differ, and so does its output for "
                f"example {then.position}"
            )
        if self._random and now.inputs != then.inputs:
            self._refuse(
                f"holds values of {_listed(self._random)} that are drawn at random, from other inputs than "
                "this trainer's collator makes with the same seed"
            )
        # Another device draws other numbers from the same seed, so there the draws cannot be compared.
        moved = now.machine != then.machine and same_settings
        drawn = {name for name in self._random if now.values.get(name) != then.values.get(name)}
        if drawn and (self._predictor.preprocesses or not moved):
            self._refuse(
                f"holds values of {_listed(drawn)} that are drawn at random, and with the same seed this "
                f"trainer draws others for example {then.position}. The preprocessing or the model has "
                "changed, or has a random generator of its own"
            )

    def require_same_model(self, model: nn.Module, unknown: list[str]) -> None:
        """The same for a folder without a trial. It is `unknown` what it had for these parts of the model."""
        if self._conclusive:
            return
        own, choices = self._distance(self._old, self._new), list(adapters.choices(model))
        testable = unknown == ["adapters"] and choices
        if unknown and (self._random or (own and not testable)):
            self._refuse_in_doubt(unknown)
        for name in choices:
            if (other := restore_on_exit(partial(self._with_adapter, model, name))) is not None:
                # What is taken for rounding has to be well below what another choice of adapter does.
                effect = self._distance(self._new, other)
                if 2 * own >= effect and (effect or not self._scored):
                    self._refuse_in_doubt(["adapters"])
        if self._random:
            warnings.warn(
                f"{self._folder.path} was made with these weights, examples and arguments. An earlier outsan "
                "wrote it, and recorded nothing else to compare the random values of "
                f"{_listed(self._random)} with.",
                OutsanWarning,
                stacklevel=2,
            )

    def _differences(self, may_be_absent: Collection[str]) -> list[set[str]]:
        """For each example, the names of the values that differ by more than rounding."""
        predictor, found = self._predictor, []
        inexact = predictor.generating and predictor.agreement.coarse
        for position, old, new in zip(self._positions, self._old, self._new, strict=True):
            names = (old.keys() ^ new.keys()) - {*may_be_absent, "loss", "label_count"}
            if inexact:
                old, new = (predictor.beginning(each, position) for each in (old, new))
            found.append(names.union(predictor.agreement.differences(old, new)))
        if inexact and not all("sequences" in names for names in found):
            found = [names - {"sequences"} for names in found]
        return found

    def _has_scores(self, example: Example) -> bool:
        made = (self._predictor.agreement.predictions(example), example.get("loss"))
        return any(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in leaves(made))

    def _with_adapter(self, model: nn.Module, name: str | None, overrides: Overrides) -> list[Example] | None:
        """The examples with this adapter as the active one. None if it is that already."""
        before = adapters.in_use(model)
        adapters.switch(model, name, overrides)
        return None if adapters.in_use(model) == before else self._predictor.rerun(self._positions)

    def _distance(self, one: list[Example], other: list[Example]) -> float:
        return float(self._agreed(sum(map(distance, one, other))))

    def _agreed(self, value: Any) -> Any:
        return self._predictor.ranks.all_gather(value, "is checking the folder")[0]

    def _refuse_in_doubt(self, unknown: list[str]) -> NoReturn:
        self._refuse(
            f"does not record its {' and '.join(unknown)}, as an earlier outsan wrote it, and its values "
            "do not show that they are the ones in use now. Predictions.load still reads it"
        )

    def _refuse(self, reason: str) -> NoReturn:
        raise OutsanValueError(
            f"{self._folder.path} {reason}. Pass a new folder, or use the same ones to resume. Nothing in it "
            "was changed."
        )


def _listed(names: Collection[str]) -> str:
    return ", ".join(map(repr, sorted(names)))
