"""Compare every architecture between two releases. Each step runs in one of them, and can be resumed.

python -m matrix.drift.steps record OLD [TYPE...]     # in the older: save a tiny model, and run it twice
python -m matrix.drift.steps compare OLD [TYPE...]    # in the newer: load that model, and compare
"""

import argparse
import contextlib
import gc
import io
import json
import os
import warnings

# Set before the imports: no model may download, and autograd's GPU threads do not survive a fork.
os.environ.update(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")

import torch
import transformers

from matrix.isolation import Lost, isolated
from matrix.results import DRIFT
from outsan.testing import tasks
from outsan.versions import checkpoints
from outsan.versions.results import Incomparable, Result, one_line


def model_types():
    autos = (auto for task in tasks.TASKS for auto in tasks.auto_classes(task))
    return sorted({name for auto in autos for name in auto._model_mapping._model_mapping})


def record(folder):
    """The control: the verdict of this release against itself, or `unknown` if the model does not run."""
    result = Result(transformers.__version__)
    try:
        checkpoints.save_twin(folder.name, folder / "model")
        model, task, loaded = checkpoints.load(str(folder / "model"), None)
        baseline = checkpoints.record(model, task, loaded, result)
        assert all(output.isfinite().any() for output in baseline.behaviour.trace.outputs.values())
    except Exception as error:
        return Result(transformers.__version__, reason=one_line(error))
    torch.save(baseline, folder / "record.pt")
    # For confirm.py, which must not read outsan's classes.
    torch.save(baseline.behaviour.batch, folder / "batch.pt")
    return compare(folder)


def compare(folder):
    result = Result(transformers.__version__)
    baseline = torch.load(folder / "record.pt", weights_only=False)
    try:
        model, _, loaded = checkpoints.load(str(folder / "model"), baseline.task)
        checkpoints.contrast(model, loaded, baseline, result)
    except Incomparable as error:
        return Result(transformers.__version__, reason=str(error))
    except Exception as error:
        result.reason = one_line(error)
    result.decide()
    return result


def quietly(step, folder):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return step(folder)


def warm_up():
    """Do the lazy imports once, and keep the collector from touching the pages that forks share."""
    folder = DRIFT / "warm-up" / transformers.__version__ / "llama"
    quietly(record, folder)
    gc.freeze()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["record", "compare"])
    parser.add_argument("old", help="the older release")
    parser.add_argument("types", nargs="*", help="default: all")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)  # A fork does not inherit a pool of threads, and hangs waiting for it.

    root = DRIFT / options.old
    root.mkdir(parents=True, exist_ok=True)
    if options.step == "record":
        (root / "types.json").write_text(json.dumps(model_types()))
    names = [
        name for name in json.loads((root / "types.json").read_text()) if name in (options.types or [name])
    ]
    if options.step == "record":
        step, file = record, "control.json"
    else:
        step, file = compare, "result.json"
        names = [name for name in names if (root / name / "record.pt").exists()]
    if due := [root / name for name in names if not (root / name / file).exists()]:
        warm_up()
    for folder in due:
        folder.mkdir(exist_ok=True)
        try:
            result = isolated(quietly, step, folder, seconds=600)
        except Lost as error:
            result = Result(transformers.__version__, reason=str(error))
        (folder / "draft").write_text(json.dumps(result.to_dict()))
        (folder / "draft").replace(folder / file)
        if result.verdict != "same":
            print(f"{options.step} {options.old}, {folder.name}: {result.verdict}", flush=True)


if __name__ == "__main__":
    main()
