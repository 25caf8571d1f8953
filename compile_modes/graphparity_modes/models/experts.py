"""Finds the modules that choose, a block its experts or an indexer its keys, and watches their choice.

An indexer's choice is kept as a short list. One as long as the budget names the chosen keys. A shorter one
names the skipped keys, and then the last that was chosen.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from graphparity.trace import END_OF_KEYS

LONGEST_LIST = 128

See = Callable[[Tensor], None]

_ROUTERS = ("gate", "router")


def list_length(budget: int, positions: int) -> int:
    """The longest list that a request of so many positions can need."""
    return max(1, min(budget, positions - budget + 1))


def as_lists(keys: NDArray[np.int32], length: int) -> NDArray[np.int32] | None:
    """From [tokens, budget], negative for no key, to [tokens, length]. None if a list would not fit."""
    budget, last = keys.shape[1], keys.max(axis=1, keepdims=True)
    every = np.arange(max(int(last.max()) + 1, length))
    chosen = np.zeros((len(keys), len(every) + 1), dtype=bool)
    np.put_along_axis(chosen, np.maximum(keys, -1), True, axis=1)
    skipped = (~chosen[:, :-1] & (every < last)) | (every == last)
    is_short = skipped.sum(axis=1, keepdims=True) < budget
    listed = np.where(is_short, skipped, chosen[:, :-1])
    lacks_keys = ~is_short[:, 0] & (listed.sum(axis=1) < budget) & (last[:, 0] >= 0)
    if lacks_keys.any() or listed.sum(axis=1).max() >= length or len(every) >= END_OF_KEYS:
        return None
    return np.sort(np.where(listed, every, END_OF_KEYS))[:, :length].astype(np.int32)


def as_mask(lists: Tensor, budget: int, width: int) -> Tensor:
    """Which of `width` keys each token chose."""
    real, every = lists < END_OF_KEYS, torch.arange(width, device=lists.device)
    listed = lists.new_zeros((len(lists), width + 1), dtype=torch.bool)
    listed = listed.scatter_(1, lists.clamp(max=width), True)[:, :-1]
    last = lists.masked_fill(~real, -1).amax(1, keepdim=True)
    return torch.where(
        real.sum(1, keepdim=True) == budget, listed, (~listed & (every < last)) | (every == last)
    )


def choosers(model: nn.Module) -> list[Any]:
    """The expert blocks and the indexers, in the order in which they run."""
    return [module for module in model.modules() if _has_experts(module) or key_budget(module)]


def expert_blocks(model: nn.Module) -> list[Any]:
    return list(filter(_has_experts, model.modules()))


def key_budget(module: Any) -> int:
    """How many keys it chooses, if it is an indexer."""
    return int(getattr(module, "index_topk", 0)) if type(module).__name__.endswith("Indexer") else 0


def _has_experts(module: nn.Module) -> bool:
    return isinstance(getattr(module, "experts", None), nn.Module)


def watch_choice(block: Any, see: See, see_given: See | None = None) -> list[RemovableHandle]:
    """Show `see` the experts [tokens, k] that the router gives, and then those that the experts are given.

    `see_given` gets the second, if it is there. An indexer shows its keys, and -1 for each that it lacks.
    """

    def see_indices(values: Iterable[Any], see: See) -> None:
        for value in values:
            if isinstance(value, Tensor) and not value.is_floating_point() and value.ndim > 1:
                return see(value.flatten(0, -2))
        return None

    def after_router(module: nn.Module, args: Any, output: Any) -> None:
        see_indices(output if isinstance(output, tuple) else (), see)

    def before_experts(module: nn.Module, args: Any, kwargs: Any) -> None:
        see_indices([*args, *kwargs.values()], see_given or see)

    def after_indexer(module: nn.Module, args: Any, keys: Any) -> None:
        if isinstance(keys, Tensor) and not keys.is_floating_point() and keys.ndim > 1:
            see(nn.functional.pad(keys.flatten(0, -2), (0, budget - keys.shape[-1]), value=-1))

    if budget := key_budget(block):
        return [block.register_forward_hook(after_indexer)]
    routers = [child for name, child in block.named_children() if name in _ROUTERS]
    return [
        *(router.register_forward_hook(after_router) for router in routers),
        block.experts.register_forward_pre_hook(before_experts, with_kwargs=True),
    ]
