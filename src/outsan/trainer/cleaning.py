"""Makes a model's output safe for `prediction_step` to take apart, and that step's results plain."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import reduce
from operator import getitem
from typing import Any

from torch import Tensor

from outsan.caches import CACHE_FIELD, CACHE_SPELLINGS
from outsan.errors import UnsupportedValueError
from outsan.paths import Keys, dotted, place
from outsan.plain import limits
from outsan.plain.nodes import Cached, Unknown, unfold
from outsan.plain.sanitize import sanitize
from outsan.plain.select import Selection
from outsan.plain.tree import CONTAINERS, Plain, entries, map_leaves
from outsan.trainer.options import Options

# `drop` takes paths in the model's output, and does not reach these fields of an evaluation.
_NO_PATH = ("label_ids", "inputs", "predictions")


class _Fields(dict[Any, Any]):
    """An output that yields its clean fields when iterated, which is what Trainer does with it.

    Whatever is asked for by name or position, as a subclass's own step does, is the model's own.
    """

    def __init__(self, fields: Any, output: Any = None) -> None:
        super().__init__(fields)
        self._output = output
        self._assigned: set[Any] = set()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name] if name in self._assigned else getattr(self._output, name)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(self._output, Mapping) and not (isinstance(key, str) and key in self._assigned):
            return self._output[key]
        return super().__getitem__(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value)
        self._assigned.add(key)


class _Items(tuple[Any, ...]):
    """The same for a named tuple, which Trainer cannot rebuild."""

    output: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.output, name)


class _Gap(tuple[()]):
    """Holds a dropped value's position in a tuple. Its class survives Trainer's `nested_detach`."""


def safe_output(output: Any, ignored: Collection[str], options: Options) -> Any:
    """`output` without what Trainer would fail on. Trainer itself leaves out the `ignored` fields."""
    if isinstance(output, Tensor) or (isinstance(output, Mapping) and not isinstance(output, dict)):
        return output
    node = unfold(Selection(output, legacy=False, drop=options.drop).prune() if options.drop else output)
    if type(node) not in CONTAINERS:
        return () if node is None else output

    fields = {}
    for key, value in entries(node):
        if isinstance(value, Cached):
            _warn_of_tuple_cache(output, key, value, ignored, options)
        elif key in ignored:
            fields[key] = value
        elif key not in CACHE_SPELLINGS or not any(name in ignored for name in CACHE_SPELLINGS):
            fields[key] = convertible(value, (key,), options if options.keep is None else None)

    if type(node) is dict and not isinstance(output, tuple):
        return _Fields({key: value for key, value in fields.items() if value is not None}, output)
    values = [_Gap() if fields.get(key) is None else fields[key] for key, _ in entries(node)]
    if type(node) is not dict:
        return type(node)(values)
    items = _Items(values)
    items.output = output
    return items


def _warn_of_tuple_cache(
    output: Any, key: str, cache: Cached, ignored: Collection[str], options: Options
) -> None:
    spellings = CACHE_SPELLINGS if key == CACHE_FIELD else (key,)
    # An output may look a field up under any spelling, but Trainer goes by the one that it is listed under.
    listed = [name for name in output if name in spellings] if isinstance(output, dict) else [key]
    if isinstance(cache.value, tuple | list) and options.keep is None and not set(listed) & set(ignored):
        options.warn("cache", (key,))


def convertible(value: Any, keys: Keys, options: Options | None) -> Plain:
    """`value` as plain views, less what cannot be converted, of which `options` warns. None if nothing."""
    if type(value) is Tensor:
        return value
    try:
        return sanitize({0: value}, copy=False, detach=False).get(0)
    except UnsupportedValueError:
        limits.enforce(value, into_caches=False)
    lost: list[tuple[Keys, Unknown]] = []
    rest = _without_unknown(value, keys, lost)
    if options is not None:
        _warn_of_dropped(lost, options)
    return sanitize({0: rest}, copy=False, detach=False).get(0)


def _warn_of_dropped(lost: list[tuple[Keys, Unknown]], options: Options) -> None:
    for where, unknown in lost:
        cure = (
            "" if where[0] in _NO_PATH else f", or confirm with keep, or with patch's drop={dotted(where)!r}"
        )
        # The same field of each example in a list is one subject.
        subject = (*where[:1], *(key for key in where[1:] if not isinstance(key, int)))
        kind = type(unknown.value).__name__
        options.warn("dropped", subject, where=place(where), kind=kind, advice=unknown.advice + cure)


def _without_unknown(value: Any, keys: Keys, lost: list[tuple[Keys, Unknown]]) -> Any:
    node = unfold(value)
    if isinstance(node, Unknown):
        lost.append((keys, node))
        return None
    if type(node) not in CONTAINERS:
        return node
    before = len(lost)
    children = {key: _without_unknown(child, (*keys, key), lost) for key, child in entries(node)}
    if len(lost) > before and all(child is None for child in children.values()):
        # A list of texts goes as a whole, or its length would stay.
        lost[before:] = [(keys, lost[before][1])]
        return None
    return children if type(node) is dict else type(node)(children.values())


def predictions(returned: Any, options: Options) -> Plain:
    """What a step `returned` as predictions, plain, and closed up as if the dropped had never been there."""
    if isinstance(returned, tuple | list) and not hasattr(type(returned), "_fields"):
        values = [
            None if type(value) is _Gap else convertible(value, ("predictions", position), options)
            for position, value in enumerate(returned)
        ]
        left = [value for value in values if value is not None]
        if len(left) == 1 and len(values) > 1:
            return left[0]
        return left if isinstance(returned, list) else tuple(left)
    plain = convertible(returned, ("predictions",), options)
    return () if plain is None else plain


def preprocessed(value: Any, options: Options) -> Plain:
    """What `preprocess_logits_for_metrics` returned, plain. The result of `topk` or `max` stays a tuple."""
    by_position = map_leaves(lambda leaf: tuple(leaf) if hasattr(type(leaf), "n_fields") else leaf, value)
    return convertible(by_position, ("predictions",), options)


def kept(output: Any, keep: str | tuple[str, ...], drop: tuple[str, ...]) -> tuple[Plain, Plain]:
    """What is kept of `output`: in its place, and as the value that `keep` names or a dict by path."""
    wanted = (keep,) if isinstance(keep, str) else keep
    plain = sanitize(output, keep=wanted, drop=drop, copy=False)
    selection = Selection(output, legacy=False, drop=drop)
    values = {
        path: reduce(getitem, match.keys, plain) for path in wanted if (match := selection.require(path))
    }
    return plain, values.get(keep, ()) if isinstance(keep, str) else values
