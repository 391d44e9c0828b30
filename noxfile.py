"""Every task of the project. `nox -l` lists them."""

import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))
from matrix.cells import install
from matrix.sessions import CELLS

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "tests"]

NEWEST = CELLS["newest"]


@nox.session
def tests(session):
    """Run the test suite on the newest transformers."""
    install(session, NEWEST.torch, *NEWEST.pins, *NEWEST.also)
    session.run("pytest", *session.posargs)


@nox.session
def lint(session):
    """Run ruff on all code and mypy on the source."""
    install(session, NEWEST.torch, "--group", "lint", "numpy")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
