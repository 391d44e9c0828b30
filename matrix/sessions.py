"""The nox sessions that run across versions."""

import nox

from matrix import results, soundness_page, support
from matrix.cells import ROOT, install, read_cells
from outsan.versions import pins
from outsan.versions import releases as table

CELLS = read_cells()
RELEASES = [release.transformers for release in table.RELEASES]
# The versions of transformers that the cells have, from the oldest to the newest.
VERSIONS = sorted({cell.transformers for cell in CELLS.values()}, key=table.numbers)

in_each_cell = nox.parametrize(
    "python,cell", [nox.param(cell.python, cell, id=name) for name, cell in CELLS.items()]
)


def enter(session, cell, *options):
    """Install a cell, and prove that its versions are the ones imported. `options` go to the installer."""
    install(session, cell.torch, *options, *cell.pins, *cell.also)
    python = [f"python=={cell.python}"] if cell.python else []
    session.run("python", "-m", "matrix.versions", *python, f"torch=={cell.torch}", *cell.pins)


@nox.session
@in_each_cell
def matrix(session, cell):
    """Run the test suite and the core architectures in one cell. Arguments go to pytest."""
    enter(session, cell)
    session.run("pytest", f"--junitxml={results.suite_report(cell.name)}", *session.posargs)
    session.run("python", "-m", "matrix.sweep", cell.name, "core")


@nox.session
@in_each_cell
def sweep(session, cell):
    """Take every architecture, or those named, through its trials in one cell."""
    enter(session, cell)
    reach = ["--reach"] if cell.name == "newest" and set(session.posargs) <= {"--resume"} else []
    session.run("python", "-m", "matrix.sweep", cell.name, *session.posargs, *reach)


@nox.session
def releases(session):
    """Run a smoke test on every minor release of transformers, or on those named."""
    if unknown := set(session.posargs) - set(RELEASES):
        session.error(f"Not in the table of releases: {', '.join(sorted(unknown))}")
    failed = []
    for release in session.posargs or RELEASES:
        transformers, accelerate, *numpy = pins(release)
        exact = [transformers, accelerate]
        try:
            # One environment serves them all, so that what they share is installed and compiled once.
            # Exactly: an old release imports optional packages that a newer one left behind, and fails.
            install(session, CELLS["newest"].torch, "--exact", *exact, *numpy or ["numpy>=2"])
            session.run("python", "-m", "matrix.sweep", f"release-{release}", "smoke", "--expect", *exact)
        except nox.command.CommandFailed:
            failed.append(release)
    if failed:
        session.error(f"Failed on transformers {', '.join(failed)}.")


@nox.session
def drift(session):
    """Compare every architecture between neighbouring versions, and write docs/drift.md."""
    install(session, CELLS["newest"].torch, "uv", "packaging")
    session.run("python", "-m", "matrix.drift", *session.posargs, "--versions", *VERSIONS)


@nox.session(name="soundness")
def measure_soundness(session):
    """Save, resume and pack every architecture on two versions, and write docs/architectures.md."""
    cells = [CELLS["4.57"], CELLS["newest"]]
    for cell in cells:
        enter(session, cell, "--exact")
        session.run("python", "-m", "matrix.soundness", *session.posargs)
    runs = [results.load(f"soundness-{cell.transformers}") for cell in cells]
    (ROOT / "docs" / "architectures.md").write_text(soundness_page.page(runs))


@nox.session(reuse_venv=False)
def upstream(session):
    """Run the test suite and every architecture on the main branches of transformers, accelerate and peft."""
    projects = ("transformers", "accelerate", "peft")
    branches = [f"{name} @ git+https://github.com/huggingface/{name}" for name in projects]
    install(session, CELLS["newest"].torch, *branches)
    session.run("pytest", f"--junitxml={results.suite_report('upstream')}", *session.posargs)
    session.run("python", "-m", "matrix.sweep", "upstream")


@nox.session(name="support", venv_backend="none")
def write_support(session):
    """Write docs/support.md from the results in build/matrix."""
    (ROOT / "docs" / "support.md").write_text(support.page(CELLS, RELEASES))
