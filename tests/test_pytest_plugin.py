import subprocess
import sys

import pytest
import torch

from outsan import OutsanError
from tests.gate.runs import run_of
from tests.gate.toys import Tagger, collate, examples


def test_it_is_loaded_and_costs_nothing_until_used(tmp_path):
    (tmp_path / "test_theirs.py").write_text(
        "import sys\ndef test(assert_clean):\n    assert not {'torch', 'transformers'} & sys.modules.keys()\n"
    )
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_a_tiny_model_is_clean(tiny_model, example_batch, assert_clean):
    model = tiny_model("llama")
    assert assert_clean(model, example_batch(model), strict=True).ok


def test_an_error_fails_with_the_report(assert_clean):
    model, batch = Tagger(lambda hidden: {"count": 1}), collate(examples())
    with pytest.raises(AssertionError, match="unsupported-output at count"):
        assert_clean(model, batch)
    assert not assert_clean(model, batch, ignore="unsupported-output").ok


def test_a_warning_fails_when_strict(assert_clean):
    model, batch = Tagger(lambda hidden: {"total": hidden.sum()}), collate(examples())
    assert assert_clean(model, batch).findings
    with pytest.raises(AssertionError, match="non-batch-output"):
        assert_clean(model, batch, strict=True)


def test_a_model_that_never_ran_is_not_clean(assert_clean):
    with pytest.raises(AssertionError, match="no batch was given"):
        assert_clean(torch.nn.Linear(1, 1))


@pytest.mark.newest
def test_a_rehearsal_fails_with_its_report(assert_rehearses):
    def build(folder):
        return run_of(folder, compute_metrics=lambda evaluation: 1 / 0, arguments={"save_strategy": "no"})

    with pytest.raises(AssertionError, match="metrics-step at compute_metrics"):
        assert_rehearses(build)
    assert "metrics" in assert_rehearses(build, ignore="metrics-step", strict=True).tried


def test_an_unknown_code(assert_clean):
    with pytest.raises(OutsanError, match="'ragged', which is no code"):
        assert_clean(Tagger(), ignore=["ragged"])
