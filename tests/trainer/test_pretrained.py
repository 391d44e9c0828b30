import functools
import json
import re

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers

import outsan
from tests.ranks import run_on_ranks
from tests.same import assert_same
from tests.trainer import models
from tests.trainers import OWN_LOSS, grouped, make_trainer, run_directly, stack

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
@pytest.mark.filterwarnings(f"ignore:{OWN_LOSS}")
def test_detr_hands_over_five_whole_label_dicts(tmp_path):
    data = [example | {"pixel_values": torch.rand(3, 96, 96)} for example in models.detections()]
    trainer = make_trainer(pretrained_detr(tmp_path), data, data_collator=models.collate_images)
    trainer.evaluate()
    assert len(trainer.compute_metrics.last.label_ids) == 1
    outsan.patch(trainer, keep="pred_boxes").evaluate()
    assert_same(trainer.compute_metrics.last.label_ids, models.as_arrays(each["labels"] for each in data))
    direct = run_directly(trainer.model, data, models.collate_images)
    assert_same(trainer.compute_metrics.last.predictions, stack(output.pred_boxes for output in direct))


SENTENCES = """The river rose overnight.
By morning the lower fields were under water, and the road was closed.
Nobody was hurt.
A farmer moved his sheep to the hill behind the church.
It rained again on Tuesday.
The council met in the school, because its own hall had no power.
They argued about the bridge.
Repairs would cost more than the town had raised in three years.
Still, they voted yes.
Work began in May.
Engineers found that the old piers stood on timber.
Oak lasts when it stays wet.
So the piers were kept.
A new deck arrived by barge.
Children were let out of class to watch.
The bridge opened in October.""".splitlines()
PARAGRAPHS = [" ".join(SENTENCES[start : start + 1 + start % 4]) for start in range(16)]


@functools.cache
def distilgpt2():
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    rows = [torch.tensor(tokenizer(text)["input_ids"]) for text in PARAGRAPHS]
    data = [{"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids} for ids in rows]
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval(), data


def token_by_token(model, data):
    with torch.no_grad():
        logits = [model(each["input_ids"][None]).logits[0, :-1].double() for each in data]
    pairs = zip(logits, data, strict=True)
    return [-each.log_softmax(-1).gather(1, example["input_ids"][1:, None]) for each, example in pairs]


def losses_of_distilgpt2(settings, loss="exact"):
    model, data = distilgpt2()
    arguments = [
        {"per_device_eval_batch_size": size} | (grouped() if group else {}) for size, group in settings
    ]
    trainers = (make_trainer(model, data, args=args, compute_metrics=None) for args in arguments)
    return [outsan.patch(trainer, loss=loss).evaluate()["eval_loss"] for trainer in trainers]


@pytest.mark.hub
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_exact_loss_of_distilgpt2(ranks):
    expected = float(torch.cat(token_by_token(*distilgpt2())).mean())
    assert losses_of_distilgpt2([(1, False)], "stock") != [pytest.approx(expected, abs=1e-2)]
    settings = [(size, group) for size in (1, 4, 16) for group in (False, True)]
    found = (
        run_on_ranks(2, losses_of_distilgpt2, settings, timeout=280)
        if ranks > 1
        else [losses_of_distilgpt2(settings)]
    )
    assert found == [[pytest.approx(expected, abs=1e-5)] * 6] * ranks


@pytest.mark.hub
def test_the_ten_worst_paragraphs_of_distilgpt2():
    pytest.importorskip("pandas")
    model, data = distilgpt2()
    data = [example | {"text": text} for example, text in zip(data, PARAGRAPHS, strict=True)]
    trainer = make_trainer(model, data, args={"per_device_eval_batch_size": 4})
    worst = outsan.predict(trainer, keep=(), columns="text").to_pandas().nlargest(10, "loss")
    losses = (float(terms.mean()) for terms in token_by_token(model, data))
    expected = sorted(zip(losses, PARAGRAPHS, strict=True), reverse=True)[:10]
    assert worst["text"].tolist() == [text for _, text in expected]
    assert worst["loss"].tolist() == pytest.approx([loss for loss, _ in expected], abs=2e-5)
