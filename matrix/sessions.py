"""The nox sessions that run across versions."""

import nox

from matrix.cells import install, read_cells

CELLS = read_cells()


@nox.session
@nox.parametrize("python,cell", [nox.param(cell.python, cell, id=name) for name, cell in CELLS.items()])
def matrix(session, cell):
    """Run the test suite in one cell."""
    install(session, cell.torch, *cell.pins, *cell.also)
    session.run("pytest", *session.posargs)
