"""`outsan rehearse`."""

import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest
import transformers

from outsan.cli import main
from tests.checks import runs

PREAMBLE = """\
import os, pathlib, torch, transformers
from tests.checks.runs import accuracy, gpt2, run_of, texts
from tests.checks.toys import collate
"""


@pytest.fixture
def rehearse(script, capfd, monkeypatch, tmp_path):
    """Rehearses a script, whose output folder holds an earlier run, and asserts that it leaves no trace."""
    runs.let_old_releases_resume(monkeypatch)
    Path("out/checkpoint-500").mkdir(parents=True)
    Path("out/checkpoint-500/model.safetensors").write_text("weeks of work")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setenv("TMPDIR", str(scratch))

    def rehearse(body, *options):
        status = main(["rehearse", script(body, PREAMBLE), "--format=json", *options])
        out, rehearse.err = capfd.readouterr()
        return status, out if any(option.startswith("--format") for option in options) else json.loads(out)

    yield rehearse
    assert {path.as_posix(): path.is_file() and path.read_text() for path in Path("out").rglob("*")} == {
        "out/checkpoint-500": False,
        "out/checkpoint-500/model.safetensors": "weeks of work",
    }
    assert not [*scratch.glob("outsan*"), *scratch.glob("tmp*")]


def test_a_script_runs_twice_and_stops_at_train(rehearse):
    body = """
        with open("starts", "a") as file:
            file.write("x")
        trainer = run_of("out", arguments={"save_total_limit": 1, "load_best_model_at_end": True})
        trainer.train("out/checkpoint-500")
        trainer.save_model("out")
    """
    status, report = rehearse(body, "--strict")
    assert (status, report["findings"], report["skipped"], len(report["tried"])) == (0, [], {}, 10)
    assert "The checkpoint that the script resumes from was not read." in report["notes"]
    assert Path("starts").read_text() == "xx"


@pytest.mark.newest
def test_a_failure_has_the_scripts_line_and_on_request_a_traceback(rehearse):
    body = """
        def metric(evaluation):
            return {"f1": 1 / 0}
        trainer = run_of("out", compute_metrics=metric)
        trainer.model.generation_config.temperature = 0.7
        trainer.train()
    """
    status, report = rehearse(body)
    found = [(finding["code"], finding["file"], finding["line"]) for finding in report["findings"]]
    assert (status, found) == (1, [("metrics-step", "train.py", 5), ("save-step", "train.py", 8)])
    assert "Traceback" not in rehearse.err

    status, junit = rehearse(body, "--verbose", "--format=junit", "--ignore=save-step")
    assert 'train.py", line 5, in metric' in rehearse.err
    cases = {case.get("name"): case[0].tag for case in ElementTree.fromstring(junit)[0] if len(case)}
    assert cases == {"metrics-step": "failure", "best-metric": "skipped"}


@pytest.mark.newest
@pytest.mark.parametrize(
    "write",
    [
        "open('out/notes.txt', 'w')",
        "model.save_pretrained('out')",
        "torch.save(1, os.path.abspath('out/one.pt'))",
        "__import__('safetensors.torch').torch.save_file({}, 'out/empty.safetensors')",
        "__import__('shutil').rmtree('out')",
        "os.replace('out/checkpoint-500', 'elsewhere')",
    ],
)
def test_a_callback_cannot_write_to_the_real_folder(rehearse, write):
    body = f"""
        class Own(transformers.TrainerCallback):
            def on_train_end(self, args, state, control, model, **_):
                pathlib.Path(args.output_dir, "allowed").touch()
                {write}
        run_of("out", callbacks=[Own()], arguments={{"save_strategy": "no"}}).train()
    """
    status, report = rehearse(body)
    assert (status, report["findings"]) == (0, [])
    assert "train.py:7 writes to the real output folder" in report["skipped"]["callback-step"]


def test_no_tracker_or_upload_starts(rehearse, monkeypatch):
    started = []
    for name in ("init_hf_repo", "_push_from_checkpoint", "push_to_hub"):
        monkeypatch.setattr(transformers.Trainer, name, lambda *_, name=name, **__: started.append(name))
    tracker = transformers.integrations.TensorBoardCallback
    monkeypatch.setattr(tracker, "__init__", lambda _: started.append("tracker"))
    body = """
        class Own(transformers.integrations.TensorBoardCallback):
            pass
        arguments = {"push_to_hub": True, "report_to": "tensorboard"}
        run_of("out/new", callbacks=[Own], arguments=arguments).train()
    """
    status, report = rehearse(body)
    assert (status, started) == (0, [])
    assert report["notes"][:3] == [
        "push_to_hub=True was switched off.",
        "report_to=['tensorboard'] was switched off.",
        "The tracker Own was left out.",
    ]


@pytest.mark.newest
def test_a_model_made_in_an_imported_module_is_made_again(rehearse):
    Path("models_of_the_script.py").write_text("from tests.checks.runs import gpt2\nmodel = gpt2()")
    status, report = rehearse("from models_of_the_script import model\nrun_of('out', model).train()")
    del sys.modules["models_of_the_script"]
    assert (status, report["skipped"]) == (0, {})
    assert "resume" in report["tried"]


@pytest.mark.newest
def test_a_script_that_cannot_run_twice_says_so(rehearse):
    status, report = rehearse("os.mkdir('once')\nrun_of('out').train()")
    assert status == 0
    assert "a second time: it raised FileExistsError" in report["skipped"]["resume-step"]


@pytest.mark.newest
def test_a_script_that_never_trains_is_no_pass(rehearse):
    status, report = rehearse("run_of('out').evaluate()")
    assert (status, report["ok"]) == (2, False)
    assert report["error"].endswith("it ended before calling a Trainer's train.")


INTERRUPTED = """
    class Interrupting(transformers.TrainerCallback):
        def on_save(self, *args, **kwargs):
            __import__("signal").raise_signal({signal})
    trainer = run_of("out", callbacks=[Interrupting()])
    try:
        trainer.train()
    except KeyboardInterrupt:
        trainer.save_model("out")
"""


@pytest.mark.newest
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_rehearsal_leaves_nothing(rehearse, number):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        with pytest.raises(KeyboardInterrupt):
            rehearse(INTERRUPTED.format(signal=int(number)))
    finally:
        signal.signal(signal.SIGINT, previous)


QLORA = """
    import peft
    model = transformers.AutoModelForCausalLM.from_pretrained(
        os.path.abspath("llama-7b"),  # PEFT 0.8 would take a bare name for a Hub id when it saves.
        quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True),
        attn_implementation="flash_attention_2",
        torch_dtype=torch.bfloat16,
        device_map="auto",
    )
    model = peft.prepare_model_for_kbit_training(model)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]))
    arguments = {"bf16": True, "optim": "paged_adamw_8bit", "gradient_checkpointing": True, "use_cpu": False}
    data = [*texts(), {"input_ids": torch.tensor([5, 31999])}, {"input_ids": torch.tensor([5, 32000])}]
    run_of("out", model, arguments=arguments | {"label_names": ["labels"]}, train_dataset=data).train()
"""


def test_a_script_for_a_7b_model_without_its_weights(rehearse, capfd):
    transformers.LlamaConfig().save_pretrained("llama-7b")
    status, report = rehearse(QLORA, "--tiny")
    assert (status, [finding["path"] for finding in report["findings"]]) == (1, ["train_dataset.10"])
    assert "resume" in report["tried"]
    replaced = " ".join(note for note in report["notes"] if note.startswith("--tiny"))
    assert all(
        word in replaced for word in ("LlamaForCausalLM", "quantization", "flash", "paged", "device_map")
    )

    main(["check", "--tiny", "--format=json", "train.py"])
    assert replaced == " ".join(json.loads(capfd.readouterr().out)["notes"])


@pytest.mark.newest
def test_in_a_process_of_its_own(rehearse, script):
    body = "import sys\nassert 'torch' not in sys.modules or 'again' in vars(sys)\nsys.again = True\n"
    name = script(body + PREAMBLE + "run_of('out').train()", preamble="")
    command = [sys.executable, "-m", "outsan", "rehearse", "--tiny", name]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("0 errors, 0 warnings, 0 skipped checks\n\nNot tried: best-model.\n")
