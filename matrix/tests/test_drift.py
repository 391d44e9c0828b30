import json

import pytest
import torch

from matrix import results
from matrix.drift import confirm, page
from outsan.testing import example_batch, tiny_model

pytestmark = pytest.mark.newest

SAME = {"verdict": "same", "reason": "", "differences": []}
DIFFERS = SAME | {"verdict": "differs", "differences": [{"kind": "output", "path": "loss", "cause": "why"}]}


def test_the_page_lists_only_confirmed_changes_and_admits_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "DRIFT", tmp_path)
    entries = {
        "steady": {"control": SAME, "result": SAME},
        "changed": {"control": SAME, "result": DIFFERS, "confirmed": {"output": {"loss": 0.25}}},
        "doubtful": {"control": SAME, "result": DIFFERS, "confirmed": {}},
        "unsteady": {"control": DIFFERS, "result": DIFFERS, "confirmed": {"output": {"loss": 1}}},
        "huge": {"control": SAME | {"verdict": "unknown"}},
        "waiting": {"control": SAME},
    }
    for name, files in entries.items():
        (tmp_path / "1.0" / name).mkdir(parents=True)
        for step, content in files.items():
            (tmp_path / "1.0" / name / f"{step}.json").write_text(json.dumps(content))
    (tmp_path / "1.0" / "types.json").write_text(json.dumps(list(entries)))
    text = page.page(["1.0", "2.0"])
    assert [line for line in text.splitlines() if "| why |" in line and "2.0" in line] == [
        "| changed | 1.0 | 2.0 | loss: 0.25 | why |"
    ]
    assert "| 1.0 | 2.0 | 6 | 5 | 1 | 1 | 0 | 0 | 4 |" in text
    assert "4 of 5 comparisons of a release with itself" in text
    for name, why in [("doubtful", "outsan found"), ("unsteady", "failed control"), ("waiting", "not run")]:
        assert f"| {name} | 1.0 | {why}" in text


def test_the_confirmation_sees_a_change_and_nothing_else(tmp_path):
    model = tiny_model("llama")
    model.save_pretrained(tmp_path / "model")
    torch.save(example_batch(model), tmp_path / "batch.pt")
    before = confirm.observe(tmp_path)
    assert confirm.changes(before, confirm.observe(tmp_path)) == {}
    model.model.norm.weight.data += 0.5
    model.save_pretrained(tmp_path / "model")
    found = confirm.changes(before, confirm.observe(tmp_path))
    assert found["weight"] == {"model.norm.weight": 0.5}
    assert found["output"].keys() == {"loss", "logits"}
