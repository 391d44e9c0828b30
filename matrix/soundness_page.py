"""The page docs/architectures.md, made from the results of matrix.soundness."""

import re
from collections import Counter

from matrix.support import code, table

INTRODUCTION = """\
# Saving and packing by architecture

With transformers alone, these architectures do not survive their own save or resume, do not end as their best
checkpoint, are unsafe to pack, or see the future. [`outsan.patch(trainer)`](checkpoints.md) cures the resume
and the best model. Search this page for your `model_type`, and [rehearse](gate.md) your own script to see
whether it is affected."""

METHOD = """\
`nox -s soundness` writes this page. Each architecture is a [tiny model](testing.md) with its main head and
eager attention, in float32 on a CPU. It trains for three steps, and is saved, loaded under another seed, and
resumed from the second step, which is also its best checkpoint. A causal model also gets three examples in
one row, marked by `position_ids`, with no mask and no cache.

outsan's own stages measure each. A result is listed only if a second measurement, with transformers alone,
confirms it; otherwise it counts as unconfirmed. A tiny config can show a fault that a released checkpoint
does not, and GPU kernels may keep packed examples apart where the eager code does not.

Under `patch`, 1 is added to every weight before the resume, and again before the best model is loaded. Each
result then has to equal, bit for bit, the state that an unbroken run of the plain Trainer had then."""

# For each measurement: its heading, and what its failure means.
SECTIONS = {
    "save": ("Saving", "The model cannot be saved or loaded, or comes back as another model."),
    "resume": ("Resuming", "The run cannot be resumed, or ends with other weights than an unbroken one."),
    "best": ("Best model", "After `load_best_model_at_end`, the model is not the best checkpoint."),
    "patched resume": (
        "Resuming under `patch`",
        "With `patch`, the run cannot be resumed, or ends with other weights than an unbroken one.",
    ),
    "patched best": ("Best model under `patch`", "With `patch`, the final model is not the best checkpoint."),
    "pack": ("Packing", "Changing one example changes the outputs of the others in its row."),
    "future": ("Later tokens", "Changing later tokens changes the outputs of earlier positions."),
}
INFLUENCES = ("pack", "future")
RESULTS = ("passes", "fails", "unconfirmed", "not tried")


def cells(run, column):
    return {name: entry[column] for name, entry in run["entries"].items() if column in entry}


def evidence(found):
    """The part of a finding that tells this architecture from the others."""
    error = re.search(r"\w+(Error|Exception): .{0,70}", found)
    weight = re.search(r"(?<= )[A-Za-z_]\w*(\.\w+)+", found)
    return code((error or weight)[0]) if error or weight else ""


def failures(runs, column):
    measured = [cells(run, column) for run in runs]
    names = sorted({name for each in measured for name, cell in each.items() if cell["result"] == "fails"})
    for name in names:
        *_, last = (each[name] for each in measured if each.get(name, {}).get("result") == "fails")
        verdicts = [each.get(name, {}).get("result", "").replace("fails", "**fails**") for each in measured]
        yield [
            name,
            *verdicts,
            last["found"] if column in INFLUENCES else last.get("cause") or evidence(last["found"]),
        ]


def page(runs):
    versions = [run["versions"]["transformers"] for run in runs]
    totals = [
        [title, version, *(str(counts[result]) for result in RESULTS)]
        for column, (title, _) in SECTIONS.items()
        for run, version in zip(runs, versions, strict=True)
        for counts in [Counter(cell["result"] for cell in cells(run, column).values())]
    ]
    reach = [
        f"On {version}, {sum(not entry['build'] for entry in run['entries'].values())} of "
        f"{run['available']} architectures could be built and run."
        for run, version in zip(runs, versions, strict=True)
    ]
    parts = [INTRODUCTION, table("|".join(["", "transformers", *RESULTS]), totals), " ".join(reach)]
    for column, (title, meaning) in SECTIONS.items():
        last = "change, in typical values" if column in INFLUENCES else "first weight, error or cause"
        rows = list(failures(runs, column))
        parts += [
            f"## {title}",
            meaning,
            table("|".join(["architecture", *versions, last]), rows) if rows else "This holds for none.",
        ]
    return "\n\n".join([*parts, "## Method", METHOD]) + "\n"
