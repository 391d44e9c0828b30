"""Cutting a config's layers down to the first of each kind."""

from __future__ import annotations

import re
from typing import Any

from outsan.testing import sizes

_COUNTS = ("num_hidden_layers", "num_layers", "n_layers", "n_layer", "depth")
_INDICES = re.compile(r".*(_layers|_indexes|_idxs|layers?_indices|block_indices|layer_ids)")


def cut_layers(config: Any, fields: dict[str, Any], chosen: dict[str, Any]) -> dict[str, Any]:
    """Arguments for the number of layers, and for the lists that describe layers or point at them."""
    name = next((key for key in _COUNTS if type(fields.get(key)) is int), None)
    if name is None or "depths" in fields:  # A model of stages keeps all its stages.
        return {}
    total = fields[name]
    lists = {key: list(value) for key, value in fields.items() if isinstance(value, (list, tuple)) and value}
    per_layer = {
        key: value
        for key, value in lists.items()
        if len(value) == total > sizes.LAYERS and value != list(range(total)) and not key.startswith("conv_")
    }
    kinds = [value for value in per_layer.values() if all(isinstance(v, str) or v in (0, 1) for v in value)]
    firsts = sorted({value.index(kind) for value in kinds for kind in value})
    given = (len(chosen[key]) for key in per_layer if chosen.get(key))
    count = chosen.get(name, next(given, max(len(firsts), min(total, sizes.LAYERS))))
    cycle = firsts if len(firsts) > 1 else range(total)
    kept = [cycle[i % len(cycle)] for i in range(count)]

    result: dict[str, Any] = {name: count}
    for key, value in lists.items():
        if key in per_layer:
            result[key] = sizes.tiny(key, [value[i] for i in kept])
        elif _INDICES.fullmatch(key) and all(type(i) is int and i >= 0 for i in value):
            # The layers named keep their role. Where that makes no difference between them, the last has it.
            named = [new for new, old in enumerate(kept) if old in value]
            result[key] = named if len(firsts) > 1 or len(value) == total else [count - 1]
    # Qwen2 lists only full layers until told to slide. Left out, its list follows such an override.
    if "use_sliding_window" in chosen and "layer_types" in result:
        result["layer_types"] = None
    if "_out_indices" in fields:
        result["out_indices"] = [count]
    if "_heterogeneity_spec" in fields:  # From 5.x on, single layers can override fields.
        own = {int(index): values for index, values in config.to_dict()["per_layer_config"].items()}
        result["per_layer_config"] = {
            new: {key: sizes.tiny(key, value) for key, value in own[old].items()}
            for new, old in enumerate(kept)
            if old in own
        }
    return result
