"""`outsan rehearse` on jobs that FSDP2 or DeepSpeed shards, launched as their users launch them."""

import json

import pytest

from outsan.gate.journal import STAGES
from outsan.gate.on_cpu.sharding import on_fewer_ranks, sharding_on_cpu
from tests.launching import found, rehearse, run_for_real, write
from tests.ranks import run_on_ranks
from tests.trainers import llama

SCRIPT = """
model = transformers.AutoModelForCausalLM.from_pretrained("base")
trainer = run_of("out", model, arguments=dict(optim="adamw_torch", {arguments}))
trainer.train()
print("held as " + ("ZeRO" if trainer.is_deepspeed_enabled else type(model.lm_head.weight).__name__))
{save}
"""
SAVE = 'trainer.save_model("final")'
GATHER = 'trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")\n'
FSDP = """\
distributed_type: FSDP
num_machines: 2
num_processes: 16
main_process_ip: 127.0.0.1
main_process_port: 1
mixed_precision: {precision}
fsdp_config:
  fsdp_version: {version}
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_state_dict_type: {state}
"""
LAUNCH = ("--", "accelerate", "launch", "--config_file=job.yaml", "train.py")
slow = pytest.mark.slow


@pytest.fixture
def job(tmp_path):
    llama(vocab_size=32).save_pretrained(tmp_path / "base")

    def job(arguments="", save=SAVE, **configs):
        write(tmp_path, SCRIPT.format(arguments=arguments, save=save))
        for kind, content in configs.items():
            text = content if isinstance(content, str) else json.dumps(content, indent=2)
            (tmp_path / f"job.{kind}").write_text(text)
        return tmp_path

    return job


def zero(stage, **more):
    sizes = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    options = {"stage3_param_persistence_threshold": 0, "stage3_gather_16bit_weights_on_model_save": True}
    options = {"stage": stage, "offload_optimizer": {"device": "cpu"}} | (options if stage == 3 else {})
    return sizes | {"zero_optimization": options} | more


def for_real(folder):
    with sharding_on_cpu():
        run_for_real(folder)


def assert_sound(report, held_as):
    assert (report["status"], report["findings"]) == (0, [])
    assert {*STAGES} - {*report["tried"]} == {"best-model"}
    assert not {"reload-differs", "resume-differs", "untrained-weights"} & report["skipped"].keys()
    assert report["printed"].count(f"held as {held_as}") == 2


@pytest.mark.parametrize(
    ("version", "state", "precision", "options"),
    [
        (2, "FULL_STATE_DICT", "bf16", ["--tiny"]),
        pytest.param(2, "SHARDED_STATE_DICT", "'no'", [], marks=slow),
        pytest.param(1, "FULL_STATE_DICT", "fp16", [], marks=slow),
    ],
)
def test_fsdp_from_accelerates_config(job, version, state, precision, options):
    folder = job(save=GATHER + SAVE, yaml=FSDP.format(version=version, state=state, precision=precision))
    report = rehearse(folder, *options, *LAUNCH)
    assert_sound(report, "DTensor")
    assert "2 ranks ran on the CPU, in place of 16." in report["notes"]
    assert any("FSDP1 became FSDP2" in note for note in report["notes"]) == (version == 1)


@slow
@pytest.mark.parametrize(
    ("stage", "words"),
    [
        (2, ["--", "deepspeed", "--num_gpus=8", "train.py"]),
        (3, ["--ranks=2", "train.py"]),
        (3, ["--tiny", "--", "torchrun", "--nproc-per-node=8", "train.py"]),
    ],
)
def test_zero_from_the_training_arguments(job, stage, words):
    report = rehearse(job('deepspeed="job.json"', json=zero(stage, train_batch_size=16)), *words)
    assert_sound(report, "ZeRO")
    assert any("offload_optimizer was turned off" in note for note in report["notes"])


def test_fp16_whose_first_steps_overflow(job):
    config = zero(2, fp16={"enabled": True, "initial_scale_power": 20})
    save = 'print("skipped", trainer.deepspeed.skipped_steps > 2, "of", trainer.state.global_step < 20)'
    folder = job('deepspeed="job.json", fp16=True, max_steps=10**6, save_strategy="no"', save, json=config)
    report = rehearse(folder, "--ranks=2", "train.py")
    assert (report["status"], report["findings"], "optimizer" in report["tried"]) == (0, [], True)
    assert "skipped True of True" in report["printed"]


@pytest.mark.parametrize(("asked", "fits"), [(8, True), (4, False)])
def test_a_config_for_more_ranks_is_fitted_without_the_stand_ins_for_a_cpu(tmp_path, asked, fits):
    from transformers import TrainingArguments
    from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig, unset_hf_deepspeed_config

    def mismatches():
        config = HfTrainerDeepSpeedConfig(zero(2, train_batch_size=16))
        unset_hf_deepspeed_config()
        config.trainer_config_process(TrainingArguments(str(tmp_path), per_device_train_batch_size=2))
        return config.mismatches

    assert "train_batch_size" in mismatches()[0]
    with on_fewer_ranks(print, asked):
        assert (mismatches() == []) == fits


@slow
def test_zero_3_from_accelerates_config(job):
    """There the model is sharded while it loads."""
    config = "distributed_type: DEEPSPEED\nnum_processes: 8\nmixed_precision: bf16\ndeepspeed_config:\n"
    config += "  zero_stage: 3\n  zero3_init_flag: true\n  zero3_save_16bit_model: true\n"
    (finding,) = rehearse(job(yaml=config + "  gradient_accumulation_steps: 1\n"), *LAUNCH)["findings"]
    assert (finding["code"], finding["path"], finding["line"]) == ("distributed-step", "mixed_precision", 3)

    script = ((folder := job("bf16=True")) / "train.py").read_text()
    early = "transformers.TrainingArguments('out', bf16=True)\nmodel = "
    (folder / "train.py").write_text(script.replace("model = ", early, 1))
    assert_sound(rehearse(folder, *LAUNCH), "ZeRO")


@pytest.mark.parametrize(
    ("config", "key", "line", "error"),
    [
        (zero(2, train_micro_batch_size_per_gpu=64), "train_micro_batch_size_per_gpu", 2, "mismatch"),
        pytest.param(zero(4), "stage", 5, "stage", marks=slow),
        pytest.param('{\n"zero_optimization": {\n"stage": 2,\n}\n}', "stage", 4, "Expecting", marks=slow),
    ],
)
def test_a_config_that_deepspeed_refuses(job, config, key, line, error):
    folder = job('deepspeed="job.json"', json=config)
    (finding,) = rehearse(folder, "--ranks=2", "train.py")["findings"]
    assert (finding["code"], finding["path"]) == ("distributed-step", key)
    assert (finding["file"], finding["line"]) == ("job.json", line)
    with pytest.raises(AssertionError, match=error):
        run_on_ranks(2, for_real, folder)


@slow
def test_a_save_that_writes_nothing(job):
    folder = job('fsdp=True, fsdp_config={"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}')
    assert found(rehearse(folder, "--ranks=2", "train.py")) == [("reload-differs", "warning", 7, [0])]
    run_on_ranks(2, for_real, folder)
    assert not list(folder.glob("final/*.safetensors"))


ONE_SHARD = """\
shards = {name: weight.to_local() for name, weight in model.state_dict().items()}
if trainer.is_world_process_zero():
    model.save_pretrained("final", state_dict=shards)
"""


@slow
@pytest.mark.parametrize(
    ("arguments", "save", "line"),
    [
        ('fsdp=True, fsdp_config={"version": 2}', ONE_SHARD, 9),
        ('deepspeed="job.json"', 'model.save_pretrained("final")', 7),
    ],
    ids=["FSDP2", "ZeRO-3"],
)
def test_a_save_of_one_ranks_shard(job, arguments, save, line):
    folder = job(arguments, save, json=zero(3))
    report = rehearse(folder, "--ranks=2", "train.py")
    assert found(report) == [("reload-differs", "error", line, [0])]
    assert "trainer.save_model(folder) on every rank" in report["findings"][0]["fix"]
    run_on_ranks(2, for_real, folder)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(llama()).from_pretrained(folder / "final")

    assert rehearse(job(arguments), "--ranks=2", "train.py")["findings"] == []
    run_on_ranks(2, for_real, folder)
    assert not type(llama()).from_pretrained(folder / "final", output_loading_info=True)[1]["missing_keys"]


TRL = """
import datasets, trl
from tests.integrations.words import sentences, tokenizer
columns = {{"SFT": ["text"], "DPO": ["prompt", "chosen", "rejected"]}}["{kind}"]
data = datasets.Dataset.from_dict({{name: sentences(4 * at, 13) for at, name in enumerate(columns)}})
sizes = dict(per_device_train_batch_size=2, per_device_eval_batch_size=2)
args = trl.{kind}Config("out", eval_strategy="epoch", bf16=False, **sizes)
parts = dict(train_dataset=data, eval_dataset=data, processing_class=tokenizer())
trainer = trl.{kind}Trainer("base", args=args, **parts)
trainer.train()
trainer.save_model("final")
"""


@slow
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trl_on_two_ranks(job, kind):
    write(folder := job(), TRL.format(kind=kind))
    report = rehearse(folder, "--ranks=2", "train.py")
    assert (report["status"], [each for each in report["findings"] if each["severity"] == "error"]) == (0, [])
    assert {"evaluate", "reload", "resume", "ranks"} <= {*report["tried"]}
