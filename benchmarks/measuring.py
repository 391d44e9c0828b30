"""Timing beside peers, memory, and the table of results."""

import gc
import multiprocessing
import os
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

MIB = 2**20


def race(contestants, *, rounds, calls=1, clock=time.perf_counter):
    """The best seconds per call of each. They take turns, so that a noisy moment hits all alike."""
    best = dict.fromkeys(contestants, float("inf"))
    for _ in range(rounds):
        for name, function in contestants.items():
            start = clock()
            for _ in range(calls):
                function()
            best[name] = min(best[name], (clock() - start) / calls)
    return best


def on_one_core(contestants):
    """The CPU seconds of each, with its children.

    They share one core at the same time, so that even a machine whose speed keeps changing is alike for all.
    """
    pin = (0, {min(os.sched_getaffinity(0))})
    with ProcessPoolExecutor(len(contestants), initializer=os.sched_setaffinity, initargs=pin) as pool:
        return dict(zip(contestants, pool.map(_cpu_seconds, contestants.values()), strict=True))


def _cpu_seconds(function):
    before = sum(os.times()[:4])
    function()
    return sum(os.times()[:4]) - before


def alone(function, *args):
    """`function(*args)` in a new process, whose heap has no history."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


def status(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def peak_resident(function):
    """The bytes that `function` adds to the resident set at its peak, by the kernel's own count."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    function()
    return status("VmHWM") - before


def peak_anonymous(function):
    """The same for memory that no file on disk backs, sampled every millisecond."""

    def sample():
        while not done.wait(0.001):
            samples.append(status("RssAnon") + status("RssShmem"))

    samples, done = [status("RssAnon") + status("RssShmem")], threading.Event()
    sampler = threading.Thread(target=sample)
    sampler.start()
    function()
    done.set()
    sampler.join()
    return max(samples) - samples[0]


def duration(seconds):
    for unit, scale in (("s", 1), ("ms", 1e3)):
        if seconds * scale >= 1:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def heading(title, columns=("work", "outsan", "peers (times outsan's)", "target")):
    print(f"\n### {title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def verdict(text, met):
    return f"{text}: {'met' if met else 'MISSED'}"


def report(work, times, peer=None, target=None):
    """One row of timings, with outsan's `target` ratio against `peer` if it has one."""
    ours = times["outsan"]
    peers = ", ".join(f"{name} {seconds / ours:.3g}" for name, seconds in times.items() if name != "outsan")
    row(
        work, duration(ours), peers, verdict(f"{peer} {target}", times[peer] / ours >= target) if peer else ""
    )
