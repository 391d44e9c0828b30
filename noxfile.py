"""Every task of the project. `nox -l` lists them; those that run across versions are in matrix/."""

import sys
from pathlib import Path

import nox

# The sessions read the table of releases from the source. That imports nothing but the standard library.
sys.path.insert(0, str(Path(__file__).parent / "src"))
sys.path.insert(0, str(Path(__file__).parent))
import matrix.cache_sessions
import matrix.gate  # noqa: F401
from matrix.cells import install
from matrix.sessions import CELLS

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "tests"]

NEWEST = CELLS["newest"]
# The libraries that build on transformers, as they were at two of the cells.
DOWNSTREAM = {
    "4.47": ["trl==0.13.0", "sentence-transformers==3.3.1", "lightning==2.4.0", "datasets==3.2.0"],
    "newest": ["trl==1.20.0", "sentence-transformers==6.3.0", "lightning==2.6.6", "datasets", "polars"],
}
# The clients and the native libraries that the confinement knows.
CONFINED = ["aiohttp", "boto3", "httpx", "requests", "s3fs>=2024", "redis", "grpcio", "psycopg2-binary"]
CONFINED += ["psycopg[binary]", "mlflow-skinny", "sqlalchemy", "alembic", "gitpython", "duckdb", "faiss-cpu"]
CONFINED += ["h5py", "lmdb", "onnx", "onnxruntime", "opencv-python-headless", "soundfile"]


@nox.session
def tests(session):
    """Run the test suite on the newest transformers."""
    install(session, NEWEST.torch, *NEWEST.pins, *NEWEST.also)
    session.run("pytest", *session.posargs or ["-n", "2", "-m", "not slow"])


@nox.session
def lint(session):
    """Run ruff on all code and mypy on the source."""
    install(session, NEWEST.torch, "--group", "lint", "numpy")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")


@nox.session
@nox.parametrize("name", [nox.param(name, id=name) for name in DOWNSTREAM])
def integrations(session, name):
    """Test inside TRL, sentence-transformers, PEFT, Lightning, accelerate and torch's own tools."""
    cell = CELLS[name]
    install(session, cell.torch, *cell.pins, *cell.also, *DOWNSTREAM[name], "optuna", *CONFINED)
    session.run("pytest", "tests/integrations", *session.posargs)


@nox.session
def sharding(session):
    """Test under FSDP2 and DeepSpeed, on CPU ranks. No other session has DeepSpeed."""
    install(session, NEWEST.torch, *NEWEST.pins, *DOWNSTREAM["newest"], "deepspeed==0.19.8")
    session.run("pytest", "tests/sharding", *session.posargs)


@nox.session
def package(session):
    """Install from a wheel and from git, outside the checkout, and run each example."""
    install(session, NEWEST.torch, "uv")
    session.run("pytest", "tests/package", *session.posargs)


@nox.session
def docs(session):
    """Build the manual as a site, in site/. A warning fails it."""
    session.install("-q", "--group", "docs")
    session.run("mkdocs", "build", "--strict", env={"PYTHONPATH": "src", "COLUMNS": "100"})


@nox.session
def benchmarks(session):
    """Measure speed and memory beside the peers. Needs an idle Linux machine."""
    install(session, NEWEST.torch, *NEWEST.pins, "--group", "benchmarks")
    session.run("python", "-m", "benchmarks", *session.posargs)
