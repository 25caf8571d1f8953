"""A model of one's own: a module of the shape in docs/modes.md, in place of a transformers model."""

import inspect
from typing import Any

import transformers
from torch import Tensor, nn

from graphparity.errors import UsageError

_ARGUMENTS = {"allocate": ("slots", "positions"), "forward": ("tokens", "positions", "slots")}


def is_decoder(module: nn.Module) -> bool:
    """By its class, since a compiler's wrapper hands on the attributes of what it wraps."""
    return hasattr(type(module), "allocate") and not isinstance(module, transformers.PreTrainedModel)


def require_decoder(name: str, module: nn.Module) -> None:
    lacks = [
        f"`{size}`, a whole number above 1"
        for size in ("vocabulary", "context")
        if type(value := getattr(module, size, None)) is not int or value < 2
    ]
    lacks += [
        f"a method `{method}({', '.join(arguments)})`"
        for method, arguments in _ARGUMENTS.items()
        if not _takes(module, method, arguments)
    ]
    if lacks:
        raise UsageError(
            f"{name} returned a {type(module).__name__}, which is no transformers model, "
            f"and lacks what a decoder of your own needs: {'; '.join(lacks)}. Add that, or wrap it"
        )


def call_decoder(model: Any, vocabulary: int, tokens: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
    logits = model(tokens, positions, slots)
    if not isinstance(logits, Tensor) or logits.shape != (*tokens.shape, vocabulary):
        got = f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise UsageError(
            f"the decoder's forward returned {got}; return the logits of every position, "
            f"as [rows, tokens, vocabulary], here {[*tokens.shape, vocabulary]}"
        )
    return logits


def _takes(module: nn.Module, method: str, arguments: tuple[str, ...]) -> bool:
    if getattr(type(module), method, None) is getattr(nn.Module, method, None):
        return False
    try:
        inspect.signature(getattr(module, method)).bind(*arguments)
    except TypeError:
        return False
    return True
