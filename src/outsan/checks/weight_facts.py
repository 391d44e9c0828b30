"""What the stages record about weights: whether they learn, and whether a save keeps them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from outsan.checks.failure import NOWHERE, Failure, Place

# `trained`: training changed it. `new`: loading initialised it. `absent`: the loaded model has no such
# weight. `buffer`: it is no parameter. `frozen`: none of these, so the script itself gave it its values.
Cause = Literal["trained", "new", "absent", "buffer", "frozen"]


class Unoptimized(NamedTuple):
    """Weights that got a gradient in the short run, are in no optimizer, and did not move.

    Attributes:
        sizes: The number of values in each, by name.
        unregistered: Those that are not among the model's parameters, since a plain list or dict holds them.
    """

    sizes: dict[str, int]
    unregistered: list[str]


class Rounding(NamedTuple):
    """A step at the peak learning rate `rate`, on weights of which some have the 16-bit `dtype`.

    Attributes:
        lost: The share of the values with a gradient that the step left as they were.
        stuck: The weights of which it changed no value.
        adapter: Whether the weights are those of a PEFT adapter.
    """

    dtype: str
    rate: float
    lost: float
    stuck: list[str]
    adapter: bool


class Difference(NamedTuple):
    """Why a weight may differ after loading, and by how much, relative to its size."""

    cause: Cause
    size: float


class Learned(NamedTuple):
    """Distances between the outputs of a model that the script saved, and those before and after training.

    Attributes:
        effect: Between the untrained model and the trained one.
        merged: Whether the script has merged an adapter since training.
        quantised: Whether the trained model was, so that no merge can equal it.
    """

    from_untrained: float
    from_trained: float
    effect: float
    merged: bool
    quantised: bool


@dataclass
class Reloaded:
    """A save was loaded, and compared with the model that was saved.

    Attributes:
        way: How it was loaded, as a phrase.
        adapter: Whether only an adapter was saved.
        place: The script's line that saved it. The rehearsal's own call of `save_model` has none.
        failure: What loading raised.
        weights: Those that differ.
        outputs: The distance between both models' outputs, relative to their size, if both ran.
        rounded: Whether either model computes in 16 bits.
        rounding: In 16 bits, what is left of `outputs` once the loaded model has the weights that differ.
        overriding: By its path, the weights that each module with a `state_dict` of its own leaves out.
        sharded: Whether the saved model was sharded over ranks.
        empty: Whether the save holds no weights to load.
        compiled: Whether `torch.compile` wraps some of its modules, which changes the names of their weights.
        unbuilt: Whether the saved tensors were only read, for want of a way to build a model from them.
        tied: The weights that the loaded model shares with another, and the saved model does not.
        patched: Whether the saved model has hooks or replaced methods that the loaded one lacks.
    """

    way: str = ""
    adapter: bool = False
    place: Place = NOWHERE
    failure: Failure | None = None
    weights: dict[str, Difference] = field(default_factory=dict)
    outputs: float | None = None
    rounded: bool = False
    rounding: float | None = None
    overriding: dict[str, set[str]] = field(default_factory=dict)
    sharded: bool = False
    empty: bool = False
    compiled: bool = False
    unbuilt: bool = False
    tied: list[str] = field(default_factory=list)
    patched: bool = False
    learned: Learned | None = None


class Rows(NamedTuple):
    """What an evaluation loop collected from `examples`.

    Attributes:
        labels: The rows of the labels, if there are any.
        predictions: The rows of the longest array of predictions.
        cut: The rows that Trainer cut from a bare tensor, taking it for the tuple `(loss, *outputs)`.
        drops_last: Whether `dataloader_drop_last` is set.
    """

    examples: int
    labels: int | None
    predictions: int
    cut: int
    drops_last: bool


class BestModel(NamedTuple):
    """The model after `load_best_model_at_end`, against its weights when the best checkpoint was saved.

    Attributes:
        weights: Those that differ, and by how much relative to their size. Empty if the loading raised.
        cured_by_patch: Whether the loading of `patch` was seen to restore them all.
    """

    weights: dict[str, float]
    cured_by_patch: bool


class ResumedWithPatch(NamedTuple):
    """After the resume, the checkpoint was loaded again: in the trainer's own way, then as `patch` does.

    Attributes:
        weights: Those that only the second restored, and by how much they differed.
        ends_failure: Whether only the first raised.
    """

    weights: dict[str, float]
    ends_failure: bool
