"""Arrow, datasets and sentence-transformers read back what they write in the sandbox."""

import json
import os
from pathlib import Path

import datasets
import pytest
import sentence_transformers  # noqa: F401  # Imported once, and not in each forked script.

from outsan.cli import main
from tests.gate.conftest import (
    net,  # noqa: F401
    project,  # noqa: F401
)
from tests.gate.projects import snapshot

pytestmark = pytest.mark.usefixtures("net")


def test_arrow_and_pandas(project):  # noqa: F811
    project.run_twice("""
        import pandas as pd, pyarrow as pa
        from pyarrow import csv, dataset, feather, orc, parquet
        table, path = pa.table({"a": [1, len(ROOT)], "b": ["x", "y"]}), at("runs.log")
        for write, read in [
            (parquet.write_table, parquet.read_table),
            (parquet.write_table, lambda path: parquet.ParquetFile(path).read()),
            (orc.write_table, orc.read_table),
            (feather.write_feather, feather.read_table),
            (csv.write_csv, csv.read_csv),
        ]:
            write(table, path)
            assert read(path).equals(table)
        with pa.OSFile(path, "wb") as file, pa.ipc.new_file(file, table.schema) as writer:
            writer.write(table)
        assert pa.ipc.open_file(pa.memory_map(path)).read_all().equals(table)
        table.to_pandas().to_parquet(path)
        assert pd.read_parquet(path).equals(table.to_pandas())
        assert parquet.read_metadata(path).num_rows == len(parquet.read_schema(path)) == 2
        shutil.rmtree(at("out"))
        parquet.write_to_dataset(table, at("out"), partition_cols=["b"])
        assert sorted(os.listdir(at("out"))) == ["b=x", "b=y"]
        assert dataset.dataset(at("out")).count_rows() == len(pd.read_parquet(at("out"))) == 2
    """)


def test_a_metric_that_writes_parquet(project, capfd, monkeypatch, request):  # noqa: F811
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath), prepend=os.pathsep)
    Path("train.py").write_text("""if True:
        import os, pyarrow, pyarrow.parquet
        from tests.gate.runs import run_of

        def metrics(evaluation):
            table = pyarrow.table({"label": evaluation.label_ids[:, 0]})
            for path in ("runs.log", os.path.abspath("out/train.log")):
                pyarrow.parquet.write_table(table, path)
                assert pyarrow.parquet.read_table(path).equals(table)
            return {"rows": len(table)}

        run_of("new", compute_metrics=metrics).train()
    """)
    before = snapshot(project.folder)
    assert main(["rehearse", "--format=json", "train.py"]) == 0
    report = json.loads(capfd.readouterr().out)
    assert (report["findings"], report["skipped"]) == ([], {})
    assert report["overwrites"] == ["out/train.log", "runs.log"]
    assert snapshot(project.folder) == before


def test_polars(project):  # noqa: F811
    pytest.importorskip("polars")
    Path("rows.csv").write_text("a\n1\n")
    source = """if True:
        import os, polars
        for path in ("runs.log", os.path.abspath("out/train.log")):
            rows = polars.scan_csv("*.csv").collect()
            for kind in ("csv", "ipc", "json", "ndjson", "parquet"):
                getattr(rows, f"write_{kind}")(path)
                assert getattr(polars, f"read_{kind}")(path).equals(rows)
            rows.lazy().sink_parquet(path)
    """
    assert project.run(source).overwrites == ["out/train.log", "runs.log"]


def test_no_cache_of_datasets_is_changed(project):  # noqa: F811
    datasets.Dataset.from_dict({"n": [1, 2]}).save_to_disk("data")
    result = project.run_twice("""
        import datasets
        data = datasets.load_from_disk(at("data")).map(lambda row: {"m": row["n"] + len(ROOT)}, num_proc=2)
        data.save_to_disk(at("out"))
        datasets.load_from_disk(at("out")).to_json(at("rows.json"))
        rows = datasets.load_dataset("json", data_files=at("rows.json"), cache_dir=at("cache"), split="train")
        rows.to_parquet(at("rows.parquet"))
        rows = datasets.Dataset.from_parquet(at("rows.parquet"), cache_dir=at("cache"))
        assert list(rows["m"]) == [1 + len(ROOT), 2 + len(ROOT)]
        rows.push_to_hub("me/rows")
    """)
    assert result.uploads == ["push_to_hub me/rows"]


def test_sentence_transformers(project):  # noqa: F811
    project.run_twice("""
        from sentence_transformers import SentenceTransformer
        from tokenizers import Tokenizer, models
        words = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="a")
        tokenizer.save_pretrained(at("base"))
        tiny(len(ROOT)).save_pretrained(at("base"))
        model = SentenceTransformer(at("base"))
        model.save(at("best_model"), create_model_card=False)
        assert (SentenceTransformer(at("best_model")).encode("b") == model.encode("b")).all()
    """)
