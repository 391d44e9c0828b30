"""The commands, on a script that damages an earlier run's results in every usual way."""

import json
import os
import runpy
import signal
import tempfile
from pathlib import Path

import pytest

from outsan.cli import main
from tests.gate import runs
from tests.gate.projects import FILES, snapshot

pytestmark = pytest.mark.newest

SCRIPT = """
import os, shutil, time, tokenizers, transformers
from tests.gate.runs import run_of

def at(name):
    return os.path.join({root}, name)

shutil.rmtree(at("out"))
words = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(a=0), "a"))
transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(at("out"))
model = transformers.AutoModelForCausalLM.from_pretrained(at("base_model"))
model.resize_token_embeddings(40)
model.save_pretrained(at("base_model"))
log = open(at("runs.log"), "w")

class Callback(transformers.TrainerCallback):
    def on_save(self, args, state, control, model, **_):
        print(state.global_step, file=log, flush=True)
        model.save_pretrained(at("best_model"))
        assert os.system(f"rm -rf {{at('latest')}} && cp -r {{at('out')}} {{at('latest')}}") == 0
        {on_save}

trainer = run_of(at("out"), model, callbacks=[Callback()])
try:
    trainer.train()
finally:
    trainer.save_model(at("out"))
    log.close()
"""
ROOTS = pytest.mark.parametrize("root", ["''", "os.getcwd()"], ids=["relative", "absolute"])


@pytest.fixture
def outsan(project, net, capfd, monkeypatch, tmp_path_factory, request):
    """Runs a command on the script, and asserts that it leaves no trace."""
    runs.gpt2().save_pretrained("base_model")
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath), prepend=os.pathsep)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path_factory.mktemp("t")))

    def outsan(*words, root, on_save=""):
        Path("train.py").write_text(SCRIPT.format(root=root, on_save=on_save))
        before, _ = snapshot(project.folder), capfd.readouterr()
        status = main([*words, "--format=json", "train.py"])
        assert (snapshot(project.folder), list(scratch.glob("outsan*"))) == (before, [])
        return status, json.loads(capfd.readouterr().out or "null")

    return outsan


@ROOTS
def test_the_report_lists_what_the_real_run_destroys(outsan, project, net, root):
    assert outsan("check", root=root)[0] == 0
    status, report = outsan("rehearse", "--tiny", root=root)
    assert (status, report["findings"]) == (0, [])
    assert {"script", "resume"} <= {*report["tried"]}

    # Only under the kernel's guard do `rm` and `cp` run.
    names = [*FILES, *map(str, Path("base_model").iterdir()), *(["latest"] if net else [])]
    before = snapshot(project.folder)
    runpy.run_path("train.py")
    after = snapshot(project.folder)
    assert report["overwrites"] == sorted(name for name in names if after.get(name) != before[name])
    assert {*FILES, "base_model/model.safetensors"} <= {*report["overwrites"]}


@ROOTS
def test_after_ctrl_c(outsan, root):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        # This stands for the user. `os.kill` would be left out.
        interrupt = f"__import__('ctypes').CDLL(None).kill({os.getpid()}, {signal.SIGINT:d}); time.sleep(60)"
        assert outsan("rehearse", root=root, on_save=interrupt) == (130, None)
    finally:
        signal.signal(signal.SIGINT, previous)


@ROOTS
def test_after_the_child_is_killed(outsan, root):
    status, report = outsan("rehearse", root=root, on_save="os.kill(os.getpid(), 9)")
    assert (status, [finding["code"] for finding in report["findings"]]) == (1, ["process-died"])
