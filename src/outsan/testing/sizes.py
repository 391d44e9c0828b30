"""The rules that turn a config field's full size into a tiny one, by the field's name.

All widths shrink to one number, so that fields which must agree across a model's parts still do.
"""

from __future__ import annotations

import re
from typing import Any

WIDTH = 32
HEADS = 4
HEAD_WIDTH = WIDTH // HEADS
LAYERS = 2
VOCABULARY = 128
WINDOW = 4

# The first pattern that matches a whole name gives that field's largest value. None leaves the field alone.
_LIMITS: dict[str, int | None] = {
    r".*(_ids?|token_index|kernel.*|patch_dim|input_dim|_bins|num_channels)": None,
    r"visual_feat_dim|encode_proj_layers": None,
    r".*vocab(_size.*)?|(codebook|num_embeddings|num_hash_buckets)(_size)?": VOCABULARY,
    r"(max_position_embeddings|n_positions|n_ctx|max_seq_len|seq_length|context_length)": 512,
    # Layers: a period of two with the rarer kind second leaves one of each kind.
    r".*(layer_period|window_pattern|attention_interval|every_n_layers|layer_interval|layer_group_size)": 2,
    r"attn_layer_offset|max_window_layers|first_k_dense_replace|num_dense_layers|moe_layer_\w+_index": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"depths|stage_num_blocks|stage_numb_of_layers|num_block_repeats|block_sizes": 1,
    r"num_feat_extract_layers": None,  # The length of `conv_dim` and its siblings.
    r"(.*_)?(layers|depth)|n_layer|num_blocks|num_layers_per_stack|num_self_attends_per_block": LAYERS,
    # Experts.
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts|num_selected_experts": 2,
    r"topk_group|n_groups?|num_expert_group|mamba_n_?groups": 1,
    r".*(num|routed|local)_experts|zero_expert_num": 4,
    # Attention.
    r"(sliding_window|attention_window)(_size)?|attention_chunk_size|local_attention|local_radius": WINDOW,
    r"(mamba_)?chunk_size|index_topk|index_kpool": 4,
    r"mamba_(n|num)_heads": 2 * HEADS,  # A state-space layer is twice as wide as the model.
    r"index(er)?_head_dim": 2 * HEAD_WIDTH,  # It holds a rotary part and more.
    r".*(head_?dim|d_head|dim_head|head_size|d_state|state_size)|d_kv|kv_channels": HEAD_WIDTH,
    r"rotary_dim": HEAD_WIDTH // 2,
    r".*_heads?|heads": HEADS,
    # Widths.
    r".*(intermediate|ffn|feed_?forward).*(size|dim|mlp)|d_ff|dff|dim_ff|[dn]_inner|mlp_dim": 2 * WIDTH,
    r"mamba_d_ssm": 2 * WIDTH,
    r".*(hidden_size|embed_dim|channels).*|.*(dims?|rank|width)|d_model|n_embd|d_latents|num_filters": WIDTH,
    r".*(embedding|emb|proj|projection|output|bottleneck|head|input)_size": WIDTH,
    r"num_queries|two_stage_num_proposals|num_detection_tokens|num_denoising": 6,
    r"num_query_tokens|resampler_n_latents|num_latents|latent_query_num|mm_tokens_per_image": 4,
    r"max_source_positions": 64,
    r"image_seq_length|num_image_tokens": 16,
    r"num_conv_pos_embeddings": 16,
}


def tiny(name: str, value: Any) -> Any:
    """The tiny counterpart of a field: a size, or a list of sizes, one for each stage."""
    if isinstance(value, (list, tuple)):
        return type(value)(tiny(name, item) for item in value)
    if type(value) is not int:
        return value
    limit = next((limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, name)), None)
    if limit is None:
        return value
    # Three heads are few enough, but do not divide the width.
    return limit if value == 3 and re.fullmatch(r".*_heads?", name) else min(value, limit)


def tiny_rope(parameters: dict[str, Any]) -> dict[str, Any]:
    """Rotary parameters, with the lists that hold an entry for each frequency cut to a tiny head's."""
    pairs = int(HEAD_WIDTH * parameters.get("partial_rotary_factor", 1)) // 2
    result: dict[str, Any] = {
        key: tiny_rope(value) if isinstance(value, dict) else value for key, value in parameters.items()
    }
    for key in result.keys() & {"short_factor", "long_factor"}:
        result[key] = parameters[key][:pairs]
    if "mrope_section" in result:  # The frequencies for time, height and width.
        others = len(result["mrope_section"]) - 1
        result["mrope_section"] = [pairs // (others + 1)] * others + [pairs - pairs // (others + 1) * others]
    return result
