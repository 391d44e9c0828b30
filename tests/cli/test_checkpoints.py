"""The command, on scripts whose own saves and checkpoints matter."""

import json
import runpy
import signal
import subprocess
import sys

import pytest
import safetensors.torch
import torch

from outsan.cli import main

pytestmark = pytest.mark.newest

UNSAVABLE = """
    from tests.gate.checks.test_late_failures import Wrapper, bad_generation_config, run_of
    arguments = dict(save_strategy="no")
    trainer = {}
    trainer.train()
    {}
"""
TIED = 'run_of("out", Wrapper(), arguments=arguments)'
SAMPLING = 'bad_generation_config("out", arguments=arguments)'


@pytest.mark.parametrize(
    ("trainer", "ending", "severity"),
    [
        (TIED, "trainer.save_model()", "error"),
        (SAMPLING, 'trainer.model.save_pretrained("final")', "error"),
        (SAMPLING, "trainer.model.generation_config.do_sample = True; trainer.save_model()", "warning"),
    ],
    ids=["save_model", "save_pretrained", "mended first"],
)
def test_the_only_save_is_an_error_if_the_script_meets_its_failure(script, capfd, trainer, ending, severity):
    name = script(UNSAVABLE.format(trainer, ending))
    status = main(["rehearse", "--format=json", name])
    (finding,) = json.loads(capfd.readouterr().out)["findings"]
    assert (finding["code"], finding["severity"], status) == ("save-step", severity, int(severity == "error"))
    if severity == "warning":
        runpy.run_path(name)
        return
    assert finding["line"] == 8
    with pytest.raises((RuntimeError, ValueError)):
        runpy.run_path(name)
    fix = f"exec({finding['fix']!r}, dict(trainer=trainer, model=trainer.model))"
    runpy.run_path(script(UNSAVABLE.format(f"{trainer}; {fix}", ending)))


VIT = """
    import os, signal, torch
    folder, action = sys.argv[1:]
    transformers.set_seed(0)
    model = transformers.AutoModelForImageClassification.from_pretrained(
        "google/vit-base-patch16-224", num_labels=2, ignore_mismatched_sizes=True
    )
    images = torch.randn(2, 3, 224, 224)
    # The labels of the evaluation are the opposite, so its loss rises from the first step.
    train, held = ([dict(pixel_values=images[n], labels=n ^ flip) for n in (0, 1)] for flip in (0, 1))

    class Kill(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if action == "kill" and state.global_step == 1:
                os.kill(os.getpid(), signal.SIGKILL)

    arguments = transformers.TrainingArguments(
        folder, max_steps=10, eval_strategy="steps", eval_steps=1, save_steps=1, load_best_model_at_end=True,
        optim="sgd", learning_rate=1e-3, use_cpu=True, report_to=[],
    )
    callbacks = [transformers.EarlyStoppingCallback(1), Kill()]
    trainer = transformers.Trainer(model, arguments, None, train, held, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=action == "resume")
    trainer.save_model(f"{folder}/final")
"""


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("launcher", [["-m", "outsan", "run"], []], ids=["outsan run", "python"])
def test_a_pretrained_vit_with_early_stopping(script, launcher):
    def run(*words):
        command = [sys.executable, *launcher, script(VIT), *["--"] * bool(launcher), *words]
        return subprocess.run(command).returncode

    def same(*folders):
        one, other = (safetensors.torch.load_file(f"{folder}/model.safetensors") for folder in folders)
        return all(torch.equal(one[key], other[key]) for key in one)

    statuses = [run("unbroken", "train"), run("broken", "kill"), run("broken", "resume")]
    assert statuses == [0, -signal.SIGKILL, 0]
    assert not same("unbroken/checkpoint-1", "unbroken/checkpoint-2")
    assert same("unbroken/final", "unbroken/checkpoint-1") == bool(launcher)
    assert same("broken/checkpoint-2", "unbroken/checkpoint-2") == bool(launcher)
