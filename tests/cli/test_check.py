"""`outsan check`."""

import io
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import transformers

from outsan.cli import main

RAGGED = "trainer_for(Tagger(similarities), 'out')"


@pytest.fixture
def check(capfd):
    def check(*arguments):
        status = main(["check", "--format=json", *arguments])
        findings = json.loads(capfd.readouterr().out)["findings"]
        return status, sorted({finding["code"] for finding in findings})

    return check


def test_a_script_stops_at_its_first_call(script, check):
    body = """
        from pathlib import Path
        assert __name__ == "__main__" and sys.argv[1:] == ["--strict", "--", "a b"]
        try:
            trainer_for(Tagger(), "out", arguments={"save_strategy": "steps", "save_steps": 1}).train()
        except Exception:
            pass
        Path("went on").touch()
    """
    before = (transformers.Trainer.__init__, sys.argv[:], sys.path[:])
    assert check(script(body), "--", "--strict", "--", "a b") == (0, [])
    assert [path.name for path in Path().rglob("*") if path.is_file()] == ["train.py"]
    assert (transformers.Trainer.__init__, sys.argv, sys.path) == before


@pytest.mark.parametrize(
    ("call", "codes"),
    [
        ("train()", ["ragged-output"]),
        ("evaluate()", ["ragged-output"]),
        ("predict(examples())", ["ragged-output"]),
        ("predict(test_dataset=examples([4] * 4))", []),
        ("evaluate(examples([4] * 4))", []),
        ("evaluate(None, ['scores', 'maps'])", []),
        ("train(ignore_keys_for_eval=['scores', 'maps'])", []),
    ],
)
def test_the_calls_own_arguments_count(script, check, call, codes):
    assert check(script(f"{RAGGED}.{call}")) == (len(codes), codes)


def test_generation_arguments_count(script, check):
    body = """
        from outsan.testing import tiny_model
        arguments = {"predict_with_generate": True}
        trainer = trainer_for(tiny_model("t5"), "out", transformers.Seq2SeqTrainer, arguments=arguments)
        trainer.evaluate(max_new_tokens=2, return_dict_in_generate=True)
    """
    assert check(script(body)) == (1, ["unsupported-output"])


def test_an_override_that_never_calls_its_parent(script, check):
    body = """
        class Own(transformers.Trainer):
            def predict(self, predict_dataset, predict_examples):
                raise AssertionError
        trainer = trainer_for(Tagger(similarities), "out", Own, eval_dataset=None)
        trainer.predict(predict_dataset=examples(), predict_examples=None)
    """
    assert check(script(body)) == (1, ["ragged-output"])


def test_a_script_that_patches_is_clean(script, check):
    assert check(script(f"outsan.patch({RAGGED}).train()")) == (0, [])


def test_strict_and_ignore(script, check):
    name = script("trainer_for(Tagger(lambda hidden: {'total': hidden.sum()}), 'out').train()")
    assert check(name) == (0, ["non-batch-output"])
    assert check(name, "--strict") == (1, ["non-batch-output"])
    assert check(name, "--strict", "--ignore", "non-batch-output", "--ignore", "ddp-buffer") == (0, [])


def test_each_format(script, capfd):
    name = script(f"print('mine')\n{RAGGED}.train()")

    def report(*options):
        assert main(["check", name, "--verbose", *options]) == 1
        out, err = capfd.readouterr()
        assert "mine" in err
        assert "mine" not in out
        return out

    for expected in ("<-- ragged-output", "In train.py:5", "    outsan.patch(trainer)"):
        assert expected in report()
    assert report("--format", "github").startswith(
        "::error title=outsan ragged-output,file=train.py,line=5::"
    )
    assert ElementTree.fromstring(report("--format", "junit"))[0].get("failures") == "1"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (RAGGED, "ended before"),
        ("sys.exit(0)", "ended before"),
        ("sys.exit(3)", "exited with status 3 before"),
        ("import absent", "ModuleNotFoundError: No module named 'absent'"),
        ("def", "SyntaxError"),
        (f"{RAGGED}.predict()", "test_dataset"),
    ],
)
def test_a_script_that_never_gets_there_is_no_pass(script, capfd, body, message):
    assert main(["check", script(body)]) == 2
    paragraph = capfd.readouterr().out.split("\n\n")[0]
    assert paragraph.startswith("inconclusive")
    assert message in paragraph

    assert main(["check", "train.py", "--format=json"]) == 2
    document = json.loads(capfd.readouterr().out)
    assert (document["format"], document["ok"], document["findings"]) == (1, False, [])
    assert message in document["error"]


def test_a_wrong_call_gives_a_json_document_too(capfd):
    with pytest.raises(SystemExit):
        main(["check", "absent.py", "--format=json"])
    assert json.loads(capfd.readouterr().out)["error"] == "there is no script 'absent.py'"


@pytest.mark.parametrize(
    "body", ["raise RuntimeError(text)", "trainer_for(Tagger(fail), 'out').train()"], ids=["script", "model"]
)
def test_an_error_that_looks_like_a_workflow_command_stays_text(script, capfd, body):
    start = 'text = "mine\\n::error::one\\n  ::warning::two\\r::notice::three"\n'
    start += "def fail(hidden): raise RuntimeError(text)\n"
    assert main(["check", script(start + body), "--format=github", "--verbose"]) > 0
    out, err = capfd.readouterr()
    assert "::error::one" in err
    assert not [line for line in err.splitlines() if line.lstrip().startswith("::")]
    assert all(line.startswith("::error title=outsan") for line in out.splitlines() if "::one" in line)


def test_the_report_is_utf8_whatever_the_code_page(script, monkeypatch):
    Path(script(f"{RAGGED}.train()")).rename("訓練.py")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert main(["check", "訓練.py", "--format=github"]) == 1
    assert "file=訓練.py" in sys.stdout.buffer.getvalue().decode()


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["check"],
        ["check", "absent.py"],
        ["run", "absent"],
        ["check", "llama", "--ignore", "ragged"],
        ["check", "llama", "--", "--epochs"],
    ],
)
def test_a_wrong_call(arguments):
    with pytest.raises(SystemExit) as exit:
        main(arguments)
    assert exit.value.code == 2


def test_a_model_type(check):
    assert check("llama", "--strict") == (0, [])


def test_a_folder_is_read_for_its_config_alone(tmp_path, check):
    transformers.LlamaConfig(output_attentions=True, attn_implementation="eager").save_pretrained(tmp_path)
    assert check(str(tmp_path)) == (1, ["ragged-output"])


def test_a_folder_without_a_model(tmp_path, capfd):
    assert main(["check", str(tmp_path)]) == 2
    assert "no config loads" in capfd.readouterr().err


@pytest.mark.hub
def test_a_hub_id(check):
    # Where GPT-2's causal mask is a buffer, as in 4.47, backward needs it.
    assert check("distilbert/distilgpt2") in [(0, []), (0, ["ddp-buffer"])]


REMOTE = """
import pathlib
import transformers

pathlib.Path("ran").touch()


class OwnConfig(transformers.GPT2Config):
    model_type = "own"


class OwnForCausalLM(transformers.GPT2LMHeadModel):
    config_class = OwnConfig

    def forward(self, input_ids=None, attention_mask=None, labels=None):
        rate = self.attention_dropout if self.training else 0.0
        return super().forward(input_ids=input_ids, attention_mask=attention_mask, labels=labels)
"""


def test_remote_code_runs_only_when_trusted(tmp_path, monkeypatch, capfd, check):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("own").mkdir()
    Path("own/code.py").write_text(REMOTE)
    classes = {"AutoConfig": "code.OwnConfig", "AutoModelForCausalLM": "code.OwnForCausalLM"}
    Path("own/config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))

    assert main(["check", "own"]) == 2
    assert "--trust-remote-code" in capfd.readouterr().err
    assert not Path("ran").exists()
    assert check("own", "--trust-remote-code") == (1, ["unset-attribute"])


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "outsan", "check", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--trust-remote-code" in done.stdout
    assert "outsan.cli" in done.stderr
    assert "torch" not in done.stderr


def test_in_a_process_of_its_own(script):
    """The script is the first to import torch, and none of its ways of printing reaches the report."""
    body = f"""
        import atexit, os, sys
        assert "torch" not in sys.modules
        from tests.gate.toys import Tagger, similarities, trainer_for
        atexit.register(print, "late")
        os.write(1, b"native")
        sys.__stdout__.write("direct")
        {RAGGED}.train()
    """
    command = [
        sys.executable,
        "-m",
        "outsan",
        "check",
        script(body, preamble=""),
        "--format=json",
        "--verbose",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert json.loads(done.stdout)["ok"] is False
    assert all(word in done.stderr for word in ("late", "native", "direct"))
