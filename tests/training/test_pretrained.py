import json
import re

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers

import outsan
from tests.same import assert_same
from tests.trainers import make_trainer, run_directly, stack
from tests.training import models

# The checkpoint's ResNet is timm's, which needs torchvision. transformers has it too, under other names.
RENAMES = [
    (r"model\.conv1\.", "model.embedder.embedder.convolution."),
    (r"model\.bn1\.", "model.embedder.embedder.normalization."),
    (r"model\.layer(\d)\.", lambda match: f"model.encoder.stages.{int(match[1]) - 1}.layers."),
    (r"\.conv(\d)\.", lambda match: f".layer.{int(match[1]) - 1}.convolution."),
    (r"\.bn(\d)\.", lambda match: f".layer.{int(match[1]) - 1}.normalization."),
    (r"\.downsample\.0\.", ".shortcut.convolution."),
    (r"\.downsample\.1\.", ".shortcut.normalization."),
]


def pretrained_detr(folder):
    files = {
        name: huggingface_hub.hf_hub_download("facebook/detr-resnet-50", name)
        for name in ("config.json", "model.safetensors")
    }
    weights = {}
    for name, weight in safetensors.torch.load_file(files["model.safetensors"]).items():
        for pattern, replacement in RENAMES if "backbone" in name else ():
            name = re.sub(pattern, replacement, name)
        weights[name] = weight
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with open(files["config.json"]) as file:  # noqa: PTH123
        config = json.load(file)
    config |= {"backbone": None, "use_timm_backbone": False, "use_pretrained_backbone": False}
    config["backbone_config"] = {"model_type": "resnet", "out_features": ["stage4"]}
    (folder / "config.json").write_text(json.dumps(config))
    model, loading = transformers.DetrForObjectDetection.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"]
    return model


@pytest.mark.hub
def test_detr_hands_over_five_whole_label_dicts(tmp_path):
    data = [example | {"pixel_values": torch.rand(3, 96, 96)} for example in models.detections()]
    trainer = make_trainer(pretrained_detr(tmp_path), data, data_collator=models.collate_images)
    trainer.evaluate()
    assert len(trainer.compute_metrics.last.label_ids) == 1
    outsan.patch(trainer, keep="pred_boxes").evaluate()
    assert_same(trainer.compute_metrics.last.label_ids, models.as_arrays(each["labels"] for each in data))
    direct = run_directly(trainer.model, data, models.collate_images)
    assert_same(trainer.compute_metrics.last.predictions, stack(output.pred_boxes for output in direct))
