"""Unpatched trainers for three publicly reported failures. Each needs a version that has its model."""

import peft
import torch
import transformers

from tests.trainers import collate, llama, make_trainer, texts

IMAGE_TOKEN = 127
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 16, "patch_size": 8}
_TEXT = {"vocab_size": 128, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "pad_token_id": 0}


def with_lora(model, **options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def _captions(image_tokens, image_shape):
    data = texts()
    generator = torch.Generator().manual_seed(1)
    for example in data:
        ids = torch.cat([torch.full((image_tokens,), IMAGE_TOKEN), example["input_ids"]])
        example.update(
            input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids.where(ids != IMAGE_TOKEN, -100)
        )
        example["pixel_values"] = torch.rand(image_shape, generator=generator)
    return data


def case_a():
    """transformers 30631: Idefics2 with LoRA and `compute_metrics`."""
    torch.manual_seed(0)
    perceiver = {
        "resampler_n_latents": 2,
        "resampler_depth": 1,
        "resampler_n_heads": 2,
        "resampler_head_dim": 8,
    }
    config = transformers.Idefics2Config(
        vision_config=dict(_VISION),
        perceiver_config=perceiver | {"num_key_value_heads": 1, "hidden_size": 16},
        text_config=_TEXT | {"model_type": "mistral"},
        image_token_id=IMAGE_TOKEN,
    )
    model = with_lora(transformers.Idefics2ForConditionalGeneration(config))
    data = _captions(2, (1, 3, 16, 16))
    for example in data:  # 4.40 leaves image tokens out of the loss, and cannot take -100.
        example["labels"] = example["input_ids"]
    return make_trainer(model, data, args={"label_names": ["labels"]})


def case_b():
    """accelerate 3277: PaliGemma with a Gemma2 text model and LoRA, evaluated during training."""
    torch.manual_seed(0)
    config = transformers.PaliGemmaConfig(
        vision_config=_VISION | {"model_type": "siglip_vision_model", "projection_dim": 16},
        text_config=_TEXT | {"model_type": "gemma2", "head_dim": 8},
        image_token_index=IMAGE_TOKEN,
        projection_dim=16,
        hidden_size=16,
        vocab_size=128,
    )
    model = with_lora(transformers.PaliGemmaForConditionalGeneration(config))
    data = _captions(4, (3, 16, 16))
    for example in data:
        example["token_type_ids"] = (example["input_ids"] != IMAGE_TOKEN).long()
    args = {"label_names": ["labels"], "eval_strategy": "steps", "eval_steps": 2, "max_steps": 2}
    return make_trainer(model, data, args=args)


def case_c(dtype=torch.bfloat16, **args):
    """trl 2310: a bf16 Llama with LoRA and fp32 norm layers, evaluated by generating."""
    model = with_lora(llama().to(dtype), task_type="CAUSAL_LM")
    for name, module in model.named_modules():
        if "norm" in name:
            module.to(torch.float32)
    args = {"bf16": True, "predict_with_generate": True, "generation_max_length": 20} | args
    data = texts([4] * 5)
    return make_trainer(model, data, cls=transformers.Seq2SeqTrainer, args=args, data_collator=collate)
