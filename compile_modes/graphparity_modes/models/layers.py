"""Finds the model inside a wrapper, and its layers, whatever its architecture calls them."""

from typing import Any

import torch
import transformers


def unwrapped(model: Any) -> Any:
    """The outermost transformers model. A patch may return a wrapper, as torch.compile does."""
    return next((m for m in model.modules() if isinstance(m, transformers.PreTrainedModel)), model)


def decoder_layers(model: Any) -> dict[str, torch.nn.Module]:
    """The decoder layers by dotted name: the members of the ModuleList that holds the most weights."""
    stacks = [
        (name, stack) for name, stack in model.named_modules() if isinstance(stack, torch.nn.ModuleList)
    ]
    name, stack = max(
        stacks, key=lambda found: sum(w.numel() for w in found[1].parameters()), default=("", [])
    )
    return {f"{name}.{index}": layer for index, layer in enumerate(stack)}
