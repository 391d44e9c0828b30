"""Save caches on one version of transformers, and go on decoding from them on another.

python -m matrix.cache_crossing save FILE CASE...    # in one cell
python -m matrix.cache_crossing resume FILE          # in another
"""

import sys

import torch
import transformers

from matrix.models import sensitive_model
from outsan.caches import from_legacy, to_legacy

SEEN, TOKENS = 9, 14
TOLERANCE = 1e-4

# Spelled out, since defaults differ between versions.
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 1e-6,
}
CASES = {"llama": SIZES, "mistral": SIZES | {"sliding_window": 4}}


def forward(model, ids, start, stop, cache=None):
    """Run the tokens from `start` to `stop`. The first row is padded on the left by two."""
    mask = torch.ones_like(ids[:, :stop])
    mask[0, :2] = 0
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, start:]
    inputs = {"attention_mask": mask, "position_ids": positions, "past_key_values": cache, "use_cache": True}
    return model(ids[:, start:stop], **inputs)


def save(file, *cases):
    saved = {}
    for case in cases:
        model = sensitive_model(case, "causal", **CASES[case])
        ids = torch.randint(5, 30, (2, TOKENS), generator=torch.Generator().manual_seed(1))
        saved[case] = {
            "version": transformers.__version__,
            "weights": dict(model.state_dict()),
            "ids": ids,
            "legacy": to_legacy(forward(model, ids, 0, SEEN).past_key_values),
            "logits": forward(model, ids, 0, TOKENS).logits[:, SEEN:],
        }
    torch.save(saved, file)


def resume(file):
    for case, saved in torch.load(file, weights_only=True).items():
        model = sensitive_model(case, "causal", **CASES[case])
        model.load_state_dict(saved["weights"])
        cache, logits = from_legacy(saved["legacy"], model.config, length=SEEN), []
        for position in range(SEEN, TOKENS):
            output = forward(model, saved["ids"], position, position + 1, cache)
            cache = output.past_key_values
            logits.append(output.logits)
        error = (torch.cat(logits, dim=1) - saved["logits"]).abs().max().item()
        print(f"{case}, {saved['version']} to {transformers.__version__}: logits differ by {error:.1e}")
        if not error < TOLERANCE:
            sys.exit(f"That is more than {TOLERANCE}.")


if __name__ == "__main__":
    {"save": save, "resume": resume}[sys.argv[1]](*sys.argv[2:])
