"""Runs a few stored examples again, to notice the changes that no digest sees."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence

from outsan.errors import OutsanValueError, OutsanWarning
from outsan.predictions.agreement import Example
from outsan.predictions.examples import Examples
from outsan.predictions.folder import Folder
from outsan.predictions.predictor import Predictor
from outsan.predictions.result import Predictions

_CANDIDATES = 64
# In coarse arithmetic, long generations part ways from run to run. Their first tokens seldom do.
_FIRST_TOKENS = 8


def sample(stored: Sequence[int], examples: Examples) -> list[int]:
    """The first and the last stored example, a short one, and a long one, which truncation would change."""
    candidates = list(stored[:: len(stored) // _CANDIDATES + 1])
    by_size = [position for _, position in sorted(zip(examples.sizes(candidates), candidates, strict=True))]
    return sorted({stored[0], stored[-1], by_size[0], by_size[-1]})


def require_same_values(
    folder: Folder, positions: list[int], predictor: Predictor, may_be_absent: Collection[str]
) -> None:
    """Refuse the folder unless the examples at `positions` come out as they are stored."""
    ranks, agreement = predictor.ranks, predictor.agreement
    runs, inexact = predictor.rerun(positions), predictor.generating and agreement.coarse

    def compare() -> dict[int, set[str]]:
        predictions, found = Predictions.load(folder.path, partial=True), {}
        for position, new in zip(positions, runs, strict=True):
            old = predictions[position]
            found[position] = (old.keys() ^ new.keys()) - {*may_be_absent, "loss", "label_count"}
            if inexact:
                old, new = (_start(each, position, predictor) for each in (old, new))
            found[position].update(agreement.differences(old, new))
        if inexact and not all("sequences" in each for each in found.values()):
            return {position: names - {"sequences"} for position, names in found.items()}
        return found

    with ranks.sharing_errors():
        differing = compare()
    differing = ranks.all_gather(differing, "is checking the folder")[0]
    if not any(differing.values()):
        return
    random = predictor.drawn_at_random(set().union(*differing.values()), positions)
    for position, names in differing.items():
        if changed := ", ".join(map(repr, sorted(names - random))):
            raise OutsanValueError(
                f"{folder.path} holds other values than this trainer gives: example {position} differs in "
                f"{changed}. The collator, the preprocessing or the model has changed. Pass a new folder, or "
                "use the same ones to resume. Nothing in it was changed."
            )
    warnings.warn(
        f"The values of {', '.join(map(repr, sorted(random)))} are drawn at random, so predict cannot "
        f"confirm that those in {folder.path} come from the same collator, preprocessing and model.",
        OutsanWarning,
        stacklevel=2,
    )


def _start(example: Example, position: int, predictor: Predictor) -> Example:
    """The example with the first of its generated tokens, and nothing else that is generated."""
    generated = predictor.agreement.predictions(example)
    kept = {name: value for name, value in example.items() if name not in generated}
    if "sequences" in example:
        inputs = predictor.collate([position]) if predictor.prompts else {}
        prompt = inputs["input_ids"].shape[1] if "input_ids" in inputs else 0
        kept["sequences"] = example["sequences"][..., : prompt + _FIRST_TOKENS].tolist()
    return kept
