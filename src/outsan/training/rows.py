"""Which rows and list entries of a batch belong to which example."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from outsan.paths import Keys
from outsan.plain.tree import CONTAINERS, Plain, entries


def main_input(trainer: Any) -> str:
    """The name of the input that stock hands to `compute_metrics`."""
    return getattr(trainer.model, "main_input_name", "input_ids")


def count_rows(trainer: Any, inputs: Any) -> int:
    """The number of rows in a batch of inputs."""
    values = [inputs.get(main_input(trainer)), *inputs.values()] if isinstance(inputs, Mapping) else inputs
    tensors = (len(value) for value in values if isinstance(value, Tensor) and value.ndim)
    lists = (len(value) for value in values if isinstance(value, list | tuple))
    return next(tensors, None) or next(lists, 0)


def without_repeats(
    tree: Plain,
    lists: Collection[Keys],
    examples: int,
    real: int,
    blocks: int | None,
    stuck: Callable[[Keys], None],
    doubtful: Callable[[Keys], None],
) -> Plain:
    """A batch of `examples` cut down to its first `real`.

    Args:
        lists: The keys of its per-example lists.
        blocks: How many times its rows run through the examples: 1 if an example's rows are adjacent, 2 for
            all chosen answers and then all rejected ones, None if unknown.
        stuck: Told of each value that is left whole, as its rows cannot be matched to examples.
        doubtful: Told of each tensor that is cut, though its examples may lie along dimension 1, as in
            Gemma3n's hidden states.
    """

    def cut(rows: Tensor, keys: Keys) -> Tensor:
        if not rows.ndim or not len(rows):
            return rows
        passes = 1 if len(rows) == examples else blocks
        if passes is None or len(rows) % (passes * examples):
            stuck(keys)
            return rows
        if rows.ndim > 2 and len(rows) != examples == rows.shape[1]:
            doubtful(keys)
        return torch.unflatten(rows, 0, (passes, examples, len(rows) // passes // examples))[
            :, :real
        ].flatten(0, 2)

    def visit(node: Plain, keys: Keys) -> Plain:
        if keys in lists:
            return [node[row] for row in cut(torch.arange(len(node), device="cpu"), keys).tolist()]
        if type(node) not in CONTAINERS:
            return cut(node, keys)
        children = {key: visit(child, (*keys, key)) for key, child in entries(node)}
        return children if type(node) is dict else type(node)(children.values())

    return visit(tree, ())
