"""Random batches, and joining them element by element in plain Python."""

import itertools

import torch
from hypothesis import strategies as st

_NAMES = (
    "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128 "
    "uint16 uint32 uint64 float8_e4m3fn float8_e5m2"
)
DTYPES = [getattr(torch, name) for name in _NAMES.split() if hasattr(torch, name)]


def default_padding(dtype):
    holds_minus_100 = dtype.itemsize > 1 and "uint" not in str(dtype)
    return -100 if holds_minus_100 or dtype == torch.int8 else 0


def joined(tensors):
    """Rows of one dtype end to end, each padded to the largest."""
    dtype = tensors[0].dtype
    shapes = [tensor.shape[1:] for tensor in tensors if len(tensor)] or [tensors[0].shape[1:]]
    largest = [max(sizes) for sizes in zip(*shapes, strict=True)]
    values, rows = [], [row for tensor in tensors for row in tensor]
    for row in rows:
        for at in itertools.product(*map(range, largest)):
            inside = all(position < size for position, size in zip(at, row.shape, strict=True))
            values.append(row[at].item() if inside else default_padding(dtype))
    wide = torch.tensor(values, dtype=dtype if dtype.is_complex else torch.float64)
    return wide.to(dtype).view(len(rows), *largest)


def expected(batches):
    return {
        "ragged": joined([batch["ragged"] for batch in batches]),
        "nested": (joined([batch["nested"][0] for batch in batches]), ()),
        "loss": torch.stack([batch["loss"] for batch in batches]),
        "boxes": [entry for batch in batches for entry in batch["boxes"]],
    }


@st.composite
def batch_lists(draw, min_size=1, max_size=5):
    """Batches of 0 to 3 examples: a ragged leaf, two rows per example, a scalar and a per-example list."""
    dtype, extra_dimensions = draw(st.sampled_from(DTYPES)), draw(st.integers(0, 3))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))

    def tensor(*shape):
        return torch.randint(0, 8, shape, generator=generator).to(dtype)

    def batch():
        rows = draw(st.integers(0, 3))
        ragged = tensor(*[draw(st.integers(0, 3)) for _ in range(extra_dimensions)], rows).movedim(-1, 0)
        boxes = [{"xy": tensor(draw(st.integers(0, 2)), 2), "id": tensor()} for _ in range(rows)]
        return {"ragged": ragged, "nested": (tensor(2 * rows, 2), ()), "loss": tensor(), "boxes": boxes}

    return [batch() for _ in range(draw(st.integers(min_size, max_size)))]


@st.composite
def indexed_batch_lists(draw):
    """Batches, and positions for their examples that are out of order and may repeat."""
    batches = draw(batch_lists())
    return batches, [[draw(st.integers(0, 7)) for _ in batch["boxes"]] for batch in batches]


def expected_by_index(batches, indices):
    whole, positions = expected(batches), [position for index in indices for position in index]
    firsts = [positions.index(position) for position in sorted(set(positions))]

    def pick(tensor, rows):
        return torch.stack([tensor[row] for row in rows]) if rows else tensor[:0]

    return {
        "ragged": pick(whole["ragged"], firsts),
        "nested": (pick(whole["nested"][0], [2 * first + half for first in firsts for half in (0, 1)]), ()),
        "loss": whole["loss"],
        "boxes": [whole["boxes"][first] for first in firsts],
    }
