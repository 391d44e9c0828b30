"""The driver of the sweeps over architectures: a fork per model type, whose result is stored at once.

Import this before torch and transformers, which read the environment that it sets.
"""

import contextlib
import gc
import io
import os
import sys
import warnings

# No model may download, and autograd's GPU threads do not survive a fork.
os.environ.update(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")

import torch
import transformers

from matrix.isolation import Lost, isolated
from outsan.testing.tasks import TASKS, auto_classes


def architectures(tasks=TASKS):
    """The tasks of each model type in the installed transformers."""
    found = {}
    for task in tasks:
        names = {name for auto in auto_classes(task) for name in auto._model_mapping._model_mapping}
        for name in names:
            found.setdefault(name, []).append(task)
    return dict(sorted(found.items()))


def sweep(examine, due, *, warm_up, lost, store, seconds=120, verbose=False):
    """Call `store(model_type, examine(model_type))` for each of `due`, with `examine` in a fork of its own.

    Args:
        warm_up: Does the lazy imports once, before the first fork.
        lost: From the model type and a reason, the result of a fork that crashed or ran out of time.
        store: Keeps a result for good. The types that it has kept need not be due after an interrupt.
        verbose: Show what `examine` writes to standard error.
    """
    if not due:
        return
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)  # A fork does not inherit a pool of threads, and hangs waiting for it.
    _quietly(io.StringIO(), warm_up)
    gc.freeze()  # Or the collector would touch the pages that forks share.
    errors = sys.stderr if verbose else io.StringIO()
    for model_type in due:
        try:
            result = isolated(_quietly, errors, examine, model_type, seconds=seconds)
        except Lost as error:
            result = lost(model_type, str(error))
        store(model_type, result)


def _quietly(errors, function, *arguments):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(errors):
        return function(*arguments)
