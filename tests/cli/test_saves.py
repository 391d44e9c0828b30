"""`outsan rehearse` loads what a script saves after training."""

import json

import pytest
import transformers

from outsan.cli import main

QLORA = """
    import peft, torch
    def base(**options):
        return transformers.AutoModelForCausalLM.from_pretrained("7b", dtype=torch.bfloat16, **options)
    model = base(quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True), device_map="auto")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), config)
    arguments = dict(bf16=True, max_steps=10_000, warmup_steps=1000, learning_rate=2e-4)
    trainer = trainer_for(model, "out", arguments=arguments, eval_dataset=None)
    trainer.train()
    trainer.save_model("adapter")
    {}.merge_and_unload().save_pretrained("merged")
"""


@pytest.mark.newest
@pytest.mark.parametrize(
    ("adapted", "expected"),
    [
        ('peft.PeftModel.from_pretrained(base(), "adapter")', []),
        ("peft.get_peft_model(base(), config)", [("reload-differs", "error", 14)]),
    ],
    ids=["the trained adapter", "a new adapter"],
)
def test_qlora_and_a_merge_under_tiny(script, capfd, adapted, expected):
    transformers.LlamaConfig(vocab_size=100).save_pretrained("7b")
    status = main(["rehearse", "--tiny", "--format=json", script(QLORA.format(adapted))])
    report = json.loads(capfd.readouterr().out)
    assert [(each["code"], each["severity"], each["line"]) for each in report["findings"]] == expected
    assert (status, "reload" in report["tried"]) == (len(expected), True)
    assert "reload-differs" not in report["skipped"]
