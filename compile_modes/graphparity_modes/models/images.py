"""Turns a request's images into what its model's `forward` takes, as the model's processor would."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphparity.base.inputs import Image
from graphparity_modes.models.image_forms import ON_A_GRID, TILED
from graphparity_modes.models.layers import unwrapped

_CLIP_MEAN, _CLIP_SPREAD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


def pixel_arguments(model: Any, images: Sequence[Image]) -> dict[str, Tensor]:
    """For one row. The same keywords serve `get_image_features`."""
    config, like = unwrapped(model).config, next(unwrapped(model).get_input_embeddings().parameters())
    mean, spread = map(torch.tensor, (0.5, 0.5) if config.model_type in TILED else (_CLIP_MEAN, _CLIP_SPREAD))
    pictures = [((torch.tensor(each.pixels()) / 255 - mean) / spread).permute(2, 0, 1) for each in images]
    if config.model_type not in ON_A_GRID:
        stacked = torch.stack(pictures).to(like.device)
        return {"pixel_values": stacked[None] if config.model_type in TILED else stacked.to(like.dtype)}
    tower = config.vision_config
    patch, merged, frames = tower.patch_size, tower.spatial_merge_size, tower.temporal_patch_size
    patches = [
        x.expand(frames, *x.shape)
        .reshape(frames, 3, -1, merged, patch, x.shape[2] // merged // patch, merged, patch)
        .permute(2, 5, 3, 6, 1, 0, 4, 7)
        .reshape(-1, 3 * frames * patch**2)
        for x in pictures
    ]
    grids = [[1, each.height // patch, each.width // patch] for each in images]
    return {
        "pixel_values": torch.cat(patches).to(like.device),
        "image_grid_thw": torch.tensor(grids, device=like.device),
    }


def image_arguments(model: Any, images: Sequence[Image], tokens: Tensor) -> dict[str, Tensor]:
    """What a whole pass over one row's `tokens` [1, T] takes besides them."""
    if not images:
        return {}
    arguments = pixel_arguments(model, images)
    if "image_grid_thw" in arguments:
        arguments["mm_token_type_ids"] = (tokens == unwrapped(model).config.image_token_id).int()
    return arguments
