"""`outsan matrix`, installed from a wheel, on real releases that it builds with uv."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from outsan.versions.environments import find_uv

pytestmark = [pytest.mark.slow, pytest.mark.newest, pytest.mark.timeout(1800)]

SCRIPT = """
import numpy, torch, transformers
model = {}
tokens = torch.tensor(numpy.random.default_rng().integers(5, 60, (8, 6)))
rows = [dict(input_ids=ids, labels=ids) for ids in tokens]
args = transformers.TrainingArguments("out", report_to=[], per_device_train_batch_size=2)
transformers.Trainer(model, args, train_dataset=rows).train()
"""
SIZES = "vocab_size=64, hidden_size=32, intermediate_size=48, num_attention_heads=4, num_key_value_heads=2"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with a new environment that has the wheel, its extra and this torch, but no transformers."""
    folder = tmp_path_factory.mktemp("a user")

    def uv(*arguments):
        subprocess.run([find_uv(), "-q", *arguments], cwd=folder, check=True)

    uv("build", "--wheel", "--out-dir", ".", Path(__file__).parents[2])
    uv("venv", "--python", sys.executable, "venv")
    [wheel], [packages] = folder.glob("*.whl"), folder.glob("venv/lib/*/site-packages")
    (packages / "torch.pth").write_text(f"{Path(torch.__file__).parents[1]}\n")
    (folder / "excludes.txt").write_text("torch")
    uv("pip", "install", "--python", "venv", "--excludes", "excludes.txt", f"./{wheel.name}[matrix]")
    return folder


@pytest.fixture(scope="module")
def matrix(home):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables.setdefault("OUTSAN_CACHE", str(home / "the cache"))

    def matrix(target, *versions, options=()):
        chosen = [f"--transformers={version}" for version in versions]
        command = [home / "venv/bin/outsan", "matrix", target, *chosen, *options, "--format=json"]
        done = subprocess.run(command, cwd=home, env=variables, stdout=subprocess.PIPE, text=True)
        document = json.loads(done.stdout)
        verdicts = [each["verdict"] for each in document["environments"]]
        assert done.returncode == (0 if set(verdicts) == {"same"} else 1), done.stdout
        return document | {"verdicts": verdicts[1:]}

    return matrix


def differences(document, index=1):
    return {
        (each["kind"], each["path"]): each["cause"] for each in document["environments"][index]["differences"]
    }


def run_in(document, home, code):
    """Run code in the baseline's environment."""
    python = document["environments"][0]["python"]
    subprocess.run([python, "-c", f"import torch, transformers as t\n{code}"], cwd=home, check=True)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mistral", "mixtral"])
def test_common_models_have_not_changed(matrix, model_type):
    assert matrix(model_type, "4.47", "5.27")["verdicts"] == ["same"]


def test_an_older_release_is_compared_with_a_newer_baseline(matrix):
    assert matrix("mixtral", "5.27", "4.47")["verdicts"] == ["same"]


def test_gemma2_scales_its_embeddings_elsewhere_with_the_same_results(matrix):
    assert matrix("gemma2", "4.57.6", "5.27.1")["verdicts"] == ["same"]


def test_cpmant_no_longer_loads(matrix):
    assert matrix("cpmant", "4.57.6", "5.27.1")["verdicts"] == ["fails"]


def test_recurrent_gemma_changes_at_its_rotary_embedding_and_changes_back(matrix, home):
    # The window of the tiny twin is shorter than the batch, and 5.27 is the first of these to apply it.
    twin = matrix("recurrent_gemma", "4.57.6", "5.0.0")
    assert "temporal_block.rotary_emb" in differences(twin)["output", "logits"]
    code = f"""
model = t.RecurrentGemmaForCausalLM(t.RecurrentGemmaConfig({SIZES}, num_hidden_layers=3, lru_width=32))
for weight in model.parameters():
    if weight.ndim == 2:
        torch.nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
model.save_pretrained("recurrent")
"""
    run_in(twin, home, code)
    document = matrix("recurrent", "4.57.6", "5.0.0", "5.27.1")
    assert document["verdicts"] == ["differs", "same"]
    assert "model.layers.2.temporal_block.rotary_emb" in differences(document)["output", "logits"]


def test_bisection_finds_where_the_loss_of_xglm_changes(matrix):
    document = matrix("xglm", "4.47.0", "4.52.4", options=["--bisect"])
    assert [path for kind, path in differences(document) if kind == "output"] == ["loss"]
    assert differences(document)["output", "loss"] == "the loss, as XGLMForCausalLM computes it"
    # The source of 4.49 is the last with `xglm_cross_entropy_loss`.
    assert document["bisection"] == [{"same": "4.49.0", "changed": "4.50.3"}]
    assert len(document["environments"]) - 2 <= math.ceil(math.log2(5))


def test_a_script_with_unseeded_data_loads_another_dtype(matrix, home):
    build = f"transformers.MixtralForCausalLM(transformers.MixtralConfig({SIZES}, num_hidden_layers=1))"
    (home / "scratch.py").write_text(SCRIPT.format(build))
    # Its experts are fused in 5.x, and still get the baseline's random weights.
    document = matrix("scratch.py", "4.47.0", "5.27")
    assert document["verdicts"] == ["same"]

    run_in(document, home, f"import transformers; {build}.bfloat16().save_pretrained('half')")
    (home / "train.py").write_text(SCRIPT.format("transformers.AutoModelForCausalLM.from_pretrained('half')"))
    for options in ([], ["--tiny"]):
        # 4.47.1 also divides the loss by all six labels of a row, though the first is never predicted.
        assert list(differences(matrix("train.py", "4.47", "5.27", options=options)).values()) == [
            "from_pretrained loads bfloat16, not float32",
            "the trainer's loss, or how it is accumulated",
        ]


def test_packages_are_those_of_the_releases_time_and_torch_is_shared(matrix, home):
    document = matrix("llama", "4.47", "4.47", options=["--with=peft"])
    code = f"""
import importlib.util, os, peft
assert peft.__version__ == "0.14.0", peft.__version__
assert os.path.samefile(torch.__file__, {torch.__file__!r})
assert not importlib.util.find_spec("uv")
"""
    run_in(document, home, code)
    assert not list(home.glob("venv/lib/*/site-packages/transformers"))
