"""Runs a function on real process groups, which are kept between tests because they take seconds to start."""

import io
import multiprocessing
import os
import pickle
import socket
import sys
import time
import traceback
import types

import torch
import torch.distributed as dist

_groups = {}


def run_on_ranks(size, function, *args, timeout=120, backend="gloo"):
    """Each rank's `function(*args)`, in rank order. `function` must be importable. A hang fails the test."""
    key = size, backend
    if key not in _groups:
        _groups[key] = _start(size, backend)
    deadline = time.monotonic() + timeout
    try:
        for _, pipe in _groups[key]:
            pipe.send_bytes(_dump((function, args)))
        results = []
        for rank, (_, pipe) in enumerate(_groups[key]):
            assert pipe.poll(max(deadline - time.monotonic(), 0)), f"rank {rank} hangs"
            failure, result = _load(pipe.recv_bytes())
            assert failure is None, f"rank {rank} raised:\n{failure}"
            results.append(result)
    except BaseException:
        _stop(key)
        raise
    return results


def stop_all():
    for key in list(_groups):
        _stop(key)


def forget_accelerate():
    """accelerate keeps the last trainer's precision, sharding and dataloader in globals and variables."""
    for name in ("MIXED_PRECISION", "USE_DEEPSPEED", "USE_FSDP"):
        os.environ.pop(f"ACCELERATE_{name}", None)
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


def _start(size, backend):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    context, members = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["transformers.trainer"])  # Imported once, instead of on each rank.
    for rank in range(size):
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(rank, size, port, backend, theirs))
        process.start()
        theirs.close()
        members.append((process, ours))
    return members


def _stop(key):
    for process, pipe in _groups.pop(key):
        process.kill()
        process.join()
        pipe.close()


def _serve(rank, size, port, backend, pipe):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(size), RANK=str(rank))
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(size), OMP_NUM_THREADS="1")
    if backend != "nccl":
        os.environ.update(GLOO_SOCKET_IFNAME="lo", ACCELERATE_USE_CPU="true", CUDA_VISIBLE_DEVICES="")
    else:
        torch.cuda.set_device(rank)
    torch.set_num_threads(1)
    dist.init_process_group(backend)
    while True:
        message = pipe.recv_bytes()
        try:
            function, args = _load(message)
            reply = _dump((None, function(*args)))
        except Exception:
            reply = _dump((traceback.format_exc(), None))
        forget_accelerate()
        pipe.send_bytes(reply)


class _Pickler(pickle.Pickler):
    """torch 2.5 has the wide unsigned dtypes but cannot save them, so they travel as signed ones."""

    def reducer_override(self, value):
        if isinstance(value, torch.Tensor) and value.dtype.itemsize > 1 and "uint" in str(value.dtype):
            return _view, (value.view(getattr(torch, f"int{8 * value.dtype.itemsize}")), value.dtype)
        return NotImplemented


def _view(tensor, dtype):
    return tensor.view(dtype)


def _dump(value):
    buffer = io.BytesIO()
    torch.save(value, buffer, types.SimpleNamespace(__name__="pickle", Pickler=_Pickler), pickle_protocol=4)
    return buffer.getvalue()


def _load(data):
    return torch.load(io.BytesIO(data), weights_only=False)
