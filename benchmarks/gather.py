"""`gather` on two gloo ranks beside accelerate's padding and gathering, and torchmetrics'."""

import torch
from accelerate import Accelerator
from torchmetrics.utilities.distributed import gather_all_tensors

import outsan
from benchmarks.measuring import heading, race, report
from tests.ranks import run_on_ranks, stop_all


def on_rank(leaves, shape, rounds, calls):
    accelerator = Accelerator(cpu=True)
    output = {f"leaf{number}": torch.rand(shape) for number in range(leaves)}
    contestants = {
        "outsan": lambda: outsan.gather(output),
        "accelerate": lambda: accelerator.gather(accelerator.pad_across_processes(output, 1, -100)),
        "torchmetrics": lambda: {name: torch.cat(gather_all_tensors(leaf)) for name, leaf in output.items()},
    }
    return race(contestants, rounds=rounds, calls=calls)


def main():
    heading("gather, on two ranks")
    try:
        for work, case, target in [
            ("1 small leaf", (1, (2, 4, 8), 20, 20), 0.95),
            ("10 small leaves", (10, (2, 4, 8), 20, 10), 4),
            ("130 small leaves", (130, (2, 4, 8), 10, 3), 8),
            ("one leaf of 16 MiB", (1, (4, 2**20), 10, 3), 2),
        ]:
            times = run_on_ranks(2, on_rank, *case, timeout=600)[0]
            report(work, times, "accelerate", target)
    finally:
        stop_all()
