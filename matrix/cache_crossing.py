"""Save caches on one version of transformers, and go on decoding from them on another.

python -m matrix.cache_crossing save FILE CASE...    # in one cell
python -m matrix.cache_crossing resume FILE          # in another
"""

import sys

import torch
import transformers

from outsan.caches import from_legacy, to_legacy
from tests.caches.decoding import Run, sensitive_model

SEEN = 9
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


def start(case):
    return Run(sensitive_model(case, "causal", **CASES[case]), tokens=SEEN + 5, padding=2)


def save(file, *cases):
    saved = {}
    for case in cases:
        run = start(case)
        saved[case] = {
            "version": transformers.__version__,
            "weights": dict(run.model.state_dict()),
            "ids": run.ids,
            "legacy": to_legacy(run.prefill(SEEN)),
            "logits": run.cacheless(SEEN),
        }
    torch.save(saved, file)


def resume(file):
    for case, saved in torch.load(file, weights_only=True).items():
        run = start(case)
        run.model.load_state_dict(saved["weights"])
        run.ids = saved["ids"]
        logits = run.decode(from_legacy(saved["legacy"], run.model.config, length=SEEN), SEEN)
        error = (logits - saved["logits"]).abs().max().item()
        print(f"{case}, {saved['version']} to {transformers.__version__}: logits differ by {error:.1e}")
        if not error < TOLERANCE:
            sys.exit(f"That is more than {TOLERANCE}.")


if __name__ == "__main__":
    {"save": save, "resume": resume}[sys.argv[1]](*sys.argv[2:])
