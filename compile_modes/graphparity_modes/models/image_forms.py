"""The images that a model's config takes, and their tokens. It imports no torch, for the engines."""

from collections.abc import Callable
from typing import Any

from graphparity.base.inputs import ImageForm

# In these, an image's features take the places of its tokens, and attention stays causal.
TILED, WHOLE, ON_A_GRID = ("idefics3", "smolvlm"), ("llava",), ("qwen2_vl", "qwen2_5_vl")
SEEING = (*TILED, *WHOLE, *ON_A_GRID)
_GRIDS = ((4, 4), (3, 6))  # in tokens
_AROUND, _GLOBAL = "<fake_token_around_image>", "<global-img>"


def image_forms(config: Any, vocabulary: Callable[[], dict[str, int]]) -> tuple[ImageForm, ...]:
    """Empty for an architecture that is not known here. `vocabulary` gives the ids of its added tokens."""
    if (kind := getattr(config, "model_type", "")) not in SEEING:
        return ()
    tower, token = config.vision_config, (config.image_token_id,)
    if kind in ON_A_GRID:
        edge = tower.patch_size * tower.spatial_merge_size
        ends = ("vision_start_token_id", "vision_end_token_id")
        before, after = ((getattr(config, name),) for name in ends)
        return tuple(ImageForm(h * edge, w * edge, token * h * w, before, after) for h, w in _GRIDS)
    size, patches = tower.image_size, (tower.image_size // tower.patch_size) ** 2
    if kind in WHOLE:
        has_class = config.vision_feature_select_strategy == "full" and "clip" in tower.model_type
        return (ImageForm(size, size, token * (patches + has_class)),)
    around, named = (
        (ids[name],) if name in ids else () for ids in [vocabulary()] for name in (_AROUND, _GLOBAL)
    )
    return (ImageForm(size, size, around + named + token * (patches // config.scale_factor**2) + around),)
