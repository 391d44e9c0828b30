"""Watching, inside a rank, whether it waits for the others. A rank that is merely slow never does."""

from __future__ import annotations

import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

from outsan.gate import failure
from outsan.gate.checks.ranks.facts import Joined, Waiting, Working
from outsan.gate.hooks import wrapping
from outsan.gate.journal import Journal

Frames = Sequence[tuple[FrameType, int]]

_COLLECTIVES = "torch.distributed.distributed_c10d"
# The modules from which Python enters a collective, with what to call it there.
_WAITS = {
    _COLLECTIVES: "a collective",
    "torch.distributed.rendezvous": "init_process_group",
    "torch.nn.parallel": "DDP's exchange before a forward",
    "torch.autograd": "the averaging of gradients",
    "torch._ops": "a collective on a DTensor",
}
# How gloo says that another rank is in another collective, or has left. NCCL would wait for it.
_UNANSWERED = re.compile(r"mismatch between collectives|(closed|reset) by peer|monitoredBarrier|Broken pipe")
_SECONDS = 3
# The share of one core that a waiting process and its main thread use at most. gloo's threads poll.
_IDLE = (0.2, 0.005)


@contextmanager
def watching(journal: Journal) -> Iterator[None]:
    """Record each time that this process starts or stops waiting. Enter it before torch is imported."""
    # torch then has the ranks agree on each collective first, over gloo. So a rank waits in the call itself,
    # on a GPU too, and two different collectives are never taken for one.
    os.environ["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL"
    journal.add(Joined(os.getpid()))
    failure.observers.append(lambda error: _stay_if_unanswered(error, journal))
    threading.Thread(target=_watch, args=(journal, threading.get_ident()), daemon=True).start()
    # In that mode, DDP's logger crashes torch 2.13.
    with wrapping("torch.distributed", "Logger.set_construction_data_and_log", lambda *_: None):
        yield


def _watch(journal: Journal, main: int) -> None:
    def cpu_times() -> tuple[float, float]:
        of_main = time.clock_gettime(time.pthread_getcpuclockid(main)) if sys.platform == "linux" else 0
        return time.process_time(), of_main

    position, waiting = list[tuple[int, int]](), None
    while True:
        before, earlier = cpu_times(), position
        time.sleep(seconds := 1 if waiting else _SECONDS)
        idle = all(b - a < most * seconds for a, b, most in zip(before, cpu_times(), _IDLE, strict=True))
        frames = running_frames(main)
        position = [(id(frame), frame.f_lasti) for frame, _ in frames]
        if (now := collective_of(frames) if idle and position == earlier else None) != waiting:
            journal.add(now or Working())
        waiting, frames = now, []


def running_frames(main: int) -> Frames:
    """The frames of the thread `main`, innermost first, after those of a backward pass that it waits for.

    On a GPU, backward runs in a thread of torch's own. That may wait for a compiler while the process idles.
    """
    by_thread = sys._current_frames()
    frames = list(traceback.walk_stack(by_thread[main]))
    if not str(by_thread[main].f_globals.get("__name__")).startswith("torch.autograd"):
        return frames
    for thread, frame in by_thread.items():
        inner = list(traceback.walk_stack(frame))
        if thread != main and inner[-1][0].f_globals.get("__name__") != "threading":  # Not started by Python.
            return inner + frames
    return frames


def _stay_if_unanswered(error: BaseException, journal: Journal) -> None:
    """Going on from there would only raise other errors, here and on the other ranks."""
    frames = [*reversed(list(traceback.walk_tb(error.__traceback__))), *traceback.walk_stack(None)]
    if _UNANSWERED.search(str(error)) and (waiting := collective_of(frames)):
        journal.add(waiting._replace(for_good=True))
        threading.Event().wait()


def collective_of(frames: Frames) -> Waiting | None:
    """The collective that the innermost of `frames` is in, if any."""
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in frames]
    call = next((name for module, name in _WAITS.items() if modules and modules[0].startswith(module)), None)
    if call is None:
        return None
    functions = [(module, frame.f_code.co_name) for module, (frame, _) in zip(modules, frames, strict=True)]
    call = next((name for module, name in reversed(functions) if module == _COLLECTIVES), call)
    within = [name for module, name in functions if module == "transformers.trainer" and name[0] != "_"]
    return Waiting(call, next(iter(within), ""), failure.users_line(frames))
