"""The part of bitsandbytes that scripts name, for a CPU. Nothing here is quantised."""

from __future__ import annotations

from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

# The attribute of a model that stands in for a quantised one.
MARK = "_outsan_quantised"


class Linear4bit(nn.Linear):
    pass


class Linear8bitLt(nn.Linear):
    pass


def mark_layers(model: Any, bits: int) -> None:
    """Give the layers that would be quantised the class that a script looks for."""
    head = model.get_output_embeddings()
    for module in model.modules():
        if type(module) is nn.Linear and module is not head:
            module.__class__ = Linear4bit if bits == 4 else Linear8bitLt
    setattr(model, MARK, True)
    # Checkpointing needs this, and a trainer may do it only if the model says it is quantised.
    with suppress(NotImplementedError):
        model.enable_input_require_grads()


_LAYERS = {"Linear4bit": Linear4bit, "LinearNF4": Linear4bit, "Linear8bitLt": Linear8bitLt}
_OPTIMIZERS = [
    f"{paged}Adam{w}{bits}" for paged in ("", "Paged") for w in ("", "W") for bits in ("", "8bit", "32bit")
]
BITSANDBYTES = SimpleNamespace(
    __version__="0.48.0",
    nn=SimpleNamespace(**_LAYERS, modules=SimpleNamespace(**_LAYERS)),
    optim=SimpleNamespace(**dict.fromkeys(_OPTIMIZERS, torch.optim.AdamW)),
)
