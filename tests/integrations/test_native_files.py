"""Libraries that open files from native code, with the kernel's guard and without. No real file changes."""

import os
import sqlite3
import subprocess
import sys
from pathlib import Path

import duckdb
import lmdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.gate.conftest import (
    net,  # noqa: F401
    project,  # noqa: F401
)
from tests.gate.projects import snapshot
from tests.manual import ROOT

pytestmark = pytest.mark.usefixtures("net")

ROUND_TRIPS = {
    "h5py": """
        import h5py
        with h5py.File(at("runs.log"), "w") as file:
            file["a"] = [len(ROOT)]
        with h5py.File(at("runs.log"), "a") as file:
            file["b"] = [2]
        with h5py.File(at("runs.log")) as file:
            assert (file["a"][0], file["b"][0]) == (len(ROOT), 2)
    """,
    "OpenCV": """
        import cv2, numpy
        assert cv2.imwrite(at("out/image.png"), numpy.full((2, 2), len(ROOT), "uint8"))
        os.replace(at("out/image.png"), at("runs.log"))
        assert cv2.imread(at("runs.log")).max() == len(ROOT)
    """,
    "soundfile": """
        import soundfile
        soundfile.write(at("runs.log"), [0.0] * 9, 8000 + len(ROOT), format="WAV")
        assert soundfile.read(at("runs.log"))[1] == 8000 + len(ROOT)
    """,
    "faiss": """
        import faiss
        os.makedirs(at("indexes"), exist_ok=True)
        for path in (at("indexes/new"), at("runs.log")):
            faiss.write_index(faiss.IndexFlatL2(1 + len(ROOT)), path)
            assert faiss.read_index(path).d == 1 + len(ROOT)
    """,
    "ONNX": """
        import onnx, onnxruntime
        graph = "g (float[1] x) => (float[1] y) {y = Neg(x)}"
        model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 13]> ' + graph)
        onnx.save(model, path := at("out/model.onnx"))
        onnx.checker.check_model(path)
        onnx.shape_inference.infer_shapes_path(path, at("runs.log"))
        assert onnxruntime.InferenceSession(at("runs.log")).run(None, {"x": torch.ones(1).numpy()}) == [-1]
    """,
    "Arrow's file system": """
        import pyarrow, pyarrow.fs, pyarrow.parquet
        local, table = pyarrow.fs.LocalFileSystem(), pyarrow.table({"a": [len(ROOT)]})
        with local.open_output_stream(at("runs.log")) as file:
            file.write(b"new")
        local.delete_dir(at("out"))
        local.create_dir(at("out"))
        pyarrow.parquet.write_table(table, at("out/rows"), filesystem=local)
        assert pyarrow.parquet.read_table(at("out/rows"), filesystem=local).equals(table)
        assert (open(at("runs.log")).read(), os.listdir(at("out"))) == ("new", ["rows"])
    """,
}


@pytest.mark.parametrize("library", ROUND_TRIPS)
def test_a_library_reads_what_it_wrote(project, library):  # noqa: F811
    assert "runs.log" in project.run_twice(ROUND_TRIPS[library].rstrip(" ")).overwrites


def test_the_libraries_can_be_imported_in_a_new_process(project):  # noqa: F811
    """There each is wrapped in the middle of its import."""
    source = "import datasets, duckdb, faiss, grpc, lmdb, onnxruntime, psycopg, psycopg2, pyarrow.orc, s3fs"
    assert project.run(source, python=(sys.executable, "-u")).refused == []


@pytest.mark.parametrize("net", ["Landlock"], indirect=True)
def test_a_faiss_index_under_rehearse(project):  # noqa: F811
    """In a process of its own, since faiss and torch each bring a pool of threads that no fork survives."""
    Path("rehearse.py").write_text("""if True:
        import faiss, os, outsan
        from tests.gate.runs import run_of

        def metrics(_):
            faiss.write_index(faiss.IndexFlatL2(4), os.path.abspath("runs.log"))
            return {"width": faiss.read_index("runs.log").d}

        report = outsan.rehearse(lambda folder: run_of(folder, compute_metrics=metrics))
        assert (report.verdict, report.overwrites) == ("passed", ("runs.log",)), report
    """)
    before = snapshot(project.folder)
    subprocess.run([sys.executable, "rehearse.py"], env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    assert snapshot(project.folder) == before


def test_gitpython_reads_the_repository(project):  # noqa: F811
    git = ["git", "-c", "user.name=A", "-c", "user.email=a@example.org"]
    for words in (["init", "-q"], ["add", "runs.log"], ["commit", "-qm", "First"]):
        subprocess.run([*git, *words], check=True)
    result = project.run("import git; print(git.Repo().head.commit.message.strip(), git.Repo().is_dirty())")
    assert (result.output, result.programs) == ("First False\n", [])


def test_appending_to_a_partitioned_folder(project):  # noqa: F811
    pq.write_to_dataset(pa.table({"a": [1, 2], "b": ["x", "y"]}), "rows", partition_cols=["b"])
    result = project.run_twice("""
        import pyarrow as pa, pyarrow.parquet as pq
        pq.write_to_dataset(pa.table({"a": [3, 4], "b": ["x", "y"]}), at("rows"), partition_cols=["b"])
        values = sorted(pq.read_table(at("rows"))["a"].to_pylist())
        assert values == ([1, 2, 3, 3, 4, 4] if ROOT else [1, 2, 3, 4])
    """)
    assert result.overwrites == []


def test_lmdb(project):  # noqa: F811
    with lmdb.open("rows") as database, database.begin(write=True) as rows:
        rows.put(b"key", b"real")
    project.run_twice("""
        import lmdb
        with lmdb.open(at("rows"), readonly=True) as database, database.begin() as rows:
            assert rows.get(b"key") == (b"new" if ROOT else b"real")
        for name in ("rows", "other"):
            with lmdb.open(at(name)) as database, database.begin(write=True) as rows:
                rows.put(b"key", b"new")
    """)


EXCUSED = """
    from outsan.gate.sandbox import excuse
    import os
    try:
        {}
    except Exception as error:
        print(excuse(error))
"""


def test_duckdb(project, net):  # noqa: F811
    with duckdb.connect("rows.db") as database:
        database.execute("CREATE TABLE rows AS SELECT 1 AS a; COPY rows TO 'rows.csv'")
    copy = """import duckdb; duckdb.sql(f"COPY (SELECT 1) TO '{os.getcwd()}/runs.log' (FORMAT csv)")"""
    assert "did not let the script" in project.run(EXCUSED.format(copy)).output
    if net:
        project.run_twice(
            """
        import duckdb
        assert duckdb.sql(f"FROM '{at('rows.csv')}'").fetchall() == [(1,)]
        with duckdb.connect(at("rows.db"), read_only=True) as database:
            assert len(database.sql("FROM rows").fetchall()) == (2 if ROOT else 1)
        with duckdb.connect(at("rows.db")) as database, duckdb.connect(at("new.db")):
            database.execute("INSERT INTO rows VALUES (2)")
        """.rstrip(" ")
        )
        read = """import duckdb; open("new.csv", "w").write("a"); duckdb.sql("FROM 'new.csv'")"""
        assert "--allow-write" in project.run(EXCUSED.format(read)).output


@pytest.mark.parametrize(
    "statement", ["ATTACH '{}' AS other; DELETE FROM other.runs", "VACUUM INTO '{}.copy'"]
)
def test_sqlite_statements_that_name_a_file(project, statement):  # noqa: F811
    sqlite3.connect("runs.db").executescript(
        "CREATE TABLE runs (n); INSERT INTO runs VALUES (1)"
    ).connection.close()
    statement = statement.format(Path("runs.db").absolute())
    line = f"import sqlite3; sqlite3.connect(':memory:').executescript({statement!r})"
    assert "--allow-write" in project.run(EXCUSED.format(line)).output
