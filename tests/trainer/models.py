"""Models with awkward outputs, and data for vision models."""

import torch
import transformers
from torch import nn

from tests.trainers import llama


class Wrapped(nn.Module):
    """A plain module round a causal model, which returns `edit(output)`."""

    def __init__(self, edit=lambda output: output, **config):
        super().__init__()
        self.inner, self.edit = llama(**config), edit

    def forward(self, input_ids, attention_mask=None, labels=None):
        return self.edit(self.inner(input_ids, attention_mask, labels=labels, use_cache=True))


def t5():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, decoder_start_token_id=0)
    ).eval()


def mixtral():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    config = transformers.MixtralConfig(**sizes, **heads, output_router_logits=True, use_cache=False)
    config.keys_to_ignore_at_inference = []
    return transformers.MixtralForCausalLM(config).eval()


def _resnet(stages):
    return transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, layer_type="basic", out_features=stages
    )


def detr():
    torch.manual_seed(0)
    config = transformers.DetrConfig(
        backbone_config=_resnet(["stage4"]),
        backbone=None,
        use_timm_backbone=False,
        use_pretrained_backbone=False,
        num_queries=5,
        num_labels=3,
        d_model=16,
        auxiliary_loss=False,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in _LAYERS.items()},
    )
    return transformers.DetrForObjectDetection(config).eval()


_LAYERS = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}


def mask2former():
    torch.manual_seed(0)
    sizes = {"feature_size": 32, "mask_feature_size": 32, "hidden_dim": 32, "encoder_feedforward_dim": 16}
    sizes |= {"dim_feedforward": 16, "encoder_layers": 1, "decoder_layers": 2, "num_attention_heads": 2}
    backbone = _resnet(["stage1", "stage2", "stage3", "stage4"])
    config = transformers.Mask2FormerConfig(
        backbone_config=backbone, num_queries=5, num_labels=3, train_num_points=16, **sizes
    )
    return transformers.Mask2FormerForUniversalSegmentation(config).eval()


def detections(counts=(2, 2, 1, 3, 2)):
    torch.manual_seed(1)
    return [
        {
            "pixel_values": torch.rand(3, 32, 32),
            "labels": {
                "class_labels": torch.randint(0, 3, (count,)),
                "boxes": torch.rand(count, 4) / 2 + 0.1,
            },
        }
        for count in counts
    ]


def segmentations(counts=(2, 2, 2, 2, 3)):
    """With batches of 2, the first ones' lists look just like two batched tensors."""
    torch.manual_seed(1)
    return [
        {
            "pixel_values": torch.rand(3, 64, 64),
            "mask_labels": torch.rand(count, 64, 64).round(),
            "class_labels": torch.randint(0, 3, (count,)),
        }
        for count in counts
    ]


def collate_images(examples):
    batch = {name: [example[name] for example in examples] for name in examples[0]}
    return batch | {"pixel_values": torch.stack(batch["pixel_values"])}


def as_arrays(labels):
    return [{name: value.numpy() for name, value in each.items()} for each in labels]
