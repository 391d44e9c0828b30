"""Running one function in a forked process, so that a crash or a hang costs only its own result."""

import multiprocessing
import resource
import signal

import torch


class Lost(Exception):
    """The process died or ran out of time."""


def isolated(function, *arguments, seconds=120, memory=8 << 30):
    """Return `function(*arguments)`. A fork starts with everything imported, which saves seconds."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def run():
        torch.set_num_threads(1)  # After a fork, the loading threads would race to rebuild torch's pool.
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
        writer.send(function(*arguments))

    process = context.Process(target=run)
    process.start()
    writer.close()
    try:
        if not reader.poll(seconds):
            raise Lost(f"no result after {seconds} seconds")
        return reader.recv()
    except EOFError:
        process.join()
        code = process.exitcode
        raise Lost(f"killed by {signal.Signals(-code).name}" if code < 0 else f"exit status {code}") from None
    finally:
        process.kill()
        process.join()
        reader.close()
