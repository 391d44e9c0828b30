"""The nox sessions that take caches across versions. Each installs cell after cell in one environment."""

from pathlib import Path

import nox

from matrix.sessions import CELLS, enter

# Mistral's window is one token wider on 4.40, which makes it another function of the same weights.
CROSSINGS = {"4.40": ["llama"], "4.47": ["llama", "mistral"]}


def _switch(session, name):
    # Exactly: transformers imports optional packages that another cell left behind, and some then fail.
    enter(session, CELLS[name], "--exact")


@nox.session
def cache_crossing(session):
    """Save caches in old cells and go on decoding in the newest, and the other way round."""
    folder = Path(session.create_tmp())

    def run(*arguments):
        session.run("python", "-m", "matrix.cache_crossing", *arguments)

    _switch(session, "newest")
    for old, cases in CROSSINGS.items():
        run("save", folder / f"to-{old}.pt", *cases)
    for old, cases in CROSSINGS.items():
        _switch(session, old)
        run("resume", folder / f"to-{old}.pt")
        run("save", folder / f"from-{old}.pt", *cases)
    _switch(session, "newest")
    for old in CROSSINGS:
        run("resume", folder / f"from-{old}.pt")


@nox.session
def cache_table(session):
    """Run the round trips on each version of transformers, and write their table into docs/caches.md."""
    folder = Path(session.create_tmp(), "reports")
    first_of_its_version = {cell.transformers: name for name, cell in reversed(CELLS.items())}
    for name in first_of_its_version.values():
        _switch(session, name)
        report = ["--junitxml", folder / f"{name}.xml", "-o", "junit_family=xunit1"]
        # A failure belongs in the table.
        session.run("pytest", "-q", "tests/caches/test_round_trip.py", *report, success_codes=[0, 1])
    session.run("python", "-m", "matrix.cache_table", folder)
