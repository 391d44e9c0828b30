"""Take architectures through their trials, on the versions that are installed."""

import argparse
import sys

from matrix import results, verdicts
from matrix.driver import architectures, sweep
from matrix.trials import examine
from matrix.versions import expect, imported
from outsan.testing.tasks import TASKS

# The shares that `tiny_model` must build, of the causal and seq2seq entries and of the others.
REACH = (0.95, 0.85)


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
    versions = {name: imported(name) for name in ("python", "torch", "transformers", "accelerate")}
    exceptions = verdicts.known_exceptions(versions)
    run = results.Run(options.name, sum(map(len, architectures().values())), versions=versions)
    entries, red = run.entries, set()

    def faults(key):
        return verdicts.faults(key, entries[key], exceptions)

    def due(model_type):
        """The tasks to examine, by the keys of their entries."""
        keys = {f"{model_type}/{task}": task for task in selected[model_type]}
        green = {key for key in keys if options.resume and key in entries and not faults(key)}
        return {key: task for key, task in keys.items() if key not in green}

    def report(model_type, problems):
        for problem in problems:
            red.add(model_type)
            print(problem, flush=True)

    def store(model_type, found):
        run.add(found)
        report(model_type, [f"{key}: {fault}" for key in found for fault in faults(key)])

    sweep(
        lambda model_type: {key: examine(model_type, task) for key, task in due(model_type).items()},
        list(filter(due, selected)),
        warm_up=lambda: examine("llama", "causal"),
        lost=lambda model_type, reason: {key: {"lost": reason, "trials": {}} for key in due(model_type)},
        store=store,
        verbose=options.verbose,
    )
    # Among hundreds of types some cannot be built, but one that was asked for by name has to be.
    for model_type in sorted(selected.keys() - red) if options.types else ():
        own = {key: entries[key] for key in (f"{model_type}/{task}" for task in selected[model_type])}
        if verdicts.never_built(own):
            report(model_type, [f"{key}: not built: {entry['build']}" for key, entry in own.items()])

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
