"""Take architectures through their trials, on the versions that are installed."""

import argparse
import contextlib
import gc
import io
import os
import sys
import warnings

# Set before the imports: no model may download, and autograd's GPU threads do not survive a fork.
os.environ.update(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")

import torch
import transformers

from matrix import results, verdicts
from matrix.isolation import Lost, isolated
from matrix.trials import examine
from matrix.versions import expect, imported
from outsan.testing.tasks import TASKS, auto_classes

# The shares that `tiny_model` must build, of the causal and seq2seq entries and of the others.
REACH = (0.95, 0.85)


def architectures(tasks):
    """The tasks of each model type in the installed transformers."""
    found = {}
    for task in tasks:
        names = {name for auto in auto_classes(task) for name in auto._model_mapping._model_mapping}
        for name in names:
            found.setdefault(name, []).append(task)
    return dict(sorted(found.items()))


def examine_type(model_type, tasks, verbose=False):
    errors = sys.stderr if verbose else io.StringIO()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(errors):
        return {f"{model_type}/{task}": examine(model_type, task) for task in tasks}


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the name under which the results are kept")
    parser.add_argument("types", nargs="*", help="model types, or sets in architectures.toml (default: all)")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--resume", action="store_true", help="keep the passing entries of the last run")
    parser.add_argument("--reach", action="store_true", help="fail if too few architectures are built")
    parser.add_argument("--verbose", action="store_true", help="print the traceback of each failure")
    parser.add_argument("--expect", nargs="+", default=[], metavar="PIN", help="such as torch==2.2.0")
    options = parser.parse_args()
    expect(options.expect)

    available, sets = architectures(options.tasks), verdicts.read("architectures.toml")
    if unknown := [name for name in options.types if name not in available and name not in sets]:
        parser.error(f"no such model type or set here: {', '.join(unknown)}")
    wanted = {name for given in options.types for name in sets.get(given, [given])} or available
    return options, {name: tasks for name, tasks in available.items() if name in wanted}


def main():
    options, selected = parse()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)  # A fork does not inherit a pool of threads, and hangs waiting for it.
    versions = {name: imported(name) for name in ("python", "torch", "transformers", "accelerate")}
    exceptions = verdicts.known_exceptions(versions)
    run = results.load(options.name)
    if not run or run["versions"] != versions:
        run = {"versions": versions, "entries": {}}
    entries = run["entries"]
    run["available"] = sum(map(len, architectures(TASKS).values()))

    def faults(key):
        return verdicts.faults(key, entries[key], exceptions)

    # Do the lazy imports once, here, and keep the collector from touching the pages that forks share.
    examine_type("llama", ["causal"])
    gc.freeze()

    red = []
    for model_type, tasks in selected.items():
        keys = {task: f"{model_type}/{task}" for task in tasks}
        green = [task for task, key in keys.items() if key in entries and not faults(key)]
        if due := [task for task in tasks if not (options.resume and task in green)]:
            try:
                entries |= isolated(examine_type, model_type, due, options.verbose)
            except Lost as error:
                entries |= {keys[task]: {"lost": str(error), "trials": {}} for task in due}
            results.save(options.name, run)
        problems = [f"{key}: {fault}" for key in keys.values() for fault in faults(key)]
        # Among hundreds of types some cannot be built, but one that was asked for by name has to be.
        if (
            options.types
            and not problems
            and verdicts.never_built({key: entries[key] for key in keys.values()})
        ):
            problems = [f"{key}: not built: {entries[key]['build']}" for key in keys.values()]
        for problem in problems:
            print(problem, flush=True)
        red += [model_type] * bool(problems)

    results.write_junit(options.name, entries, {key: faults(key) for key in entries})
    shares = verdicts.reach({key: entry for key, entry in entries.items() if key.split("/")[0] in selected})
    print(f"{options.name}: {len(selected)} types, {len(red)} failing.", end=" ")
    print("Built {} of {} causal and seq2seq entries, and {} of {} others.".format(*shares[0], *shares[1]))
    if options.reach and any(
        built < share * total for (built, total), share in zip(shares, REACH, strict=True)
    ):
        sys.exit("tiny_model must build {:.0%} and {:.0%}.".format(*REACH))
    core = verdicts.read("architectures.toml")["core"]
    whole = not options.types and set(options.tasks) == set(TASKS)
    if whole and (outside := verdicts.caches_outside(entries, core)):
        sys.exit(f"The core set in architectures.toml lacks these kinds of cache: {outside}")
    sys.exit(bool(red))


if __name__ == "__main__":
    main()
