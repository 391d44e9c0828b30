from xml.etree import ElementTree

import pytest

from matrix import results, support, verdicts

VERSIONS = {"python": "3.11.0", "torch": "2.2.0", "transformers": "3.0.0", "accelerate": "1.0.0"}


def entry(stock=None, outsan=None, errors=()):
    steps = {
        "alone": None,
        "stock": stock,
        "outsan": outsan,
        "errors": list(errors),
        "warnings": [],
        "train": None,
    }
    return {
        "build": None,
        "trials": {
            "predict": steps | {"stock": None, "errors": []},
            "predict-all": steps,
            "resume": {"alone": None, "outsan": outsan},
        },
    }


ENTRIES = {
    "good/causal": entry(stock="RuntimeError", errors=["ragged-output"]),
    "missed/causal": entry(stock="RuntimeError"),
    "bad/causal": entry(outsan="Wrong: a | b (oracle.py:1)"),
    "huge/masked": {"build": "ImportError: timm (x.py:1)", "trials": {}},
}


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "FOLDER", tmp_path)


def test_the_page_counts_what_was_run_and_admits_the_rest():
    results.save("newest", {"versions": VERSIONS, "entries": ENTRIES, "available": 9})
    results.save("release-1.0", {"versions": VERSIONS, "entries": {"good/causal": entry()}})
    results.save("release-1.5", {"versions": VERSIONS, "entries": {"huge/masked": ENTRIES["huge/masked"]}})
    page = support.page(["newest", "other"], ["1.0", "1.5", "2.0"])
    assert "| newest | 3.0.0 | 1.0.0 | 2.2.0 | 3.11.0 | 4 of 9 | 3 | 3 of 3 | 1 of 3 | **1 of 3** |" in page
    assert "| other | not run |" in page
    assert "pass on 1 of the 3 minor releases" in page
    assert "It fails on 1.5. It was not run on 2.0." in page
    assert r"| bad/causal | newest | `predict, outsan: Wrong: a \| b` |" in page
    assert "| newest | 3 | 2 |\n" in page
    assert "| newest | 6 | 2 | 1 | 0 |" in page
    assert "| huge/masked | `ImportError: timm` |" in page


def test_junit_has_a_case_for_each_entry(tmp_path):
    results.write_junit(
        "cell", ENTRIES, {key: verdicts.faults(key, each, []) for key, each in ENTRIES.items()}
    )
    suite = ElementTree.parse(tmp_path / "cell-sweep.xml").getroot()
    assert [[child.tag for child in case] for case in suite] == [[], ["failure"], ["failure"], ["skipped"]]
    assert (suite.get("tests"), suite.get("failures"), suite.get("skipped")) == ("4", "2", "1")
