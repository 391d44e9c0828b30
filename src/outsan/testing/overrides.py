"""What the rules cannot know about single model types."""

from collections.abc import Callable
from typing import Any

from outsan.testing.sizes import HEAD_WIDTH, HEADS, WIDTH, WINDOW

_RESNET = {"model_type": "resnet", "out_features": ["stage4"]}
# By default DETR and its kin download a backbone through timm.
_NO_TIMM = {
    "use_timm_backbone": False,
    "use_pretrained_backbone": False,
    "backbone": None,
    "backbone_config": _RESNET,
}
_BERT = {"model_type": "bert"}
_BERT_DECODER = _BERT | {"is_decoder": True, "add_cross_attention": True}
_QWEN4_EXP = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 4,
    "indexer_compress_ratio": 2,
}
# On 4.52 and 4.55 the models read these beside `text_config`, where only a checkpoint's config has them.
_QWEN2_VL = {
    "vocab_size": 152064,
    "image_token_id": 151655,
    "video_token_id": 151656,
    "vision_start_token_id": 151652,
}
_QWEN3_VL = {"text_config": {"rope_scaling": {"rope_type": "default", "mrope_section": [24, 20, 20]}}}
_COMPASS = {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}}

# Arguments for the full-size config, where the class's defaults do not run or leave out what is special.
# They are not applied to a config that the caller passes.
DEFAULTS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [9]},
    "bert-generation": {"is_decoder": True},
    "blip-2": {"image_token_index": 50265},
    "blt": {"use_cache": False},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "cohere_compass": {"text_config": _COMPASS},
    "cohere_compass_text": _COMPASS,
    "conditional_detr": _NO_TIMM,
    "dab-detr": _NO_TIMM,
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "deformable_detr": _NO_TIMM | {"backbone_config": _RESNET | {"out_features": ["stage3", "stage4"]}},
    "detr": _NO_TIMM,
    "dots1": {"n_routed_experts": 64, "n_shared_experts": 1, "num_experts_per_tok": 6},
    "encoder-decoder": {"encoder": _BERT, "decoder": _BERT_DECODER},
    "esm": {"vocab_size": 33, "pad_token_id": 1, "mask_token_id": 32},
    "glm4v_moe": {"text_config": {"rope_scaling": {"rope_type": "default", "mrope_section": [8, 12, 12]}}},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 16},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 16, "moe_topk": 2},
    "hunyuan_vl": {"text_config": {"head_dim": 128}},
    "instructblip": {
        "image_token_index": 50265,
        "text_config": {"model_type": "opt", "architectures": ["OPTForCausalLM"]},
    },
    "lfm2": {"full_attn_idxs": [2]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "llama4": {"pad_token_id": 0},
    "lw_detr": {"projector_scale_factors": [1.0]},
    "mega": {"bidirectional": False},
    "ministral": {"head_dim": 128},
    "mllama": {"text_config": {"rope_scaling": {"rope_type": "default"}}},
    "moonshine_streaming": {"num_key_value_heads": 8},
    "nemotron": {"num_key_value_heads": 8},
    "phi4_multimodal": {"vision_config": {}, "audio_config": {}},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 151652},
    "qwen2_5_vl": _QWEN2_VL,
    "qwen2_vl": _QWEN2_VL,
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 151652},
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL,
    "qwen4_exp": {"text_config": _QWEN4_EXP},
    "qwen4_exp_text": _QWEN4_EXP,
    "speech-encoder-decoder": {"encoder": {"model_type": "wav2vec2"}, "decoder": _BERT_DECODER},
    "step3p7": {"text_config": {"sliding_window": 512}},
    "table-transformer": _NO_TIMM,
    "vision-encoder-decoder": {"encoder": {"model_type": "vit"}, "decoder": _BERT_DECODER},
    "wav2vec2-bert": {"vocab_size": 32},
    "wav2vec2-conformer": {"vocab_size": 32},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"use_mem_rope": True},
}

# Rotary sections for time, height and width, which these models take at full size when the config has none.
_SECTIONS = {"rope_type": "default", "mrope_section": [1, 1, 2], "partial_rotary_factor": 1.0}
_MROPE = {"rope_scaling": _SECTIONS, "rope_parameters": _SECTIONS | {"rope_theta": 1e4}}

# Tiny sizes that win over the rules. A field that the installed version lacks is ignored.
TINY: dict[str, dict[str, Any]] = {
    "aria": {"projector_patch_to_query_dict": {16: 4}, "max_value_projector_patch_to_query_dict": 4},
    "bit": {"num_groups": 2},
    "bros": {"hidden_size": 64},
    "canine": {"downsampling_rate": 2},
    "cohere_asr_v2": {"alignment_head_config": {"word_timestamp_layer": 1, "word_boundary_layer": 1}},
    "cvt": {"depth": [1, 2, 3]},
    "dbrx": {"ffn_config": {"ffn_hidden_size": WIDTH}},
    "deformable_detr": {"d_model": 2 * WIDTH},
    "donut-swin": {"window_size": 2},
    "dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1},
    "dots3_note_text": {"head_dim": 2 * HEAD_WIDTH},
    "efficientnet": {"width_coefficient": 0.025, "depth_coefficient": 1.0},
    "ernie4_5_vl_moe_text": _MROPE,
    "fsmt": {"decoder": None},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": WIDTH // 4}},
    "funnel": {"block_sizes": [1, 1], "block_repeats": [1, 1], "pad_token_id": None},
    "glm4v_moe_text": {"partial_rotary_factor": 1.0} | _MROPE,
    "glm4v_text": _MROPE,
    "glm_ocr_text": _MROPE,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": WINDOW},
    "hrm_text": {"num_hidden_layers": 1, "num_layers_per_stack": None},
    "jetmoe": {"num_key_value_heads": HEADS // 2},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2, "index_layers": None, "kv_source_layers": None},
    "layoutlmv3": {"coordinate_size": 6, "shape_size": 4},
    "lilt": {"hidden_size": 48},
    "llama4_vision_model": {"intermediate_size": 4 * WIDTH, "projector_input_dim": WIDTH},
    "lw_detr": {"group_detr": 2},
    "mamba2": {"num_heads": 2 * HEADS},
    "mllama_vision_model": {"vision_output_dim": 2 * WIDTH},
    "neomme": {"head_dim": 2 * HEAD_WIDTH},
    "paddleocr_vl_text": _MROPE,
    "qwen2_5_omni_text": _MROPE,
    "qwen2_5_vl": _MROPE,
    "qwen2_5_vl_text": _MROPE,
    "qwen2_vl": _MROPE,
    "qwen2_vl_text": _MROPE,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds_dim": [8, WIDTH - 8], "axial_pos_embds": False, "num_buckets": 2},
    "rf_detr": {"group_detr": 2},
    "swin": {"window_size": 2},
    "transfo-xl": {"cutoffs": [32, 64], "d_embed": WIDTH, "div_val": 1, "mem_len": WINDOW},
    "vibevoice_acoustic_tokenizer": {"num_filters": 2},
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "chunk_size": 64},
    "zamba": {"num_hidden_layers": 4, "attention_hidden_size": None},
}

# The tokens that stand for an image of so many patches, where no field of the config tells.
IMAGE_TOKENS: dict[str, Callable[[int], int]] = {
    "aria": lambda patches: patches // 4,
    "got_ocr2": lambda patches: patches // 16,
    "hy_v4_vl": lambda patches: patches // 4 + 2,
    "pp_chart2table": lambda patches: patches // 16,
    "step3p7": lambda patches: patches // 16,
}

# Image-text types whose layout of images is not known here. Their batches hold text alone.
TEXT_ONLY = {
    "chameleon",
    "deepseek_vl_hybrid",
    "evolla",
    "EvollaModel",  # What its config calls itself on 4.55.
    "florence2",
    "fuyu",
    "granite_docling",
    "hunyuan_vl",
    "inkling2",
    "inkling2_loop",
    "inkling_mm_model",
    "kimi_k25",
    "lfm2_vl",
    "minicpm_ocr",
    "minicpmv4_6",
    "minicpmv4_7",
    "mistral4",
    "muse_glimmer",
    "nemotron_h_omni",
    "ovis2_5",
    "unlimited_ocr",
}
