"""Random images in the layout that a model takes, and the tokens that stand for them in its text.

A processor would know both, but needs a download. The arguments of `forward` tell the layout, and the config
tells the number of tokens.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch

from outsan.testing.configs import field, parts
from outsan.testing.overrides import IMAGE_TOKENS, TEXT_ONLY

_SIDE = 4  # Patches along each side of an image, where the model takes any size.


def pixels(config: Any, rows: int, generator: torch.Generator) -> torch.Tensor:
    """Images as (rows, channels, height, width)."""
    size = field(config, "image_size", "img_size", "resolution", default=64)
    height, width = (size, size) if isinstance(size, int) else size
    return torch.randn(rows, field(config, "num_channels", default=3), height, width, generator=generator)


def with_images(model: Any, ids: torch.Tensor, generator: torch.Generator) -> dict[str, torch.Tensor]:
    """The inputs of an image-text model for the text `ids`, with one image before each row's text."""
    config, rows = model.config, len(ids)
    accepted = inspect.signature(model.forward).parameters
    vision = field(config, "vision_config", "encoder", default=config)
    # Gemma 4 has no vision part unless its config asks for one.
    if config.model_type in TEXT_ONLY or (vision is config and hasattr(config, "vision_config")):
        return {"input_ids": ids}
    batch, patches = _layout(config, vision, accepted, rows, generator)
    if "input_ids" not in accepted:
        return batch

    marker = field(config, "image_token_id", "image_token_index")
    if "image_embeds_position_mask" in accepted:
        marker = config.text_config.bos_token_id  # Kosmos goes by the mask, whatever the token.
    count = _token_count(model, patches) if marker is not None else 0
    prefix = [marker] * count
    start = field(config, "vision_start_token_id", "image_start_token_id")
    if start is not None and "image_grid_thw" in batch:
        prefix.insert(0, start)  # In 4.x Qwen2-VL finds its images by this token.
    ids = torch.cat([torch.tensor(prefix, dtype=torch.long).expand(rows, -1), ids], dim=1)
    is_image = (ids == marker).long() if count else torch.zeros_like(ids)
    beside = {
        "mm_token_type_ids": is_image,
        "image_embeds_position_mask": is_image,
        # Gemma 3 marks the image with 1; PaliGemma marks the text to predict.
        "token_type_ids": 1 - is_image if config.model_type == "paligemma" else is_image,
        "image_attention_mask": torch.ones(*ids.shape, 1, dtype=torch.long),
        "qformer_input_ids": torch.ones(rows, 2, dtype=torch.long),
    }
    return {"input_ids": ids} | batch | {key: value for key, value in beside.items() if key in accepted}


def _layout(
    config: Any, vision: Any, accepted: Any, rows: int, generator: torch.Generator
) -> tuple[dict[str, torch.Tensor], int]:
    """The arguments that carry the images, and the number of patches in each."""
    patch = field(vision, "patch_size", default=16)
    patch = patch if isinstance(patch, int) else patch[0]
    if "image_grid_thw" in accepted:
        frames = field(vision, "temporal_patch_size", default=1)
        values = torch.randn(rows * _SIDE**2, 3 * frames * patch**2, generator=generator)
        if config.model_type == "paddleocr_vl":
            values = values.view(-1, 3, patch, patch)
        batch = {"pixel_values": values, "image_grid_thw": torch.tensor([[1, _SIDE, _SIDE]] * rows)}
        if "image_merge_sizes" in accepted:
            batch["image_merge_sizes"] = torch.ones(rows, dtype=torch.long)
        return batch, _SIDE**2
    if "flattened_patches" in accepted:
        # Each patch starts with its row and column, counted from 1.
        places = torch.cartesian_prod(*[torch.arange(1.0, _SIDE + 1)] * 2).expand(rows, -1, -1)
        values = torch.randn(rows, _SIDE**2, vision.patch_embed_hidden_size, generator=generator)
        return {"flattened_patches": torch.cat([places, values], dim=2)}, _SIDE**2

    values = pixels(vision, rows, generator)
    side = values.shape[-1] // patch
    sizes = torch.tensor([values.shape[2:]] * rows)
    if field(config, "image_grid_pinpoints") and "image_sizes" in accepted:
        # The whole image, then its one tile, each line of which ends in a newline token.
        return {"pixel_values": torch.stack([values, values], 1), "image_sizes": sizes}, side * (2 * side + 1)
    if any(part.model_type == "pixtral" for part in parts(vision)):
        return {"pixel_values": values, "image_sizes": sizes}, side**2
    if "aspect_ratio_ids" in accepted:
        tiles = vision.max_num_tiles
        return {
            "pixel_values": values[:, None, None].repeat(1, 1, tiles, 1, 1, 1),
            "aspect_ratio_ids": torch.ones(rows, 1, dtype=torch.long),
            "aspect_ratio_mask": torch.ones(rows, 1, tiles, dtype=torch.long),
        }, 1
    if {"pixel_attention_mask", "image_attention_mask"} & set(accepted):
        values = values[:, None]  # Idefics and its heirs take several images a row.
    return {"pixel_values_images" if "pixel_values_images" in accepted else "pixel_values": values}, side**2


def _token_count(model: Any, patches: int) -> int:
    """How many tokens stand for an image of that many patches."""
    config = model.config
    # Until their configs gain this field, between 4.40 and 4.47, LLaVA and its kin expand a single token.
    if hasattr(model, "_merge_input_ids_with_image_features") and not hasattr(config, "image_seq_length"):
        return 1
    if config.model_type in IMAGE_TOKENS:
        return IMAGE_TOKENS[config.model_type](patches)
    names = ["mm_tokens_per_image", "num_query_tokens", "resampler_n_latents", "latent_query_num"]
    if fixed := field(config, *names):
        return int(fixed)
    if ratio := field(config, "downsample_ratio", "pixel_shuffle_ratio"):
        return int(patches * ratio**2)
    names = ["spatial_merge_size", "merge_size", "merge_kernel_size", "scale_factor", "downsample_factor"]
    merge = field(config, *names, default=1)
    return patches // int(merge if isinstance(merge, int) else merge[0]) ** 2
