"""What TRL, sentence-transformers and a vision-language model save comes back whole, with `--tiny` too."""

import contextlib
import copy

import datasets
import peft
import pytest
import transformers

import outsan
from outsan.gate.on_cpu.twins import tiny_twins
from outsan.testing import example_batch, tiny_model
from tests.gate import runs
from tests.gate.checks.saving.test_reload import merge, rehearse_with_ending
from tests.gate.runs import run_of
from tests.integrations.words import sentences, tokenizer

SHORT = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "use_cpu": True, "report_to": []}
CODES = {"reload-differs", "resume-differs", "untrained-weights", "lost-updates", "rows-lost"}


@pytest.fixture(autouse=True)
def _resumable(monkeypatch):
    runs.let_old_releases_resume(monkeypatch)


def assert_compared_and_sound(report):
    assert report.ok, report
    assert not CODES & {*report.skipped, *(finding.code for finding in report.findings)}, report
    assert "reload" in report.tried, report
    assert not any("were compared" in note or "was read" in note for note in report.notes), report


def saved_base(kind, folder, **overrides):
    tiny_model(kind, vocab_size=32, pad_token_id=0, eos_token_id=2, **overrides).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_trl_with_an_adapter(tmp_path, kind):
    import trl

    base, columns, options, parts = saved_base("llama", tmp_path / "base"), {"text": sentences(0, 8)}, {}, {}
    if not hasattr(trl, f"{kind}Trainer"):
        pytest.skip(f"this TRL has no {kind}")
    if kind == "DPO":
        columns = {"prompt": sentences(4, 8), "chosen": sentences(1, 8), "rejected": sentences(9, 8)}
    if kind == "GRPO":
        columns, options = {"prompt": sentences(0, 8)}, {"num_generations": 2, "max_completion_length": 4}
        parts = {"reward_funcs": lambda completions, **_: [float(len(each)) for each in completions]}

    def build(folder):
        return getattr(trl, f"{kind}Trainer")(
            model=base,
            args=getattr(trl, f"{kind}Config")(str(folder), **SHORT, **options, bf16=True),
            train_dataset=datasets.Dataset.from_dict(columns),
            processing_class=tokenizer(),
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
            **parts,
        )

    assert_compared_and_sound(outsan.rehearse(build))
    assert_compared_and_sound(rehearse_with_ending(build, merge, tmp_path))


@pytest.mark.parametrize("checkpointing", [True, False])
def test_an_adapter_that_was_loaded_frozen_is_one_finding(tmp_path, checkpointing):
    import trl

    base = saved_base("llama", tmp_path / "base")
    load = transformers.AutoModelForCausalLM.from_pretrained
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    peft.get_peft_model(load(base), config).save_pretrained(tmp_path / "adapter")

    def build(folder, **options):
        columns = {"prompt": sentences(4, 8), "chosen": sentences(1, 8), "rejected": sentences(9, 8)}
        return trl.DPOTrainer(
            model=peft.PeftModel.from_pretrained(load(base), tmp_path / "adapter", **options),
            args=trl.DPOConfig(str(folder), **SHORT, bf16=False, gradient_checkpointing=checkpointing),
            train_dataset=datasets.Dataset.from_dict(columns),
            processing_class=tokenizer(),
        )

    def learns(build):
        trainer = build(tmp_path / "out")
        before = copy.deepcopy(trainer.model.state_dict())
        with contextlib.suppress(RuntimeError):
            trainer.train()
        return any(not weight.equal(before[name]) for name, weight in trainer.model.state_dict().items())

    assert not learns(build)
    report = outsan.rehearse(build)
    assert runs.codes(report) == [("no-learning", "error")], report
    for cured in (runs.fixed(build, *report.findings), lambda folder: build(folder, is_trainable=True)):
        assert learns(cured)
        assert outsan.rehearse(cured).findings == ()


def sentence_trainer(base, folder, adapter=False, dense=False):
    import sentence_transformers as st
    from sentence_transformers import losses, models

    model = st.SentenceTransformer(base, device="cpu")
    if dense:
        model.append(models.Dense(model.get_sentence_embedding_dimension(), 4))
    if adapter:
        model.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION"))
    data = datasets.Dataset.from_dict({"anchor": sentences(0, 8), "positive": sentences(1, 8)})
    args = st.SentenceTransformerTrainingArguments(str(folder), **SHORT, learning_rate=1e-2)
    return st.SentenceTransformerTrainer(model, args, data, loss=losses.MultipleNegativesRankingLoss(model))


@pytest.mark.parametrize("tiny", [False, True], ids=["real", "twin"])
@pytest.mark.parametrize("part", ["dense", "adapter"])
def test_sentence_transformers(tmp_path, part, tiny):
    base = saved_base("bert", tmp_path / "base")

    def build(folder):
        return sentence_trainer(base, folder, **{part: True})

    with tiny_twins(print) if tiny else contextlib.nullcontext():
        assert_compared_and_sound(outsan.rehearse(build))
        assert_compared_and_sound(
            rehearse_with_ending(build, lambda trainer, to: trainer.model.save(str(to)), tmp_path)
        )


def test_a_vision_language_model_with_an_adapter(tmp_path):
    tiny_model("llava").save_pretrained(tmp_path / "base")

    def build(folder):
        base = transformers.LlavaForConditionalGeneration.from_pretrained(tmp_path / "base")
        batch = example_batch(base)
        config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["multi_modal_projector"])
        parts = {"eval_dataset": None, "data_collator": lambda _: copy.deepcopy(batch)}
        arguments = {"eval_strategy": "no", "remove_unused_columns": False}
        return run_of(folder, peft.get_peft_model(base, config), arguments=arguments, **parts)

    assert_compared_and_sound(outsan.rehearse(build))
    assert_compared_and_sound(rehearse_with_ending(build, merge, tmp_path))
