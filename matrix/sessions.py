"""The nox sessions that run across versions."""

import nox

from matrix import results, support
from matrix.cells import ROOT, install, read_cells, read_releases

CELLS = read_cells()
RELEASES = read_releases()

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
        session.error(f"Not among the releases in cells.toml: {', '.join(sorted(unknown))}")
    failed = []
    for release in session.posargs or RELEASES:
        pins = [f"transformers=={release}", f"accelerate=={RELEASES[release]}"]
        # transformers took up NumPy 2 in 4.43, and accelerate in 0.34.
        numpy = "numpy<2" if RELEASES[release] < "0.34" else "numpy>=2"
        try:
            # One environment serves them all, so that what they share is installed and compiled once.
            # Exactly: an old release imports optional packages that a newer one left behind, and fails.
            install(session, CELLS["newest"].torch, "--exact", *pins, numpy)
            session.run("python", "-m", "matrix.sweep", f"release-{release}", "smoke", "--expect", *pins)
        except nox.command.CommandFailed:
            failed.append(release)
    if failed:
        session.error(f"Red on transformers {', '.join(failed)}.")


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
