"""Confirm a change with transformers alone. This script imports nothing of outsan.

python confirm.py FOLDER...    # once in each release. A folder holds model/ and batch.pt.

The second run adds confirmed.json: for each thing that changed, by how much.
"""

import copy
import json
import sys
from pathlib import Path

import torch
import transformers


def observe(folder):
    """Every number that loading, a forward pass, a backward pass and greedy decoding give."""
    seen = {"errors": {}, "values": {}}
    batch = torch.load(folder / "batch.pt", weights_only=True)
    stage = "loading"
    try:
        name = json.loads((folder / "model" / "config.json").read_text())["architectures"][0]
        torch.manual_seed(0)
        # Through the auto class of the config, since that is what stops knowing a model type.
        transformers.AutoConfig.from_pretrained(folder / "model")
        model, info = getattr(transformers, name).from_pretrained(folder / "model", output_loading_info=True)
        seen["unloaded"] = sorted(info["missing_keys"])
        seen["values"] |= {("weight", key): value.clone() for key, value in model.state_dict().items()}
        stage = "forward"
        torch.manual_seed(0)
        output = model(**copy.deepcopy(batch))
        tensors = {key: value for key, value in output.items() if isinstance(value, torch.Tensor)}
        seen["values"] |= {("output", key): value.detach() for key, value in tensors.items()}
    except Exception as error:
        seen["errors"][stage] = type(error).__name__
        return seen
    try:
        # As in training, without a cache.
        configs = [
            module.config
            for module in model.modules()
            if getattr(getattr(module, "config", None), "use_cache", 0)
        ]
        for config in configs:
            config.use_cache = False
        try:
            torch.manual_seed(0)
            model(**copy.deepcopy(batch))["loss"].sum().backward()
        finally:
            for config in configs:
                config.use_cache = True
        for key, weight in model.named_parameters():
            seen["values"]["gradient", key] = torch.zeros_like(weight) if weight.grad is None else weight.grad
    except Exception as error:
        seen["errors"]["backward"] = type(error).__name__
    try:
        inputs = {key: value for key, value in batch.items() if key != "labels"}
        greedy = {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False, "num_beams": 1}
        torch.manual_seed(0)
        seen["values"]["tokens", ""] = model.generate(**inputs, **greedy)[:, -6:]
    except Exception as error:
        seen["errors"]["generate"] = type(error).__name__
    return seen


def changes(old, new):
    """By kind and then by name, the largest absolute difference, or None for another shape."""
    found = {"error": {stage: name for stage, name in new["errors"].items() if stage not in old["errors"]}}
    found["unloaded"] = dict.fromkeys(sorted({*new.get("unloaded", ())} ^ {*old.get("unloaded", ())}))
    for (kind, name), a in old["values"].items():
        b = new["values"].get((kind, name))
        if b is None or (a.shape != b.shape and kind != "output"):
            continue
        if a.numel() != b.numel():
            found.setdefault(kind, {})[name] = None
        elif kind == "tokens" and not torch.equal(a, b):
            found[kind] = {name: int((a != b).sum()) / a.numel()}
        elif not torch.allclose(a, b := b.reshape(a.shape).to(a.dtype), rtol=5e-5, atol=5e-5, equal_nan=True):
            gaps = (a.double() - b.double()).masked_fill(a == b, 0)
            found.setdefault(kind, {})[name] = float(gaps.abs().max())
    return {kind: values for kind, values in found.items() if values}


if __name__ == "__main__":
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    for folder in map(Path, sys.argv[1:]):
        seen, first = observe(folder), folder / "seen.pt"
        if first.exists():
            (folder / "confirmed.json").write_text(
                json.dumps(changes(torch.load(first, weights_only=True), seen))
            )
        else:
            torch.save(seen, first)
