"""The page docs/drift.md, made from the results in build/drift."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from matrix import results
from matrix.support import code, table

INTRODUCTION = """\
# Models that change between releases

For the architectures below, the same weights and the same batch give other results on the next release of
transformers. Search this page for your `model_type`. **A change may be an upstream fix**: this page says
that the numbers changed, and not which release is right. To test your own checkpoint or script, use
[`outsan matrix`](versions.md)."""

METHOD = """\
`nox -s drift` writes this page. For each architecture, the older release builds a tiny model with its
default head, draws the matrices from N(0, 1/fan-in) and saves it. Both releases load it in float32 with
their default attention, on a CPU with one torch, and run two unpadded rows of 12 tokens, or two images or
recordings. [matrix.md](matrix.md#tolerances) gives the tolerances. As a control, each release is also
compared with itself.

Every entry was confirmed by `matrix/drift/confirm.py`, which uses transformers alone, and the sizes are
that script's: the largest absolute difference, where logits are about 1. The first cause is outsan's.

A tiny model has a sliding window of a few tokens and other unusual sizes, so a real checkpoint may show a
change only on long inputs, or not at all. Other heads, padding and half precision were not compared. A
change that was made and undone between two of these releases is not seen."""


@dataclass
class Entry:
    """What is known of one architecture between a release and the next. None is a step that has not run."""

    folder: Path
    control: dict | None
    result: dict | None
    confirmed: dict | None

    @property
    def verdict(self):
        if self.control and self.control["verdict"] != "same":
            return "not built" if self.control["verdict"] == "unknown" else "failed control"
        if not self.result:
            return "not run"
        if "does not recognize this architecture" in self.result["reason"]:
            return "removed"
        return self.result["verdict"]

    @property
    def changed(self):
        return self.verdict in ("differs", "fails", "removed")

    @property
    def is_confirmed(self):
        """Whether transformers alone shows the failure, or the first difference, that outsan found."""
        seen = self.confirmed or {}
        if self.verdict != "differs":
            return "error" in seen or {"unloaded", "output"} <= seen.keys()
        first = self.result["differences"][0]
        if first["kind"] == "weight":
            return first["path"] in seen.get("weight", {}) | seen.get("unloaded", {})
        return first["path"] in seen.get("output", {}) if first["kind"] == "output" else first["kind"] in seen


def entries(version):
    def read(path):
        return json.loads(path.read_text()) if path.exists() else None

    root = results.DRIFT / version
    return [
        Entry(
            root / name, *(read(root / name / f"{step}.json") for step in ("control", "result", "confirmed"))
        )
        for name in read(root / "types.json") or ()
    ]


def page(versions):
    found = {version: entries(version) for version in versions}
    pairs = list(pairwise(versions))
    flagged = [(entry, old, new) for old, new in pairs for entry in found[old] if entry.changed]
    flagged.sort(key=lambda row: row[0].folder.name)

    def rows(verdict, columns):
        chosen = [row for row in flagged if row[0].verdict == verdict and row[0].is_confirmed]
        return [[entry.folder.name, old, new, *columns(entry)] for entry, old, new in chosen]

    removed = defaultdict(list)
    for name, old, new in rows("removed", lambda entry: []):
        removed[old, new].append(name)
    sections = [
        INTRODUCTION,
        "## The results change",
        table("architecture|from|to|what changed, and by how much|first cause", rows("differs", change))
        or "None.",
        "## The checkpoint stops working",
        "The batch is made for the older release, so an error may only ask for an input that the newer "
        "processor adds.",
        table("architecture|from|to|what happens", rows("fails", failure)) or "None.",
        "## The architecture was removed",
        table("from|to|architectures", [[*pair, ", ".join(names)] for pair, names in removed.items()])
        or "None.",
        "## Method",
        METHOD,
        "## What was compared",
        table(
            "from|to|architectures|built|same|differs|fails|removed|not compared",
            [[old, new, *counts(found[old])] for old, new in pairs],
        ),
        controls(found),
        "These are not claimed to be the same, or to differ:",
        table("architectures|from|why", left_out(found, pairs)) or "None.",
    ]
    return "\n\n".join(sections) + "\n"


def change(entry):
    seen = entry.confirmed
    outputs = seen.get("output", {})
    names = [name for name in ("logits", "loss") if name in outputs] or list(outputs)[:2]
    parts = [f"{name}: {size(outputs[name])}" for name in names]
    if not parts and "gradient" in seen:
        parts.append(f"gradients: {size(max(seen['gradient'].values()))}")
    if "tokens" in seen and "logits" not in outputs:
        parts.append(f"greedy tokens: {seen['tokens']['']:.0%} of them")
    if not parts:
        parts.append("weights only, with no effect on this batch")
    return ["; ".join(parts), entry.result["differences"][0]["cause"]]


def size(gap):
    return "another shape" if gap is None else "NaN" if gap != gap else f"{gap:.2g}"


def failure(entry):
    stage = next(iter(entry.confirmed.get("error", ())), None)
    reason = entry.result["reason"].removeprefix("OutsanError: ")
    return [f"in {stage}: {code(reason)}" if stage and "no longer" not in reason else reason]


def counts(entries):
    built = [entry for entry in entries if entry.control and entry.verdict != "not built"]
    verdicts = Counter(entry.verdict for entry in built if not entry.changed or entry.is_confirmed)
    known = [verdicts[verdict] for verdict in ("same", "differs", "fails", "removed")]
    return [len(entries), len(built), *known, len(entries) - sum(known)]


def controls(found):
    verdicts = Counter(entry.control["verdict"] for each in found.values() for entry in each if entry.control)
    run = verdicts.total() - verdicts["unknown"]
    return (
        f"In the control, {verdicts['same']:,} of {run:,} comparisons of a release with itself gave `same`."
    )


def left_out(found, pairs):
    rows = []
    for old, _ in pairs:
        groups = defaultdict(list)
        for entry in found[old]:
            if entry.changed and not entry.is_confirmed:
                groups["outsan found a change that the script did not confirm"].append(entry.folder.name)
            elif entry.verdict == "failed control":
                why = entry.control["reason"] or entry.control["differences"][0]["cause"]
                groups[f"failed control: two loads on this release disagree, at {why}"].append(
                    entry.folder.name
                )
            elif entry.verdict == "unknown":
                groups[entry.result["reason"]].append(entry.folder.name)
            elif entry.verdict != "same" and not entry.changed:
                groups[entry.verdict].append(entry.folder.name)
        rows += [[", ".join(names), old, why] for why, names in groups.items()]
    return rows
