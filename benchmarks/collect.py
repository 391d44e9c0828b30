"""`Collector` beside stock's container and torchmetrics: time, and memory."""

import tempfile
from functools import partial

import torch
from torchmetrics.aggregation import CatMetric
from transformers.trainer_pt_utils import EvalLoopContainer

from benchmarks.measuring import (
    MIB,
    alone,
    heading,
    peak_anonymous,
    peak_resident,
    race,
    report,
    row,
    verdict,
)
from outsan import Collector

SMALL, LARGE = (8, 16, 32), (8, 128, 2048)  # 16 KiB and 8 MiB.


def batches(count, shape, ragged=False):
    """A fresh tensor each time, as from a model."""
    source = torch.rand(shape)
    return (source[:, : shape[1] - ragged * (step % 3)].clone() for step in range(count))


def with_outsan(*data, spill=None):
    collector = Collector(spill=spill)
    for batch in batches(*data):
        collector.add(batch)
    return collector.result()


def with_stock(*data, flush=0):
    container = EvalLoopContainer()
    for step, batch in enumerate(batches(*data), 1):
        container.add(batch)
        if flush and step % flush == 0:
            container.to_cpu_and_numpy()
    return torch.from_numpy(container.get_arrays())


def with_torchmetrics(*data):
    metric = CatMetric(nan_strategy="disable")
    for batch in batches(*data):
        metric.update(batch)
    return metric.compute()


WAYS = {
    "outsan": with_outsan,
    "stock": with_stock,
    "stock flushed every 32": partial(with_stock, flush=32),
    "torchmetrics": with_torchmetrics,
}


def seconds_in_a_new_process(way):
    """There glibc maps new pages for each array that is the largest yet, as each of stock's is."""
    WAYS[way](3, SMALL)  # Imports.
    return race({way: partial(WAYS[way], 1_000, SMALL)}, rounds=1)[way]


def peak_over_result(way, ragged):
    sizes = []

    def run():
        result = WAYS[way](64, LARGE, ragged)
        result.sum()  # Pages count only once they are read.
        sizes.append(result.nbytes)

    return peak_resident(run) / sizes[0]


def anonymous_when_spilling():
    with tempfile.TemporaryDirectory() as folder:
        return peak_anonymous(lambda: with_outsan(256, LARGE, True, spill=folder).sum())


def bytes_per_shuffled_example(examples=400_000):
    def run():
        collector = Collector(spill=folder)
        for start in range(0, examples, 4):
            collector.add(batch, index=order[start : start + 4])
        collector.result()

    batch, order = torch.rand(4, 10), torch.randperm(examples)
    with tempfile.TemporaryDirectory() as folder:
        return peak_anonymous(run) / examples


def plot(times, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    for way in WAYS:
        counts = [count for count in times if way in times[count]]
        axes.loglog(counts, [times[count][way] for count in counts], "o-", label=way)
    axes.set(xlabel="batches of 16 KiB", ylabel="seconds to collect and join")
    axes.set_xticks(list(times), [f"{count:,}" for count in times])
    axes.minorticks_off()
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main(plot_to=None):
    heading("Collector")
    times = {}
    for count in (100, 400, 1_000, 4_000, 10_000):
        contestants = {name: partial(way, count, SMALL) for name, way in WAYS.items()}
        stock = {"stock": contestants.pop("stock")}
        times[count] = race(contestants, rounds=7) | (race(stock, rounds=2) if count <= 1_000 else {})
    fresh = {way: min(alone(seconds_in_a_new_process, way) for _ in range(3)) for way in ("outsan", "stock")}
    report("1,000 batches of 16 KiB, in a new process", fresh, "stock", 50)
    report("the same, once the heap has grown", times[1_000], "stock", 50)
    report("the same", {way: times[1_000][way] for way in ("outsan", "torchmetrics")}, "torchmetrics", 0.95)
    report("4,000 batches of 16 KiB", times[4_000], "stock flushed every 32", 2)
    growth = times[10_000]["outsan"] / times[1_000]["outsan"]
    row("10,000 batches over 1,000", f"{growth:.1f} times", "", verdict("at most 12", growth <= 12))

    heading("Memory", ("work", "outsan", "peers", "target"))
    for ragged in (False, True):
        ours = alone(peak_over_result, "outsan", ragged)
        peers = ["stock"] if ragged else ["stock", "torchmetrics"]  # torchmetrics cannot pad.
        theirs = ", ".join(f"{way} {alone(peak_over_result, way, ragged):.2f}" for way in peers)
        work = f"peak over the result: 64 {'ragged ' * ragged}batches of 8 MiB"
        row(work, f"{ours:.2f}", theirs, verdict("at most 1.25", ours <= 1.25))
    extra = alone(anonymous_when_spilling) / MIB
    row("anonymous memory to spill 2 GiB", f"{extra:.0f} MiB", "", verdict("under 300 MiB", extra < 300))
    each = alone(bytes_per_shuffled_example)
    work = "the same per example, for 100,000 small batches in a shuffled order"
    row(work, f"{each:.0f} bytes", "", verdict("under 100 bytes", each < 100))
    if plot_to:
        plot(times, plot_to)
