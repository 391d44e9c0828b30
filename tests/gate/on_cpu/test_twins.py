"""`--tiny`: a folder that holds only a config stands in for a model on the Hub."""

import subprocess
import sys

import peft
import pytest
import torch
import transformers

from outsan.gate.on_cpu.twins import tiny_twins


def load(auto, config, folder, **options):
    config.save_pretrained(folder)
    with pytest.raises(OSError, match="no file named"):
        auto.from_pretrained(folder)
    with tiny_twins((replaced := []).append):
        return auto.from_pretrained(folder, **options), replaced


def test_a_twin_takes_and_refuses_what_the_real_model_does(tmp_path):
    model, replaced = load(transformers.AutoModelForCausalLM, transformers.GPT2Config(), tmp_path)
    assert model.num_parameters() < 2_000_000
    assert model.lm_head.weight is model.transformer.wte.weight
    assert model.config.pad_token_id is None
    assert replaced == [
        f"{tmp_path} became a random GPT2LMHeadModel of {model.num_parameters():,} parameters."
    ]
    assert model.transformer(torch.full((1, 1024), 50256))[0].shape[1] == 1024
    for ids in (torch.full((1, 1025), 1), torch.full((1, 3), 50257)):
        with pytest.raises(IndexError):
            model.transformer(ids)


def test_labels_and_image_size_stay(tmp_path):
    auto = transformers.AutoModelForImageClassification
    model, _ = load(auto, transformers.ViTConfig(), tmp_path, num_labels=7)
    assert model(torch.zeros(1, 3, 224, 224)).logits.shape == (1, 7)
    with pytest.raises(ValueError, match="size"):
        model(torch.zeros(1, 3, 64, 64))


def test_a_model_without_a_head_keeps_its_width(tmp_path):
    model, _ = load(transformers.AutoModel, transformers.BertConfig(), tmp_path, add_pooling_layer=False)
    assert model(torch.ones(1, 3, dtype=torch.long))[0].shape == (1, 3, 768)
    assert (len(model.encoder.layer), model.pooler) == (2, None)


def test_what_needs_a_gpu_is_replaced_and_listed(tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    transformers.GenerationConfig(max_new_tokens=9).save_pretrained(tmp_path)
    with tiny_twins((replaced := []).append):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path,
            quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True),
            attn_implementation="flash_attention_2",
            torch_dtype=torch.float16,
            device_map="auto",
        ).cuda()
        args = transformers.TrainingArguments(
            str(tmp_path), fp16=True, tf32=True, optim="paged_adamw_8bit", report_to=[]
        )
    assert (model.dtype, model.generation_config.max_new_tokens) == (torch.bfloat16, 9)
    assert (args.bf16, args.optim, args.device.type) == (True, "adamw_torch", "cpu")
    for word in ("quantization_config", "flash_attention_2", "float16", "device_map", "GPU", "tf32", "paged"):
        assert sum(word in sentence for sentence in replaced) == 1


def test_a_twins_own_checkpoint_is_really_loaded(tmp_path):
    model, _ = load(transformers.AutoModelForCausalLM, transformers.LlamaConfig(), tmp_path)
    torch.nn.init.constant_(model.lm_head.weight, 3)
    model.save_pretrained(tmp_path / "trained")
    with tiny_twins(print):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "trained")
    assert (loaded.lm_head.weight == 3).all()


def test_a_saved_adapter_is_built_from_its_config(tmp_path):
    model, _ = load(transformers.AutoModelForCausalLM, transformers.LlamaConfig(), tmp_path)
    peft.LoraConfig(r=3, target_modules=["q_proj"], task_type="CAUSAL_LM").save_pretrained(tmp_path / "lora")
    with tiny_twins(print):
        model = peft.PeftModel.from_pretrained(model, str(tmp_path / "lora"), is_trainable=True)
    assert {tuple(p.shape) for p in model.parameters() if p.requires_grad} == {(3, 32), (32, 3)}


@pytest.mark.newest
def test_the_script_is_the_first_to_import_torch():
    code = """if True:
        import sys
        from outsan.gate.on_cpu.twins import tiny_twins
        with tiny_twins((replaced := []).append):
            assert "torch" not in sys.modules
            import torch
            torch.nn.Linear(1, 1).to("cuda:0")
        assert replaced and not hasattr(torch.nn.Module.to, "__wrapped__")
    """
    subprocess.run([sys.executable, "-c", code], check=True)
