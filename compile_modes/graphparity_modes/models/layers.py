"""Finds the model inside a wrapper, and its config and layers, whatever its architecture calls them."""

from typing import Any

import torch
import transformers

from graphparity.base.errors import UsageError
from graphparity_modes.models.decoder import is_decoder


def unwrapped(model: Any) -> Any:
    """The outermost transformers model or decoder. A patch may return a wrapper, as torch.compile does."""
    known = (m for m in model.modules() if isinstance(m, transformers.PreTrainedModel) or is_decoder(m))
    return next(known, model)


def own_decoder(model: Any) -> Any | None:
    return inner if is_decoder(inner := unwrapped(model)) else None


def require_transformers(model: Any, what: str) -> None:
    if own_decoder(model) is not None:
        raise UsageError(
            f"{what} needs a transformers model, and this is a decoder of your own; leave it out"
        )


def text_config(model: Any) -> Any:
    """The config of its text path. A decoder of one's own gets one with no layers for us to cache."""
    if (decoder := own_decoder(model)) is None:
        return model.config.get_text_config(decoder=True)
    return transformers.PretrainedConfig(
        vocab_size=decoder.vocabulary, max_position_embeddings=decoder.context, num_hidden_layers=0
    )


def input_embeddings(model: Any) -> Any:
    """The module in which a nudge of the rounding starts."""
    if (decoder := own_decoder(model)) is None:
        return model.get_input_embeddings()
    tables = [module for module in decoder.modules() if isinstance(module, torch.nn.Embedding)]
    linears = [module for module in decoder.modules() if isinstance(module, torch.nn.Linear)]
    tokens = [table for table in tables if table.num_embeddings >= decoder.vocabulary]
    return next(iter([*tokens, *linears]), torch.nn.Identity())


def output_head(model: Any) -> Any | None:
    if (decoder := own_decoder(model)) is None:
        return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    heads = [m for m in decoder.modules() if getattr(m, "out_features", None) == decoder.vocabulary]
    return heads[-1] if heads else None


def decoder_layers(model: Any) -> dict[str, torch.nn.Module]:
    """The decoder layers by dotted name: the members of the ModuleList that holds the most weights."""
    stacks = [
        (name, stack) for name, stack in model.named_modules() if isinstance(stack, torch.nn.ModuleList)
    ]
    if hasattr(getattr(model, "config", None), "vision_config"):  # whose tower may outweigh the text's
        of_text = set(model.get_decoder().modules())
        stacks = [(name, stack) for name, stack in stacks if stack in of_text]
    name, stack = max(
        stacks, key=lambda found: sum(w.numel() for w in found[1].parameters()), default=("", [])
    )
    return {f"{name}.{index}": layer for index, layer in enumerate(stack)}
