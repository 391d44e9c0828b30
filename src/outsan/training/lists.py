"""Finds the sequences that hold one entry an example or image, which must be joined end to end.

Stock joins every sequence position by position, which is right for layers, and merges or loses examples.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from outsan.paths import Keys, dotted, place
from outsan.plain.tree import CONTAINERS, Plain, entries, leaves
from outsan.training import collator
from outsan.training.options import Options

# In 5.27 a vision tower splits these by image: its features, those of Qwen3-VL's inner layers, and each
# layer's attentions where the images are packed in one row. Its own field has a name only under `keep`.
_BY_IMAGE = re.compile(
    r"(.*\.)?(pooler_output|deepstack_features\.-?\d+)|(image_outputs|\d+)\.attentions\.-?\d+"
)


class ExampleLists:
    """Watches the batches of one evaluation.

    Attributes:
        keys: Those of the sequences found so far. One batch cannot always tell, so this may grow.
    """

    def __init__(self, trainer: Any, dataloader: Any, options: Options) -> None:
        self.keys: list[Keys] = []
        self._label_names: list[str] = trainer.label_names or ["labels"]
        # What `generate` returns has an entry a token, and their number varies too.
        self._generating = getattr(trainer.args, "predict_with_generate", False)
        self._dataloader, self._options = dataloader, options
        # A single kept value stands at the top, where it has lost its path.
        kept = options.keep if trainer.preprocess_logits_for_metrics is None else None
        self._top = (kept,) if isinstance(kept, str) else ()
        self._first: dict[Keys, tuple[int, int]] = {}  # Each sequence's length when first seen, and the rows.

    def observe(self, values: Plain, rows: int) -> None:
        """Take note of one batch's predictions, labels and inputs."""
        for keys, items in self._sequences(values, ()):
            if keys not in self.keys and self._is_one(keys, items, rows):
                self.keys.append(keys)
            if keys in self.keys and len(items) != rows:
                self._options.warn(
                    ("entries", keys),
                    f"The sequences at {place(keys)} are joined end to end, but a batch of {rows} rows has "
                    f"{len(items)} entries there, so the entries do not line up with the examples.",
                )

    def _sequences(self, tree: Plain, keys: Keys) -> Iterator[tuple[Keys, Plain]]:
        """Outermost first, and none inside one that has been found."""
        if type(tree) is list or (type(tree) is tuple and not self._is_stocks_own(keys)):
            yield keys, tree
        if keys not in self.keys:
            for key, child in entries(tree):
                if type(child) in CONTAINERS:
                    yield from self._sequences(child, (*keys, key))

    def _is_stocks_own(self, keys: Keys) -> bool:
        """Whether a tuple there is the one that stock makes of several fields or labels."""
        if keys == ("label_ids",):
            return len(self._label_names) > 1
        return keys == ("predictions",) and not isinstance(self._options.keep, str)

    def _is_one(self, keys: Keys, items: Plain, rows: int) -> bool:
        is_new = keys not in self._first
        first_length, first_rows = self._first.setdefault(keys, (len(items), rows))
        if len({item.ndim if isinstance(item, Tensor) else type(item) for item in items}) > 1:
            return False
        if len(items) != first_length:
            return not (self._generating and keys[0] == "predictions")
        if keys[0] == "predictions" and _BY_IMAGE.fullmatch(dotted((*self._top, *keys[1:]))):
            return True
        # Among predictions, a tuple of steady length is one of layers.
        if not len(items) == rows == first_rows or (type(items) is tuple and keys[0] != "label_ids"):
            return False
        if any(leaf.shape[:1] != (rows,) for leaf in leaves(items)):
            return True
        # Each entry could as well be a whole batch. For a label, the collator knows.
        name = self._label_name(keys)
        return is_new and name is not None and collator.lists_examples(self._dataloader, name, rows)

    def _label_name(self, keys: Keys) -> str | None:
        names = self._label_names
        homes: list[Keys] = (
            [("label_ids", at) for at in range(len(names))] if len(names) > 1 else [("label_ids",)]
        )
        return dict(zip(homes, names, strict=True)).get(keys)
