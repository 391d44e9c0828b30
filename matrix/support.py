"""The page docs/support.md, made from the results of real runs."""

from collections import defaultdict
from xml.etree import ElementTree

from matrix import results, verdicts

INTRODUCTION = """\
# Supported versions

outsan supports Python 3.10+, torch 2.2+, transformers 4.37+ and accelerate 0.26+. These are the combinations
that were run, on a CPU. `nox -s support` writes this page from the results; CONTRIBUTING.md says how
to get them. The `Trainer` of transformers 4.57 and of the newest version needs accelerate 1.3, though
they declare less."""

LEGEND = """\
An *entry* is one model type with one task's head. It is *built* if its tiny model gives a finite loss with
no outsan involved, on an image or audio where the task has one. The last three columns count built entries:
those on which the unpatched `Trainer.predict` gives every value of the model run directly, as they come and
then with attentions and hidden states, and those on which outsan is right in every trial. A trial that the
model fails by itself is left out of these counts, and listed under [Known exceptions](#known-exceptions)."""

TRIALS = """\
Each entry goes through these trials, which compare with the model run directly: bit for bit, except in
`resume`.

| trial | outsan passes if |
| --- | --- |
| `forward`, `generate` | `sanitize` gives the model's values, and with `cache="legacy"` the cache converts |
| `resume` | generation from a converted cache gives the same scores within 1e-4, as described below |
| `predict` | a patched `Trainer.predict` gives every prediction and label, padded and in order |
| `predict-all` | the same holds with attentions, hidden states and the cache turned on |

The `predict` trials run five rows in batches of three different lengths, and then the two full batches
alone. In `resume`, the weights are scaled up so that the past matters. Pop2Piano and VibeVoice need more than
a config to generate, and skip `generate` and `resume`. Models whose own `forward` returns no cache, such as
BLIP-2, skip `resume`."""

RESUME = """\
Each entry that generates with a cache does so again, with `from_legacy(to_legacy(cache))` put in after every
step. The right result is the same scores, or for Dory the refusal that [caches.md](caches.md) documents."""

CHECK = """\
Each built causal or seq2seq entry gives two trials, without and with attentions and hidden states.
`check` runs on the unpatched trainer, and should report an error exactly when its `predict` or a
training step raises. If it silently returns wrong values, a warning is enough."""


def page(cells, releases):
    runs = {name: results.load(name) for name in cells}
    done = {name: run for name, run in runs.items() if run}
    smoked = {release: results.load(f"release-{release}") for release in releases}
    everything = done | {release: run for release, run in smoked.items() if run}
    sections = [
        INTRODUCTION,
        table(
            "combination|transformers|accelerate|torch|Python|"
            "entries run|built|unpatched|unpatched, all outputs|outsan",
            [summary(name, run) if run else [name, "not run"] for name, run in runs.items()],
        ),
        LEGEND,
        releases_summary(smoked),
        "## Trials",
        TRIALS,
        "## Failing entries",
        table("entry|where|fault", grouped(everything, red)) or "None.",
        "## Does generation continue from a converted cache?",
        RESUME,
        table("combination|entries|right", [resume_counts(*item) for item in done.items()]),
        "## Does `check` predict failures?",
        CHECK,
        table(
            "combination|trials|failing|missed|false errors", [check_counts(*item) for item in done.items()]
        ),
        "## Known exceptions",
        table("models|trials|transformers|reason", exceptions()) or "None.",
        "## The test suite",
        table("combination|markers|passed|failed|skipped", [suite_counts(name) for name in cells]),
        "## Tiny models",
        table("combination|causal and seq2seq|other tasks", [reach(*item) for item in done.items()]),
        "These entries do not count as built on the newest version. Those that run on text alone still go "
        "through the trials; nothing is claimed for the others.",
        table("entry|why", unbuilt(done.get("newest"))),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def table(header, rows):
    columns = header.split("|")
    lines = [columns, ["---"] * len(columns), *([*row, *[""] * (len(columns) - len(row))] for row in rows)]
    text = ("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines)
    return "\n".join(text) if rows else ""


def red(run):
    known = verdicts.known_exceptions(run["versions"])
    found = {name: verdicts.faults(name, entry, known) for name, entry in run["entries"].items()}
    return {name: faults[0] for name, faults in found.items() if faults}


def summary(name, run):
    entries = run["entries"]
    built = {key: entry["trials"] for key, entry in entries.items() if verdicts.is_built(entry)}

    def stock(trial):
        outcomes = [trials[trial]["stock"] for trials in built.values() if "stock" in trials[trial]]
        return f"{outcomes.count(None)} of {len(outcomes)}"

    right = len(built.keys() - red(run).keys())
    return [
        name,
        *(run["versions"][package] for package in ("transformers", "accelerate", "torch", "python")),
        f"all {len(entries)}"
        if len(entries) == run["available"]
        else f"{len(entries)} of {run['available']}",
        len(built),
        stock("predict"),
        stock("predict-all"),
        f"**{right} of {len(built)}**",
    ]


def releases_summary(smoked):
    missing = [release for release, run in smoked.items() if not run]
    failed = [
        release
        for release, run in smoked.items()
        if run and (red(run) or verdicts.never_built(run["entries"]))
    ]
    first, *_, last = smoked
    text = (
        f"The same trials on a few model types pass on {len(smoked) - len(missing + failed)} of "
        f"the {len(smoked)} minor releases of transformers from {first} to {last}."
    )
    notes = {"It fails on": failed, "It was not run on": missing}
    return text + "".join(f" {words} {', '.join(names)}." for words, names in notes.items() if names)


def grouped(runs, faults_of):
    places = defaultdict(list)
    for name, run in runs.items():
        for key, fault in faults_of(run).items():
            places[key, fault.rpartition(" (")[0] or fault].append(name)
    return [[key, ", ".join(names), code(fault)] for (key, fault), names in sorted(places.items())]


def code(message):
    text = message.replace("`", "")
    return f"`{text if len(text) <= 110 else text[:109] + '…'}`"


def resume_counts(name, run):
    trials = (entry["trials"].get("resume", {}) for entry in run["entries"].values())
    outcomes = [steps["outsan"] for steps in trials if "outsan" in steps]
    return [name, len(outcomes), outcomes.count(None)]


def check_counts(name, run):
    entries = run["entries"].values()
    trials = [steps for entry in entries for steps in entry["trials"].values() if "errors" in steps]
    failing = sum(bool(verdicts.crash(steps)) for steps in trials)
    mistakes = [text for entry in entries for text in verdicts.check_mistakes(entry).values()]
    missed = sum(text.startswith("check missed") for text in mistakes)
    return [name, len(trials), failing, missed, len(mistakes) - missed]


def exceptions():
    return [
        [", ".join(each["models"]), ", ".join(each["trials"]), f"`{each['transformers']}`", each["reason"]]
        for each in verdicts.read("exceptions.toml")["exception"]
    ]


def suite_counts(name):
    report = results.suite_report(name)
    if not report.exists():
        return [name, "not run"]
    suite = ElementTree.parse(report).find("testsuite")
    total, failures, errors, skipped = (
        int(suite.get(key)) for key in ("tests", "failures", "errors", "skipped")
    )
    markers = suite.find("properties/property[@name='markers']")
    selection = (
        "not recorded" if markers is None else f"`{markers.get('value')}`" if markers.get("value") else "all"
    )
    return [name, selection, total - failures - errors - skipped, failures + errors, skipped]


def reach(name, run):
    shares = verdicts.reach(run["entries"])
    return [name, *(f"{built} of {total} ({built / total:.0%})" if total else "" for built, total in shares)]


def unbuilt(run):
    entries = {key: entry for key, entry in run["entries"].items() if "lost" not in entry} if run else {}
    return [
        [key, code(entry["build"].rpartition(" (")[0]) if entry["build"] else "runs on text alone"]
        for key, entry in sorted(entries.items())
        if not verdicts.is_built(entry)
    ]
