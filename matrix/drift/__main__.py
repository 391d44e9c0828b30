"""Compare each version with the next, confirm the changes, and write docs/drift.md.

What is in build/drift is not done again, so an interrupted run continues. Delete that folder to start afresh.
"""

import argparse
import os
import subprocess
from itertools import pairwise
from pathlib import Path

from matrix.drift import page
from matrix.results import DRIFT
from outsan.versions.environments import Environment

ROOT = Path(__file__).parents[2]
# Some architectures import these.
PACKAGES = ["pillow", "scipy", "sentencepiece"]


def run(version, *arguments):
    environment = Environment(version, PACKAGES)
    environment.build()
    variables = os.environ | {"PYTHONPATH": os.fspath(ROOT / "src"), "HF_HUB_OFFLINE": "1"}
    subprocess.run([environment.python, *arguments], cwd=ROOT, env=variables, check=True)


def confirm(old, new):
    flagged = [entry.folder for entry in page.entries(old) if entry.changed and entry.confirmed is None]
    for folder in flagged:
        (folder / "seen.pt").unlink(missing_ok=True)
    for version in (old, new) if flagged else ():
        run(version, "-W", "ignore", "-m", "matrix.drift.confirm", *flagged)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="model types (default: all)")
    parser.add_argument("--versions", nargs="+", required=True, help="from the oldest to the newest")
    options = parser.parse_args()
    for old, new in pairwise([*options.versions, None]):
        run(old, "-m", "matrix.drift.steps", "record", old, *options.types)
        if new:
            run(new, "-m", "matrix.drift.steps", "compare", old, *options.types)
            confirm(old, new)
    # A run on a few types must not replace the whole page.
    destination = DRIFT / "drift.md" if options.types else ROOT / "docs" / "drift.md"
    destination.write_text(page.page(options.versions), encoding="utf-8")
    print(f"Wrote {destination}.")


if __name__ == "__main__":
    main()
