"""The layout of a shard: some examples as a few flat tensors, with JSON that says how to put them together.

docs/formats.md specifies the format. Examples in memory are kept the same way.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsan.collect.memory import prefer_huge_pages
from outsan.errors import UnsupportedValueError
from outsan.plain.sanitize import sanitize
from outsan.plain.tree import Plain, entries, leaves, map_leaves

POSITIONS = "positions"
STRUCTURES = "structures"
_KINDS = {"tuple": tuple, "list": list}


def copied(values: Plain) -> Plain:
    return map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, values)


class Encoded(NamedTuple):
    """One example: its structure as JSON, and its tensors by the names that the structure gives."""

    position: int
    structure: str
    tensors: dict[str, Tensor]

    def copy(self) -> Encoded:
        """The same with tensors of its own. A view keeps its batch alive, and a model may reuse that."""
        return self._replace(tensors=copied(self.tensors))


def encode(position: int, example: Mapping[str, Any]) -> Encoded:
    tensors: dict[str, Tensor] = {}
    structure = {name: _encode(value, f"values/{name}", tensors) for name, value in example.items()}
    return Encoded(position, json.dumps(structure), tensors)


def _encode(value: Any, name: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
    if type(value) is tuple or (type(value) in (dict, list) and any(map(_is_array, leaves(value)))):
        parts = {str(key): _encode(child, f"{name}/{key}", tensors) for key, child in entries(value)}
        return {type(value).__name__: parts if type(value) is dict else list(parts.values())}
    if _is_array(value):
        kind, tensor = "tensor", sanitize(value, device="cpu", copy=False).detach()
    else:
        try:
            text = json.dumps(value, ensure_ascii=False).encode(errors="surrogatepass")
        except TypeError as error:
            raise UnsupportedValueError(
                f"Cannot store {name.partition('/')[2]!r}: {error}. Pass only columns of text, numbers and "
                "arrays, and look the others up in the dataset by position."
            ) from None
        kind, tensor = "json", torch.frombuffer(bytearray(text), dtype=torch.uint8)
    # Values share a stored tensor only if they have one dtype and one number of dimensions.
    name = f"{name}:{str(tensor.dtype).removeprefix('torch.')}:{tensor.ndim}"
    while name in tensors:
        name += "+"
    tensors[name] = tensor
    return {kind: name}


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor) or (hasattr(value, "dtype") and not isinstance(value, str))


def pack(examples: Sequence[Encoded], buffers: dict[str, Tensor]) -> tuple[dict[str, Tensor], str]:
    """The tensors of a shard, and its distinct structures as JSON.

    The tensors lie in `buffers`, which the next call reuses: new pages cost several times the copy into them.
    """
    earlier = dict(buffers)
    buffers.clear()
    numbers = {each: number for number, each in enumerate({example.structure: 0 for example in examples})}
    shard = {POSITIONS: torch.tensor([example.position for example in examples], device="cpu")}
    if len(numbers) > 1:
        structures = [numbers[example.structure] for example in examples]
        shard[STRUCTURES] = torch.tensor(structures, dtype=torch.int32, device="cpu")
    for name in {name: 0 for example in examples for name in example.tensors}:
        column = [example.tensors.get(name) for example in examples]
        present = [tensor for tensor in column if tensor is not None]
        size, buffer = sum(tensor.numel() for tensor in present), earlier.pop(name, None)
        if buffer is None or len(buffer) < size:
            buffer = prefer_huge_pages(present[0].new_empty(size + size // 2))
        buffers[name] = buffer
        flat = torch.cat([tensor.reshape(-1) for tensor in present], out=buffer[:size])
        if len(present) == len(column) and len({tensor.shape for tensor in present}) == 1:
            shard[name] = flat.view(len(column), *present[0].shape)
        else:
            shapes = [(0,) * (1 + present[0].ndim) if each is None else (1, *each.shape) for each in column]
            shard[name], shard[f"shapes/{name}"] = flat, torch.tensor(shapes, device="cpu")
    return shard, f"[{', '.join(numbers)}]"


class Shard:
    """Reads the examples of a shard. Their tensors are views of the shard's."""

    def __init__(self, names: Sequence[str], tensor: Callable[[str], Tensor], structures: str) -> None:
        self._names, self._read, self._text = set(names), tensor, structures
        self._tensors: dict[str, Tensor] = {}

    @cached_property
    def structures(self) -> list[dict[str, Any]]:
        return list(json.loads(self._text))

    def structure(self, row: int) -> dict[str, Any]:
        """The structure of each value of an example, by its name."""
        return self.structures[int(self._tensor(STRUCTURES)[row]) if STRUCTURES in self._names else 0]

    def value(self, structure: dict[str, Any], row: int) -> Any:
        [(kind, content)] = structure.items()
        if kind == "dict":
            return {key: self.value(child, row) for key, child in content.items()}
        if kind in _KINDS:
            return _KINDS[kind](self.value(child, row) for child in content)
        tensor = self._row(content, row)
        return tensor if kind == "tensor" else json.loads(bytes(tensor.tolist()))

    def _row(self, name: str, row: int) -> Tensor:
        if f"shapes/{name}" not in self._names:
            return self._tensor(name)[row]
        shapes = self._tensor(f"shapes/{name}")
        if f"starts/{name}" not in self._tensors:
            self._tensors[f"starts/{name}"] = torch.cat([shapes.new_zeros(1), shapes.prod(1).cumsum(0)])
        start, end = self._tensors[f"starts/{name}"][row : row + 2].tolist()
        return self._tensor(name)[start:end].view(shapes[row].tolist()[1:])

    def _tensor(self, name: str) -> Tensor:
        if name not in self._tensors:
            self._tensors[name] = self._read(name)
        return self._tensors[name]
