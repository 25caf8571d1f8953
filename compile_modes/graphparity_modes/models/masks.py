"""Eager attention's mask, made so that a CUDA graph can hold it."""

import inspect
from typing import Any

import torch
from transformers import masking_utils


def make_eager_mask_capturable() -> None:
    """Replace transformers' eager mask if it copies a zero from the host at each step, as 5.17's does."""
    theirs = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS["eager"]
    if theirs is masking_utils.eager_mask and "tensor" in inspect.unwrap(theirs).__code__.co_names:
        masking_utils.AttentionMaskInterface.register("eager", eager_mask)


def eager_mask(dtype: torch.dtype = torch.float32, **options: Any) -> torch.Tensor | None:
    visible = masking_utils.sdpa_mask(**{**options, "allow_is_causal_skip": False})
    if visible is None:
        return None
    return torch.where(visible, visible.new_zeros((), dtype=dtype), torch.finfo(dtype).min)
