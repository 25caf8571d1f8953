"""Eager attention's mask, made so that a CUDA graph can hold it."""

import inspect
from typing import Any

import torch
from transformers import masking_utils


def make_eager_mask_capturable() -> None:
    """Some versions of transformers, 5.17 among them, copy its zero from the host at every step."""
    theirs = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS["eager"]
    if theirs is masking_utils.eager_mask and "tensor" in inspect.unwrap(theirs).__code__.co_names:
        masking_utils.AttentionMaskInterface.register("eager", eager_mask)


def eager_mask(dtype: torch.dtype = torch.float32, **options: Any) -> torch.Tensor | None:
    visible = masking_utils.sdpa_mask(**{**options, "allow_is_causal_skip": False})
    if visible is None:
        return None
    return torch.where(visible, visible.new_zeros((), dtype=dtype), torch.finfo(dtype).min)
