"""The weights of an FP8 checkpoint, each of which means nothing without the scales beside it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

_SCALES = "_scale_inv"


def scaled_names(model: Any) -> set[str]:
    """The names of these weights and of their scales."""
    return {f"{path}.{name}{end}" for path, _, name in _scaled(model) for end in ("", _SCALES)}


def apply_scales(model: Any, dtype: torch.dtype) -> None:
    """Put each weight's values in its place. transformers' FP8 layers then multiply plainly."""
    for _, layer, name in list(_scaled(model)):
        weight, scales = getattr(layer, name), getattr(layer, name + _SCALES).to(dtype)
        for dimension, block in zip((-2, -1), layer.block_size or (), strict=False):
            scales = scales.repeat_interleave(block, dimension).narrow(dimension, 0, weight.shape[dimension])
        setattr(layer, name, nn.Parameter(weight.to(dtype) * scales, requires_grad=False))


def _scaled(model: Any) -> Iterator[tuple[str, Any, str]]:
    for path, layer in model.named_modules():
        for name, weight in layer.named_parameters(recurse=False):
            if weight.dtype is torch.float8_e4m3fn and hasattr(layer, name + _SCALES):
                yield path, layer, name
