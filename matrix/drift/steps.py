"""Compare every architecture between two releases. Each step runs in one of them, and can be resumed.

python -m matrix.drift.steps record OLD [TYPE...]     # in the older: save a tiny model, and run it twice
python -m matrix.drift.steps compare OLD [TYPE...]    # in the newer: load that model, and compare
"""

import argparse
import json

from matrix import driver, results

# isort: split
import torch
import transformers

from outsan.versions import checkpoints
from outsan.versions.results import Incomparable, Result, one_line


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["record", "compare"])
    parser.add_argument("old", help="the older release")
    parser.add_argument("types", nargs="*", help="default: all")
    options = parser.parse_args()

    root = results.DRIFT / options.old
    if options.step == "record":
        results.write(root / "types.json", list(driver.architectures()))
    names = [
        name for name in json.loads((root / "types.json").read_text()) if name in (options.types or [name])
    ]
    if options.step == "record":
        step, file = record, "control.json"
    else:
        step, file = compare, "result.json"
        names = [name for name in names if (root / name / "record.pt").exists()]

    def store(name, result):
        results.write(root / name / file, result.to_dict())
        if result.verdict != "same":
            print(f"{options.step} {options.old}, {name}: {result.verdict}", flush=True)

    driver.sweep(
        lambda name: step(root / name),
        [name for name in names if not (root / name / file).exists()],
        warm_up=lambda: record(results.DRIFT / "warm-up" / transformers.__version__ / "llama"),
        lost=lambda _, reason: Result(transformers.__version__, reason=reason),
        store=store,
        seconds=600,
    )


if __name__ == "__main__":
    main()
