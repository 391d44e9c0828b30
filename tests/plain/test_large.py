"""Large outputs take linear work, and one that cannot fit in memory gives an error with its path."""

import sys
import tracemalloc

import numpy as np
import pytest
import torch

import outsan
from outsan import sanitize

pytestmark = pytest.mark.newest


def calls_made_by(function):
    """The number of function calls, which measures work without depending on the machine's load."""
    count = 0

    def on_event(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(on_event)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


def fields(count):
    return {f"layer.{index}": torch.zeros(1) for index in range(count)}


@pytest.mark.parametrize(
    "call",
    [
        lambda n: sanitize([range(2)] * n),
        lambda n: sanitize(fields(n), keep=list(fields(n))),
        lambda n: sanitize(fields(n), drop=list(fields(n))),
        lambda n: sanitize({"a": [torch.zeros(1)] * n}, keep=[f"a.{-1 - index}" for index in range(n)]),
    ],
    ids=["ranges", "keep", "drop", "positions"],
)
def test_the_work_is_linear(call):
    assert calls_made_by(lambda: call(3000)) < 11 * calls_made_by(lambda: call(300))


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS grants terabytes, and kills the process later")
@pytest.mark.parametrize("others", [0, 20])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: range(10**12), r"range at 'a\.0' needs 7\.3 TiB"),
        (lambda: range(2**62), r"range at 'a\.0' needs 33554432\.0 TiB"),
        (lambda: range(-(2**63), 2**63 - 1), r"range at 'a\.0' needs 134217728\.0 TiB"),
        (lambda: torch.ones(1).expand(10**6, 10**6), r"tensor at 'a\.0' needs 3\.6 TiB"),
        (lambda: np.broadcast_to(np.float32(1), (10**6, 10**6)), r"array at 'a\.0' needs 3\.6 TiB"),
    ],
    ids=["range", "range whose bytes overflow", "range whose length overflows", "expand", "broadcast"],
)
def test_a_value_that_cannot_be_allocated_is_named(make, message, others):
    with pytest.raises(outsan.OutsanError, match=message + r".*drop='a\.0'"):
        sanitize({"rest": [torch.zeros(2)] * others, "a": [make()]})
    assert sanitize({"a": [make()]}, drop="a.0") == {"a": [()]}


@pytest.mark.skipif(sys.platform != "linux", reason="accelerate knows the wording of Linux only")
def test_code_that_retries_with_a_smaller_batch_still_recognises_the_error():
    from accelerate.utils import find_executable_batch_size

    @find_executable_batch_size(starting_batch_size=2)
    def step(batch_size):
        return sanitize(torch.ones(1).expand(batch_size, 10 ** (12 * (batch_size - 1))))

    assert step().shape == (1, 1)


def test_an_expanded_tensor_stays_a_view_without_copy():
    assert sanitize(torch.ones(1).expand(10**6, 10**6), copy=False).stride() == (0, 0)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: np.broadcast_to(np.float32(1), (10**6, 10**6)), "[1000000, 1000000] float32 cpu 3.6 TiB"),
        (lambda: np.lib.stride_tricks.sliding_window_view(np.zeros(10**6), 500_000), "float64 cpu 1.8 TiB"),
        (lambda: np.zeros(10**6, ">i4")[::-1], "[1000000] int32 cpu 3.8 MiB"),
    ],
    ids=["broadcast", "sliding window", "reversed and big-endian"],
)
def test_describe_copies_no_array(make, expected):
    output, describe = {"view": make()}, outsan.describe
    tracemalloc.start()  # NumPy reports its allocations to it.
    try:
        text = describe(output)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert expected in text
    assert peak < 100_000
