"""Whether an entry of the results is green, given the known exceptions."""

import sys
from pathlib import Path

from packaging.specifiers import SpecifierSet

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

GENERATIVE = ("causal", "seq2seq")


def read(name):
    return tomllib.loads(Path(__file__).with_name(name).read_text())


def known_exceptions(versions):
    """The exceptions that hold for these versions of the packages."""
    return [
        exception
        for exception in read("exceptions.toml")["exception"]
        if all(
            SpecifierSet(exception.get(package, "")).contains(versions[package], prereleases=True)
            for package in ("transformers", "torch")
        )
    ]


def excuse(exceptions, name, trial):
    """The exception that covers a trial of the entry `name`, such as "llama/causal", if there is one."""
    model_type = name.partition("/")[0]
    covering = (
        exception
        for exception in exceptions
        if {name, model_type} & set(exception["models"]) and trial in exception["trials"]
    )
    return next(covering, None)


def faults(name, entry, exceptions):
    """Why the entry is red: nothing if it is green. An exception excuses only what fails with no outsan."""
    if "lost" in entry:
        return [entry["lost"]]
    found = []
    for trial, steps in entry["trials"].items():
        exception = excuse(exceptions, name, trial)
        if steps["alone"] and not (exception and exception["error"] in steps["alone"]):
            found.append(f"{trial} fails without outsan, and no exception says why: {steps['alone']}")
        if exception and not steps["alone"]:
            found.append(f"{trial} now runs by itself. Remove it from exceptions.toml.")
        found += [f"{trial}, {step}: {steps[step]}" for step in ("outsan", "check") if steps.get(step)]
    return found + [f"{trial}: {kind}" for trial, kind in check_mistakes(entry).items()]


def crash(steps):
    """What stock raised in a trial's `predict`, or in training. Silently wrong values do not count."""
    stock = steps["stock"]
    return stock if stock and not stock.startswith("Wrong:") else steps["train"]


def check_mistakes(entry):
    """The trials in which `outsan.check` did not foretell what stock then did."""
    mistakes = {}
    for trial, steps in entry["trials"].items():
        if "errors" in steps:
            failure = crash(steps)
            if failure and not steps["errors"]:
                mistakes[trial] = f"check missed {failure}"
            elif steps["stock"] and not steps["errors"] + steps["warnings"]:
                mistakes[trial] = f"check missed {steps['stock']}"
            elif steps["errors"] and not failure:
                mistakes[trial] = f"check gave the false error {', '.join(steps['errors'])}"
    return mistakes


def is_built(entry):
    """Whether the tiny model gives a finite loss, which depends on the image or audio if its task has one."""
    return "lost" not in entry and not entry["build"] and entry.get("media", True)


def never_built(entries):
    """The model types of which no entry could be built, so that no trial was run."""
    built = {name.partition("/")[0] for name, entry in entries.items() if not entry.get("build")}
    return sorted({name.partition("/")[0] for name in entries} - built)


def caches_outside(entries, model_types):
    """The classes of cache or cache layer that none of `model_types` returned, each with a type that did."""
    seen = [
        (kind, name.partition("/")[0])
        for name, entry in entries.items()
        for steps in entry["trials"].values()
        for kind in steps.get("caches", ())
    ]
    covered = {kind for kind, model_type in seen if model_type in model_types}
    return {kind: model_type for kind, model_type in seen if kind not in covered}


def reach(entries):
    """For the causal and seq2seq entries, then for the others: how many are built, and how many there are."""
    groups = [
        [entry for name, entry in entries.items() if (name.partition("/")[2] in GENERATIVE) == generative]
        for generative in (True, False)
    ]
    return [(sum(map(is_built, group)), len(group)) for group in groups]
