import contextlib
import gc
import sys
from pathlib import Path

import pytest
import torch

import outsan
from outsan.collect import joining, memory
from outsan.collect.record import Spec

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

BATCH = torch.arange(2**18, dtype=torch.float32).view(4, -1)  # 1 MiB


def traces(folder):
    """Files in `folder`, and this process's mappings and descriptors of nameless ones."""
    gc.collect()
    opened = [str(link.resolve()) for link in Path("/proc/self/fd").iterdir()]
    lines = Path("/proc/self/maps").read_text().splitlines() + opened
    return [*folder.iterdir(), *(line for line in lines if str(folder) in line)]


@contextlib.contextmanager
def files_limited_to(nbytes):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def filled(folder, count):
    collector = outsan.Collector(spill=folder)
    for _ in range(count):
        collector.add(BATCH)
    return collector


def test_a_result_is_mapped_from_the_folder_and_outlives_the_collector(tmp_path):
    folder = tmp_path / "made" / "on demand"
    result = filled(folder, 6).result()
    assert any(f"{result.data_ptr():x}-" in line for line in traces(folder))
    assert torch.equal(result, BATCH.repeat(6, 1))
    del result
    assert traces(folder) == []


def test_no_room_is_a_clear_error_that_loses_nothing(tmp_path):
    collector = filled(tmp_path, 4)
    with files_limited_to(2**20):
        for call in (lambda: collector.add(BATCH), collector.result):
            with pytest.raises(outsan.OutsanError, match=f"Cannot spill .* to {tmp_path}.*Free some space"):
                call()
    assert torch.equal(collector.result(), BATCH.repeat(4, 1))
    collector = call = None
    assert traces(tmp_path) == []


def test_an_interrupt_in_the_middle_of_a_join_loses_nothing(tmp_path, monkeypatch):
    collector, window = filled(tmp_path, 6), joining.Join.window

    def interrupted(self, batch, *args):
        if batch == 3:
            raise KeyboardInterrupt
        return window(self, batch, *args)

    with monkeypatch.context() as patches:
        patches.setattr(joining.Join, "window", interrupted)
        with pytest.raises(KeyboardInterrupt):
            collector.result()
    assert torch.equal(collector.result(), BATCH.repeat(6, 1))
    del collector
    assert traces(tmp_path) == []


def test_a_result_may_be_larger_than_memory():
    # Left to itself, Linux refuses a private mapping of this size. The pages are never touched.
    with contextlib.ExitStack() as cleanup:
        [result] = (
            memory.CopyOnWrite(2**40, None, cleanup).snapshot().views([Spec((2**20, 2**20), torch.uint8)])
        )
        assert result[-1, -1] == 0


def test_a_limit_on_the_size_of_files_does_not_matter_without_spill():
    with files_limited_to(8 << 20):
        collector = filled(None, 34)
        collector.result().zero_()
        assert torch.equal(collector.result(), BATCH.repeat(34, 1))


def test_the_callers_mapping_is_made_after_the_result_is_written(tmp_path, monkeypatch):
    # On macOS a private mapping does not see later writes. A copy behaves the same way.
    def copied(self):
        return memory.Block(bytearray(self.block.buffer))

    monkeypatch.setattr(memory.CopyOnWrite, "snapshot", copied)
    assert torch.equal(filled(tmp_path, 6).result(), BATCH.repeat(6, 1))


@pytest.mark.newest
def test_many_small_batches_in_a_shuffled_order_need_no_objects_of_their_own(tmp_path):
    positions = torch.randperm(40_000, generator=torch.Generator().manual_seed(0))
    collector, before = outsan.Collector(spill=tmp_path), sys.getallocatedblocks()
    for index in positions.view(-1, 4):
        collector.add(index[:, None].expand(4, 5), index=index)
    assert torch.equal(collector.result(), torch.arange(40_000)[:, None].expand(-1, 5))
    assert sys.getallocatedblocks() - before < 5_000
